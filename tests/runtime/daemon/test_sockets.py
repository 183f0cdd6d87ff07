"""Pushing frames and subscribing, against the real daemon."""

import grp
import os
import random
import socket
import stat
import struct
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest

import hazehawk
from hazehawk import InputError, Picture, memfd
from hazehawk.client import Client
from hazehawk_bench.rig import PATIENCE_S, Served, camera_table, next_status, until
from support import records, refused


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    tables = camera_table("front", "push", 640) + camera_table("rogue", "push", 640)
    tables += camera_table("cars", "push", 640, 'classes = ["car"]\nmax_det = 2\nconf = 0.6')
    with Served(tmp_path_factory.mktemp("d"), tables) as served:
        yield served


def connect(daemon, camera="front"):
    return Client(daemon.frames_path, camera, PATIENCE_S)


def boxes(record):
    return np.array([found["box"] for found in record["detections"]])


def message(kind, body=b"", version=1, length=None):
    return b"HZHK" + struct.pack("<HHI", version, kind, length or len(body)) + body


def frame(slot=0, size=(64, 48), offset=0, pitch=192, layout=0, capture_ns=0):
    fields = 7, capture_ns, slot, *size, layout, 0, 0, offset, 0, 0, pitch, 0, 0
    return message(4, struct.pack("<QqIIIBBBx6I", *fields))


def raw_client(daemon, content=bytes(64 * 48 * 3), sealed=True):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(PATIENCE_S)
    client.connect(str(daemon.frames_path))
    client.sendall(message(1, b"rogue"))
    assert client.recv(12) == message(2)
    with open(memfd.create("slot"), "wb", buffering=0) as memory:
        memory.write(content)
        if sealed:
            memfd.seal_size(memory.fileno())
        socket.send_fds(client, [message(3, bytes(4))], [memory.fileno()])
    return client


def test_a_pushed_frame_gives_what_the_pipeline_gives_to_every_subscriber(daemon, pipeline, image):
    listeners = [daemon.listen() for _ in range(3)]
    with connect(daemon) as client:
        client.push(image, 2**40, capture_ns := time.monotonic_ns())
        record = client.receive()
    assert (record["frame"], record["capture_ns"]) == (2**40, capture_ns)
    assert boxes(record) == pytest.approx(pipeline.detect(image).boxes_xyxy, abs=0.06)
    for heard in listeners:
        until(lambda heard=heard: record in [other for _, other in heard])


def test_yuv_layouts_colours_and_pitches_are_honoured(daemon, pipeline, image):
    y, u, v = np.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel(), [230400, 288000])
    y, u, v = y.reshape(360, 640), u.reshape(180, 320), v.reshape(180, 320)
    with connect(daemon) as client:
        for planes in ((y, u, v), (y, np.dstack([u, v]))):
            picture = Picture.from_planes(*planes, matrix="bt709", full_range=True)
            client.push(picture)
            expected = pipeline.detect(picture).boxes_xyxy
            assert boxes(client.receive()) == pytest.approx(expected, abs=0.06)
    padded = np.pad(image.reshape(360, -1), ((1, 0), (0, 77)))
    with raw_client(daemon, padded.tobytes()) as client, client.makefile("rb") as replies:
        client.sendall(frame(size=(640, 360), offset=1997, pitch=1997))
        (record,) = records(replies.read(struct.unpack("<8xI", replies.read(12))[0])[16:])
    assert boxes(record) == pytest.approx(pipeline.detect(image).boxes_xyxy, abs=0.06)


def test_cameras_share_one_model_and_keep_their_own_selection(daemon, image):
    with hazehawk.Pipeline(classes="car", conf=0.6, max_det=2) as own, connect(daemon, "cars") as c:
        c.push(image)
        record = c.receive()
        assert boxes(record) == pytest.approx(own.detect(image).boxes_xyxy, abs=0.06)
    assert record["status"] == "max_det" and len(daemon.health()["pipelines"]) == 1


def test_a_flood_is_dropped_counted_and_starves_no_other_camera(daemon, image):
    before = daemon.health()["cameras"]["rogue"]
    with connect(daemon, "rogue") as flood, connect(daemon) as slow:
        slow.push(image, 5)
        for index in range(200):
            flood.acquire(640, 360).planes[0][:] = image
            flood.push(np.roll(image, index, 1), index)
        assert slow.receive()["frame"] == 5
        seen = [flood.receive()["frame"]]
        while seen[-1] != 199:
            seen.append(flood.receive()["frame"])
        assert seen == sorted(seen) and len(seen) + flood.dropped == 200
        after = daemon.health()["cameras"]["rogue"]
        frames, dropped = (after[key] - before[key] for key in ("frames", "dropped"))
        assert frames + dropped == 200 and dropped > 0


def test_a_client_that_asks_late_gets_the_newest_record(daemon, image):
    with connect(daemon, "rogue") as client:
        for _ in range(4):
            with pytest.raises(InputError, match="whole number"):
                client.push(image, capture_ns=time.monotonic() * 1e9)
        for index in range(6):
            client.push(image, index)
            time.sleep(0.1)
        time.sleep(1)
        assert (client.receive()["frame"], client.dropped) == (5, 5)


