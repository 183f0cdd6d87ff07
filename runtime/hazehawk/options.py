"""A pipeline's options, checked once for the command line and the Python API alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hazehawk.checks import check_choice, check_range
from hazehawk.errors import InputError

SIZE_RANGE = (32, 4096)
MAX_DET_RANGE = (1, 4096)
CPU_BACKENDS = ("openvino", "onnxruntime")
TENSORRT_BACKENDS = ("tensorrt", "tensorrt-rtx")
CHOICES = {
    "enhance": ("auto", "on", "off"),
    "backend": ("auto", *CPU_BACKENDS, *TENSORRT_BACKENDS, "onnxruntime-cuda", "torch"),
    "precision": ("auto", "fp32", "fp16", "int8"),
    "mode": ("latency", "throughput"),
}


@dataclass(frozen=True, slots=True)
class Options:
    model: str | os.PathLike[str] = "flight"
    size: int | None = None  # by default the model's own: 640, but for an imported one
    enhance: Literal["auto", "on", "off"] = "auto"
    dehaze: str | os.PathLike[str] | None = None  # a bundle or "off"; by default the model's own
    illumination: str | os.PathLike[str] | None = None
    conf: float = 0.5
    classes: Sequence[str] | str | None = None
    max_det: int = 500
    backend: str = "auto"
    precision: Literal["auto", "fp32", "fp16", "int8"] = "auto"
    mode: Literal["latency", "throughput"] = "throughput"
    engines: str | os.PathLike[str] | None = None  # the folder of TensorRT engines
    tile: bool = False
    track: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if self.size is not None:
            check_range("size", self.size, *SIZE_RANGE, whole=True)
        check_range("max_det", self.max_det, *MAX_DET_RANGE, whole=True)
        check_range("conf", self.conf, 0, 1)
        for name in ("tile", "track"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {value!r}")

    @property
    def class_names(self) -> tuple[str, ...]:
        given = self.classes.split(",") if isinstance(self.classes, str) else self.classes
        return tuple(filter(None, (str(name).strip() for name in given or ())))

    def wanted(self, known: tuple[str, ...]) -> tuple[str, ...]:
        """The classes to report, out of a model's and as it spells them."""
        if self.classes is None:
            return known
        names = self.class_names
        if not names:
            raise InputError(f"classes names no class; the model has {', '.join(known)}")
        spelt = {name.casefold(): name for name in known}
        for name in names:
            if name.casefold() not in spelt:
                raise InputError(f"the model has no class {name!r}; it has {', '.join(known)}")
        return tuple(name if name in known else spelt[name.casefold()] for name in names)

    def asks_for(self, name: str) -> bool:
        return name in map(str.casefold, self.class_names)
