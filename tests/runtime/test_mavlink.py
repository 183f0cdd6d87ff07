import json
import math
import os
import queue
import select
import socket
import time
import tty
from contextlib import ExitStack

import numpy as np
import pytest

from flying import found, mavlink, packet, pose, result
from hazehawk import InputError
from hazehawk.geo import GeoSettings, Locator, Telemetry
from hazehawk.mavlink import MavlinkCamera, MavlinkSettings
from hazehawk.mavlink.protocol import Camera
from hazehawk.packets import Splitter
from hazehawk_bench.rig import free_port, until

STATION = (255, 190)
SCENE = found(
    [[620, 340, 660, 380], [128, 72, 256, 144], [900, 600, 920, 640]], [0, 1, 0], [7, 8, 0]
)
WAIT_S = 20


def command(number, *params, to=(1, 100)):
    return packet("command_long", *to, number, 0, *[*params, *[0] * 7][:7], sender=STATION)


def located(detections):
    telemetry = Telemetry()
    telemetry.feed(pose(50), 0)
    return Locator(GeoSettings(fov_deg=70, pitch_deg=-90), telemetry).locate(result(detections, 0))


class Peer:
    """The other end of a link, read by pymavlink's own parser."""

    def __init__(self, source, read):
        self._source, self._read, self._parser = source, read, mavlink.MAVLink(None)
        self.heard, self._next = [], 0

    def expect(self, kind):
        while True:
            for message in self.heard[self._next :]:
                self._next += 1
                if message.get_type() == kind:
                    return message
            assert select.select([self._source], [], [], WAIT_S)[0] and len(self.heard) < 5000
            self.heard += self._parser.parse_buffer(self._read()) or []


@pytest.fixture
def link():
    """Starts a camera that sends to a socket of the test's."""
    with ExitStack() as stack:

        def start(on_message=None, **settings):
            port = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            port.bind(("127.0.0.1", 0))
            port.settimeout(WAIT_S)
            url = f"udpout://127.0.0.1:{port.getsockname()[1]}"
            camera = stack.enter_context(
                MavlinkCamera(MavlinkSettings(url, **settings), on_message)
            )
            port.connect(port.recvfrom(300, socket.MSG_PEEK)[1])
            return camera, Peer(port, lambda: port.recv(300)), port.send

        yield start


def ask(camera, sent, now_s=0.0):
    return camera.answer(mavlink.MAVLink(None).decode(bytearray(sent)), now_s)


def watching(**settings):
    camera = Camera(MavlinkSettings(**settings), 0)
    camera.see(located(SCENE), 0)
    return camera


def test_mavsdk_discovers_the_camera_and_tracks_with_it():
    import mavsdk
    from mavsdk.plugins.camera import Camera as Client
    from mavsdk.plugins.mavlink_direct import MavlinkDirect

    url, statuses = f"udpin://127.0.0.1:{free_port()}", queue.SimpleQueue()
    station = mavsdk.Configuration.create_with_component_type(mavsdk.ComponentType.GROUND_STATION)
    with (
        MavlinkCamera(MavlinkSettings(url, component_id=102, announce=())) as camera,
        mavsdk.Mavsdk(station) as sdk,
    ):
        sdk.add_any_connection(url.replace("udpin", "udpout"))
        (system,) = until(sdk.get_systems)
        assert system.get_system_id() == 1 and until(system.has_camera)
        client, direct = Client(system), MavlinkDirect(system)
        (listed,) = until(lambda: client.camera_list().cameras)  # before any frame
        assert (listed.component_id, listed.vendor_name) == (102, "hazehawk")
        for name in ("CAMERA_TRACKING_IMAGE_STATUS", "CAMERA_TRACKING_GEO_STATUS"):
            direct.subscribe_message(name, lambda m, _: statuses.put(json.loads(m.fields_json)))

        def status(field, **wanted):
            while True:
                camera.report(located(SCENE))
                fields = statuses.get(timeout=WAIT_S)
                if field in fields and wanted.items() <= fields.items():
                    return fields

        camera.report(located(SCENE))
        client.track_point(102, 0.51, 0.5, 0.01)
        assert status("point_x", tracking_status=1, tracking_mode=1)["point_x"] == 0.5
        geo = status("lat", tracking_status=1)
        assert (geo["lat"], geo["lon"], geo["alt"], geo["dist"]) == (47e7, 8e7, 400, 100)
        client.track_rectangle(102, 0.05, 0.05, 0.25, 0.25)
        box = status("rec_top_x", tracking_status=1, tracking_mode=2)
        assert (box["rec_top_x"], box["rec_bottom_y"]) == pytest.approx((0.1, 0.2))
        assert camera.health()["target"] == 8
        client.track_stop(102)
        assert status("point_x", tracking_status=0)["tracking_mode"] == 0


