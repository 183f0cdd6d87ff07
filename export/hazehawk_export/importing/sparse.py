"""A YOLO graph for the CPU that works out boxes only where a score passes.

A fifth of YOLO11n's arithmetic is in the convolutions that place boxes, and a frame keeps a few
boxes in a hundred. Here those convolutions become products with the patches that matter. Rows in
which a logit reaches the second input, `min_logit`, are unchanged; other rows' boxes mean nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from hazehawk_export.importing.builder import Builder
from hazehawk_export.importing.source import OUTPUT, upstream

MIN_LOGIT = "min_logit"
_ROWS_STEP = 16


@dataclass(frozen=True, slots=True)
class _Layer:
    weights: Any  # (out, in, side, side)
    bias: Any
    silu: bool


def sparse(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None unless, level by level, a branch for boxes and one for logits leave the same map."""
    graph = Builder(model, "sparse")
    turn = graph.maker(OUTPUT, "Transpose")
    join = graph.maker(turn.input[0] if turn else OUTPUT, "Concat")
    if join is None:
        return None
    scoring = upstream(graph.nodes, join.input[-1:])
    shared = {name for node in scoring for name in node.output}
    own = [n for n in upstream(graph.nodes, join.input[:-1]) if n.output[0] not in shared]
    ends = [_flattened_maps(graph, nodes) for nodes in (own, _after_layers(scoring))]
    if not ends[0] or len(ends[0]) != len(ends[1]):
        return None
    for boxes, logits in zip(*ends, strict=True):
        features, layers = _branch(graph, boxes.input[0], shared)
        if not layers:
            return None
        best = graph("ReduceMax", logits.input[0], [1])
        passed = graph("Cast", graph("GreaterOrEqual", best, MIN_LOGIT), to=TensorProto.FLOAT)
        boxes.input[0] = _where_passed(graph, features, layers, passed)
    floor = helper.make_tensor_value_info(MIN_LOGIT, TensorProto.FLOAT, [1])
    return graph.model([*model.graph.input, floor], model.graph.output[0])


def _after_layers(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Those from which no convolution follows."""
    inner = upstream(nodes, [node.output[0] for node in nodes if node.op_type == "Conv"])
    made = {node.output[0] for node in inner}
    return [node for node in nodes if node.output[0] not in made]


def _flattened_maps(graph: Builder, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The Reshapes of convolutions' outputs that one of these nodes joins, in its order."""
    for node in nodes:
        parts = [graph.maker(name, "Reshape") for name in node.input]
        found = [part for part in parts if part and graph.maker(part.input[0], "Conv")]
        if node.op_type == "Concat" and len(found) == len(parts):
            return found
    return []


def _branch(graph: Builder, name: str, shared: set[str]) -> tuple[str, list[_Layer]]:
    """The plain convolutions that lead to a tensor and that scores do not need, and their input."""
    layers: list[_Layer] = []
    while name not in shared:
        product, before = graph.maker(name, "Mul"), name
        if product:
            gate = graph.maker(product.input[1], "Sigmoid")
            before = product.input[0] if gate and gate.input[0] == product.input[0] else ""
        node = graph.maker(before, "Conv")
        if node is None or len(node.input) < 3 or not set(node.input[1:]) <= graph.constants.keys():
            break
        weights, bias = map(graph.value, node.input[1:])
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        side, steps = weights.shape[-1], {*given.get("strides", []), *given.get("dilations", [])}
        is_plain = weights.shape[2:] == (side, side) and steps | {given.get("group", 1)} == {1}
        if not (is_plain and side % 2 and given.get("pads", [0] * 4) == [side // 2] * 4):
            break
        layers.insert(0, _Layer(weights, bias, silu=bool(product)))
        name = node.input[0]
    return name, layers


def _where_passed(graph: Builder, features: str, layers: list[_Layer], passed: str) -> str:
    """The layers' output wherever `passed`, of (1, 1, rows, columns), is 1, and zero elsewhere.

    Values are kept in a table with a row per wanted cell, after a row of zeros. A map of row
    numbers goes with it, so that padding the map with zeros pads the values.
    """
    wanted = [passed]
    for layer in layers[:0:-1]:
        side = layer.weights.shape[-1]
        pool = {"kernel_shape": [side] * 2, "pads": [side // 2] * 4}
        wanted.insert(0, graph("MaxPool", wanted[0], **pool) if side > 1 else wanted[0])

    channels = layers[0].weights.shape[1]
    table = graph("Reshape", graph("Transpose", features, perm=[0, 2, 3, 1]), [-1, channels])
    numbers = _numbered(graph, graph("Add", graph("Mul", passed, 0.0), 1.0))
    for layer, mask in zip(layers, wanted, strict=True):
        count, channels, side, _ = layer.weights.shape
        rows = _around(graph, numbers, _cells(graph, mask), side)
        patches = graph("Flatten", graph("Gather", _after_zeros(graph, table, channels), rows))
        matrix = layer.weights.transpose(2, 3, 1, 0).reshape(-1, count)
        table = graph("Add", graph("MatMul", patches, matrix), layer.bias)
        table = graph("Mul", table, graph("Sigmoid", table)) if layer.silu else table
        numbers = _numbered(graph, mask)
    rows = graph("Cast", graph("Squeeze", numbers, [1]), to=TensorProto.INT64)
    return graph(
        "Transpose", graph("Gather", _after_zeros(graph, table, count), rows), perm=[0, 3, 1, 2]
    )


def _cells(graph: Builder, mask: str) -> str:
    """Those in which the mask is 1, and spare ones: a library compiles anew for each length."""
    cells = graph("Reshape", graph("NonZero", graph("Reshape", mask, [-1])), [-1])
    spare = graph("Sub", _ROWS_STEP, graph("Mod", graph("Shape", cells), _ROWS_STEP))
    return graph("Pad", cells, graph("Concat", [0], spare, axis=0))


def _around(graph: Builder, numbers: str, cells: str, side: int) -> str:
    """For each of these cells, counted row by row, the numbers under a kernel there."""
    reach = side // 2
    padded = graph("Reshape", graph("Pad", numbers, [0, 0, reach, reach] * 2), [-1])
    columns = graph("Shape", numbers, start=3)
    corners = graph("Add", cells, graph("Mul", graph("Div", cells, columns), 2 * reach))
    down, across = np.divmod(np.arange(side * side), side)
    steps = graph("Add", graph("Mul", graph("Add", columns, 2 * reach), down), across)
    places = graph("Add", graph("Unsqueeze", corners, [1]), steps)
    return graph("Cast", graph("Gather", padded, places), to=TensorProto.INT64)


def _numbered(graph: Builder, mask: str) -> str:
    """1, 2, 3 and so on where the mask is 1. FP32 counts exactly, to 16 million."""
    counts = graph("CumSum", graph("Reshape", mask, [-1]), 0)
    return graph("Mul", graph("Reshape", counts, graph("Shape", mask)), mask)


def _after_zeros(graph: Builder, table: str, channels: int) -> str:
    return graph("Concat", np.zeros((1, channels)), table, axis=0)
