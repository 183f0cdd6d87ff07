"""Recordings, read back by libraries that did not write them."""

import json
import resource
import time
from dataclasses import replace

import cv2
import mcap.reader
import numpy as np
import pytest
from mcap_ros2.decoder import DecoderFactory
from rosbags.highlevel import AnyReader

from flying import found, pose, result
from hazehawk.client import Client
from hazehawk.daemon.config import Recording
from hazehawk.daemon.recorder import Recorder, topic_of
from hazehawk_bench.rig import PATIENCE_S, Served, camera_table, until
from support import cli, records

NAME = "1 <b>é"
TOPIC = "/x31x20x3cbx3exe9"


def serve(folder, settings=""):
    table = camera_table(NAME, "push", 640, "track = true")
    return Served(folder, f'{table}[recording]\nfolder = "flights"\n{settings}\n')


def fly(daemon, image, frames, pause_s=0.0):
    with Client(daemon.frames_path, NAME, PATIENCE_S) as client:
        for index in frames:
            client.push(np.roll(image, index % 50, 1), index)
            yield client.receive()
            time.sleep(pause_s)


def read(paths, suffix):
    for path in sorted(paths):
        with path.open("rb") as file:
            reader = mcap.reader.make_reader(file, True, [DecoderFactory()])
            yield from (m.decoded_message for m in reader.iter_decoded_messages([TOPIC + suffix]))


def recorded_ids(folder):
    kept = (json.loads(text.data) for text in read(folder.rglob("*.mcap"), "/record"))
    return [record["frame"] for record in kept if record["frame"] >= 0]


def test_ros_readers_get_every_detection_and_frame(tmp_path, image):
    with serve(tmp_path, "frames_fps = 240\nsegment_s = 1") as daemon:
        sent = list(fly(daemon, image, range(20), 0.08))
        list(fly(daemon, image * 0, [20]))
        daemon.process.terminate()
        assert daemon.process.wait(10) == 0
    segments = sorted(tmp_path.glob("flights/flight-0001/*.mcap"))
    assert len(segments) > 1 and recorded_ids(tmp_path) == list(range(21))
    with AnyReader(segments) as bag:
        arrays = [
            bag.deserialize(content, link.msgtype)
            for link, _, content in bag.messages()
            if link.msgtype == "vision_msgs/msg/Detection2DArray"
        ]
    for reading in (arrays, list(read(segments, "/detections"))):
        for array, record in zip(reading, sent, strict=True):  # none for the black frame
            assert array.header.frame_id == NAME and abs(array.header.stamp.sec - time.time()) < 600
            for got, wanted in zip(array.detections, record["detections"], strict=True):
                x1, y1, x2, y2 = wanted["box"]
                (result,), centre = got.results, got.bbox.center.position
                assert (centre.x, centre.y) == ((x1 + x2) / 2, (y1 + y2) / 2)
                assert (got.bbox.size_x, got.bbox.size_y) == (x2 - x1, y2 - y1)
                assert (result.hypothesis.class_id, result.hypothesis.score, got.id) == (
                    wanted["label"], wanted["score"], str(wanted.get("track") or ""),
                )  # fmt: skip
    assert any(found.id for found in arrays[-1].detections)
    first = next(read(segments, "/image/compressed"))
    assert cv2.PSNR(cv2.imdecode(np.frombuffer(first.data, np.uint8), 1), image) > 30


def test_a_killed_daemon_leaves_whole_files_and_restarts_beside_them(tmp_path, image):
    with serve(tmp_path) as daemon:
        list(fly(daemon, image, range(10), 0.12))
        time.sleep(1.5)
        list(fly(daemon, image, range(10, 13)))
    (segment,) = tmp_path.glob("flights/*/*")
    content = segment.read_bytes()
    assert recorded_ids(tmp_path)[:10] == list(range(10))
    with serve(tmp_path) as daemon:
        list(fly(daemon, image, [99]))
        until(lambda: daemon.health()["recording"]["bytes"])
    assert segment.read_bytes() == content and (tmp_path / "flights/flight-0002").is_dir()

    def replayed(damaged):
        (tmp_path / "cut.mcap").write_bytes(damaged)
        return records(cli("run", tmp_path / "cut.mcap").stdout)

    whole, kept = replayed(content), len(content) - 100
    for damaged in (content[:kept], content[:kept] + bytes(8192)):
        rest = replayed(damaged)
        assert rest == whole[: len(rest)] and whole[-1]["time_s"] - rest[-1]["time_s"] < 2