def test_nothing_it_sends_can_move_the_aircraft(link):
    """Every command there is, to it and to all, while it tracks, announces and asks for rates."""
    camera, peer, send = link()
    heartbeat = mavlink.MAV_TYPE_QUADROTOR, mavlink.MAV_AUTOPILOT_PX4, 0, 0, 4
    for number in mavlink.enums["MAV_CMD"]:
        camera.report(located(SCENE))
        send(packet("heartbeat", *heartbeat) + command(number, 0.5, 0.5, 0.6, 0.6, to=(0, 0)))
        send(command(number, 0.5, 0.5, 0.6, 0.6))
        while peer.expect("COMMAND_ACK").command != number:
            pass
    while not (asked := [m for m in peer.heard if m.get_type() == "COMMAND_LONG"]):
        send(packet("heartbeat", *heartbeat))
        peer.expect("HEARTBEAT")
    assert {m.command for m in asked} == {mavlink.MAV_CMD_SET_MESSAGE_INTERVAL}
    assert (mavlink.MAVLINK_MSG_ID_ATTITUDE, 50_000) in {(m.param1, m.param2) for m in asked}
    others = {m.get_type() for m in peer.heard if not m.get_type().startswith("CAMERA_")}
    assert others == set(
        "HEARTBEAT TIMESYNC COMMAND_ACK COMMAND_LONG STATUSTEXT STORAGE_INFORMATION".split()
    )
    assert {(m.get_srcSystem(), m.get_srcComponent()) for m in peer.heard} == {(1, 100)}
    with pytest.raises(RuntimeError, match="may not be sent"):
        camera._send(None, [mavlink.MAVLink_command_long_message(1, 1, 20, *[0] * 8)])


def test_it_beats_at_once_hands_on_packets_and_outlives_garbage_and_a_faulty_callback(link):
    taken = []

    def take(raw, arrived_ns):
        taken.append((raw, arrived_ns))
        raise OSError("disk full")

    camera, peer, send = link(take)
    first, start_ns = peer.expect("HEARTBEAT"), time.monotonic_ns()
    assert (first.type, first.autopilot, camera.health()["status"]) == (30, 8, "waiting")
    send(np.random.default_rng(0).bytes(1000) + b"\xfd\xff\0\0\0\1\1\x1e\0\0")
    send(pose(50) + command(512, 259))
    assert peer.expect("COMMAND_ACK").target_component == STATION[1]
    assert peer.expect("CAMERA_INFORMATION").flags == 512 + 1024 + 2048
    assert b"".join(raw for raw, _ in taken) == pose(50) + command(512, 259)
    assert start_ns < taken[0][1] < time.monotonic_ns() and camera.health()["status"] == "ok"
    assert camera.telemetry.pose(taken[0][1] / 1e9 + 0.01, 1).above_home_m == 100


def test_a_serial_port_may_be_absent_unplugged_and_never_read(tmp_path):
    device = tmp_path / "tty"
    with MavlinkCamera(MavlinkSettings(f"serial://{device}:921600")) as camera:
        for _ in range(2):
            until(lambda: camera.health()["status"] == "down")
            for _ in range(200):
                camera.report(result(SCENE))
            master, slave = os.openpty()
            tty.setraw(slave)
            device.symlink_to(os.ttyname(slave))
            peer = Peer(master, lambda master=master: os.read(master, 4096))
            peer.expect("HEARTBEAT")
            os.write(master, command(521))
            assert peer.expect("CAMERA_INFORMATION").resolution_h == 1280
            before = camera.health()["received"]
            for _ in range(800):  # the answers overflow the line
                os.write(master, command(521))
            until(lambda before=before: camera.health()["received"] == before + 800)
            device.unlink()
            os.close(master)
            os.close(slave)
    until(lambda: not camera._thread.is_alive())


def test_a_stream_cut_anywhere_gives_the_same_messages():
    stream, split = pose(1) + b"\xfe\x20junk" + pose(2), Splitter()
    messages = [m for byte in stream for m in split(bytes([byte]))]
    assert b"".join(m.get_msgbuf() for m in messages) == pose(1) + pose(2)


