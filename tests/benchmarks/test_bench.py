"""What the benchmark reports, never how fast anything is."""

import copy
import json
import re
import time

import numpy as np
import pytest
from click.testing import CliRunner

from hazehawk import Frame, InputError, Options, Picture
from hazehawk.plan import Plan
from hazehawk_bench import document, tiling
from hazehawk_bench.baseline import regressions
from hazehawk_bench.html_report import render
from hazehawk_bench.ours import Camera
from hazehawk_bench.peers import Peers, ap50_on, detections_in
from hazehawk_bench.sensors import read_jetson
from hazehawk_data.dataset import IGNORED, Dataset, Sample
from hazehawk_data.render import rendered_dataset
from support import ROOT, cli, refused, write_visdrone

QUICK = ["--frames", 6, "--rounds", 2, "--frame", "320x180"]


@pytest.fixture(scope="module")
def report():
    words = [
        "--sweep",
        "size=96,160",
        "--enhance",
        "on",
        "--floor",
        "--json",
        "--backend",
        "onnxruntime",
    ]
    return json.loads(cli("bench", *QUICK, *words).stdout)


def test_a_sweep_reports_every_figure_for_every_set_up(report):
    assert [(r["role"], r["size"]) for r in report["results"]] == [
        ("hazehawk", 96),
        ("hazehawk", 160),
        ("floor", 96),
        ("floor", 96),
    ]
    for row in report["results"]:
        assert row["frames"] == 12 and min(row["fps"], row["startup_s"], row["peak_memory_mb"]) > 0
        assert list(row["latency_ms"].values()) == sorted(row["latency_ms"].values())
    stages = {"decode", "scale", "dehaze", "illumination", "correct", "detect", "boxes"}
    assert report["results"][0]["stage_ms"].keys() == stages


@pytest.mark.parametrize("interface", ["folder", "array"])
def test_a_paced_run_accounts_for_every_frame(interface):
    (row,) = json.loads(
        cli("bench", *QUICK, "--interface", interface, "--fps", 5000, "--json").stdout
    )["results"]
    assert row["frames"] + row["dropped"] == 12


def test_a_camera_drops_what_a_slow_consumer_misses_and_keeps_the_last():
    camera, seen = Camera(1000), []
    for frame in camera.film(Frame(Picture((), (1, 1)), index=i) for i in range(10)):
        seen.append(frame.index)
        time.sleep(0.02)
    assert (seen, camera.dropped) == ([0, 9], 8)


def test_the_report_is_self_contained_and_names_stay_text(report):
    hostile = copy.deepcopy(report)
    hostile["results"][0] |= {"name": "<script>$x$", "workload": "<img src=x>", "ap50": 20.0}
    page = render(hostile)
    assert not re.search(r"<script|<img|<link|href=\"[^#]", page)
    assert page.count("<svg") == 5 and "&lt;script&gt;$x$" in page


@pytest.mark.parametrize(
    ("figure", "factor", "count"),
    [("fps", 1.1, 0), ("fps", 2, 1), ("fps", 0.5, 0), ("peak_memory_mb", 0.5, 1)],
)
def test_only_what_got_worse_is_a_regression(report, figure, factor, count):
    baseline = copy.deepcopy(report)
    baseline["results"][0][figure] *= factor
    assert len(regressions(report, baseline, 0.15)) == count


def test_a_baseline_that_cannot_be_compared_does_not_pass(report, tmp_path):
    for change in ({"results": []}, {"hardware": {}}):
        with pytest.raises(InputError):
            regressions(report, report | change, 0.15)
    (tmp_path / "old.json").write_text("[]")
    assert "not the JSON" in refused("bench", "--baseline", tmp_path / "old.json")


def test_a_regression_fails_the_command(report, tmp_path):
    baseline = copy.deepcopy(report)
    baseline["results"][0]["fps"] = 1e9
    (tmp_path / "old.json").write_text(json.dumps(baseline))
    words = [
        "--size",
        96,
        "--enhance",
        "on",
        "--backend",
        "onnxruntime",
        "--baseline",
        tmp_path / "old.json",
    ]
    assert "fps went from" in cli("bench", *QUICK, *words, code=1).stderr


def test_jetsons_sysfs_gives_watts_and_degrees(tmp_path):
    monitor = "bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1"
    files = {
        f"{monitor}/in1_label": "VDD_IN\n",
        f"{monitor}/in1_input": "5000",
        f"{monitor}/curr1_input": "1500",
        "class/thermal/thermal_zone0/temp": "48500",
        "class/thermal/thermal_zone1/temp": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_jetson(tmp_path) == (7.5, 48.5)


def test_a_peer_is_quantised_again_when_its_calibration_images_change(tmp_path):
    image = tmp_path / "calibration/images/a.jpg"
    image.parent.mkdir(parents=True)
    peers, plan = Peers("python", (), (), tmp_path), Plan.of(Options())

    def exports(form):
        for content in (b"old", b"old", b"new"):
            image.write_bytes(content)
            yield peers._job("a.yaml", form, (64, 64), plan)["folder"]

    assert [len(set(exports(form))) for form in ("onnx", "openvino-int8")] == [1, 2]


def test_a_peers_boxes_are_scored_by_class_name():
    boxes = np.float32([[0, 0, 9, 9], [20, 20, 29, 29]])
    dataset = Dataset(("car", "van"), (Sample("a", None, boxes, np.array([0, 1])),))
    found = detections_in({"names": ["van", "car"], "boxes": [[[0, 0, 9, 9, 0.1, 1]]]})
    assert ap50_on(dataset, found, 100) == 50


def test_tiling_is_scored_on_the_validation_split_with_its_crowds(tmp_path, monkeypatch):
    rendered = rendered_dataset(3, size_wh=(64, 36))
    for name, samples in (("train", rendered.samples[:2]), ("val", rendered.samples[2:])):
        write_visdrone(tmp_path / name, Dataset(rendered.classes, samples))
    monkeypatch.setattr(tiling, "accuracy", lambda dataset: {"split": dataset.part})
    done = CliRunner().invoke(tiling.main, ["accuracy", str(tmp_path)])
    assert json.loads(done.stdout)["split"] == "val"
    box, picture = np.float32([[0, 0, 9, 9]]), rendered.samples[0].image
    crowd = Sample("a", picture, box, np.array([IGNORED]), np.array([3]))
    assert tiling.mosaic([crowd] * 2, (128, 36)).held_ids.tolist() == [3, 3]


def test_the_docs_page_is_what_the_raw_results_generate():
    assert (ROOT / document.PAGE).read_text() == document.page(ROOT / document.RESULTS)
