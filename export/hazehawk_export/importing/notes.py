"""What is written about a model: its class names, and `transformers`' files beside it."""

from __future__ import annotations

import ast
import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hazehawk.errors import InputError
from hazehawk.picture import Size
from hazehawk_data.yolo import YAML_SUFFIXES, Config

log = logging.getLogger("hazehawk")

Triple = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class Preprocessing:
    """A model reads `(RGB / 255 - mean) / std`. The rest are fields of a contract."""

    resize: str
    filter: str
    native_wh: Size = (640, 640)
    stride: int = 32
    mean: Triple = (0.0, 0.0, 0.0)
    std: Triple = (1.0, 1.0, 1.0)


YOLO = Preprocessing("centred", "linear")
RT_DETR = Preprocessing("stretch", "antialiased")
DETR = Preprocessing(
    "unpadded", "antialiased", (1333, 800), 1, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
)
_BILINEAR = 2  # as Pillow numbers it


def beside(model: Path, name: str) -> dict[str, Any]:
    """A JSON file in the model's folder or, as on the Hugging Face hub, above its `onnx` folder."""
    folder = model.absolute().parent
    for path in (folder / name, *[folder.parent / name] * (folder.name == "onnx")):
        if path.is_file():
            try:
                content = json.loads(path.read_bytes())
            except ValueError as error:
                raise InputError(f"{path} is not JSON: {error}") from None
            return content if isinstance(content, dict) else {}
    return {}


def given_names(text: str) -> tuple[str, ...]:
    """From `A,B`, or from a file: YOLO's `data.yaml`, JSON, or a name on each line."""
    path = Path(text)
    if path.suffix.lower() in YAML_SUFFIXES:
        return names_in(Config(path).names(), str(path))
    if path.suffix.lower() in (".txt", ".names", ".json") or os.path.isfile(text):
        try:
            content = path.read_text("utf-8-sig")
            table = json.loads(content) if path.suffix.lower() == ".json" else None
        except ValueError as error:
            raise InputError(f"{path} cannot be read as UTF-8 text or JSON: {error}") from None
        if isinstance(table, dict):
            table = table.get("id2label", table)
        return names_in(content.strip().splitlines() if table is None else table, str(path))
    return names_in(text.strip().removesuffix(",").split(","), "--names")


def metadata_value(metadata: dict[str, str], key: str, model: Path) -> Any:
    """Ultralytics writes Python literals."""
    try:
        return ast.literal_eval(metadata[key].strip()) if key in metadata else None
    except (ValueError, SyntaxError):
        raise InputError(f"{model} has unreadable {key} in its metadata") from None


def names_in(table: Any, where: str) -> tuple[str, ...]:
    """From a list, or a table by index."""
    if isinstance(table, dict):
        by_index = {str(index): name for index, name in table.items()}
        table = [by_index.get(str(index)) for index in range(len(table))]
    if isinstance(table, list | tuple) and all(isinstance(name, str | int) for name in table):
        names = tuple(str(name).strip() for name in table)
        if names and all(names):
            return names
    raise InputError(f"{where} must give a name for every class, from 0 up")


def with_processor(base: Preprocessing, model: Path) -> Preprocessing:
    """`base`, changed as a preprocessor_config.json beside the model says."""
    config = {k: v for k, v in beside(model, "preprocessor_config.json").items() if v is not None}
    try:
        return _with_size(_with_levels(base, config), config) if config else base
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise InputError(
            f"the preprocessor_config.json beside {model} cannot be followed: {error}"
        ) from None


def triple(values: Any) -> Triple:
    """From one number for all three colours, or three."""
    red, green, blue = np.broadcast_to(np.asarray(values, float), 3).tolist()
    return red, green, blue


def _with_levels(base: Preprocessing, config: dict[str, Any]) -> Preprocessing:
    mean, std = RT_DETR.mean, RT_DETR.std
    if config.get("do_normalize", base.mean != mean):
        mean, std = config.get("image_mean", DETR.mean), config.get("image_std", DETR.std)
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    return replace(base, mean=triple(np.divide(mean, scale)), std=triple(np.divide(std, scale)))


def _with_size(base: Preprocessing, config: dict[str, Any]) -> Preprocessing:
    if config.get("resample", _BILINEAR) != _BILINEAR:
        log.warning(
            "The model's processor does not resize bilinearly; its boxes will differ a little."
        )
    size = config.get("size")
    if size is None:
        return base
    if not isinstance(size, dict):  # as written before transformers 4.25
        size = {"shortest_edge": size, "longest_edge": config.get("max_size", DETR.native_wh[0])}
    sides = {key: int(side) for key, side in size.items() if side}
    if sides.keys() == {"height", "width"}:
        like, native_wh = RT_DETR, (sides["width"], sides["height"])
    elif sides.keys() == {"shortest_edge", "longest_edge"}:
        like, native_wh = DETR, (sides["longest_edge"], sides["shortest_edge"])
    elif sides.keys() == {"max_height", "max_width"} and len(set(sides.values())) == 1:
        like, native_wh = DETR, (sides["max_width"], sides["max_height"])
    else:
        raise ValueError(f"its size is {sides}")
    pad = config.get("pad_size") if config.get("do_pad", True) else None
    if pad and (like is DETR or (pad["width"], pad["height"]) != native_wh):
        raise ValueError("it pads to pad_size, and boxes may then refer to either size")
    return replace(
        base, resize=like.resize, native_wh=native_wh, stride=max(like.stride, base.stride)
    )