@pytest.mark.parametrize(
    ("sent", "outcome"),
    [
        (command(mavlink.MAV_CMD_IMAGE_START_CAPTURE), mavlink.MAV_RESULT_UNSUPPORTED),
        (command(512, 269), mavlink.MAV_RESULT_UNSUPPORTED),
        (command(512, math.nan), mavlink.MAV_RESULT_UNSUPPORTED),
        (command(2004, 1.5, 0.5), mavlink.MAV_RESULT_DENIED),
        (command(2005, 0, 0, math.nan, 1), mavlink.MAV_RESULT_DENIED),
        (command(512, 259, to=(1, 0)), mavlink.MAV_RESULT_ACCEPTED),
        (packet("command_int", 1, 100, 0, 2004, 0, 0, 0.5, 0.5, 0, 0, 0, 0, 0), 0),
        (command(512, 259, to=(1, 101)), None),
        (command(2004, 0.5, 0.5, to=(2, 100)), None),
        (command(2004, 0.5, 0.5, 0, 101, to=(1, 0)), None),
        (command(mavlink.MAV_CMD_COMPONENT_ARM_DISARM, 1, to=(1, 0)), None),
    ],
)
def test_commands_are_answered_or_left_to_their_owner(sent, outcome):
    answers = ask(watching(), sent)
    assert (answers[0].result if answers else None) == outcome


def test_the_target_coasts_when_hidden_or_blind_and_is_then_an_error():
    camera = watching()
    ask(camera, command(2004, 0.5, 0.5, 0))

    def statuses(now_s, seen=None):
        if seen:
            camera.see(seen, now_s)
        target = camera.target
        return target.image_status(now_s).tracking_status, target.geo_status(now_s).tracking_status

    assert statuses(0.1) == (1, 1)
    assert statuses(0.2, located(SCENE[1:])) == (9, 9)
    assert statuses(0.3, result(SCENE)) == (1, 2)  # seen, but not located
    assert statuses(0.4, result(found([]), status="no_video"))[0] == 9
    assert ask(camera, command(2004, 0.5, 0.5), 0.5)[0].result == 1
    assert statuses(4) == (2, 2) and math.isnan(camera.target.image_status(4).rec_top_x)
    assert statuses(5, located(SCENE)) == (1, 1) and statuses(9) == (2, 2)
    camera.see(located(SCENE), 10)
    ask(camera, command(2004, 0.9, 0.1, 0.05), 10)  # nothing is there
    assert statuses(10.1) == (2, 2)


@pytest.mark.parametrize(("interval_us", "count"), [(0, 50), (500_000, 20), (-1, 0), (1, 500)])
def test_status_comes_at_the_rate_asked_for(interval_us, count):
    camera = watching()
    ask(camera, command(2004, 0.5, 0.5))
    ask(camera, command(511, 275, interval_us))
    sent = [m.get_type() for n in range(1000) for m in camera.due(n / 100, heard=True)]
    assert sent.count("CAMERA_TRACKING_IMAGE_STATUS") == pytest.approx(count, abs=1)
    assert sent.count("HEARTBEAT") == 10


def test_each_find_is_told_once_at_a_limited_rate_and_waits_for_the_link():
    camera, told = Camera(MavlinkSettings(announce=("pedestrian",)), 0), []
    crowd = located(found([[620, 340, 660, 380]] * 4, [0, 1, 0, 0], [1, 2, 3, 0]))
    for tick in range(200):
        camera.see(crowd, tick / 10)
        due = camera.due(tick / 10, heard=tick >= 20)
        told += [(tick, m.text) for m in due if m.get_type() == "STATUSTEXT"]
    text = "pedestrian 47.00000,8.00000 ~5m"
    assert told == [(20, f"{text} +1"), (70, text)]


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("udpin://:14550", ("udpin", "127.0.0.1", 14550)),
        ("udpout:[::1]:5", ("udpout", "::1", 5)),
        ("serial:///dev/ttyTHS1:921600", ("serial", "/dev/ttyTHS1", 921600)),
        ("/dev/ttyUSB0", ("serial", "/dev/ttyUSB0", 57600)),
    ],
)
def test_urls(url, address):
    assert MavlinkSettings(url).address() == address


@pytest.mark.parametrize(
    "settings", [{"url": "tcp://a:1"}, {"url": "udpin://:0"}, {"component_id": 1}, {"system_id": 0}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        MavlinkSettings(**settings)
