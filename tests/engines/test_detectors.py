"""The papers' detectors, from checkpoint to engine. Export is slow, so each does it once."""

import functools
import re

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from hazehawk import Options, Pipeline
from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.bundle import load_bundle
from hazehawk_bench import papers
from hazehawk_bench.suite import Suite
from hazehawk_data.render import rendered_dataset
from hazehawk_engines import build
from hazehawk_engines.build import gpu_graph
from hazehawk_engines.builder import compile_graph, with_input_size
from hazehawk_engines.half import load_graph, to_half
from hazehawk_engines.quantise import activations, quantise_for_cpu, quantise_for_gpu
from hazehawk_export import bundles, graphs
from hazehawk_train.checkpoint import load_checkpoint
from support import iou, refused

TRAINED, UNTRAINED = ["gdeim-sf-n", "yolo-gml-n"], ["gdeim-sf-s", "yolo-gml-s"]


def at_one_shape(model):
    """Tracing with free sides takes most of an export, and an engine has only one shape."""
    return graphs.traced(graphs._BoxesStage(model.folded()), torch.zeros(1, 384, 640, 3))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, scene):
    folder = tmp_path_factory.mktemp("bundles")
    (folder / "frames").mkdir()
    for sample in rendered_dataset(2, seed=50, size_wh=(640, 360)).samples:
        cv2.imwrite(str(folder / "frames" / f"{sample.name}.jpg"), sample.read().bgr())

    @functools.cache
    def exported(name):
        source = name if name in TRAINED else papers.untrained(name)
        with pytest.MonkeyPatch.context() as patch:
            if name in UNTRAINED:
                patch.setattr(bundles, "export_graph", at_one_shape)
            bundles.export_bundle([source], folder / name, folder / "frames")
        return folder / name

    return exported


