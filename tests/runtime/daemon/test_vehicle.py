"""The daemon with a pretend autopilot and MAVSDK as its ground station, and the debrief after."""

import itertools
import json
import queue
import socket
import threading
import time

import cv2
import mavsdk
import numpy as np
import pymap3d
import pytest
from mavsdk.plugins.camera import Camera
from mavsdk.plugins.mavlink_direct import MavlinkDirect

from flying import pose
from hazehawk.client import Client
from hazehawk_bench.rig import PATIENCE_S, Served, camera_table, free_port, until
from support import cli, records, refused

FOCAL = 500.0
LENS = {"camera_matrix": [FOCAL, 0, 319.5, 0, FOCAL, 179.5, 0, 0, 1], "dist_coeffs": [0] * 5}


def assert_placed(record):
    """Looking straight down from 100 m with north at the top, a pixel is 0.2 m."""
    assert record["detections"]
    for found in record["detections"]:
        x, y = np.reshape(found["box"], (2, 2)).mean(axis=0) - (320, 180)
        position = found["position"]
        north, east, _ = pymap3d.geodetic2ned(position["lat"], position["lon"], 400, 47, 8, 400)
        assert (north, east) == pytest.approx((-y / 5, x / 5), abs=0.1)


def test_a_flight_is_located_told_to_the_pilot_and_replayed(tmp_path, image):
    port, flying, heard = free_port(), threading.Event(), queue.SimpleQueue()
    (tmp_path / "lens.json").write_text(json.dumps(LENS))
    geo = '[camera.geo]\ncalibration = "lens.json"\npitch_deg = -90'
    tables = camera_table("down", "push", 640, f"max_det = 30\n{geo}")
    tables += f'[mavlink]\nurl = "udpin://127.0.0.1:{port}"\nannounce = ["car"]\n'
    tables += '[recording]\nfolder = "flights"\nframes_fps = 240\n'

    def autopilot():
        with socket.socket(type=socket.SOCK_DGRAM) as link:
            while flying.is_set():
                link.sendto(pose(time.monotonic()), ("127.0.0.1", port))
                time.sleep(0.05)

    shifts = itertools.cycle(range(3))  # a picture that repeats would be taken for a frozen camera

    def see():
        client.push(np.roll(image, next(shifts), 1))
        return client.receive()

    def next_message(field):
        while True:
            assert see()
            if not heard.empty() and field in (fields := heard.get()):
                yield fields
            else:
                yield None

    station = mavsdk.Configuration.create_with_component_type(mavsdk.ComponentType.GROUND_STATION)
    with (
        Served(tmp_path, tables) as daemon,
        Client(daemon.frames_path, "down", PATIENCE_S) as client,
        mavsdk.Mavsdk(station) as sdk,
    ):
        assert see()["geo"] == {"status": "no_telemetry"}
        sdk.add_any_connection(f"udpout://127.0.0.1:{port}")
        (system,) = until(sdk.get_systems)
        camera, direct = Camera(system), MavlinkDirect(system)
        until(lambda: camera.camera_list().cameras)
        for name in ("STATUSTEXT", "CAMERA_TRACKING_GEO_STATUS"):
            direct.subscribe_message(name, lambda m, _: heard.put(json.loads(m.fields_json)))
        flying.set()
        threading.Thread(target=autopilot, daemon=True).start()
        until(lambda: see()["geo"]["status"] == "ok")
        assert_placed(record := see())
        assert record["status"] == "max_det" and daemon.health()["mavlink"]["status"] == "ok"

        best = record["detections"][0]
        camera.track_point(100, *np.reshape(best["box"], (2, 2)).mean(axis=0) / (640, 360), 0.01)
        target = until(next_message("lat").__next__)
        assert target["lat"] / 1e7 == pytest.approx(best["position"]["lat"], abs=1e-5)
        assert until(next_message("text").__next__)["text"].startswith("car ")

        flying.clear()
        until(lambda: daemon.health()["mavlink"]["status"] == "lost")
        record = see()
        assert record["detections"] and record["geo"]["status"] == "stale_telemetry"
        daemon.process.terminate()
        assert daemon.process.wait(10) == 0

    (tmp_path / "lens.json").unlink()
    flight = tmp_path / "flights/flight-0001"
    for words in (["--as-recorded"], ["--geojson", tmp_path / "a.geojson"]):
        replayed = records(cli("run", flight / "00001.mcap", *words).stdout)
        assert_placed(next(each for each in replayed if each["geo"]["status"] == "ok"))
    feature = json.loads((tmp_path / "a.geojson").read_text())["features"][0]
    assert feature["geometry"]["coordinates"] == pytest.approx((8, 47), abs=1e-3)
    assert "need frames" in refused("run", flight, "--as-recorded", "--size", 320)
    assert "overwrite" in refused("run", flight, "--out", flight / "00001.mcap")
    cv2.imencode(".png", image)[1].tofile(tmp_path / "b.mcap")
    assert "not an MCAP" in refused("run", tmp_path / "b.mcap")
