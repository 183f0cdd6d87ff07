import json
import os
import shutil
import signal
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest

from hazehawk.bundle import SHIPPED
from hazehawk_data.degrade import degrade
from support import COMMAND, cli, records, refused, write_video


@pytest.fixture
def folder(tmp_path, image):
    (tmp_path / "in").mkdir()
    for name in ("a.jpg", "b é.PNG"):
        (tmp_path / "in" / name).write_bytes(cv2.imencode(name[-4:].lower(), image)[1])
    return tmp_path / "in"


def video_times(path):
    with av.open(str(path)) as container:
        return [round(frame.time, 3) for frame in container.decode(video=0)]


def test_run_gives_the_documented_record(folder):
    done = cli("run", folder / "a.jpg")
    (record,) = records(done.stdout)
    detection = record.pop("detections")[0]
    assert record.pop("latency_ms") > 0
    assert record == {
        "version": 1, "frame": 0, "source": "a.jpg", "status": "ok", "time_s": 0.0,
        "width": 640, "height": 360, "enhanced": [],
    }  # fmt: skip
    assert list(detection) == ["box", "score", "label"]
    assert "at size 640 on" in done.stderr


def test_a_video_keeps_its_frames_and_times_in_both_outputs(tmp_path, image):
    source = write_video(tmp_path / "a.mp4", [image] * 5, [0, 40, 200, 210, 500])
    cli("run", source, "--out", tmp_path / "new/a.jsonl", "--video", tmp_path / "out.mp4")
    times = [record["time_s"] for record in records((tmp_path / "new/a.jsonl").read_text())]
    assert times == video_times(tmp_path / "out.mp4") == [0, 0.04, 0.2, 0.21, 0.5]


def test_a_bad_file_costs_only_itself_and_side_files_nothing(folder, tmp_path, image):
    cv2.imwrite(str(folder / "c.png"), image[:101, :1])
    for name in ("._a.jpg", "Thumbs.db", "a.txt", "flight.SRT", "aa\nbad.jpg"):
        (folder / name).write_text("junk")
    done = cli("run", folder, "--video", tmp_path / "out.mkv", code=2)
    assert [record["source"] for record in records(done.stdout)] == ["a.jpg", "b é.PNG", "c.png"]
    assert "aa\\nbad.jpg" in done.stderr.splitlines()[-1]
    assert video_times(tmp_path / "out.mkv") == [0, 0.5, 1]


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4", "a.txt", "a"])
@pytest.mark.parametrize("content", [None, b"", b"not media\n" * 9])
def test_an_unusable_source_gets_one_line_and_spares_the_output(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    (tmp_path / "out.jsonl").write_text("earlier")
    assert str(tmp_path / name) in refused("run", tmp_path / name, "--out", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    "words",
    [["--size", "x"], ["--conf", "2"], ["--enhance", "yes"], ["--nope"], ["--video", "a.gif"]],
    ids=str,
)
def test_wrong_usage_gets_one_line(folder, words):
    assert refused("run", folder, *words).startswith("hazehawk: ")


def test_no_output_overwrites_an_input_or_another_output(folder, tmp_path, image):
    source = write_video(tmp_path / "a.mp4", [image])
    os.link(source, tmp_path / "link.mp4")
    assert "overwrite the input" in refused("run", source, "--video", tmp_path / "link.mp4")
    assert "overwrite the input" in refused(
        "enhance", folder / "b é.PNG", "--out", link_png(folder)
    )
    shutil.copy(folder / "a.jpg", folder / "a.jpeg")
    assert "overwrite the output" in refused("enhance", folder, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def link_png(folder):
    (folder.parent / "links").mkdir()
    (folder.parent / "links/b é.png").symlink_to(folder / "b é.PNG")
    return folder.parent / "links"


def test_ctrl_c_leaves_valid_outputs_that_agree(tmp_path, image):
    source = write_video(tmp_path / "a.mp4", [image[:96, :160]] * 3000)
    command = [*COMMAND, "run", source, "--video", tmp_path / "out.mp4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        written = records(first + process.stdout.read())
    assert process.returncode == 130
    assert len(written) == len(video_times(tmp_path / "out.mp4")) < 3000
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "out.mp4"]


def test_a_closed_pipe_ends_the_run_quietly(tmp_path, image):
    source = write_video(tmp_path / "a.mp4", [image] * 200)
    with subprocess.Popen(
        [*COMMAND, "run", source], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()


def test_enhance_writes_full_size_pngs_by_stem(folder, tmp_path, image):
    large = cv2.resize(image, (1501, 845))
    cv2.imwrite(str(folder / "dark.jpg"), degrade(large, "dark", 2))
    write_video(folder / "clip.mp4", [image] * 2)
    cli("enhance", folder, "--out", tmp_path / "out")
    written = {path.name: cv2.imread(str(path)) for path in (tmp_path / "out").iterdir()}
    assert set(written) == {"a.png", "b é.png", "clip_000000.png", "clip_000001.png", "dark.png"}
    assert np.array_equal(written["b é.png"], image)
    assert written["dark.png"].shape == large.shape
    assert written["dark.png"].mean() == pytest.approx(large.mean(), rel=0.25)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 9', "upgrade"),
        ('"sha256": "', '"sha256": "0', "checksum"),
        ('"file": "', '"file": "../', "outside the bundle"),
        ('"grid"', '"other"', "cannot run"),
        ('"classes"', '"names"', "'classes' is missing"),
        ('"car",', "", "9 classes"),
        ("{", "", "not a usable manifest"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(folder, tmp_path, old, new, cause):
    manifest = shutil.copytree(SHIPPED / "flight", tmp_path / "bundle") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    assert cause in refused("run", folder / "a.jpg", "--model", tmp_path / "bundle")


def test_running_loads_no_torch_and_no_telemetry(folder, tmp_path):
    script = (
        "import sys, json, hazehawk\n"
        "for backend in ('auto', 'onnxruntime'):\n"
        "    list(hazehawk.Pipeline(backend=backend, precision='fp32').stream(sys.argv[1]))\n"
        "print(json.dumps(list(sys.modules)))"
    )
    home = tmp_path / "home"
    home.mkdir()
    done = subprocess.run(
        [sys.executable, "-c", script, folder], env={"HOME": home}, capture_output=True, check=True
    )
    loaded = {name.partition(".")[0] for name in json.loads(done.stdout)}
    assert not loaded & {"torch", "openvino_telemetry", "hazehawk_data"}
    assert not list(home.iterdir())  # both libraries store an identifier there when they report
