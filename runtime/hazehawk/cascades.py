"""Choosing the backend and precision, and opening the cascade that goes with them."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import logging
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

from hazehawk import machine
from hazehawk.backends import OpenRunner, Runner, torch_runs
from hazehawk.bundle import Precision, Stage
from hazehawk.cpu import CpuCascade
from hazehawk.cuda.cascade import CudaCascade
from hazehawk.cuda.device import Device, GpuBackend
from hazehawk.engines import EngineStore
from hazehawk.errors import InputError, SetupError
from hazehawk.frames import Frame, Result
from hazehawk.options import CPU_BACKENDS, TENSORRT_BACKENDS
from hazehawk.overlap import usable_cores
from hazehawk.people import PeopleCascade
from hazehawk.picture import Picture, Pixels, Size
from hazehawk.plan import Plan
from hazehawk.tiling import TiledCascade
from hazehawk.tone import Correction

if TYPE_CHECKING:
    from hazehawk.cuda.driver import CudaDevice

log = logging.getLogger("hazehawk")


class Cascade(Protocol):
    """Dehaze, illumination and detect on one kind of processor. Safe from several threads."""

    def process(self, frame: Frame) -> Result:
        """One frame, as soon as possible."""

    def stream(
        self, frames: Iterable[Frame], *, owned: bool
    ) -> Generator[Result | InputError, None, None]:
        """Results in order; a still that does not load gives its error instead.

        `owned` promises that no frame's pixels are written again, so they may be read ahead,
        and that any thread may fetch the next frame without waiting on anything but a disk.
        """

    def correction(self, picture: Picture) -> Correction: ...

    def buffer(self, size: int) -> Pixels:
        """Bytes of the memory from which frames go in fastest."""

    def close(self) -> None: ...


def open_cascade(plan: Plan) -> tuple[Cascade, str, Precision]:
    """The cascade, and the backend and precision that it uses."""
    backend, asked = plan.options.backend, plan.options.precision
    backend = _automatic_backend(plan) if backend == "auto" else backend
    if backend in CPU_BACKENDS:
        backend, precision = cpu_choice(plan)
        on_cpu = partial(CpuCascade, open_runner=cpu_runner(backend), precision=precision)
        return _as_planned(plan, on_cpu, backend), backend, precision
    if asked not in _gpu_precisions(backend):
        raise InputError(f"{backend} does not run {asked}; use fp16 or another --backend")
    device = open_gpu()
    restores_on_cpu = backend == "torch" and plan.restores  # it maps too few operators
    if restores_on_cpu:
        log.warning("With the torch backend these enhancers run on the CPU; TensorRT takes them.")
    for_gpu = replace(plan, enhancers=()) if restores_on_cpu else plan
    library, precision = gpu_backend(backend, for_gpu, device)
    on_gpu = partial(CudaCascade, device=device, backend=library)
    gpu = None if restores_on_cpu else (device, library)
    return _as_planned(plan, on_gpu, backend, library.input_sizes, gpu), backend, precision


def _as_planned(
    plan: Plan,
    open_plain: Callable[[Plan], Cascade],
    backend: str,
    shapes: Sequence[Size] = (),
    gpu: tuple[Device, GpuBackend] | None = None,
) -> Cascade:
    if plan.merges:
        rest = partial(_as_planned, open_plain=open_plain, backend=backend, shapes=shapes, gpu=gpu)
        return PeopleCascade(plan, rest)

    def open_inner(plan: Plan) -> Cascade:
        return TiledCascade(plan, open_plain, shapes) if plan.options.tile else open_plain(plan)

    if not plan.restores:
        return open_inner(plan)
    from hazehawk.restoring.cascade import RestoringCascade
    from hazehawk.restoring.gpu import GpuRunner

    on_cpu = cpu_runner(backend if backend in CPU_BACKENDS else default_cpu_backend())

    def open_stage(stage: Stage) -> Runner:
        if gpu:
            return GpuRunner(stage, *gpu)
        graph = stage.graph("fp16" if plan.options.precision == "fp16" else "fp32")
        return on_cpu(graph.read(), stage.enhancer_wh, usable_cores())

    return RestoringCascade(plan, open_inner, on_cpu, open_stage)


def _automatic_backend(plan: Plan) -> str:
    asked = plan.options.precision
    backend = default_backend(asked)
    if backend == "torch" and not torch_runs(plan.detector):
        backend = default_cpu_backend()
    unmasked = machine.has_nvidia_gpu() and "CUDA_VISIBLE_DEVICES" not in os.environ
    if backend in CPU_BACKENDS and asked != "fp32" and (unmasked or find_gpu()):
        log.warning(
            "The GPU is not in use: no installed library runs this model and precision on it."
        )
    return backend


def default_backend(precision: str = "auto") -> str:
    """The best that is installed: a GPU's if there is a GPU and it runs this precision."""
    if find_gpu():
        for backend in (*TENSORRT_BACKENDS, "onnxruntime-cuda", "torch"):
            if precision in _gpu_precisions(backend) and _has_gpu_library(backend):
                return backend
    return default_cpu_backend()


