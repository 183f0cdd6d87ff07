"""What flows where in an ONNX graph. Nodes are in topological order, as ONNX requires."""

from __future__ import annotations

import math
from collections.abc import Collection

import onnx

SHAPE_READERS = frozenset({"Shape", "Size"})
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"})
_MIN_WEIGHTS = 64  # fewer are a formula, such as the mean of a box side's distribution


def outputs_boxes(model: onnx.ModelProto) -> bool:
    """Whether it is a `boxes` detector. All other stages output a map."""
    return len(model.graph.output[0].type.tensor_type.shape.dim) == 3


def varying(graph: onnx.GraphProto, sources: Collection[str] = ()) -> set[str]:
    """The tensors that depend on the pixels, or on `sources`, and not only on their shapes."""
    found = {graph.input[0].name, *sources}
    for node in graph.node:
        if node.op_type not in SHAPE_READERS and not found.isdisjoint(node.input):
            found.update(filter(None, node.output))
    return found


def layers(graph: onnx.GraphProto) -> set[str]:
    """The outputs of the convolutions and matrix products that do the network's work."""
    few = {t.name for t in graph.initializer if math.prod(t.dims) < _MIN_WEIGHTS}
    return {
        node.output[0]
        for node in graph.node
        if node.op_type in _PRODUCTS and few.isdisjoint(node.input[:2])
    }
