"""INT8 graphs: Q/DQ pairs around the convolutions, from calibrated ranges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hazehawk_engines.flow import SHAPE_READERS, layers, outputs_boxes
from hazehawk_engines.half import copied, to_half, with_nodes

Ranges = Mapping[str, tuple[float, float]]

# Without VNNI, x86 sums two byte products in 16 bits. 2 * 255 * 64 fits; 2 * 255 * 127 saturates.
CPU_WEIGHT_LIMIT = 63
# Every byte still rounds to itself. At a scale of exactly 1, OpenVINO runs the layer in FP32.
_PIXEL_RANGE = (0.0, 255.25)
_MIN_CHANNELS = 16  # narrower inputs are padded for tensor cores and gain nothing


def activations(model: onnx.ModelProto) -> list[str]:
    """The tensors whose ranges quantisation may need."""
    if outputs_boxes(model):
        return list(dict.fromkeys(node.input[0] for node in _wide_convolutions(model.graph)))
    constants = {tensor.name for tensor in model.graph.initializer}
    readers = (n for n in model.graph.node if n.op_type in ("Conv", "Add", "Resize"))
    return list(dict.fromkeys(x for n in readers for x in n.input if x and x not in constants))


def quantise_for_cpu(model: onnx.ModelProto, ranges: Ranges) -> onnx.ModelProto:
    """Unsigned activations, 7-bit weights and a byte input: exact on every CPU."""
    if outputs_boxes(model):
        return _quantise_wide_convolutions(_Rewrite(model, ranges, "cpu"))
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    rewrite = _Rewrite(model, {**ranges, first.input[0]: _PIXEL_RANGE}, "cpu")
    (image,) = rewrite.model.graph.input
    image.type.tensor_type.elem_type = TensorProto.UINT8
    rewrite.nodes.append(helper.make_node("Cast", [image.name], ["pixels"], to=TensorProto.FLOAT))
    for node in rewrite.model.graph.node:
        node.input[:] = ["pixels" if name == image.name else name for name in node.input]
        if node.op_type == "Conv":
            rewrite.convolution(node)
        elif node.op_type in ("Add", "Resize"):
            node.input[:] = [rewrite.activation(x)[0] if x in ranges else x for x in node.input]
        rewrite.nodes.append(node)
    return with_nodes(rewrite.model, rewrite.nodes)


def quantise_for_gpu(model: onnx.ModelProto, ranges: Ranges) -> onnx.ModelProto:
    """Symmetric INT8 convolutions in an FP16 graph, as TensorRT needs them.

    Convolutions with few input channels, and those that make an output, stay FP16.
    """
    rewrite = _Rewrite(to_half(model), ranges, "gpu")
    return _quantise_wide_convolutions(rewrite)


def _quantise_wide_convolutions(rewrite: _Rewrite) -> onnx.ModelProto:
    graph = rewrite.model.graph
    chosen = {node.output[0] for node in _wide_convolutions(graph)}
    for node in graph.node:
        if node.output[0] in chosen:
            rewrite.convolution(node)
        elif node.op_type == "Add" and not rewrite.on_cpu:
            # A residual in INT8 lets the sum fuse into its convolution.
            node.input[:] = [rewrite.quantised.get(x, (x,))[0] for x in node.input]
        rewrite.nodes.append(node)
    return with_nodes(rewrite.model, rewrite.nodes)


def _wide_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Not those that read pixels or one channel at a time, nor the last, which predict."""
    shapes, heavy = {tensor.name: tensor.dims for tensor in graph.initializer}, layers(graph)
    feeds_convolution: set[str] = set()
    chosen = []
    for node in reversed(graph.node):
        is_convolution = node.op_type == "Conv" and node.output[0] in heavy
        feeds = feeds_convolution.intersection(node.output) and node.op_type not in SHAPE_READERS
        if is_convolution or feeds:
            feeds_convolution.update(node.input)
        if is_convolution and feeds and all(name in shapes for name in node.input[1:]):
            shape = shapes[node.input[1]]
            chosen += [node] * (len(shape) == 4 and shape[1] >= _MIN_CHANNELS)
    return chosen[::-1]


