"""Telling which family a model is of, from its file and from what it gives for one picture."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from hazehawk.errors import InputError
from hazehawk.picture import Size
from hazehawk_export.importing import notes
from hazehawk_export.importing.notes import Preprocessing
from hazehawk_export.importing.source import SIZES, Source, upstream

log = logging.getLogger("hazehawk")

Outputs = dict[str, NDArray[Any]]
Layout = Literal[
    "anchors",  # (4 + classes, N): centres and sides in pixels, probabilities
    "picks",  # (N, 6): corners in pixels, probability, class
    "unit-picks",  # (N, 6): centres and sides from 0 to 1, probability, class
    "queries",  # (N, 4 + classes): centres and sides from 0 to 1, probabilities
    "columns",  # corners in the units of orig_target_sizes; probabilities; classes
    "sigmoid",  # centres and sides from 0 to 1; logits
    "softmax",  # the same, with a last logit for no object
]
YOLO_IOU = 0.7  # the default of Ultralytics' predict
_YOLO_STRIDES = ((8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64))
_MODEL_TYPES: dict[str, tuple[Preprocessing, Layout]] = {
    **dict.fromkeys(("detr", "table-transformer"), (notes.DETR, "softmax")),
    **dict.fromkeys(("conditional_detr", "deformable_detr", "dab-detr"), (notes.DETR, "sigmoid")),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine"), (notes.RT_DETR, "sigmoid")),
}
_UNKNOWN = "its layout is none that hazehawk knows (see docs/importing.md)"


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    layout: Layout
    outputs: tuple[str, ...]  # in the layout's order
    classes: tuple[str, ...]
    preprocessing: Preprocessing


def recognise(
    source: Source, outputs: Outputs, size_wh: Size, names: tuple[str, ...], hint: str | None
) -> Family:
    """`outputs` are for an input of `size_wh`. `names` and `hint` are the user's, if given."""
    if source.metadata.get("task", "detect") != "detect":
        raise source.unknown(f"its task is {source.metadata['task']}, not detect")
    if any(np.ndim(output) < 2 or len(output) != source.batch for output in outputs.values()):
        raise source.unknown(_UNKNOWN)
    first = {name: output[0] for name, output in outputs.items()}
    if any(value.name == SIZES for value in source.model.graph.input):
        return _d_fine(source, first, size_wh, names)
    if {"logits", "pred_boxes"} <= first.keys():
        return _transformers(source, first, ("pred_boxes", "logits"), names, hint)
    if source.image.name == "pixel_values" and len(first) > 1:
        logits, boxes, *_ = first
        return _transformers(source, first, (boxes, logits), names, hint)
    if [output.ndim for output in first.values()] == [2]:
        return _ultralytics(source, first, size_wh, names, hint)
    raise source.unknown(_UNKNOWN)


def stated_wh(source: Source) -> Size:
    """The input size that is written down for a graph that does not fix one."""
    match notes.metadata_value(source.metadata, "imgsz", source.path):
        case [int(height), int(width)] if min(height, width) > 0:
            return width, height
    if source.image.name == "pixel_values":
        return notes.with_processor(notes.RT_DETR, source.path).native_wh
    return notes.YOLO.native_wh


