"""Someone else's ONNX file, as a plain FP32 graph that can be run and looked into."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from hazehawk.backends import first_line
from hazehawk.backends.onnxruntime import ORT_ERRORS, open_session, ort
from hazehawk.errors import InputError
from hazehawk.picture import Pixels, Size
from hazehawk_data.render import Flight

OPSET = 19  # the oldest from which FP16 and INT8 graphs can be made
MAX_BYTES = 1 << 30
INPUT, OUTPUT = "image", "output"  # a bundle's own names
MASK, SIZES = "pixel_mask", "orig_target_sizes"
_IR_VERSION = 10
_LOAD_ERRORS: tuple[type[Exception], ...] = (
    *ORT_ERRORS,
    CycleError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)
_QUANTISED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    model: onnx.ModelProto
    metadata: dict[str, str]
    listing: str  # of its inputs and outputs, as the file has them

    @property
    def image(self) -> onnx.ValueInfoProto:
        inputs: Sequence[onnx.ValueInfoProto] = self.model.graph.input
        return next(v for v in inputs if v.name not in (MASK, SIZES))

    @property
    def batch(self) -> int:
        return dimensions(self.image)[0] or 1

    @property
    def is_grey(self) -> bool:
        return dimensions(self.image)[1] == 1

    def unknown(self, why: str) -> InputError:
        return InputError(f"{self.path} cannot be imported: {why}. {self.listing}")

    def run(self, size_wh: Size, names: Sequence[str] = ()) -> dict[str, NDArray[Any]]:
        """The outputs, or these tensors, for a rendered street. Raises ONNX Runtime's errors."""
        width, height = size_wh
        planes = street(size_wh).transpose(2, 0, 1)[: dimensions(self.image)[1] or 3] / 255
        feed = {}
        for value in self.model.graph.input:
            if value.name == MASK:
                rows, columns = dimensions(value)[1:]
                one = np.ones((rows or height, columns or width))
            else:
                one = np.array(size_wh) if value.name == SIZES else planes
            feed[value.name] = np.stack([one] * self.batch).astype(element_type(value))
        model = pruned(self.model, names) if names else self.model
        session = open_session(model.SerializeToString())
        values = session.run(None, {v.name: feed[v.name] for v in session.get_inputs()})
        return {v.name: np.asarray(x) for v, x in zip(model.graph.output, values, strict=True)}


def read_source(path: Path) -> Source:
    model = _load(path)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    _keep(graph.input, [value for value in graph.input if value.name not in constants])
    listing = f"Its inputs are {_listed(graph.input)}; its outputs are {_listed(graph.output)}"
    source = Source(path, model, {p.key: p.value for p in model.metadata_props}, listing)
    if any(node.op_type in _QUANTISED for node in graph.node):
        raise source.unknown("it is quantised; import the FP32 file, with --calibrate for INT8")
    for part in _graphs(graph):
        _widen(part)
        _free_our_names(part)
    ranks = {v.name: len(dimensions(v)) for v in graph.input}
    others = (ranks.pop(MASK, 3), ranks.pop(SIZES, 2))
    if others != (3, 2) or list(ranks.values()) != [4]:
        raise source.unknown(f"it must take one image, and besides only {MASK} or {SIZES}")
    if element_type(source.image) != np.float32 or dimensions(source.image)[1] not in (0, 1, 3):
        raise source.unknown("its image must be floats of (batch, 1 or 3, height, width)")
    try:
        model = simplified(_current(model))
    except _LOAD_ERRORS as error:
        raise source.unknown(f"its graph does not load ({first_line(error)})") from None
    return Source(path, model, source.metadata, listing)


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants and batch norms folded, in standard operators only."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(Path(scratch, "model.onnx"))
        ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"],
            disabled_optimizers=["MatMulAddFusion"],
        )  # fmt: skip
        result = onnx.load(options.optimized_model_filepath)
    used = {"", *(node.domain for part in _graphs(result.graph) for node in part.node)}
    _keep(result.opset_import, [opset for opset in result.opset_import if opset.domain in used])
    del result.graph.value_info[:]
    return result


