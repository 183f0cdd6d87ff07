import numpy as np
import pytest
import torch

from hazehawk import HazehawkError, InputError, Pipeline
from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.bundle import STAGES, load_bundle
from hazehawk.tone import thumbnail_panels
from hazehawk_data.render import rendered_dataset
from hazehawk_export.bundles import export_bundle
from hazehawk_export.graphs import _DetectStage, check_graph
from hazehawk_train.checkpoint import SHIPPED, load_checkpoint
from support import ROOT, cli, refused, share_found, write_visdrone


def test_the_shipped_checkpoints_export_to_the_shipped_bundle(tmp_path, scene):
    export_bundle([load_checkpoint("flight"), "flight-dehaze", "flight-illumination"], tmp_path)
    image = np.vstack(thumbnail_panels(scene.read().bgr()))
    fresh, shipped = load_bundle(tmp_path), load_bundle("flight")
    for name in STAGES:
        assert fresh[name].graphs.keys() == shipped[name].graphs.keys() - {"int8"}
        outputs = [
            OnnxRuntimeRunner(b[name].graph("fp32").read(), (96, 192), 1)(image)
            for b in (fresh, shipped)
        ]
        np.testing.assert_allclose(*outputs, rtol=0.01, atol=0.05)
    assert not any(str(ROOT).encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_flight_by_name_keeps_its_int8_graph_under_any_pytorch(tmp_path, scene):
    export_bundle(["flight"], tmp_path)
    fresh, shipped = (
        Pipeline(model, backend="onnxruntime", precision="int8").detect(scene.read())
        for model in (tmp_path, "flight")
    )
    assert len(shipped) > 10
    np.testing.assert_allclose(fresh.boxes_xyxy, shipped.boxes_xyxy, atol=0.01)


def test_calibration_gives_a_working_int8_bundle(tmp_path, scene):
    images = write_visdrone(tmp_path / "set", rendered_dataset(4, seed=50))
    cli(
        "export",
        SHIPPED / "flight.safetensors",
        "--out",
        tmp_path / "bundle",
        "--calibrate",
        images,
    )
    pipeline = Pipeline(tmp_path / "bundle", backend="onnxruntime")
    assert pipeline.precision == "int8"
    assert share_found(pipeline.detect(scene.read()), scene) > 0.8
    assert "not an empty folder" in refused("export", "flight", "--out", tmp_path / "bundle")


def test_a_graph_that_differs_from_its_model_is_caught():
    stage = _DetectStage(load_checkpoint("flight").model)
    with torch.no_grad():
        stage.detector.head.bias[-1] += 0.2
    with pytest.raises(HazehawkError, match="differs"):
        check_graph(load_bundle("flight")["detect"].graph("fp32").read(), stage, (96, 64))


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="not a hazehawk checkpoint"):
        export_bundle([str(tmp_path / "a.pt")], tmp_path / "bundle")