def _ultralytics(
    source: Source, first: Outputs, size_wh: Size, names: tuple[str, ...], hint: str | None
) -> Family:
    ((name, table),), metadata = first.items(), source.metadata
    own = notes.metadata_value(metadata, "names", source.path)
    own = notes.names_in(own, f"the metadata of {source.path}") if own else ()
    signed = bool(own) or metadata.get("author") == "Ultralytics"
    names = names or own or _configured_names(source)
    about = f"{metadata.get('head')} {metadata.get('description')}".lower().replace("-", "")
    samples = any(node.op_type == "GridSample" for node in source.model.graph.node)
    stride = notes.metadata_value(metadata, "stride", source.path)
    like = replace(notes.YOLO, native_wh=stated_wh(source))
    like = replace(like, stride=stride if stride in (32, 64, 128) else like.stride)
    rows, columns = table.shape
    is_picks = columns == 6 and _are_shares(table[:, 4]) and _are_classes(table[:, 5])
    levels = [s for s in _YOLO_STRIDES if columns == sum(np.prod(size_wh) // n**2 for n in s)]

    if columns > 4 and (hint == "rt-detr" or (signed and ("rtdetr" in about or samples))):
        if not _are_shares(table[:, :4] if is_picks else table):
            raise source.unknown("RT-DETR's boxes and scores must be from 0 to 1")
        layout: Layout = "unit-picks" if is_picks else "queries"
        count = len(own) if is_picks else columns - 4
        classes = _classes(source, names, count, table[:, 5] if is_picks else None)
        return Family(
            "Ultralytics RT-DETR", layout, (name,), classes, replace(like, resize="stretch")
        )
    if is_picks and (signed or hint == "yolo"):
        if 0 < table[:, :4].max() <= 1:
            raise source.unknown("its boxes are not in pixels; for RT-DETR, add --family rt-detr")
        classes = _classes(source, names, len(own), table[:, 5])
        return Family("Ultralytics YOLO, end to end", "picks", (name,), classes, like)
    if is_picks:
        raise source.unknown("it does not say whose it is; add --family yolo or --family rt-detr")
    if rows > 4 and _are_shares(table[4:]) and table[:2].max() > 1:
        if own and len(own) == rows - 4:
            return Family(
                "Ultralytics YOLO", "anchors", (name,), _classes(source, names, rows - 4), like
            )
        if not own and (hint == "yolo" or (levels and not _has_extras(source, name))):
            log.warning("%s has no Ultralytics metadata, but has YOLOv8's anchors.", source.path)
            like = replace(like, stride=max(like.stride, *(s[-1] for s in levels), 32))
            return Family(
                "Ultralytics YOLO", "anchors", (name,), _classes(source, names, rows - 4), like
            )
    raise source.unknown(_UNKNOWN)


def _d_fine(source: Source, first: Outputs, size_wh: Size, names: tuple[str, ...]) -> Family:
    boxes = [name for name, x in first.items() if x.shape[1:] == (4,)]
    flat = [name for name, x in first.items() if x.ndim == 1]
    labels = [name for name in flat if name == "labels" or first[name].dtype.kind in "iu"]
    scores = [name for name in flat if name not in labels and _are_shares(first[name])]
    found = (*boxes, *scores, *labels)
    if (len(first), len(boxes), len(scores), len(labels)) != (3, 1, 1, 1) or (
        len({len(output) for output in first.values()}) > 1
    ):
        raise source.unknown(f"with {SIZES}, it must give labels, boxes and scores")
    count = _ranked_classes(source, scores[0], size_wh)
    classes = _classes(source, names or _configured_names(source), count, first[labels[0]])
    return Family("D-FINE or RT-DETR", "columns", found, classes, notes.RT_DETR)


def _ranked_classes(source: Source, scores: str, size_wh: Size) -> int:
    """How many classes the best scores were picked from; 0 if the graph does not show it."""
    nodes = _makers(source, scores)
    if [node.op_type for node in nodes[-1:]] == ["TopK"]:
        flatten = next((node for node in nodes if nodes[-1].input[0] in node.output), None)
        if flatten and flatten.op_type in ("Flatten", "Reshape"):
            (table,) = source.run(size_wh, flatten.input[:1]).values()
            return table.shape[2] if table.ndim == 3 else 0
    return 0


def _transformers(
    source: Source, first: Outputs, found: tuple[str, str], names: tuple[str, ...], hint: str | None
) -> Family:
    boxes, logits = (first[name] for name in found)
    if logits.ndim != 2 or boxes.shape != (len(logits), 4) or not _are_shares(boxes, slack=0.5):
        raise source.unknown(_UNKNOWN)
    config, width = notes.beside(source.path, "config.json"), logits.shape[1]
    model_type, configured = str(config.get("model_type")), _configured_names(source)
    names = names or configured
    like, layout = _MODEL_TYPES.get(model_type, (None, None))
    if config.get("use_focal_loss") is False:
        raise source.unknown("it was trained without focal loss, and its scores are ambiguous")
    # Most queries see nothing. With a class for that they say so; without, all logits are low.
    has_no_object = (
        width > 1 and np.mean((logits.argmax(1) == width - 1) & (logits[:, -1] > 0)) > 0.5
    )
    if layout is None:
        count = len(configured or names)
        if count == width - 1 > 0 or (has_no_object and not configured and hint != "rt-detr"):
            layout = "softmax"
        elif count == width or hint == "rt-detr":
            layout = "sigmoid"
        else:
            raise source.unknown(
                "its scores may be a softmax or sigmoids;"
                " put its config.json beside it, or give --names"
            )
    like = {"detr": notes.DETR, "rt-detr": notes.RT_DETR}.get(hint or "", like)
    processor = notes.beside(source.path, "preprocessor_config.json")
    if like is None and layout == "sigmoid" and not {"do_normalize", "size"} <= processor.keys():
        raise source.unknown(
            "its preprocessing is not known; put its preprocessor_config.json beside it,"
            " or add --family detr or --family rt-detr"
        )
    if like is None and not processor:
        log.warning("%s has a class for no object, so DETR's preprocessing is used.", source.path)
    # Its processors use torchvision wherever that is installed, which timm's backbones need.
    like = replace(like or notes.DETR, filter="torchvision")
    preprocessing = notes.with_processor(like, source.path)
    classes = _classes(source, names, width - (layout == "softmax"))
    name = f"transformers {config.get('model_type', 'DETR')}, {layout}"
    return Family(name, layout, found, classes, preprocessing)


def _configured_names(source: Source) -> tuple[str, ...]:
    table = notes.beside(source.path, "config.json").get("id2label")
    return (
        notes.names_in(table, f"id2label in the config.json beside {source.path}") if table else ()
    )


def _classes(
    source: Source, names: tuple[str, ...], count: int, seen: NDArray[Any] | None = None
) -> tuple[str, ...]:
    """`count` is 0 if the graph does not show it. `seen` are class numbers that it gave."""
    if not names and not count:
        raise InputError(f"{source.path} neither names nor counts its classes; give --names")
    if not names:
        log.warning("%s has no class names, so they are numbers; --names gives them.", source.path)
        return tuple(map(str, range(count)))
    least = 0 if seen is None else int(seen.max(initial=-1)) + 1
    if len(names) < least or count not in (0, len(names)):
        has = f"at least {least}" if least > count else count
        raise InputError(f"{source.path} has {has} classes, not {len(names)}; give each to --names")
    return names


def _has_extras(source: Source, name: str) -> bool:
    """Whether something follows the scores in an output, as an oriented box's angle does."""
    nodes = _makers(source, name)
    scores = {node.output[0] for node in nodes if node.op_type == "Sigmoid"}
    return any(n.op_type == "Concat" and scores.intersection(n.input[:-1]) for n in nodes[-1:])


def _makers(source: Source, name: str) -> list[onnx.NodeProto]:
    nodes = upstream(source.model.graph.node, [name])
    return [node for node in nodes if node.op_type not in ("Cast", "Identity")]


def _are_shares(values: NDArray[Any], slack: float = 1e-4) -> bool:
    return bool(((values >= -slack) & (values <= 1 + slack)).all())


def _are_classes(values: NDArray[Any]) -> bool:
    return bool(((values >= 0) & (values == np.rint(values))).all())