def rounding_like_a_gpu(model):
    """An FP16 graph in FP32, rounded after every node. On a CPU, runtimes skip that rounding."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    narrow = {
        v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    weights = [
        numpy_helper.from_array(numpy_helper.to_array(t).astype(np.float32), t.name)
        if t.data_type == TensorProto.FLOAT16
        else t
        for t in graph.initializer
    ]
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for at, name in enumerate(node.output):
            if name in narrow:
                node.output[at] = f"{name}.a"
                if node.op_type == "Cast":
                    node.attribute[0].i = TensorProto.FLOAT
                nodes.append(
                    helper.make_node("Cast", [f"{name}.a"], [f"{name}.b"], to=TensorProto.FLOAT16)
                )
                nodes.append(helper.make_node("Cast", [f"{name}.b"], [name], to=TensorProto.FLOAT))
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    rebuilt = helper.make_graph(nodes, "rounded", graph.input, graph.output, weights)
    return helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=model.ir_version)


def run(model, image):
    return OnnxRuntimeRunner(model.SerializeToString(), image.shape[1::-1], 1)(image)


def share_kept(expected, rows, min_iou, max_logits):
    """Of the 20 best rows, the share that has a twin in `rows`."""
    best = expected[np.argsort(-expected[:, 4:].max(axis=1))[:20]]
    scores_agree = np.abs(best[:, None, 4:].max(axis=2) - rows[:, 4:].max(axis=1)) < max_logits
    return ((iou(best[:, :4], rows[:, :4]) > min_iou) & scores_agree).any(axis=1).mean()


@pytest.mark.parametrize("name", TRAINED + UNTRAINED)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_compiles_with_the_convolutions_in_its_precision(
    bundle, monkeypatch, name, precision
):
    pytest.importorskip("tensorrt_rtx")
    builds = []

    def watched(graph, *how):
        builds.append((onnx.load_from_string(graph), compile_graph(graph, *how)))
        return builds[-1][1]

    monkeypatch.setattr(build, "compile_graph", watched)
    monkeypatch.setattr(build, "find_gpu", lambda: None)  # random weights would fail to verify
    options = Options(bundle(name), size=640, precision=precision, enhance="off")
    (plan,) = build.build_engines(options, "rtx4090", [(1280, 720)])
    ((model, compiled),) = builds
    assert plan.name.startswith(f"detect-{precision}-640x384-") and plan.stat().st_size
    log = compiled.log
    types = re.findall(r"LayerType: correlation.*?Constants: .*?Datatype: (\w+)", "\n".join(log))
    assert "Half" in types
    assert (types.count("Int8") > len(types) / 2) if precision == "int8" else "Int8" not in types
    assert model.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT


@pytest.mark.parametrize("name", TRAINED)
def test_onnx_equals_pytorch_and_lower_precisions_keep_its_boxes(bundle, name):
    # Past 1,024, FP16 would hold only whole pixels.
    frame = rendered_dataset(1, seed=7, size_wh=(640, 360)).samples[0].read().bgr()[:320]
    image = np.hstack([np.full((320, 1280, 3), 114, np.uint8), frame])
    model, stage = load_checkpoint(name).model, load_bundle(bundle(name))["detect"]
    with torch.no_grad():
        expected = model.boxes(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0]
        expected[:, 4:] = expected[:, 4:] * model.calibration[0] + model.calibration[1]
    expected = expected.numpy()
    assert share_kept(expected, run(load_graph(stage.graph("fp32").read()), image), 0.99, 0.01) == 1
    half = rounding_like_a_gpu(with_input_size(gpu_graph(stage, "fp16"), (1920, 320)))
    assert share_kept(expected, run(half, image), 0.97, 0.1) >= 0.9
    for int8 in (load_graph(stage.graph("int8").read()), gpu_graph(stage, "int8")):
        assert share_kept(expected, run(int8, image), 0.7, 1.0) >= 0.8


def test_a_bundle_runs_like_flights(bundle, scene):
    with Pipeline(bundle("yolo-gml-n"), conf=0.3) as pipeline:
        found = pipeline.detect(scene.read())
    assert (iou(found.boxes_xyxy, scene.boxes_xyxy).max(axis=1) > 0.5).sum() >= 3


def test_a_model_without_weights_is_timed_as_untrained_and_says_how_to_train_it(
    bundle, monkeypatch, tmp_path
):
    graph = load_bundle(bundle("yolo-gml-n"))["detect"].graph("fp32").read()
    monkeypatch.setattr(bundles, "export_graph", lambda _: graph)
    (row,) = Suite(None, [Options("yolo-gml-s", size=96)], ["array"], [None], 2, 1).run()["results"]
    assert row["untrained"] and row["name"].endswith("untrained") and row["fps"] > 0
    assert "hazehawk train yolo-gml-s" in refused("export", "yolo-gml-s", "--out", tmp_path)


def test_constants_casts_and_a_decoding_convolution_survive_every_precision():
    """As others export them: Constant nodes, an epsilon, a NaN guard, and DFL as a convolution."""
    random = np.random.default_rng(0)
    arrays = {
        "stem": random.normal(0, 2e-3, (16, 3, 3, 3)),
        "body": random.normal(0, 0.1, (16, 16, 3, 3)),
        "head": random.normal(0, 0.2, (16, 16, 1, 1)),
        "bins": np.arange(16).reshape(1, 16, 1, 1),
        "anchors": 3000.25 + np.arange(64).reshape(1, 1, 8, 8),
    }
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19]>
        detector (float[1, 8, 8, 3] image) => (float[1, 8, 8] output) {
            epsilon = Constant<value = float {1e-9}>()
            shape = Constant<value = int64[3] {1, 8, 8}>()
            planes = Transpose<perm = [0, 3, 1, 2]>(image)
            real = Cast<to = 1>(planes)
            first = Conv<pads = [1, 1, 1, 1]>(real, stem)
            active = Relu(first)
            positive = Add(active, epsilon)
            root = Sqrt(positive)
            scaled = Div(active, root)
            second = Conv<pads = [1, 1, 1, 1]>(scaled, body)
            gate = Sigmoid(second)
            silu = Mul(second, gate)
            logits = Conv(silu, head)
            raw = Softmax<axis = 1>(logits)
            lost = IsNaN(raw)
            shares = Where(lost, epsilon, raw)
            reach = Conv(shares, bins)
            edges = Add(reach, anchors)
            output = Reshape(edges, shape)
        }""")
    for name, array in arrays.items():
        value = numpy_helper.from_array(array.astype(np.float32))
        model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
    image = random.integers(0, 256, (8, 8, 3), np.uint8)
    expected, model = run(model, image), load_graph(model.SerializeToString())
    assert activations(model) == ["scaled"]
    assert "IsNaN" not in {node.op_type for node in to_half(model).graph.node}
    half = run(rounding_like_a_gpu(to_half(model)), image)
    assert 0 < np.abs(half - expected).max() < 0.01
    for quantise in (quantise_for_cpu, quantise_for_gpu):
        int8 = run(quantise(model, {"scaled": (0.0, 2.5)}), image)
        np.testing.assert_allclose(int8, expected, atol=0.1)
