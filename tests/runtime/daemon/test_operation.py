"""Configuration, systemd, the choice of processor, and the checks before a flight."""

import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from datetime import datetime

import numpy as np
import pytest

from hazehawk import InputError, SetupError, cascades
from hazehawk.client import Client
from hazehawk.daemon import pipelines
from hazehawk.daemon.config_file import load_config
from hazehawk.live.camera import Camera
from hazehawk.live.feed import Feed, Shot
from hazehawk_bench.rig import PATIENCE_S, Served, camera_table, free_port, next_status
from support import ROOT, cli, needs_program, refused

CAMERA = '[[camera]]\nname = "front"\nsource = "udp://127.0.0.1:5600"\n'
BALL = "gst:videotestsrc is-live=true pattern=ball ! video/x-raw,framerate=15/1"
# The real daemon, with faults that the pixels of a pushed frame ask for.
FAULTY = """
import time, hazehawk.cli, hazehawk.backends.openvino as a, hazehawk.backends.onnxruntime as b
def faulty(run):
    def call(self, image):
        if image[0, 0, 0] == 1: time.sleep(1000)
        if image[0, 0, 0] == 3: time.time_ns = lambda now=time.time_ns: now() + 10**18
        return run(self, image) * (float("nan") if image[0, 0, 0] == 2 else 1)
    return call
for runner in a.OpenVinoRunner, b.OnnxRuntimeRunner: runner.__call__ = faulty(runner.__call__)
hazehawk.cli.main()
"""


