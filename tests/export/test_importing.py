"""Importing other libraries' detectors: graphs made here, and tiny `transformers` models."""

import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image

from foreign_models import (
    NAMES,
    SPOT_BOX,
    ULTRALYTICS,
    Nms,
    Spotter,
    export,
    imported_spotter,
    spot_frame,
    spotter,
    tiny_yolo,
)
from hazehawk import Frame, InputError, Options, Picture, Pipeline
from hazehawk.backends.onnxruntime import open_session
from hazehawk.bundle import load_bundle
from hazehawk.cuda.cascade import CudaCascade
from hazehawk.plan import Plan
from hazehawk_export.importing.importer import import_onnx
from hazehawk_export.importing.notes import given_names
from simulated_gpu import SimulatedBackend, SimulatedGpu
from support import iou, refused

LAYOUTS = ("anchors", "picks", "unit-picks", "queries", "columns", "sigmoid", "softmax")
EXACT = {"enhance": "off", "precision": "fp32"}


def assert_spots(found, label="buoy"):
    assert found.labels == [label]
    assert found.boxes_xyxy == pytest.approx(SPOT_BOX, abs=2)
    assert found.scores == pytest.approx([0.9], abs=1e-3)


def assert_same(found, boxes, scores, labels, px=0.05):
    """The best ten of each side are on the other."""
    ours = np.column_stack([found.boxes_xyxy / px, found.scores / 2e-3, found.class_ids * 9])
    theirs = np.column_stack(
        [np.divide(boxes, px), np.divide(scores, 2e-3), np.multiply(labels, 9)]
    )
    theirs = theirs[np.argsort(-theirs[:, 4])]
    assert min(len(ours), len(theirs)) >= 10
    apart = np.abs(ours[:, None] - theirs).max(axis=2)
    assert max(apart[:10].min(axis=1).max(), apart[:, :10].min(axis=0).max()) < 1


@pytest.mark.parametrize(("layout", "dynamic"), list(zip(LAYOUTS, [False, True] * 4, strict=False)))
def test_each_layout_boxes_the_patch_on_the_cpu_and_the_gpu(
    tmp_path, host_kernels, layout, dynamic
):
    bundle = imported_spotter(tmp_path, layout, dynamic=dynamic)
    assert load_bundle(bundle)["detect"].contract.fixed != dynamic
    options = {"size": 352} if dynamic else {}
    assert_spots(Pipeline(bundle, **EXACT, **options).detect(spot_frame()))
    device = SimulatedGpu(host_kernels)
    plan = Plan.of(Options(bundle, enhance="off", **options))
    frames = [Frame(Picture.from_array(spot_frame()))] * 2
    for result in CudaCascade(plan, device, SimulatedBackend(device)).stream(frames, owned=True):
        assert_spots(result.detections)


@pytest.mark.parametrize("layout", ["picks", "columns", "softmax"])
def test_a_fixed_batch_gives_one_images_boxes(tmp_path, layout):
    bundle = imported_spotter(tmp_path, layout, batch=3)
    assert_spots(Pipeline(bundle, backend="onnxruntime", **EXACT).detect(spot_frame()))


