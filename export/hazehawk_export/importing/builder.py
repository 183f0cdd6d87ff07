"""Editing an ONNX graph as a list of nodes."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hazehawk_export.importing.source import pruned, sort_nodes


class Builder:
    """It leaves the model as it was. What it adds is named with the prefix."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.nodes = [copy.deepcopy(node) for node in model.graph.node]
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._model, self._names = model, (f"{prefix}.{n}" for n in itertools.count())

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is not a name becomes a constant, of FP32 or INT64."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        made = next(self._names)
        self.nodes.append(helper.make_node(op_type, names, [made], made, **attributes))
        return made

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), next(self._names)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def value(self, name: str) -> Any:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def maker(self, name: str, op_type: str) -> onnx.NodeProto | None:
        return next((n for n in self.nodes if name in n.output and n.op_type == op_type), None)

    def part(self, name: str, start: int, end: int, axis: int = 2) -> str:
        return self("Slice", name, [start], [end], [axis])

    def model(
        self, inputs: list[onnx.ValueInfoProto], output: onnx.ValueInfoProto
    ) -> onnx.ModelProto:
        """Of the nodes that the output needs."""
        graph = helper.make_graph(self.nodes, "detector", inputs, [], [*self.constants.values()])
        sort_nodes(graph)
        like = self._model
        whole = helper.make_model(
            graph, opset_imports=like.opset_import, ir_version=like.ir_version
        )
        model = pruned(whole, [output.name])
        model.graph.output[0].CopyFrom(output)
        del model.graph.input[:]
        model.graph.input.extend(inputs)  # whether they are read or not
        return model