def pruned(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy with only what these tensors need."""
    graph, nodes = model.graph, upstream(model.graph.node, outputs)
    read = {*outputs, *(name for node in nodes for name in _reads(node))}
    part = helper.make_graph(
        nodes, graph.name or "detector", [v for v in graph.input if v.name in read],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in read],
    )  # fmt: skip
    return helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)


def upstream(nodes: Sequence[onnx.NodeProto], names: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes on which these tensors depend, in order."""
    needed, found = set(names), []
    for node in reversed(nodes):
        if any(name and name in needed for name in node.output):
            needed.update(_reads(node))
            found.append(node)
    return found[::-1]


def dimensions(value: onnx.ValueInfoProto) -> list[int]:
    """0 stands for a free one."""
    return [max(d.dim_value, 0) for d in value.type.tensor_type.shape.dim]


def element_type(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def street(size_wh: Size) -> Pixels:
    return Flight(size_wh=(640, 360)).frame(0).read().bgr(size_wh)


def _load(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file")
    too_large = InputError(f"{path} exceeds the limit of {MAX_BYTES >> 30} GiB of weights")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is not an ONNX model, or is cut short")
    if sum(4 * int(np.prod(tensor.dims)) for tensor in model.graph.initializer) > MAX_BYTES:
        raise too_large
    try:
        _load_weights(model, path)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} needs its file of weights beside it: {first_line(error)}"
        ) from None
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _load_weights(model: onnx.ModelProto, path: Path) -> None:
    """onnx follows no link, but Hugging Face's cache links both files into one folder."""
    folder, home = path.parent, path.resolve().parent
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if (
            entry.key == "location"
            and (target := (path.parent / entry.value).resolve()).parent == home
        ):
            folder, entry.value = home, target.name
    onnx.load_external_data_for_model(model, str(folder))


def _current(model: onnx.ModelProto) -> onnx.ModelProto:
    model.ir_version = _IR_VERSION
    sort_nodes(model.graph)
    version = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), OPSET)
    return model if version >= OPSET else onnx.version_converter.convert_version(model, OPSET)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """ONNX Runtime's FP16 converter leaves its casts at the end, which onnx does not accept."""
    maker = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    needs = {at: [maker[x] for x in _reads(n) if x in maker] for at, n in enumerate(graph.node)}
    _keep(graph.node, [graph.node[at] for at in TopologicalSorter(needs).static_order()])


def _widen(graph: onnx.GraphProto) -> None:
    """From FP16 to FP32: a CPU is slow in FP16, and a bundle's FP16 graph is made afresh."""
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(a.t for _, a in attributes if a.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for node, attribute in attributes:
        if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    del graph.value_info[:]


def _free_our_names(graph: onnx.GraphProto) -> None:
    def free(name: str) -> str:
        return f"theirs.{name}" if name in (INPUT, OUTPUT) else name

    for named in (*graph.input, *graph.output, *graph.initializer):
        named.name = free(named.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(free, node.input)], [*map(free, node.output)]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its branches read from outside."""
    inner = (part for a in node.attribute if a.HasField("g") for part in _graphs(a.g))
    return [*node.input, *(name for part in inner for n in part.node for name in n.input)]


def _keep(field: Any, items: list[Any]) -> None:
    items = [copy.deepcopy(item) for item in items]
    del field[:]
    field.extend(items)


def _listed(values: Sequence[onnx.ValueInfoProto]) -> str:
    def shape(value: onnx.ValueInfoProto) -> str:
        sides = value.type.tensor_type.shape.dim
        return ", ".join(str(d.dim_value or d.dim_param or "?") for d in sides)

    return ", ".join(f"{value.name} ({shape(value)})" for value in values) or "none"