def yolo_predict(path, frame, input_wh, batch=1, grey=False):
    """The file's own boxes for a 640x360 frame, letterboxed by hand into 320 pixels."""
    top = (input_wh[1] - 180) // 2
    padded = np.full((*input_wh[::-1], 3), 114, np.uint8)
    padded[top : top + 180] = cv2.resize(frame, (320, 180))
    planes = padded[..., ::-1].transpose(2, 0, 1) / 255
    planes = np.tensordot([[0.299, 0.587, 0.114]], planes, 1) if grey else planes
    feed = {"images": np.stack([planes] * batch).astype(np.float32)}
    table = open_session(path.read_bytes()).run(None, feed)[0][0]
    if table.shape[1] == 6:
        boxes, scores, labels = table[:, :4], table[:, 4], table[:, 5]
    else:
        boxes = np.vstack([table[:2] - table[2:4] / 2, table[:2] + table[2:4] / 2]).T
        scores, labels = table[4:].max(0), table[4:].argmax(0)
    boxes = ((boxes - (0, top, 0, top)) * 2).clip(0, (640, 360) * 2)
    kept = []
    for at in np.argsort(-scores)[:200]:
        rivals = [k for k in kept if labels[k] == labels[at]] if table.shape[1] != 6 else []
        if min(boxes[at, 2:] - boxes[at, :2]) >= 1 and (iou(boxes[at], boxes[rivals]) <= 0.7).all():
            kept.append(at)
    return boxes[kept], scores[kept], labels[kept]


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"dynamic": True},
        {"batch": 2},
        {"channels": 1},
        {"opset": 12},
        {"end": "top"},
        {"end": "agnostic"},
    ],
    ids=str,
)
def test_a_yolo_gives_its_own_boxes_dense_and_sparse(tmp_path, image, caplog, how):
    path = tiny_yolo(tmp_path, **how)
    import_onnx(path, tmp_path / "bundle")
    assert not caplog.records
    input_wh = (320, 192) if how.get("dynamic") else (320, 320)
    expected = yolo_predict(path, image, input_wh, how.get("batch", 1), "channels" in how)
    stages = load_bundle(tmp_path / "bundle")
    assert len(stages) == (1 if "channels" in how else 3)  # no enhancers for a thermal camera
    graphs = stages["detect"].graphs
    assert ("fp32-sparse" in graphs) == (how.get("end") != "agnostic")
    for conf, backend in ((0.01, "auto"), (expected[1][9] - 0.01, "auto"), (0.3, "onnxruntime")):
        found = Pipeline(tmp_path / "bundle", conf=float(conf), backend=backend, **EXACT).detect(
            image
        )
        assert_same(found, *expected)
    assert not len(Pipeline(tmp_path / "bundle", conf=1).detect(image))


def test_embedded_nms_gives_way_to_ours_with_its_overlap(tmp_path):
    import_onnx(tiny_yolo(tmp_path, "nms"), tmp_path / "bundle")
    stage = load_bundle(tmp_path / "bundle")["detect"]
    assert (stage.contract.nms_iou, stage.contract.best_class) == (Nms.IOU, True)
    assert b"NonMaxSuppression" not in stage.graph("fp32").read()


def test_half_precision_and_linked_external_weights_import_like_the_plain_file(tmp_path, image):
    path = tiny_yolo(tmp_path)
    expected = yolo_predict(path, image, (320, 320))
    for folder in ("blobs", "linked"):
        (tmp_path / folder).mkdir()
    half = convert_float_to_float16(onnx.load(path))
    onnx.save(half, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "linked/m.onnx").symlink_to("../blobs/m.onnx")
    with pytest.raises(InputError, match="needs its file of weights"):
        import_onnx(tmp_path / "linked/m.onnx", tmp_path / "bundle")
    (tmp_path / "blobs/m.data").rename(tmp_path / "blobs/0a1b")
    (tmp_path / "linked/m.data").symlink_to("../blobs/0a1b")
    import_onnx(tmp_path / "linked/m.onnx", tmp_path / "bundle")
    assert_same(Pipeline(tmp_path / "bundle", conf=0.1, **EXACT).detect(image), *expected, px=0.3)


def test_the_command_imports_and_calibrates_without_torch(tmp_path, image):
    path, images = tiny_yolo(tmp_path, dynamic=True), tmp_path / "images"
    images.mkdir()
    cv2.imwrite(str(images / "a.png"), image)
    script = "import sys; sys.modules['torch'] = None; from hazehawk.cli import main; main()"
    words = ["export", path, "--out", tmp_path / "bundle", "--calibrate", images]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    exact = Pipeline(tmp_path / "bundle", conf=0.3, **EXACT).detect(image)[:10]
    unenhanced = {"enhance": "off", "backend": "onnxruntime"}
    assert Pipeline(tmp_path / "bundle", **unenhanced).precision == "fp32"  # its faster one
    for conf in (0.01, 0.3):
        pipeline = Pipeline(tmp_path / "bundle", conf=conf, precision="int8", **unenhanced)
        assert pipeline.classes == NAMES
        assert np.median(iou(exact.boxes_xyxy, pipeline.detect(image).boxes_xyxy).max(1)) > 0.9