def load(folder, text):
    (folder / "flight.toml").write_text(text)
    return load_config(folder / "flight.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "camera: this is required"),
        ("camera = []", "number of cameras"),
        (CAMERA + "max-det = 3", "camera 1: there is no key 'max-det'; the nearest is 'max_det'"),
        (CAMERA + "[htpp]", "the nearest is 'http'"),
        (CAMERA + '[recording]\nfoldr = "a"', "recording: there is no key 'foldr'"),
        (CAMERA.replace("[[camera]]", "[camera]"), "two brackets"),
        (CAMERA + 'size = "640"', "camera 1 size: Input should be a valid integer"),
        (CAMERA + "conf = nan", "conf must be from 0 to 1"),
        (CAMERA + 'classes = ["person2"]', "no class 'person2'"),
        (CAMERA + 'model = "nowhere"', "nowhere"),
        (CAMERA + 'frame = "big"', "such as 1920x1080"),
        (CAMERA + CAMERA, "two cameras have the name"),
        (CAMERA + CAMERA.replace("front", "rear"), "two listeners have the address"),
        (CAMERA + camera_table("a", "rtp://localhost:5599"), "two listeners"),
        (CAMERA + '[mavlink]\nurl = "udpin://:5600"', "two listeners"),
        (CAMERA + "fov_deg = 60", "belongs under .camera.geo."),
        (CAMERA + '[http]\nlisten = "0.0.0.0:8080"', "set a token"),
        (CAMERA + '[http]\nlisten = "8080"', "like 127.0.0.1:8080"),
        (CAMERA + '[http]\ntoken = "hunter2"', "16 characters"),
        (CAMERA + '[sockets]\ngroup = "no such group"', "no group"),
        (camera_table("a", "push"), "needs a socket"),
        (camera_table("a", "http://u:hunter2@127.0.0.1/"), "must be rtsp://"),
        (camera_table("a", "rtsp://u:hunter2#@127.0.0.1/"), "%23"),
        (camera_table("a", "rtsp://u:hunter2/main"), "bad port"),
        (camera_table("a", "rtp://127.0.0.1:5600?codec=vp8"), "h264|h265"),
        (camera_table("a", "udp://127.0.0.1"), "needs a port"),
        (CAMERA + "[camera.geo]\nfov_deg = 60\npitch_deg = -90", "needs telemetry"),
        (CAMERA + "[camera.geo]\nfov = 60", "camera 1 geo: .* 'fov_deg'"),
        (CAMERA + '[camera.geo]\ncalibration = "no.yaml"\npitch_deg = 0\n[mavlink]', "no.yaml"),
        (CAMERA + '[mavlink]\ncamera = "rear"', "no camera 'rear'"),
        (CAMERA + '[mavlink]\nannounce = ["persons"]', "no class 'persons'"),
        (CAMERA + '[mavlink]\nannounce = ["person"]', "add person to its classes"),
        (CAMERA + 'classes = ["person"]\n[mavlink]\nannounce = ["people"]', "some of person,"),
        (CAMERA + 'classes = ["person", "people"]', "one or the other"),
        ("version = 2\n" + CAMERA, "upgrade hazehawk"),
        (CAMERA + 'x = "rtsp://u:hunter2@', "line 4|end of document"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_file_is_refused_with_its_cause_and_without_its_password(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        load(tmp_path, text)
    assert "hunter2" not in str(raised.value)


def test_a_file_saved_on_windows_is_the_same_and_paths_are_relative_to_it(tmp_path):
    text = CAMERA + 'conf = 1\n[recording]\nfolder = "flights"\n'
    clean = load(tmp_path, text)
    assert clean == load(tmp_path, "\ufeff" + text.replace("\n", "\r\n"))
    assert clean.recording.folder == tmp_path / "flights"


def test_cameras_that_merge_people_share_a_model_and_each_keeps_its_own_classes(tmp_path, flight):
    asked = {"a": ["person"], "b": ["car", "person"], "c": ["pedestrian", "people"]}
    tables = "".join(
        camera_table(name, "push", 640, f"conf = 0.1\nclasses = {classes}")
        for name, classes in asked.items()
    )
    config = load(
        tmp_path, tables + '[detector]\ntrack = true\n[sockets]\nframes = "/run/frames"\n[mavlink]'
    )
    shot, found = Shot(flight.frame(0).read(), 0, 0, "ok", None), {}
    with ExitStack() as stack:
        opened = pipelines.open_pipelines(config, stack)
        for each in config.camera:
            pipeline = opened[config.shared_options(each)]
            feed = Feed(each.name, threading.Condition())
            camera = Camera(each.address, feed, pipeline, config.options(each))
            found[each.name] = camera.see(shot).detections
    assert len(opened) == 2  # one for each way to name people
    assert set(found["a"].labels) == {"person"} and found["a"].track_ids.all()
    assert set(found["b"].labels) == {"car", "person"}
    assert len(found["c"]) and set(found["c"].labels) <= {"pedestrian", "people"}


def test_check_accepts_the_example_and_refuses_a_misspelling(tmp_path):
    assert "is valid" in cli("serve", ROOT / "docs/flight.toml", "--check").stdout
    (tmp_path / "a.toml").write_text(CAMERA + "sise = 3")
    assert "'size'" in refused("serve", tmp_path / "a.toml", "--check")


def test_the_watchdog_outlasts_a_dead_camera_but_not_a_hung_detector(tmp_path):
    def marked(level):
        return np.full((72, 128, 3), (level, 99, 99), np.uint8)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(PATIENCE_S)
        variables = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "1000000"}
        variables |= {"HOME": str(tmp_path / "absent")}
        table = camera_table("front", "push", more='enhance = "off"')
        with (
            Served(tmp_path, table, [sys.executable, "-c", FAULTY], variables) as daemon,
            Client(daemon.frames_path, "front", PATIENCE_S) as client,
        ):
            assert [systemd.recv(99) for _ in range(5)] == [b"READY=1"] + [b"WATCHDOG=1"] * 4
            records = [client.push(marked(level)) * 0 or client.receive() for level in (2, 9, 3)]
            assert [record["status"] for record in records] == ["non_finite", "ok", "ok"]
            before, after = (datetime.fromisoformat(record["utc"]) for record in records[1:])
            assert (after - before).days > 10_000  # the wall clock stepped; nothing else did
            assert 0 < records[2]["time_s"] - records[1]["time_s"] < PATIENCE_S
            next_status(daemon.listen(), "no_video")

            client.push(marked(1))
            systemd.settimeout(3)
            with pytest.raises(TimeoutError):
                for _ in range(50):
                    systemd.recv(99)
            assert daemon.health()["cameras"]["front"]["status"] == "stalled"
            daemon.process.terminate()
            assert daemon.process.wait(10) == 0
    assert not (tmp_path / "absent").exists() and not daemon.frames_path.exists()


@needs_program("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "docs/hazehawk.service").read_text()
    (tmp_path / "a.service").write_text(
        unit.replace("/opt/hazehawk/bin/hazehawk", shutil.which("true"))
    )
    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "a.service"], capture_output=True
    )
    assert b"a.service" not in done.stderr and done.returncode == 0


def test_an_unusable_gpu_stops_the_daemon_unless_the_file_allows_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(pipelines.machine, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(cascades, "default_backend", lambda _: "torch")
    monkeypatch.setattr(cascades, "torch_runs", lambda _: False)
    with ExitStack() as stack:
        with pytest.raises(SetupError, match="cpu_fallback"):
            pipelines.open_pipelines(load(tmp_path, CAMERA), stack)
        for choice in ('backend = "onnxruntime"', 'backend = "tensorrt"\ncpu_fallback = true'):
            opened = pipelines.open_pipelines(
                load(tmp_path, f"{CAMERA}[detector]\n{choice}"), stack
            )
            assert next(iter(opened.values())).backend in ("openvino", "onnxruntime")
    (tmp_path / "flight.toml").write_text(f'{CAMERA}[detector]\nbackend = "tensorrt"')
    assert refused("serve", tmp_path / "flight.toml")


@needs_program("gst-launch-1.0")
def test_doctor_says_go_for_real_frames_and_no_go_without(tmp_path):
    port = free_port(socket.SOCK_STREAM)
    tables = camera_table("front", BALL) + f'[http]\nlisten = "127.0.0.1:{port}"\n'
    tables += '[recording]\nfolder = "flights"\n'
    (tmp_path / "a.toml").write_text(tables)
    report = cli("doctor", tmp_path / "a.toml").stdout
    assert report.endswith("\nGO\n") and "front: 320x240" in report and "minutes of" in report
    assert not list((tmp_path / "flights").iterdir())
    with Served(tmp_path, tables + camera_table("rear", "push")) as daemon:
        report = cli("doctor", daemon.config, code=1).stdout
        assert "restart it" in cli("doctor", tmp_path / "a.toml", code=1).stdout
    assert report.endswith("\nNO-GO\n") and "rear: no video" in report


def test_build_makes_the_engines_of_every_camera(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    tables = '[detector]\nengines = "engines"\nenhance = "off"\n'
    tables += camera_table("a", BALL, 128) + camera_table("b", BALL, 64)
    (tmp_path / "a.toml").write_text(tables)
    words = ["build", "--config", tmp_path / "a.toml", "--target", "rtx4090"]
    built = cli(*words).stdout.split()
    assert sorted(path.split("-")[-2] for path in built) == ["128x96", "64x64"]
    assert len(list(tmp_path.glob("engines/*.plan"))) == 2
    assert "size must come from" in refused(*words, "--size", 320)