def test_an_old_frame_is_called_late(daemon, image):
    with connect(daemon, "rogue") as client:
        client.push(image[::-1], capture_ns=time.monotonic_ns() - 10**9)
        record = client.receive()
    assert record["status"] == "late" and record["latency_ms"] > 1000


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "starts with"),
        (message(4, length=2**31), "the limit is 256"),
        (message(4, version=9), "version 9"),
        (message(4, b"short"), "wrong length"),
        (frame()[:30], "middle of a message"),
        (frame(slot=1), "no memory"),
        (frame(slot=99), "below 16"),
        (frame(layout=9), "unknown"),
        (frame(size=(0, 0)), "no pixels"),
        (frame(size=(2**32 - 1, 2**32 - 1)), "megapixels"),
        (frame(offset=1), "beyond"),
        (frame(pitch=191), "overlap"),
        (frame(capture_ns=time.time_ns()), "CLOCK_MONOTONIC"),
        (None, "F_SEAL_SHRINK"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_client_is_told_why_and_costs_one_log_line(daemon, image, sent, cause):
    count = daemon.log.count("Hung up")
    with connect(daemon) as healthy:
        with raw_client(daemon, sealed=bool(sent)) as client:
            if sent:
                client.sendall(sent)
                client.shutdown(socket.SHUT_WR)
            assert cause in client.recv(999)[12:].decode()
        assert healthy.push(image) == healthy.receive()["frame"]
    assert daemon.log.count("Hung up") == count + 1


def test_mutated_frames_harm_and_leak_nothing(daemon):
    dice, before = random.Random(1), daemon.usage()
    for _ in range(150):
        mutant = bytearray(frame())
        mutant[dice.randrange(4, len(mutant))] = dice.randrange(256)
        with raw_client(daemon) as client:
            client.sendall(mutant)
    # The few frame shapes that stay compiled have threads of their own.
    until(lambda: all(daemon.usage()[key] < before[key] + 20 for key in ("descriptors", "threads")))
    assert daemon.process.poll() is None and "Traceback" not in daemon.log


def test_a_killed_client_frees_its_camera(daemon, image):
    script = (
        "import os, sys, numpy, hazehawk.client as c; client = c.Client(sys.argv[1], 'rogue');"
        " client.push(numpy.ones((1080, 1920, 3), 'u1')); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, daemon.frames_path]).returncode == -9
    with connect(daemon, "rogue") as client:
        with pytest.raises(InputError, match="another client"):
            connect(daemon, "rogue")
        with pytest.raises(TimeoutError):
            client.receive(0.01)
        assert client.push(image) == client.receive()["frame"]
    with pytest.raises(InputError, match="front, rogue, cars"):
        connect(daemon, "rear")


def test_a_subscriber_that_never_reads_gets_no_backlog_and_harms_no_other(daemon, image):
    heard = daemon.listen()
    with socket.socket(socket.AF_UNIX) as deaf, connect(daemon) as client:
        deaf.connect(str(daemon.records_path))
        for index in range(1000, 1060):
            client.push(np.roll(image, index, 1), index)
            client.receive()
            time.sleep(0.02)
        next_status(heard, "no_video", source="front")
        assert {r["frame"] for _, r in heard} >= {*range(1000, 1060)}
        deaf.settimeout(PATIENCE_S)
        with deaf.makefile("rb") as lines:
            late = [records(next(lines))[0] for _ in range(40)]
        assert sum(record["frame"] >= 1000 for record in late) < 25
    assert daemon.log.count("is slow") == 1


def test_the_c_client_pushes_and_receives(daemon, pipeline, image, cmake_build):
    subprocess.run(["cmake", "--build", cmake_build, "--target", "hazehawk_push"], check=True)
    y, u, v = np.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel(), [230400, 288000])
    chroma = np.stack([u, v], 1).reshape(180, 320, 2)

    def push(camera):
        words = [cmake_build / "hazehawk_push", daemon.frames_path, camera, "640", "360"]
        return subprocess.run(words, input=(bytes(y) + bytes(chroma)) * 5, capture_output=True)

    found = records(push("rogue").stdout)
    expected = pipeline.detect(Picture.from_planes(y.reshape(360, 640), chroma))
    assert [record["frame"] for record in found] == [0, 1, 2, 3, 4]
    assert boxes(found[-1]) == pytest.approx(expected.boxes_xyxy, abs=0.06)
    assert push("rear").returncode == 1 and b"no pushed camera" in push("rear").stderr


def test_sockets_are_private_and_a_second_daemon_is_refused(daemon, image):
    assert "another hazehawk is serving" in refused("serve", daemon.config)
    for path in (daemon.records_path, daemon.frames_path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with connect(daemon) as client:
        assert client.push(image) == client.receive()["frame"]


def test_a_named_group_may_connect_and_a_file_is_never_replaced(tmp_path):
    from hazehawk.daemon.listener import unix_listener

    with unix_listener(path := tmp_path / "s", group := grp.getgrgid(os.getgid()).gr_name):
        assert (stat.S_IMODE(path.stat().st_mode), path.group()) == (0o660, group)
    path.write_text("notes")
    with pytest.raises(hazehawk.SetupError, match="is a file"), unix_listener(path, None):
        pass
    assert path.read_text() == "notes"
