"""From one ONNX graph to one plan: the same strongly typed build for TensorRT and TensorRT-RTX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hazehawk.backends.onnxruntime import open_session
from hazehawk.backends.tensorrt import load_library, logger
from hazehawk.engines import Platform
from hazehawk.errors import SetupError
from hazehawk.files import write_atomic
from hazehawk.picture import Size
from hazehawk_engines.flow import outputs_boxes, varying
from hazehawk_engines.half import copied, with_nodes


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
    if outputs_boxes(model):
        model = _with_shapes_folded(model)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _with_shapes_folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Whatever follows from the input's size alone, such as anchors, as constants."""
    graph = model.graph
    weights = [node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"]
    changing = varying(graph, weights)
    nodes = [node for node in graph.node if not changing.isdisjoint(node.output)]
    made = {name for node in graph.node for name in node.output if name} - changing
    names = sorted(made.intersection(name for node in nodes for name in node.input))
    if not names:
        return model
    probe = copied(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    image = graph.input[0].type.tensor_type
    blank = np.zeros(
        [d.dim_value for d in image.shape.dim], helper.tensor_dtype_to_np_dtype(image.elem_type)
    )
    session = open_session(probe.SerializeToString())
    values = session.run(names, {graph.input[0].name: blank})
    graph.initializer.extend(map(numpy_helper.from_array, values, names))
    return with_nodes(model, nodes)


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