def _round_kernels(weights: Any) -> Any:
    """Round so that errors cancel among inputs that are alike.

    Those are the pixels under one kernel or, for a 1x1 kernel, its channels, all positive.
    """
    exact = weights.reshape(
        len(weights), -1, weights[0, 0].size if weights[0, 0].size > 1 else weights[0].size
    )
    steps = np.rint(exact)
    debt = np.rint((exact - steps).sum(axis=2, keepdims=True))
    nearest_first = np.argsort(np.argsort((steps - exact) * np.sign(debt), axis=2), axis=2)
    return (steps + np.sign(debt) * (nearest_first < np.abs(debt))).reshape(weights.shape)


class _Rewrite:
    def __init__(
        self, model: onnx.ModelProto, ranges: Ranges, target: Literal["cpu", "gpu"]
    ) -> None:
        self.model, self._ranges, self.on_cpu = copied(model), ranges, target == "cpu"
        self._asymmetric = self.on_cpu and outputs_boxes(model)
        self._real: Any = np.float32 if self.on_cpu else np.float16
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        self.quantised: dict[str, tuple[str, float]] = {}

    def activation(self, name: str) -> tuple[str, float]:
        """The tensor after a Q/DQ pair, and the pair's scale."""
        if name not in self.quantised:
            low, high = self._ranges[name.removesuffix(".fp16")]
            peak = max(-low, high, 1e-2)
            unsigned = self.on_cpu and low >= 0
            scale = peak / (255 if unsigned else 127)
            zero = np.uint8(0 if unsigned else 128) if self.on_cpu else np.int8(0)
            if self._asymmetric:  # SiLU's small negative tail would cost half of the levels
                scale = max(max(high, 0) - low, 1e-2) / 255
                zero = np.uint8(round(-low / scale))
            terms = [
                self._constant(f"{name}.scale", self._real(scale)),
                self._constant(f"{name}.zero", zero),
            ]
            self.nodes.append(helper.make_node("QuantizeLinear", [name, *terms], [f"{name}.q"]))
            self.nodes.append(
                helper.make_node("DequantizeLinear", [f"{name}.q", *terms], [f"{name}.dq"])
            )
            self.quantised[name] = f"{name}.dq", scale
        return self.quantised[name]

    def convolution(self, node: onnx.NodeProto) -> None:
        node.input[0], input_scale = self.activation(node.input[0])
        weights = numpy_helper.to_array(self.weights[node.input[1]]).astype(np.float32)
        peaks = np.abs(weights).max(axis=(1, 2, 3))
        # A dead channel's tiny scale would overflow its bias, or vanish in FP16.
        limit = CPU_WEIGHT_LIMIT if self.on_cpu else 127
        scales = np.maximum(peaks, 1e-3 * peaks.max() or 1e-3) / limit
        scales = scales if self.on_cpu else np.maximum(scales, 2**-14).astype(np.float16)
        steps = (
            _round_kernels(weights / scales[:, None, None, None])
            .clip(-limit, limit)
            .astype(np.int8)
        )
        node.input[1] = self._dequantised(f"{node.output[0]}.weights", steps, scales)
        if self.on_cpu and len(node.input) > 2:
            scales = scales * np.float32(input_scale)
            bias = np.rint(numpy_helper.to_array(self.weights[node.input[2]]) / scales)
            steps = bias.clip(-(2**30), 2**30).astype(np.int32)
            node.input[2] = self._dequantised(f"{node.output[0]}.bias", steps, scales)

    def _dequantised(self, name: str, steps: Any, scales: Any) -> str:
        terms = {"steps": steps, "scale": scales, "zero": np.zeros(len(scales), steps.dtype)}
        inputs = [self._constant(f"{name}.{part}", value) for part, value in terms.items()]
        self.nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=0))
        return name

    def _constant(self, name: str, value: Any) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name