def test_an_imported_detector_compiles_to_an_engine(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from hazehawk_engines.build import build_engines

    import_onnx(tiny_yolo(tmp_path, "nms", dynamic=True), tmp_path / "bundle")
    options = Options(tmp_path / "bundle", precision="fp16", enhance="off")
    (plan,) = build_engines(options, "rtx4090", [(1280, 720)])
    assert plan.name.startswith("detect-fp16-320x192-") and plan.stat().st_size


def tiny_transformers(kind):
    library = pytest.importorskip("transformers")
    torch.manual_seed(0)
    labels = {"id2label": dict(enumerate(NAMES)), "num_queries": 20, "decoder_layers": 2}
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    backbone = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    if kind == "detr":
        resnet = library.ResNetConfig(**backbone, layer_type="basic", out_features=["stage4"])
        config = library.DetrConfig(backbone_config=resnet, **labels, **sizes)
        size = {"shortest_edge": 150, "longest_edge": 333}
        processor = library.DetrImageProcessorPil(size=size)
    else:
        resnet = library.RTDetrResNetConfig(**backbone, layer_type="basic", out_indices=[2, 3, 4])
        widths = {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
        config = library.DFineConfig(
            backbone_config=resnet, encoder_hidden_dim=32, **widths, **labels, **sizes
        )
        processor = library.RTDetrImageProcessorPil(size={"height": 128, "width": 192})
    model = library.AutoModelForObjectDetection.from_config(config).eval()
    for name, weights in model.named_parameters():  # so that the boxes depend on the picture
        if weights.ndim > 1:
            torch.nn.init.normal_(
                weights, std=(0.7 if "bbox" in name else 1.2) / weights[0].numel() ** 0.5
            )
    return model, processor


class Plain(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        outputs = self.model(*inputs)
        return outputs.logits, outputs.pred_boxes


class Deployed(Plain):
    """With the inputs and outputs of the D-FINE and RT-DETR repositories' exports."""

    def forward(self, image, sizes):
        logits, boxes = super().forward(image)
        corners = torch.cat(
            [boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2
        )
        scores, at = logits.sigmoid().flatten(1).topk(20)
        rows = (at // 3)[..., None].expand(-1, -1, 4)
        return at % 3, (corners * sizes.repeat(1, 2)[:, None]).gather(1, rows), scores


@pytest.mark.parametrize("kind", ["detr", "d_fine", "deployed"])
def test_transformers_models_give_their_own_boxes(tmp_path, image, kind):
    model, processor = tiny_transformers(kind)
    inputs = processor(Image.fromarray(image[..., ::-1]), return_tensors="pt")
    inputs = {name: inputs[name] for name in ("pixel_values", "pixel_mask") if name in inputs}
    with torch.no_grad():
        (own,) = processor.post_process_object_detection(model(**inputs), 0, [(360, 640)])
    path = tmp_path / "model.onnx"
    if kind == "deployed":
        feed = {"images": inputs["pixel_values"], "orig_target_sizes": torch.ones(1, 2).long()}
        export(Deployed(model), path, feed, ["labels", "boxes", "scores"])
    else:
        model.config.save_pretrained(tmp_path)
        processor.save_pretrained(tmp_path)
        export(Plain(model), path, inputs, ["logits", "pred_boxes"], dynamic=kind == "detr")
    import_onnx(path, tmp_path / "bundle")
    boxes = own["boxes"].numpy().clip(0, (640, 360) * 2)
    assert boxes.std(axis=0).max() > 0.5
    found = Pipeline(tmp_path / "bundle", conf=0, **EXACT).detect(image)
    assert found.classes == (("0", "1", "2") if kind == "deployed" else NAMES)
    assert_same(found, boxes, own["scores"].numpy(), own["labels"].numpy())
    half = Pipeline(
        tmp_path / "bundle", conf=0, enhance="off", precision="fp16", backend="onnxruntime"
    )
    assert np.median(iou(boxes, half.detect(image).boxes_xyxy).max(axis=1)) > 0.95


@pytest.mark.parametrize(
    ("layout", "cause", "remedy"),
    [
        ("picks", "--family yolo", {"family": "yolo", "names": NAMES}),
        ("unit-picks", "--family rt-detr", {"family": "rt-detr", "names": NAMES}),
        ("columns", "give --names", {"names": NAMES}),
        ("sigmoid", "softmax or sigmoids", {"family": "rt-detr", "names": NAMES}),
        ("softmax", "softmax or sigmoids", {"names": NAMES}),
    ],
)
def test_what_a_bare_file_leaves_open_is_asked_for(tmp_path, layout, cause, remedy):
    path = spotter(tmp_path, layout, described=False)
    with pytest.raises(InputError, match=cause):
        import_onnx(path, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()
    import_onnx(path, tmp_path / "bundle", **remedy)
    assert_spots(Pipeline(tmp_path / "bundle", backend="onnxruntime", **EXACT).detect(spot_frame()))


def test_names_alone_do_not_settle_a_sigmoid_models_preprocessing(tmp_path):
    with pytest.raises(InputError, match="preprocessing is not known"):
        import_onnx(spotter(tmp_path, "sigmoid", described=False), tmp_path / "b", names=NAMES)


def test_a_yolo_without_metadata_is_known_by_its_anchors(tmp_path, caplog):
    import_onnx(tiny_yolo(tmp_path, metadata={}), tmp_path / "bundle")
    assert load_bundle(tmp_path / "bundle")["detect"].classes == ("0", "1", "2")
    assert "no Ultralytics metadata" in caplog.text and "--names" in caplog.text


def test_the_mean_and_deviation_given_are_the_ones_used(tmp_path):
    path = spotter(tmp_path, "sigmoid")
    import_onnx(path, tmp_path / "bundle", mean=(0.25, 0, 0), std=(0.25,))
    frame = spot_frame()
    frame[60:160, 300:380] = (0, 0, 115)  # (115 / 255 - 0.25) / 0.25 is the 0.8 that it looks for
    assert_spots(Pipeline(tmp_path / "bundle", size=320, **EXACT).detect(frame))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": ULTRALYTICS | {"task": "pose"}}, "task is pose.*output0"),
        ({"metadata": ULTRALYTICS | {"names": "{0: 'a'}"}}, r"layout.*output0 \(1, 7, 2100\)"),
        ({"metadata": {"names": "{0: "}}, "unreadable names"),
        ({"channels": 4}, "1 or 3"),
    ],
)
def test_a_yolo_of_another_kind_is_refused(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        import_onnx(tiny_yolo(tmp_path, **change), tmp_path / "bundle")


def test_an_unknown_layout_is_refused_with_its_outputs(tmp_path):
    inputs = {"input": torch.rand(1, 3, 64, 64)}
    path = export(Spotter("sigmoid"), tmp_path / "m.onnx", inputs, ["heat", "offsets"])
    assert "heat (1, 2, 3), offsets (1, 2, 4)" in refused("export", path, "--out", tmp_path / "b")


def test_bad_files_and_options_name_their_cause(tmp_path):
    path = spotter(tmp_path, "softmax")

    def error(file=path, **options):
        with pytest.raises(InputError) as caught:
            import_onnx(file, tmp_path / "bundle", **options)
        return str(caught.value)

    for content in (b"", b"version https://git-lfs.github.com/spec/v1\n", path.read_bytes()[:999]):
        (tmp_path / "bad.onnx").write_bytes(content)
        assert "not an ONNX model" in error(tmp_path / "bad.onnx")
    assert "does not exist" in error(tmp_path / "absent.onnx")
    assert "has 3 classes, not 4" in error(names=(*NAMES, "nothing"))
    assert "above 0" in error(std=(0,))
    padded = {"size": {"max_height": 9, "max_width": 9}, "pad_size": {"height": 9, "width": 9}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(padded))
    assert "pad_size" in error()
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not JSON" in error()


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.txt", "\ufeffvélo\r\n traffic light \r\n\r\n"),
        ("a.json", '["vélo", "traffic light"]'),
        ("data.yaml", "train: images\nnames:\n  1: traffic light\n  0: vélo\n"),
        ("config.json", '{"id2label": {"1": "traffic light", "0": "vélo"}}'),
    ],
)
def test_names_read_the_same_however_they_are_given(tmp_path, file, content):
    (tmp_path / file).write_bytes(content.encode())
    expected = ("vélo", "traffic light")
    assert given_names(str(tmp_path / file)) == given_names("vélo, traffic light,") == expected
    with pytest.raises(InputError, match="every class"):
        given_names("a,,b")


def test_a_graph_that_ignores_its_image_still_runs(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13], metadata_props: ["names": "['buoy']"]>
        g (float[1, 3, 480, 480] image) => (float[1, 1, 6] output) {
            output = Constant<value = float[1, 1, 6] {300, 165, 380, 265, 0.9, 0}>()
        }"""
    )
    onnx.save(model, tmp_path / "m.onnx")
    import_onnx(tmp_path / "m.onnx", tmp_path / "bundle")
    assert_spots(Pipeline(tmp_path / "bundle").detect(spot_frame()))
