"""Putting a family's graph between the input and the output of the `boxes` contract."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hazehawk.picture import Size
from hazehawk_export.importing.builder import Builder
from hazehawk_export.importing.families import YOLO_IOU, Family
from hazehawk_export.importing.source import (
    INPUT,
    MASK,
    OUTPUT,
    SIZES,
    Source,
    dimensions,
    element_type,
    upstream,
)

_NEVER = -100.0  # a logit below any threshold
_SHARES = (1e-12, 1 - 1e-7)  # the log-odds of these are finite in FP32
_LUMA_BGR = (0.114, 0.587, 0.299)
_SQUARE = 1024  # given as orig_target_sizes


@dataclass(frozen=True, slots=True)
class Wrapped:
    model: onnx.ModelProto
    nms_iou: float | None
    best_class: bool


def wrap(
    source: Source, family: Family, fixed_wh: Size | None, *, cut: bool, single: bool
) -> Wrapped:
    """Two short cuts go into the graph itself, so the caller must check their result.

    `cut` takes YOLO's boxes and logits from before its sigmoid and its own choice of boxes.
    `single` rewrites a fixed batch as one image, in place of repeating the image.
    """
    graph = Builder(source.model, "wrapper")
    if single:
        _unbatch(graph, source.batch)
    theirs, graph.nodes = graph.nodes, []
    _feed(graph, source, family, theirs, 1 if single else source.batch)
    graph.nodes += theirs
    nms_iou, best_class = (YOLO_IOU, True) if family.layout == "anchors" else (None, False)
    if cut and (head := _yolo_head(graph, family)):
        boxes, logits, nms_iou = head
        best_class = nms_iou is not None
    else:
        boxes, logits = _rows(graph, family)
    graph.nodes.append(helper.make_node("Concat", [boxes, logits], [OUTPUT], axis=2))

    width, height = fixed_wh or ("width", "height")
    image = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [1, height, width, 3])
    shape = [1, None, 4 + len(family.classes)]
    model = graph.model([image], helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, shape))
    return Wrapped(model, nms_iou, best_class or family.layout == "softmax")


def _first(graph: Builder, name: str) -> str:
    return graph.part(name, 0, 1, axis=0)


def _unbatch(graph: Builder, batch: int) -> None:
    for node in graph.nodes:
        shape = graph.value(node.input[1]) if node.op_type in ("Reshape", "Expand") else None
        if shape is not None and shape.size and shape[0] > 0 and shape[0] % batch == 0:
            node.input[1] = graph.constant([shape[0] // batch, *shape[1:]])


def _feed(
    graph: Builder, source: Source, family: Family, theirs: list[onnx.NodeProto], batch: int
) -> None:
    """Make each of the source's inputs from the image."""
    mean, std = np.array(family.preprocessing.mean), np.array(family.preprocessing.std)
    is_grey = source.is_grey
    colours = np.array([_LUMA_BGR]) / std[0] if is_grey else np.eye(3)[::-1] / std[:, None]
    planes = graph("Transpose", INPUT, perm=[0, 3, 1, 2])
    if mean.any():
        planes = graph("Sub", planes, 255 * mean[::-1].reshape(1, 3, 1, 1))
    if batch > 1:
        planes = graph("Concat", *[planes] * batch, axis=0)
    for node in theirs:  # in the first weights, order and scale of the colours cost nothing
        is_plain = node.op_type == "Conv" and all(
            a.i == 1 for a in node.attribute if a.name == "group"
        )
        if is_plain and node.input[0] == source.image.name and node.input[1] in graph.constants:
            weights = np.einsum("oihw,ic->ochw", graph.value(node.input[1]), colours / 255)
            node.input[:2] = planes, graph.constant(weights)
        elif node.op_type == "Shape" and node.input[0] == source.image.name and not is_grey:
            node.input[0] = planes

    made = {source.image.name: graph("Conv", planes, colours[..., None, None] / 255)}
    for value in source.model.graph.input:
        if value.name == MASK:
            sides = dimensions(value)[1:]
            free = graph("Shape", INPUT, start=1, end=3)
            shape = graph("Concat", [batch], sides if all(sides) else free, axis=0)
            one = numpy_helper.from_array(np.ones(1, element_type(value)))
            made[MASK] = graph("ConstantOfShape", shape, value=one)
        elif value.name == SIZES:  # a square, so the order of its sides does not matter
            sizes = np.full((batch, 2), _SQUARE)
            made[SIZES] = graph("Cast", sizes, to=value.type.tensor_type.elem_type)
    graph.nodes += [helper.make_node("Identity", [ours], [name]) for name, ours in made.items()]


