"""FP16 forms of an FP32 graph."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Squares, sums over whole images and exponentials overflow FP16, which ends at 65,504.
_KEPT_FP32 = frozenset({"Exp", "Pow", "ReduceSum", "ReduceL2", "LayerNormalization", "Softmax"})
_OWN_TYPE_INPUTS = {"Resize": (1, 2)}  # these inputs are FP32 whatever the data's type
_SMALL = 16  # initialisers this short are not worth storing narrower


def store_weights_as_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Still an FP32 graph, at half the size: runtimes fold the casts away as they load it."""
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
    """A bundle's graph, with its stored weights as plain FP32 initialisers again."""
    model = onnx.load_from_string(content)
    stored = {t.name: t for t in model.graph.initializer if t.name.endswith(".stored")}
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Cast" and (tensor := stored.get(node.input[0])):
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, node.output[0]))
        else:
            nodes.append(node)
    return with_nodes(model, nodes)


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """FP16 from input to output, but for the operators that would overflow."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    model = copied(model)
    graph = model.graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    floats = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    constants = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    floats |= constants.keys()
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
        node.input[:] = [as_type(name, keep or at in own) for at, name in enumerate(node.input)]
        if keep:
            wide.update(node.output)
        nodes.append(node)
    for value in (*graph.input, *graph.output):
        if value.name in floats - wide:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return with_nodes(model, nodes)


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
