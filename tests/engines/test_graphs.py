"""The numerics of the graphs that TensorRT is given, in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from hazehawk import Options
from hazehawk.bundle import load_bundle, write_bundle
from hazehawk_data.evaluate import evaluate_detection
from hazehawk_data.readers import open_dataset
from hazehawk_data.render import rendered_dataset
from hazehawk_engines.build import gpu_graph
from hazehawk_engines.verify import verify
from support import DATA, needs_data


@pytest.fixture(scope="module")
def as_built(tmp_path_factory):
    """A bundle whose FP16 and INT8 graphs are the ones that engines are built from."""
    folder = tmp_path_factory.mktemp("bundle")
    stages = [
        (
            stage,
            {"fp32": stage.graph("fp32").read()}
            | {p: gpu_graph(stage, p).SerializeToString() for p in ("fp16", "int8")},
        )
        for stage in load_bundle("flight").values()
    ]
    write_bundle(folder, stages)
    return folder


def assert_ap50_holds(dataset, bundle):
    ap50 = {
        precision: evaluate_detection(
            dataset, model=bundle, backend="onnxruntime", precision=precision
        )["ap50"]
        for precision in ("fp32", "fp16", "int8")
    }
    print(ap50)
    assert ap50["fp32"] > 20
    assert abs(ap50["fp16"] - ap50["fp32"]) <= 0.2
    assert abs(ap50["int8"] - ap50["fp32"]) <= 0.5


def test_accuracy_holds_on_rendered_frames(as_built):
    assert_ap50_holds(rendered_dataset(40, seed=100), as_built)


@needs_data
def test_accuracy_holds_on_real_frames(as_built):
    assert_ap50_holds(open_dataset(DATA / "visdrone/val"), as_built)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_all_three_stages_pass_verification_in_haze_and_dusk(as_built, precision):
    assert (
        verify(Options(as_built, backend="onnxruntime", precision=precision), [(1280, 720)]).faults
        == []
    )


def test_exponentials_stay_fp32():
    graph = onnx.shape_inference.infer_shapes(
        gpu_graph(load_bundle("flight")["dehaze"], "fp16")
    ).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    by_operator = {node.op_type: types.get(node.output[0]) for node in graph.node}
    assert (by_operator["Exp"], by_operator["Conv"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)


def test_the_cpu_graph_cannot_saturate_without_vnni():
    graph = onnx.load_from_string(load_bundle("flight")["detect"].graph("int8").read()).graph
    weights = [numpy_helper.to_array(t) for t in graph.initializer if len(t.dims) == 4]
    assert len(weights) == sum(node.op_type == "Conv" for node in graph.node)
    assert all(
        w.dtype == np.int8 and 2 * 255 * np.abs(w.astype(int)).max() <= 32767 for w in weights
    )
