"""Live sources, from real servers, through the real daemon."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from hazehawk import Pipeline
from hazehawk_bench.rig import (
    COMMAND,
    Process,
    Served,
    camera_table,
    free_port,
    next_status,
    rtsp_camera,
    udp_camera,
    until,
)
from support import needs_program, refused

pytestmark = needs_program("ffmpeg", "gst-launch-1.0")
GST = "gst:videotestsrc is-live=true {} ! video/x-raw,width=320,height=180,framerate=10/1"


def test_udp_camera_comes_late_is_killed_and_returns_with_another_size_and_codec(tmp_path):
    url = f"udp://127.0.0.1:{free_port()}"
    with Served(tmp_path, camera_table("front", url)) as daemon:
        heard = daemon.listen()
        _, blind = next_status(heard, "no_video")
        assert (blind["source"], blind["frame"], blind["detections"]) == ("front", -1, [])
        assert daemon.health()["status"] == "degraded"
        for scene, codec, width in (("320x180", "libx264", 320), ("256x192", "libx265", 256)):
            with udp_camera(url, f"testsrc2={scene}:rate=15", codec):
                _, record = next_status(heard, "ok", width=width)
                assert 0 < time.monotonic_ns() - record["capture_ns"] < 5e9
            next_status(heard, "no_video")
            assert daemon.health()["cameras"]["front"]["status"] == "no_video"
        ids = [record["frame"] for _, record in heard if record["frame"] >= 0]
        assert ids == sorted(set(ids))
        assert daemon.health()["cameras"]["front"]["reconnects"] >= 1


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_rtp_is_received_and_only_on_the_address_given(tmp_path, codec):
    port = free_port() & ~1
    url = f"rtp://127.0.0.1:{port}"
    with (
        Served(tmp_path, camera_table("front", f"{url}?codec={codec}")) as daemon,
        udp_camera(url, "testsrc2=320x180:rate=15", f"libx{codec[1:]}"),
    ):
        next_status(daemon.listen(), "ok", width=320, height=180)
        table = Path("/proc/net/udp").read_text() + Path("/proc/net/udp6").read_text()
        bound = {line.split()[1] for line in table.splitlines()}
        ours = {name for name in bound if name.endswith((f":{port:04X}", f":{port + 1:04X}"))}
        assert ours and all(name.startswith("0100007F:") for name in ours)


def test_rtsp_survives_a_stall_and_a_restart_and_keeps_its_password(tmp_path):
    port = free_port(socket.SOCK_STREAM)
    tables = camera_table("good", f"rtsp://pilot:hunter2@127.0.0.1:{port}/main")
    tables += camera_table("bad", f"rtsp://pilot:hunter3@127.0.0.1:{port}/main?password=hunter4")
    tables += camera_table("gst", "gst:rtspsrc location=rtsp://a:hunter5@127.0.0.1 nope=hunter5")
    with Served(tmp_path, tables + '[recording]\nfolder = "flights"') as daemon:
        heard = daemon.listen()
        with rtsp_camera(port, password="hunter2") as server:
            next_status(heard, "ok", source="good")
            until(lambda: "401" in daemon.health()["cameras"]["bad"]["fault"])
            server.send_signal(signal.SIGSTOP)
            next_status(heard, "no_video", source="good")
            server.send_signal(signal.SIGCONT)
            next_status(heard, "ok", source="good")
        with rtsp_camera(port, 256, 192, "hunter2"):
            next_status(heard, "ok", source="good", width=256)
        assert "hunter" not in f"{daemon.log} {daemon.health()} {heard}"


def test_black_frozen_and_stuck_cameras_say_so_and_hold_up_nothing(tmp_path):
    os.mkfifo(tmp_path / "never")
    url = f"udp://127.0.0.1:{free_port()}"
    tables = [
        camera_table("moving", GST.format("pattern=ball")),
        camera_table("black", GST.format("pattern=black")),
        camera_table("frozen", url),
        camera_table("stuck", f"gst:filesrc location={tmp_path / 'never'}"),
        camera_table("misspelt", "udp://127.0..1:5600"),
        camera_table("broken", "gst:nosuchelement"),
        camera_table("unplugged", "/dev/video63?size=640x480&fps=30"),
    ]
    still = "testsrc2=320x180:rate=15,loop=-1:1"
    with Served(tmp_path, "".join(tables)) as daemon, udp_camera(url, still):
        heard = daemon.listen()
        for name in ("black", "frozen"):
            next_status(heard, name, source=name)
        next_status(heard, "ok", source="moving", width=320)
        next_status(heard, "no_video", source="stuck")
        until(lambda: "nosuchelement" in daemon.health()["cameras"]["broken"]["fault"])
        assert "cannot be opened (Unicode" in daemon.health()["cameras"]["misspelt"]["fault"]
        assert "No such file" in daemon.health()["cameras"]["unplugged"]["fault"]
        assert "frozen" not in {r["status"] for _, r in heard if r["source"] == "moving"}
        daemon.process.terminate()
        assert daemon.process.wait(10) == 0
    until(lambda: subprocess.run(["pgrep", "-f", f"location={tmp_path}"]).returncode == 1)


@pytest.mark.parametrize("size_wh", [(854, 480), (427, 241)])
def test_gstreamer_frames_of_any_size_keep_their_rows(size_wh):
    caps = "video/x-raw,width={},height={}".format(*size_wh)
    with Pipeline(size=64) as pipeline:
        results = pipeline.stream(f"gst:videotestsrc is-live=true ! {caps}", pictures=True)
        image = next(result for result in results if result.picture).picture.bgr((70, 60))
        results.close()
    assert (
        image[:30, 5].min() > 230 and image[:30, 65, 0].min() > 230 > 30 > image[:30, 65, 1:].max()
    )


def test_b_frames_keep_their_order_in_time(tmp_path):
    url = f"udp://127.0.0.1:{free_port()}"
    words = "ffmpeg -nostdin -v error -re -f lavfi -i testsrc2=160x90:rate=5 -g 10 -threads 1"
    words += (
        f" -c:v libx264 -x264-params b-adapt=0:rc-lookahead=0 -f mpegts {url}?localaddr=127.0.0.1"
    )
    with (
        Served(tmp_path, camera_table("a", url, 64, "timeout_s = 5")) as daemon,
        Process(words.split()),
    ):
        heard = daemon.listen()
        until(lambda: sum(record["frame"] >= 0 for _, record in heard) > 18)
    times = [record["capture_ns"] for _, record in heard if record["frame"] >= 0][5:]
    assert times == sorted(set(times))


def test_frames_that_waited_in_a_socket_are_not_passed_off_as_fresh(tmp_path):
    url = f"udp://127.0.0.1:{free_port()}"
    tables = camera_table("front", url, more="timeout_s = 5")
    with Served(tmp_path, tables) as daemon, udp_camera(url, "testsrc2=160x90:rate=20"):
        heard = daemon.listen()
        until(lambda: sum(record["status"] == "ok" for _, record in heard) > 20)
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        before, count = heard[-1][1], len(heard)
        daemon.process.send_signal(signal.SIGCONT)
        until(lambda: len(heard) > count + 5)
        for _, record in heard[count : count + 5]:
            since_s = (record["frame"] - before["frame"]) / 20  # by the camera's own rate
            assert (record["capture_ns"] - before["capture_ns"]) / 1e9 < since_s + 0.3
        assert daemon.health()["cameras"]["front"]["dropped"] >= 15


def test_run_reads_a_camera_until_it_is_interrupted(tmp_path):
    url = f"udp://127.0.0.1:{free_port()}"
    words = [*COMMAND, "run", url, "--size", "128", "--video", tmp_path / "a.mp4"]
    with Process(words, stdout=subprocess.PIPE, text=True) as run:
        assert json.loads(next(run.stdout))["status"] == "no_video"
        with udp_camera(url):
            record = next(r for r in map(json.loads, run.stdout) if r["status"] == "ok")
            run.send_signal(signal.SIGINT)
            assert run.wait(20) == 130
    assert (record["source"], record["width"]) == (url, 320)
    assert (tmp_path / "a.mp4").stat().st_size
    assert "hunter2" not in refused("enhance", "rtsp://a:hunter2@127.0.0.1", "--out", tmp_path)