def _rows(graph: Builder, family: Family) -> tuple[str, str]:
    """Corners in pixels and logits, each with a row per box, from the source's own outputs."""
    count, layout = len(family.classes), family.layout
    first, *rest = (_first(graph, name) for name in family.outputs)
    if layout == "anchors":
        first = graph("Transpose", first, perm=[0, 2, 1])
    boxes = first if rest else graph.part(first, 0, 4)
    if layout == "columns":
        boxes = graph("Div", graph("Cast", boxes, to=TensorProto.FLOAT), float(_SQUARE))
    elif layout != "picks":
        boxes = _corners(graph, boxes, axis=2)
    if layout not in ("anchors", "picks"):
        sides = graph("Gather", graph("Shape", INPUT), [2, 1, 2, 1])
        boxes = graph("Mul", boxes, graph("Cast", sides, to=TensorProto.FLOAT))

    if layout == "sigmoid":
        return boxes, rest[0]
    if layout == "softmax":
        return boxes, _log_odds(graph, graph.part(graph("Softmax", rest[0], axis=2), 0, count))
    if layout in ("anchors", "queries"):
        return boxes, _log_odds(graph, graph.part(first, 4, 4 + count))
    if layout == "columns":
        scores, labels = (graph("Unsqueeze", name, [2]) for name in rest)
    else:
        scores, labels = graph.part(first, 4, 5), graph.part(first, 5, 6)
    chosen = graph("Equal", graph("Cast", labels, to=TensorProto.INT64), np.arange(count))
    return boxes, graph("Where", chosen, _log_odds(graph, scores), _NEVER)


def _yolo_head(graph: Builder, family: Family) -> tuple[str, str, float | None] | None:
    """Boxes, logits and the IoU for NMS, if the graph ends as Ultralytics' do."""
    if family.layout not in ("anchors", "picks"):
        return None
    nodes = upstream(graph.nodes, family.outputs)
    joins = (n for n in reversed(nodes) if n.op_type == "Concat" and len(n.input) == 2)
    join = next((n for n in joins if graph.maker(n.input[1], "Sigmoid")), None)
    sigmoid = join and graph.maker(join.input[1], "Sigmoid")
    if not (join and sigmoid):
        return None
    boxes, logits = _first(graph, join.input[0]), _first(graph, sigmoid.input[0])
    iou: float | None = None
    if family.layout == "anchors":
        boxes, iou = _corners(graph, boxes, axis=1), YOLO_IOU
    elif not _makes_corners(graph, join.input[0]):
        return None
    elif nms := next((n for n in nodes if n.op_type == "NonMaxSuppression"), None):
        by_class = any(n.op_type == "ArgMax" for n in upstream(nodes, nms.input[:1]))
        threshold = graph.value(nms.input[3]) if len(nms.input) > 3 else None
        if threshold is None or not (by_class or len(family.classes) == 1):
            return None
        iou = round(threshold.item(), 6)
    return (
        graph("Transpose", boxes, perm=[0, 2, 1]),
        graph("Transpose", logits, perm=[0, 2, 1]),
        iou,
    )


def _makes_corners(graph: Builder, boxes: str) -> bool:
    """Whether they are (anchor - distances, anchor + distances) * stride."""
    scale = graph.maker(boxes, "Mul")
    join = scale and graph.maker(scale.input[0], "Concat")
    return bool(join and graph.maker(join.input[0], "Sub") and graph.maker(join.input[-1], "Add"))


def _corners(graph: Builder, boxes: str, axis: int) -> str:
    centres, halves = (
        graph.part(boxes, 0, 2, axis),
        graph("Mul", graph.part(boxes, 2, 4, axis), 0.5),
    )
    return graph("Concat", graph("Sub", centres, halves), graph("Add", centres, halves), axis=axis)


def _log_odds(graph: Builder, shares: str) -> str:
    shares = graph("Clip", shares, *_SHARES)
    return graph("Log", graph("Div", shares, graph("Sub", 1.0, shares)))
