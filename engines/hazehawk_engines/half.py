"""FP16 forms of an FP32 graph."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hazehawk_engines.flow import SHAPE_READERS, layers, outputs_boxes, varying

# Squares, sums over whole images and exponentials overflow FP16, which ends at 65,504.
_KEPT_FP32 = frozenset({"Exp", "Pow", "ReduceSum", "ReduceL2", "LayerNormalization", "Softmax"})
_OWN_TYPE_INPUTS = {"Resize": (1, 2)}  # these inputs are FP32 whatever the data's type
_POSITION_INPUTS = {"Floor": 0, "Ceil": 0, "Round": 0, "GridSample": 1}
_HALF = np.finfo(np.float16)
_SMALL = 16  # initialisers this short are not worth storing narrower


def store_weights_as_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Still an FP32 graph, at half the size: runtimes fold the casts away as they load it.

    A `boxes` graph stays as it is, since its constants include coordinates.
    """
    if outputs_boxes(model):
        return model
    model = copied(model)
    casts = []
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > _SMALL:
            name = tensor.name
            tensor.CopyFrom(
                numpy_helper.from_array(
                    numpy_helper.to_array(tensor).astype(np.float16), f"{name}.stored"
                )
            )
            casts.append(helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    return with_nodes(model, [*casts, *model.graph.node])


def load_graph(content: bytes) -> onnx.ModelProto:
    """A bundle's graph, with its stored weights and its constants as plain initialisers."""
    model = onnx.load_from_string(content)
    stored = {t.name: t for t in model.graph.initializer if t.name.endswith(".stored")}
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Cast" and (tensor := stored.get(node.input[0])):
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, node.output[0]))
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    return with_nodes(model, nodes)


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """FP16, but for what would overflow and, in a `boxes` graph, for coordinates."""
    model = _without_softmax_guards(model)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    graph = model.graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    floats = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    constants = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    floats |= constants.keys()
    exact = _exact(graph, floats) if outputs_boxes(model) else _attention(graph)
    nodes: list[onnx.NodeProto] = []
    wide = set(constants)  # the tensors that exist as FP32
    converted: dict[str, str] = {}

    def as_type(name: str, to_wide: bool) -> str:
        if name not in floats or (name in wide) == to_wide:
            return name
        if name not in converted:
            converted[name] = f"{name}.{'fp32' if to_wide else 'fp16'}"
            if name in constants:
                narrow = numpy_helper.to_array(constants[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(narrow, converted[name]))
            else:
                to = TensorProto.FLOAT if to_wide else TensorProto.FLOAT16
                nodes.append(helper.make_node("Cast", [name], [converted[name]], to=to))
        return converted[name]

    for node in graph.node:
        keep, own = node.op_type in _KEPT_FP32, _OWN_TYPE_INPUTS.get(node.op_type, ())
        keep = keep or node.output[0] in exact
        if node.op_type not in SHAPE_READERS:
            node.input[:] = [as_type(x, keep or at in own) for at, x in enumerate(node.input)]
        if keep:
            wide.update(node.output)
        nodes.append(node)
    for value in (*graph.input, *graph.output):
        if value.name in floats - wide:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return with_nodes(model, nodes)


def _without_softmax_guards(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without `Where(IsNaN(s), 0, s)` after a softmax, which TensorRT cannot compile.

    PyTorch adds that for attention whose every key is masked, and a whole frame has no such row.
    """
    model = copied(model)
    nodes = model.graph.node
    shares = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    tested = {
        n.output[0]: n.input[0] for n in nodes if n.op_type == "IsNaN" and n.input[0] in shares
    }
    guarded: dict[str, str] = {}
    for node in nodes:
        node.input[:] = [guarded.get(name, name) for name in node.input]
        if node.op_type == "Where" and tested.get(node.input[0]) == node.input[2]:
            guarded[node.output[0]] = node.input[2]
    for unread in (guarded, tested):
        read = {model.graph.output[0].name, *(name for node in nodes for name in node.input)}
        for at in reversed(range(len(nodes))):
            if nodes[at].output[0] in unread and nodes[at].output[0] not in read:
                del nodes[at]
    return model


def _attention(graph: onnx.GraphProto) -> set[str]:
    """Products of two activations: CIDNet's sum over every pixel."""
    changing = varying(graph)
    return {n.output[0] for n in graph.node if n.op_type == "MatMul" and changing >= set(n.input)}


def _exact(graph: onnx.GraphProto, floats: set[str]) -> set[str]:
    """The outputs of the nodes that stay FP32 in a `boxes` graph.

    Those are the arithmetic from the last layers to the boxes and to any place that is sampled,
    whatever uses a number outside FP16's range, and whatever follows from such values alone.
    """
    changing, heavy = varying(graph) & floats, layers(graph)
    wanted, exact = {graph.output[0].name}, {graph.output[0].name}
    for node in reversed(graph.node):
        if node.op_type in _POSITION_INPUTS:
            wanted.add(node.input[_POSITION_INPUTS[node.op_type]])
        to_index = node.op_type == "Cast" and node.output[0] not in floats
        if to_index or (node.output[0] not in heavy and wanted & floats & set(node.output)):
            wanted.update(node.input)
            exact.update(node.output)

    extreme = {t.name for t in graph.initializer if t.name in floats and _is_extreme(t)}
    for node in graph.node:
        follows = node.output[0] not in heavy and changing.intersection(node.input) <= exact
        pinned = node.op_type in {*_KEPT_FP32, *_POSITION_INPUTS, "Cast"}
        if follows or pinned or extreme.intersection(node.input):
            exact.update(node.output)
    return exact


def _is_extreme(tensor: TensorProto) -> bool:
    """An epsilon that FP16 would lose, or a number that it cannot reach."""
    sizes = np.abs(numpy_helper.to_array(tensor))
    tiny = sizes.size == 1 and 0 < sizes.item() < _HALF.smallest_normal
    return bool(tiny or sizes.max(initial=0) > _HALF.max)


def copied(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.load_from_string(model.SerializeToString())


def with_nodes(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> onnx.ModelProto:
    """A checked model of these nodes, and only the initialisers that they read."""
    graph = model.graph
    read = {name for node in nodes for name in node.input}
    initialisers = [tensor for tensor in graph.initializer if tensor.name in read]
    rebuilt = helper.make_graph(nodes, graph.name, graph.input, graph.output, initialisers)
    result = helper.make_model(
        rebuilt, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    onnx.checker.check_model(result, full_check=True)
    return result
