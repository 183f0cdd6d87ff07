"""From one ONNX graph to one plan: the same strongly typed build for TensorRT and TensorRT-RTX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from hazehawk.backends.tensorrt import load_library, logger
from hazehawk.engines import Platform
from hazehawk.errors import SetupError
from hazehawk.files import write_atomic
from hazehawk.picture import Size
from hazehawk_engines.half import copied


@dataclass(frozen=True, slots=True)
class Compiled:
    plan: bytes
    log: list[str]


def with_input_size(model: onnx.ModelProto, size_wh: Size) -> onnx.ModelProto:
    model = copied(model)
    _, height, width, _ = model.graph.input[0].type.tensor_type.shape.dim
    width.dim_value, height.dim_value = size_wh
    for dimension in model.graph.output[0].type.tensor_type.shape.dim:
        dimension.ClearField("dim_param")
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def compile_graph(
    graph: bytes,
    platform: Platform,
    timing_cache: Path,
    report: Callable[[str], None] = lambda _: None,
) -> Compiled:
    """`report` hears the name of each phase of the build."""
    trt = load_library(platform.library)
    messages: list[str] = []
    errors: list[str] = []

    def listen(is_error: bool, message: str) -> None:
        messages.append(message)
        if is_error:
            errors.append(message)

    logger(trt).listeners.append(listen)
    try:
        builder = trt.Builder(logger(trt))
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger(trt))
        if not parser.parse(graph):
            raise SetupError(f"{platform} cannot read the graph: {parser.get_error(0)}")
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.max_aux_streams = 0  # the cascade overlaps frames itself
        config.progress_monitor = _kept_alive = _monitor(trt, report)
        cache = None
        if platform.library == "tensorrt-rtx":  # it times nothing, and so needs no GPU
            config.num_compute_capabilities = 1
            config.set_compute_capability(_capability(trt, platform.gpu), 0)
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured
        else:
            cache = config.create_timing_cache(
                timing_cache.read_bytes() if timing_cache.exists() else b""
            )
            cache = cache or config.create_timing_cache(b"")  # a damaged cache only costs time
            config.set_timing_cache(cache, ignore_mismatch=False)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise SetupError(f"{platform} cannot build the engine: {' '.join(errors[-1:])}")
        if cache:
            write_atomic(timing_cache, bytes(cache.serialize()))
        return Compiled(bytes(plan), messages)
    finally:
        logger(trt).listeners.remove(listen)


def _capability(trt: Any, gpu: str) -> Any:
    capability = getattr(trt.ComputeCapability, gpu.replace("sm_", "SM"), None)
    if capability is None:
        raise SetupError(f"TensorRT-RTX has no target for {gpu}; install tensorrt for this GPU")
    return capability


def _monitor(trt: Any, report: Callable[[str], None]) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            report(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            report(phase_name)
            return True

        def phase_finish(self, phase_name: str) -> None:
            pass

    return Monitor()