def default_cpu_backend() -> str:
    return "openvino" if importlib.util.find_spec("openvino") else "onnxruntime"


def cpu_choice(plan: Plan) -> tuple[str, Precision]:
    backend, asked = plan.options.backend, plan.options.precision
    backend = backend if backend in CPU_BACKENDS else default_cpu_backend()
    # ONNX Runtime is slower in INT8 unless convolutions' outputs are quantised, as flight's are.
    gains = backend == "openvino" or plan.detector.contract.decoder == "grid"
    best: Precision = "int8" if gains and "int8" in plan.detector.graphs else "fp32"
    return backend, best if asked == "auto" else asked


def open_gpu() -> CudaDevice:
    try:
        from hazehawk.cuda.driver import open_device
    except ModuleNotFoundError:
        raise SetupError(
            "a GPU needs cuda-bindings. In hazehawk's checkout, run: pip install '.[cuda]'"
        ) from None
    return open_device()


def find_gpu() -> CudaDevice | None:
    try:
        return open_gpu()
    except SetupError:
        return None


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def cpu_runner(backend: str) -> OpenRunner:
    if not importlib.util.find_spec(backend):
        raise SetupError(f"the {backend} backend is not installed. Run: pip install {backend}")
    if backend == "openvino":
        from hazehawk.backends.openvino import OpenVinoRunner

        return OpenVinoRunner
    from hazehawk.backends.onnxruntime import OnnxRuntimeRunner

    return OnnxRuntimeRunner


def gpu_backend(backend: str, plan: Plan, device: CudaDevice) -> tuple[GpuBackend, Precision]:
    if backend == "torch":
        from hazehawk.backends.torch import TorchBackend

        return TorchBackend(plan, device), "fp16"
    if backend == "onnxruntime-cuda":
        from hazehawk.backends.onnxruntime_cuda import OnnxRuntimeCudaBackend

        return OnnxRuntimeCudaBackend(), "fp16"
    from hazehawk.backends.tensorrt import TensorRtBackend, platform

    precision = plan.options.precision
    if precision == "auto":  # FP16, unless only INT8 engines were built
        sha256 = plan.detector.graphs["fp32"].sha256
        built = {
            e.precision for e in EngineStore(plan.options.engines).all() if e.graph_sha256 == sha256
        }
        precision = "int8" if built == {"int8"} else "fp16"
    here = platform(backend, device.capability, device.name)
    return TensorRtBackend(plan, device, here, precision), precision


def _gpu_precisions(backend: str) -> tuple[str, ...]:
    return ("auto", "fp16", "int8") if backend in TENSORRT_BACKENDS else ("auto", "fp16")


def _has_gpu_library(backend: str) -> bool:
    if backend == "onnxruntime-cuda":
        return bool(installed_version("onnxruntime-gpu"))
    if not importlib.util.find_spec(backend.replace("-", "_")):
        return False
    if backend == "torch":
        import torch

        return torch.cuda.is_available() and bool(importlib.util.find_spec("onnx"))
    return True
