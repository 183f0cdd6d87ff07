"""Checkpoints: FP16 safetensors that describe their own model."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hazehawk.errors import InputError
from hazehawk.files import write_atomic
from hazehawk_train.models import PRESETS, preset
from hazehawk_train.settings import restored

VERSION = 1
MODEL_FILE = "model.safetensors"  # in a training run's folder
SHIPPED = Path(__file__).parent / "checkpoints"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str  # of its preset
    model: nn.Module
    origin: str
    licence: str
    greyscale: bool = False  # whether its last training images were

    def save(self, path: Path) -> None:
        config: Any = self.model.config
        about = {"model": self.name, "config": asdict(config), "greyscale": self.greyscale}
        tensors = {
            key: value.half() if value.is_floating_point() else value
            for key, value in self.model.state_dict().items()
        }
        write_tensors(path, tensors, about | {"origin": self.origin, "licence": self.licence})


def load_checkpoint(name_or_path: str) -> Checkpoint:
    """A shipped checkpoint by its model's name, a checkpoint file, or a training run's folder."""
    path = (
        SHIPPED / f"{name_or_path}.safetensors" if name_or_path in PRESETS else Path(name_or_path)
    )
    if path.is_dir():
        path /= MODEL_FILE
    if not path.is_file() and name_or_path in PRESETS:
        raise InputError(
            f"{name_or_path} has no weights. Train it with:"
            f" hazehawk train {name_or_path} --data DATASET --out runs/{name_or_path}"
        )
    if not path.is_file():
        raise InputError(f"{path} is neither a checkpoint nor one of {', '.join(PRESETS)}")
    tensors, about = read_tensors(path)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} holds weights that are not finite")
    try:
        kind = preset(about["model"])
        model = kind.network(restored(kind.config, about["config"]))
        model.load_state_dict(tensors)
        grey = bool(about.get("greyscale"))
        return Checkpoint(about["model"], model.eval(), about["origin"], about["licence"], grey)
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{path} does not hold a model's weights; use {MODEL_FILE}") from None


def write_tensors(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    plain = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
    write_atomic(path, save(plain, {"hazehawk": json.dumps({"version": VERSION} | about)}))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})["hazehawk"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is not a hazehawk checkpoint, or is cut short") from None
    if about.get("version") != VERSION:
        raise InputError(f"{path} has format version {about.get('version')}; upgrade hazehawk")
    return tensors, about