def test_the_cap_costs_frames_then_detections_and_never_an_earlier_flight(tmp_path, image):
    earlier = tmp_path / "flights/flight-0041/00001.mcap"
    earlier.parent.mkdir(parents=True)
    earlier.write_bytes(bytes(800_000))
    with serve(tmp_path, "max_mb = 1\nframes_fps = 240") as daemon:
        statuses = []
        for _ in fly(daemon, image, range(2000)):
            statuses.append(daemon.health()["recording"]["status"])
            if statuses[-1] == "full":
                break
        assert list(dict.fromkeys(statuses)) == ["ok", "no_frames", "full"]
        assert daemon.health()["status"] == "degraded" and daemon.log.count("is full") == 1
        daemon.process.terminate()
        daemon.process.wait(10)
    flight = tmp_path / "flights/flight-0042"
    assert earlier.read_bytes() == bytes(800_000)
    assert 100_000 < sum(file.stat().st_size for file in flight.iterdir()) <= 200_000
    ids, frames = recorded_ids(flight), list(read(flight.iterdir(), "/image/compressed"))
    assert ids == list(range(len(ids))) and 0 < len(frames) < len(ids)


def test_a_full_disk_costs_one_log_line_and_recording_resumes(tmp_path, image):
    with serve(tmp_path) as daemon:

        def limit_files(size):
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, -1))

        flying = fly(daemon, image, range(10_000), 0.05)
        until(lambda: next(flying) and daemon.health()["recording"]["bytes"] > 10_000)
        limit_files(daemon.health()["recording"]["bytes"] + 2000)
        until(lambda: next(flying) and daemon.health()["recording"]["status"] == "failing")
        assert next(flying)["detections"] and 0 in recorded_ids(tmp_path)
        limit_files(-1)
        until(lambda: next(flying) and daemon.health()["recording"]["status"] == "ok")
        assert daemon.log.count("Cannot record") == 1
    assert len(list(tmp_path.rglob("*.mcap"))) == 2


def test_a_folder_that_is_unusable_at_the_start_stops_only_the_recording(tmp_path, image):
    (tmp_path / "flights").touch()
    with serve(tmp_path, "frames_fps = 240") as daemon:
        flying = fly(daemon, image, range(10_000), 0.1)
        assert next(flying)["detections"] and daemon.health()["recording"]["status"] == "failing"
        (tmp_path / "flights").unlink()
        # The first sync may fall between a record and its frame.
        until(lambda: next(flying) and daemon.health()["recording"]["bytes"] > 50_000)
    assert list(read(tmp_path.rglob("*.mcap"), "/image/compressed"))


def test_geojson_tracks_the_records_of_a_camera_that_did_not_track(tmp_path):
    geo = {"fov_deg": 60, "pitch_deg": -90}
    about = {"cameras": {"front": {"geo": geo}}, "vehicle": {}}
    recorder = Recorder(Recording(folder=tmp_path), about, rehearse=False)
    for step in range(6):
        boxes = [[100 + step, 100, 110 + step, 125], [600, 300 - step, 640, 320 - step]]
        seen = found(boxes, [0, 1])[: 1 if step == 3 else 2]
        seen = replace(result(seen, 5 + step / 10), time_s=step / 10)
        recorder.record_mavlink(pose(step / 10), seen.capture_ns)
        recorder.record(seen, json.dumps(seen.record()).encode())
    recorder.close(PATIENCE_S)
    cli("run", tmp_path / "flight-0001", "--geojson", tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    tracks = {each["properties"]["label"]: each["properties"]["sightings"] for each in features}
    assert tracks == {"pedestrian": 6, "car": 5} and all(each["geometry"] for each in features)


@pytest.mark.parametrize("name", ["front", "a b", "é", "9", "_x"])
def test_any_camera_name_makes_a_ros_topic(name):
    topic = topic_of(name)[1:]
    assert topic.isascii() and topic.isidentifier() and (topic == name) == (name == "front")
