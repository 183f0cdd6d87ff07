"""An ONNX graph as a list of PyTorch calls, on any device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional as F

from hazehawk.errors import InputError

_TYPES = {TensorProto.FLOAT: torch.float32, TensorProto.FLOAT16: torch.float16}
_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div,
    "Relu": torch.relu, "Exp": torch.exp, "Log": torch.log, "Sigmoid": torch.sigmoid,
}  # fmt: skip
_TENSOR_CORE_CHANNELS = 8


class TorchGraph:
    """Convolutions run channels-last and, on a GPU, fused with the sum and ReLU that follow."""

    def __init__(self, content: bytes, device: torch.device) -> None:
        graph = onnx.load_from_string(content).graph
        self._input, self._output = graph.input[0].name, graph.output[0].name
        self._arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._constants = {name: torch.tensor(a, device=device) for name, a in self._arrays.items()}
        self._steps: list[tuple[Callable[..., Tensor], list[str], str]] = []
        nodes = list(graph.node)
        reads = Counter([self._output, *(name for node in nodes for name in node.input)])

        def follows(at: int, op_type: str) -> bool:
            """Whether the next node is of this type and the only reader of node `at`."""
            made = nodes[at].output[0]
            after = nodes[at + 1] if at + 1 < len(nodes) else None
            return bool(
                after and after.op_type == op_type and made in after.input and reads[made] == 1
            )

        at = 0
        while at < len(nodes):
            node = nodes[at]
            if node.op_type == "Conv":
                fused = (
                    1
                    if follows(at, "Relu")
                    else 2 * (follows(at, "Add") and follows(at + 1, "Relu"))
                )
                skip = [x for x in nodes[at + 1].input if x != node.output[0]] if fused == 2 else []
                call, inputs = self._convolution(node, relu=bool(fused)), [node.input[0], *skip]
                at += fused
            else:
                call, inputs = self._operator(node)
            if all(name in self._constants for name in inputs):
                self._constants[nodes[at].output[0]] = call(*(self._constants[x] for x in inputs))
            else:
                self._steps.append((call, inputs, nodes[at].output[0]))
            at += 1

    def __call__(self, image: Tensor) -> Tensor:
        values = self._constants | {self._input: image}
        for call, inputs, output in self._steps:
            values[output] = call(*(values[name] for name in inputs))
        return values[self._output]

    def _convolution(self, node: onnx.NodeProto, *, relu: bool) -> Callable[..., Tensor]:
        given = _attributes(node)
        weight = self._constants[node.input[1]]
        bias = self._constants[node.input[2]] if len(node.input) > 2 else None
        pads, groups = given.get("pads", [0] * 4), given.get("group", 1)
        if pads[:2] != pads[2:]:
            raise _unsupported(node, "uneven padding")
        geometry = given.get("strides", [1, 1]), pads[:2], given.get("dilations", [1, 1]), groups
        spare = -weight.shape[1] % _TENSOR_CORE_CHANNELS if weight.is_cuda and groups == 1 else 0
        weight = F.pad(weight, (0, 0, 0, 0, 0, spare)).contiguous(memory_format=torch.channels_last)

        def call(image: Tensor, skip: Tensor | None = None) -> Tensor:
            if spare:
                image = F.pad(image.permute(0, 2, 3, 1), (0, spare)).permute(0, 3, 1, 2)
            if relu and image.is_cuda and skip is None:
                return torch.cudnn_convolution_relu(image, weight, bias, *geometry)
            if relu and image.is_cuda and skip is not None and skip.shape[2:] == image.shape[2:]:
                return torch.cudnn_convolution_add_relu(image, weight, skip, 1.0, bias, *geometry)
            result = F.conv2d(image, weight, bias, *geometry)
            result = result if skip is None else result + skip
            return result.relu_() if relu else result

        return call

    def _operator(self, node: onnx.NodeProto) -> tuple[Callable[..., Tensor], list[str]]:
        """The call, and the inputs that it takes as tensors; the rest are read now."""
        given, first = _attributes(node), [node.input[0]]
        fixed: list[Any] = [
            self._arrays[x].tolist() if x in self._arrays else None for x in node.input[1:]
        ]
        fixed += [None] * 4
        match node.op_type:
            case name if name in _PLAIN:
                return _PLAIN[name], list(node.input)
            case "Concat":
                return lambda *parts: torch.cat(parts, given["axis"]), list(node.input)
            case "Transpose":
                return partial(torch.permute, dims=given["perm"]), first
            case "Cast" if given["to"] in _TYPES:
                return lambda x: x.to(_TYPES[given["to"]]), first
            case "Clip":
                return lambda x: x.clamp(fixed[0], fixed[1]), first
            case "ReduceMean":
                return lambda x: x.mean(fixed[0], bool(given.get("keepdims", 1))), first
            case "MaxPool" if (pads := given.get("pads", [0] * 4))[:2] == pads[2:]:
                window = given["kernel_shape"], given.get("strides", [1, 1]), pads[:2]
                return lambda x: F.max_pool2d(x, *window), first
            case "AveragePool" if not any(given.get("pads", [])):
                cell = given["kernel_shape"], given.get("strides", [1, 1])
                return lambda x: F.avg_pool2d(x, *cell), first
            case "Slice" if fixed[2]:
                index = [slice(None)] * 4
                for start, end, axis, step in zip(*fixed[:3], fixed[3] or [1] * 4, strict=False):
                    index[axis] = slice(start, end, step)
                return lambda x: x[tuple(index)], first
            case "Resize" if fixed[1] and given.get("mode", b"nearest") == b"nearest":
                return partial(F.interpolate, scale_factor=tuple(fixed[1][2:])), first
        raise _unsupported(node, "this form")


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def _unsupported(node: onnx.NodeProto, what: str) -> InputError:
    return InputError(
        f"the torch backend cannot run {node.op_type} in {what}; choose another --backend"
    )
