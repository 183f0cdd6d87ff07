"""Choosing the backend and precision, and opening the cascade that goes with them."""

from __future__ import annotations

import importlib.util
from collections.abc import Generator, Iterable
from typing import Protocol

from hazehawk.backends import OpenRunner
from hazehawk.bundle import Precision
from hazehawk.cpu import CpuCascade
from hazehawk.errors import InputError, SetupError
from hazehawk.frames import Frame, Result
from hazehawk.picture import Picture
from hazehawk.plan import Plan
from hazehawk.tone import Correction


class Cascade(Protocol):
    """Dehaze, illumination and detect on one kind of processor. Safe from several threads."""

    def process(self, frame: Frame) -> Result: ...
    def stream(self, frames: Iterable[Frame]) -> Generator[Result | InputError, None, None]: ...
    def correction(self, picture: Picture) -> Correction: ...
    def close(self) -> None: ...


def open_cascade(plan: Plan) -> tuple[Cascade, str, Precision]:
    """The cascade, and the backend and precision that it uses."""
    backend, precision = plan.options.backend, plan.options.precision
    if backend == "auto":
        backend = default_cpu_backend()
    if precision == "auto":
        precision = "int8" if "int8" in plan.detector.graphs else "fp32"
    return CpuCascade(plan, cpu_runner(backend), precision), backend, precision


def default_cpu_backend() -> str:
    return "openvino" if importlib.util.find_spec("openvino") else "onnxruntime"


def cpu_runner(backend: str) -> OpenRunner:
    if not importlib.util.find_spec(backend):
        raise SetupError(f"the {backend} backend is not installed. Run: pip install {backend}")
    if backend == "openvino":
        from hazehawk.backends.openvino import OpenVinoRunner

        return OpenVinoRunner
    from hazehawk.backends.onnxruntime import OnnxRuntimeRunner

    return OnnxRuntimeRunner
