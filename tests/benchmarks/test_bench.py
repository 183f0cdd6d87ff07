"""What the benchmark reports, never how fast anything is."""

import copy
import json
import re
import time

import pytest

from hazehawk import Frame, InputError, Picture
from hazehawk_bench import document
from hazehawk_bench.baseline import regressions
from hazehawk_bench.html_report import render
from hazehawk_bench.ours import Camera
from hazehawk_bench.sensors import read_jetson
from support import ROOT, cli, refused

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


def test_the_docs_page_is_what_the_raw_results_generate():
    assert (ROOT / document.PAGE).read_text() == document.page(ROOT / document.RESULTS)
