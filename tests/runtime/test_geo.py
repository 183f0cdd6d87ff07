import base64
import json
import math
import threading

import cv2
import numpy as np
import pymap3d
import pytest
from scipy.spatial.transform import Rotation

from flying import found, packet, pose, result
from hazehawk import InputError
from hazehawk.geo import GeoSettings, Locator, Replay, Telemetry
from hazehawk.geo.lens import read_lens
from hazehawk.geo.tlog import parse_time, read_tlog
from support import DATA, cli, needs_data, records, refused

FOCAL = 640 / math.tan(math.radians(35))
DOWN = {"fov_deg": 70, "pitch_deg": -90}
CENTRE = (640, 360)
BOOT_S = 50  # the autopilot's clock when ours reads 0


def turned(roll, pitch, yaw):
    return Rotation.from_euler("ZYX", [yaw, pitch, roll], degrees=True)


def gimbal(boot_s, euler_deg, flags, sender=(1, 154), failures=0):
    wxyz = np.roll(turned(*euler_deg).as_quat(), 1).tolist()
    fields = 0, 0, round(boot_s * 1e3), flags, wxyz, 0, 0, 0, failures
    return packet("gimbal_device_attitude_status", *fields, sender=sender)


def hovering(*extras, **how):
    """Telemetry from 0 to 1 s."""
    telemetry = Telemetry()
    for tick in range(11):
        telemetry.feed(pose(BOOT_S + tick / 10, **how), tick * 10**8)
        for extra in extras:
            telemetry.feed(extra(tick / 10) if callable(extra) else extra, tick * 10**8)
    return telemetry


def locate(telemetry, pixel=CENTRE, at_s=0.55, size_wh=(1280, 720), **settings):
    x, y = pixel
    seen = result(found([x - 4, y - 4, x + 4, y + 4]), at_s, size_wh)
    record = Locator(GeoSettings(**settings), telemetry).locate(seen).record()
    json.dumps(record, allow_nan=False)
    return record["detections"][0] | {"geo": record["geo"]}


def off_m(located, ray_ned, lat=47.0, lon=8.0, height_m=100.0):
    """From the record's position to where pymap3d puts the ray's end."""
    truth = pymap3d.ned2geodetic(*np.multiply(ray_ned, height_m / ray_ned[2]), lat, lon, 500)
    position = located["position"]
    return math.hypot(*pymap3d.geodetic2ned(position["lat"], position["lon"], truth[2], *truth))


def ray(pixel, focal=FOCAL):
    return [1, (pixel[0] - 640) / focal, (pixel[1] - 360) / focal]


@pytest.mark.parametrize(
    "place", [(47, 8), (-35.4, 149.2), (12, 179.9999), (-60, -179.9999), (0, 1e-4), (89.9995, 30)]
)
@pytest.mark.parametrize("flags", [None, 0, 16, 32, 32 | 16, 64])
def test_positions_agree_with_pymap3d(place, flags):
    rng, errors_m = np.random.default_rng(flags or 1), []
    for _ in range(12):
        body = rng.uniform((-25, -25, -180), (25, 25, 180))
        camera = rng.uniform((-10, -100, -180), (10, -30, 180))
        pixel = rng.uniform(4, (1276, 716)).round()
        if flags is None:
            settings = dict(zip(("roll_deg", "pitch_deg", "yaw_deg"), camera, strict=True))
            extras, rotation = [], turned(*body) * turned(*camera)
        else:
            settings, extras = {"mount": "gimbal"}, [lambda t, c=camera: gimbal(7 + t, c, flags)]
            rotation = turned(0, 0, 0 if flags in (16, 64) else body[2]) * turned(*camera)
        telemetry = hovering(*extras, euler_deg=body, lat=place[0], lon=place[1])
        located, ned = locate(telemetry, pixel, fov_deg=70, **settings), rotation.apply(ray(pixel))
        if ned[2] / np.linalg.norm(ned) < math.sin(math.radians(10)):
            assert located["position"] is None and located["no_position"] == "near_horizon"
        else:
            errors_m.append(off_m(located, ned, *place))
            assert abs(located["position"]["lon"]) <= 180
    assert len(errors_m) > 6 and max(errors_m) < 0.02


def test_a_stabilised_mount_takes_only_the_heading():
    located = locate(
        hovering(euler_deg=(20, -15, 90)), fov_deg=70, mount="stabilised", pitch_deg=-45
    )
    assert off_m(located, [0, 1, 1]) < 0.02


@pytest.mark.parametrize("at_s", [0.43, 0.55, 1.08])
def test_the_pose_is_that_of_the_exposure_even_before_the_next_message(at_s):
    """It flies east over the date line while yawing through 180 degrees, and messages come late."""
    telemetry, late_s = Telemetry(), [0, 0.05, 0.02, 0.08, 0.01, 0.06, 0.03, 0.07, 0.02, 0.04, 0]

    def state(t):
        lat, lon, _ = pymap3d.ned2geodetic(0, 15 * (t - 0.45), 0, 10, 180, 500)
        return (0, 0, math.remainder(180 + 40 * (t - 0.45), 360)), lat, lon

    for tick, late in enumerate(late_s):
        sent = pose(
            BOOT_S + tick / 10, *state(tick / 10), rates_deg=(0, 0, 40), velocity=(0, 15, 0)
        )
        telemetry.feed(sent, round((tick / 10 + late) * 1e9))
    located = locate(telemetry, at_s=at_s + 0.2, fov_deg=70, pitch_deg=-45, delay_s=0.2)
    euler, lat, lon = state(at_s)
    assert off_m(located, (turned(*euler) * turned(0, -45, 0)).apply([1, 0, 0]), lat, lon) < 0.03


def test_a_timesync_reply_removes_the_links_delay():
    def error_m(sent_s):
        telemetry = Telemetry()
        for tick in range(11):
            t, arrived_ns = tick / 10, round((tick / 10 + 0.06) * 1e9)
            telemetry.feed(pose(BOOT_S + t, (0, 20 * t, 0), rates_deg=(0, 20, 0)), arrived_ns)
            reply = packet("timesync", round((BOOT_S + t) * 1e9), round(sent_s(t) * 1e9))
            telemetry.feed(reply, arrived_ns)
        return off_m(locate(telemetry, **DOWN), turned(0, 11 - 90, 0).apply([1, 0, 0]))

    assert error_m(lambda t: t - 0.06) < 0.03
    assert 1.5 < error_m(lambda t: t + 1.7e9) < 2.5  # a reply to someone else


def level(zoom, sender=(1, 101)):
    return packet("camera_settings", 0, 0, zoom, 0, sender=sender)


def fov(degrees):
    return packet("camera_fov_status", *[0] * 7, [1, 0, 0, 0], degrees, 0, sender=(1, 101))


def ranged(metres, orientation=25):
    return packet("distance_sensor", 0, 20, 12_000, round(metres * 100), 0, 0, orientation, 0)


GIMBAL = {"fov_deg": 70, "mount": "gimbal"}
NADIR = gimbal(0, (0, -90, 0), 32)


@pytest.mark.parametrize(
    ("reason", "extras", "how", "settings"),
    [
        ("no_telemetry", [], {"sender": (2, 1)}, DOWN),
        ("no_telemetry", [], {"sender": (1, 191)}, DOWN),
        ("no_fix", [], {"fix": 2}, DOWN),
        ("no_fix", [pose(BOOT_S, sender=(2, 1))], {"fix": 0}, DOWN),
        ("stale_telemetry", [], {}, DOWN | {"at_s": 1.6}),
        ("stale_telemetry", [], {}, DOWN | {"at_s": -0.1}),
        ("stale_telemetry", [], {"lat": 0, "lon": 0}, DOWN),
        ("no_telemetry", [], {"euler_deg": (math.nan, 0, 0)}, DOWN),
        ("no_capture_time", [], {}, DOWN | {"at_s": None}),
        ("too_low", [], {"above_home": -3}, DOWN),
        ("near_horizon", [], {}, {"fov_deg": 70, "pitch_deg": -9}),
        ("near_horizon", [], {}, {"fov_deg": 70, "pitch_deg": 40}),
        ("no_range", [ranged(120), ranged(50, 0)], {}, DOWN | {"height": "rangefinder"}),
        ("no_gimbal", [], {}, GIMBAL),
        ("no_gimbal", [gimbal(0, (0, -90, 0), 32, (2, 154))], {}, GIMBAL),
        ("no_gimbal", [gimbal(0, (0, -90, 0), 32, failures=8)], {}, GIMBAL),
        ("several_gimbals", [NADIR, gimbal(0, (0, -50, 0), 32, (1, 171))], {}, GIMBAL),
        ("unknown_zoom", [], {}, DOWN | {"zoom": "reported"}),
        ("unknown_zoom", [level(math.nan)], {}, DOWN | {"max_zoom": 10}),
        ("unknown_zoom", [NADIR, level(40)], {}, GIMBAL),
        ("unknown_zoom", [NADIR, lambda t: fov(70 - 40 * t)], {}, GIMBAL),
    ],
)
def test_a_position_is_withheld_with_its_reason(reason, extras, how, settings):
    located = locate(hovering(*extras, **how), **settings)
    assert located["position"] is None and located["no_position"] == reason
    assert located["geo"]["status"] == ("ok" if reason == "near_horizon" else reason)


def test_blind_and_empty_frames_pass_through():
    locator = Locator(GeoSettings(**DOWN), hovering())
    assert locator.locate(result(found([]), 0.5)).record()["geo"]["status"] == "ok"
    assert locator.locate(result(found([]), 0.5, (0, 0), "no_video")).geo.status == "blind"


@pytest.mark.parametrize(
    ("extras", "settings", "zoom"),
    [
        ([], {}, 1),
        ([level(0)], {}, 1),
        ([], {"zoom": 3}, 3),
        ([level(50)], {"max_zoom": 9}, 5),
        ([level(50), fov(20)], {}, math.tan(math.radians(35)) / math.tan(math.radians(10))),
        ([level(50), level(100, (1, 102))], {"max_zoom": 9, "zoom_camera_id": 102}, 9),
    ],
)
def test_zoom_narrows_the_rays(extras, settings, zoom):
    located = locate(hovering(NADIR, *extras), (1200, 100), **GIMBAL, **settings)
    assert off_m(located, turned(0, -90, 0).apply(ray((1200, 100), FOCAL * zoom))) < 0.02


@pytest.mark.parametrize(
    ("extras", "settings", "source", "height_m"),
    [
        ([], {}, "home", 100),
        ([], {"ground_elevation_m": 420}, "elevation", 80),
        ([ranged(60)], {"ground_elevation_m": 420}, "rangefinder", 60 * math.cos(math.radians(20))),
        ([ranged(60)], {"height": "home"}, "home", 100),
        ([ranged(120)], {}, "home", 100),
    ],
)
def test_the_record_names_the_heights_source(extras, settings, source, height_m):
    located = locate(hovering(*extras, euler_deg=(0, 20, 0)), **DOWN, **settings)
    assert located["geo"]["height_source"] == source
    assert located["position"]["alt_msl_m"] == pytest.approx(500 - height_m, abs=0.06)
    assert off_m(located, turned(0, -70, 0).apply([1, 0, 0]), height_m=height_m) < 0.02


def test_the_radius_holds_nineteen_in_twenty_of_the_stated_errors():
    rng, settings = np.random.default_rng(3), {"fov_deg": 70, "terrain_error_m": 12}
    for pitch in (-90, -45, -20):
        located = locate(hovering(), pitch_deg=pitch, **settings)
        errors = rng.normal(0, (0.8, 0.8, 2.5, 6), (300, 4))  # roll, pitch, yaw, height
        misses_m = [
            off_m(
                located, (turned(*e[:3]) * turned(0, pitch, 0)).apply([1, 0, 0]), 47, 8, 100 + e[3]
            )
            for e in errors
        ]
        assert 0.5 < np.percentile(misses_m, 95) / located["position"]["radius_m"] < 1.05


def test_the_radius_grows_with_the_terrain_the_way_from_home_and_turning():
    def radius_m(*extras, how=None, **settings):
        located = locate(hovering(*extras, **how or {}), fov_deg=70, pitch_deg=-45, **settings)
        return located["position"]["radius_m"]

    far = packet("home_position", 470_100_000, 80_000_000, 0, 0, 0, 0, [1, 0, 0, 0], 0, 0, 0)
    assert radius_m(terrain_error_m=40) > 40 and radius_m(far) > 50 and radius_m() < 15
    assert radius_m(how={"rates_deg": (0, 0, 60)}, at_s=1.0) > 1.5 * radius_m()


def test_a_backlog_is_stale_and_a_reboot_starts_the_clock_anew():
    telemetry = hovering()
    telemetry.feed(pose(BOOT_S + 1.1), 4 * 10**9)
    assert locate(telemetry, at_s=4, **DOWN)["no_position"] == "stale_telemetry"
    # The second reboot shows no step back: the link was silent for longer than the first uptime.
    for reboots, (boot_s, start_s) in enumerate([(2, 10), (9, 25)], 1):
        for tick in range(5):
            sent = pose(boot_s + tick / 10, (0, 10 * tick, 0))
            telemetry.feed(sent, round((start_s + tick / 10) * 1e9))
        located = locate(telemetry, at_s=start_s + 0.25, **DOWN)
        assert off_m(located, turned(0, -65, 0).apply([1, 0, 0])) < 0.02
        assert telemetry.reboots == reboots


def test_memory_is_bounded_while_another_thread_asks():
    telemetry, statuses = hovering(), set()
    feeder = threading.Thread(
        target=lambda: [telemetry.feed(pose(BOOT_S + n / 10), n * 10**8) for n in range(11, 1500)]
    )
    feeder.start()
    while feeder.is_alive():
        statuses.add(locate(telemetry, at_s=60, **DOWN)["geo"]["status"])
    assert statuses <= {"ok", "stale_telemetry"} and len(telemetry._flight.attitudes) <= 302


MATRIX = np.array([[1400.0, 0, 950], [0, 1390, 555], [0, 0, 1]])
DISTORTION = np.array([-0.3, 0.12, 0.001, -0.002, -0.02])
ROS = """image_width: 1920
image_height: 1080
camera_name: front
camera_matrix:
  rows: 3
  cols: 3
  data: [1.4e3, 0, 950, 0, 1390, 555, 0, 0, 1]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.3, 0.12, 0.001, -0.002, -0.02]
"""
ECHOED = f"height: 1080\nwidth: 1920\nd: {DISTORTION.tolist()}\nk:\n" + "".join(
    f"- {value}\n" for value in MATRIX.flat
)


@pytest.mark.parametrize("kind", ["yml", "xml", "json", "ros", "windows", "echoed", "fisheye"])
def test_calibrations_undo_what_opencv_projects_at_any_scale(tmp_path, kind):
    path, point, still = (
        tmp_path / f"camera.{kind}",
        np.array([[[0.62, -0.33, 1]]]),
        np.zeros((3, 1)),
    )
    pixel = cv2.projectPoints(point, still, still, MATRIX, DISTORTION)[0]
    if kind in ("yml", "xml", "json"):
        file = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
        for name, value in (("image_width", 1920), ("image_height", 1080)):
            file.write(name, value)
        file.write("camera_matrix", MATRIX)
        file.write("distortion_coefficients", DISTORTION)
        file.release()
    elif kind == "fisheye":
        path.write_text(ROS.replace("plumb_bob", "equidistant").replace(", -0.02]", "]"))
        pixel = cv2.fisheye.distortPoints(point[..., :2].copy(), MATRIX, DISTORTION[:4])
    else:
        windows = "\ufeff" + ROS.replace("\n", "\r\n")
        path.write_bytes(
            {"ros": ROS, "windows": windows, "echoed": ECHOED + "---\n"}[kind].encode()
        )
    settings = {"calibration": path, "pitch_deg": -90}
    located = locate(hovering(), (pixel.ravel() + 0.5) * 2 / 3, **settings)
    assert off_m(located, [0.33, 0.62, 1]) < 0.02
    assert locate(hovering(), size_wh=(960, 720), **settings)["no_position"] == "wrong_calibration"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not an OpenCV or ROS"),
        ("<a", "not an OpenCV or ROS"),
        (ROS.replace("1.4e3", "0"), "positive focal"),
        (ROS.replace("1.4e3", "wide"), "other than numbers"),
        (ROS.replace("plumb_bob", "omni"), "distortion_model"),
        (ROS.replace("distortion_coefficients", "bend"), "no distortion_coefficients"),
        (ROS.replace("image_height", "tall"), "image_height"),
    ],
)
def test_a_bad_calibration_is_named(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_lens(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "settings",
    [{}, {"fov_deg": 70}, DOWN | {"calibration": "a"}, DOWN | {"zoom": 0},
     DOWN | {"stale_s": math.nan}, DOWN | {"height": "elevation"}, DOWN | {"mount": "pole"}],
)  # fmt: skip
def test_settings_that_would_give_wrong_positions_are_refused(settings):
    with pytest.raises(InputError):
        GeoSettings(**settings)


def test_a_start_time_needs_its_zone():
    for text in ("1436056535.25", "2015-07-05T00:35:35.25Z", "2015-07-05 10:35:35.250 +10:00"):
        assert parse_time(text) == 1_436_056_535_250_000_000
    with pytest.raises(InputError, match="zone"):
        parse_time("2015-07-05 00:35:35")


def test_a_damaged_log_costs_only_its_damaged_records(tmp_path):
    stamps_us = [1_700_000_000 * 10**6 + n * 10**5 for n in range(20)]
    rows = [
        us.to_bytes(8, "big") + packet("attitude", n, *[0] * 6) for n, us in enumerate(stamps_us)
    ]
    rows[3] = rows[3][:9] + b"\xf0" + rows[3][10:]  # its length
    rows[7] = rows[7][:2] + b"\xff" + rows[7][3:]  # its stamp
    (tmp_path / "a.tlog").write_bytes(b"".join(rows)[:-3] + bytes(100_000))
    read = read_tlog(tmp_path / "a.tlog", 1, stamps_us[0] * 1000)
    assert [m.time_boot_ms for _, m in read] == [n for n in range(19) if n not in (3, 7)]


@needs_data
def test_the_real_log_places_a_downward_camera_under_the_aircraft():
    start_ns = parse_time("1436056006.5")
    messages = read_tlog(DATA / "mavlink/flight.tlog", 1, start_ns)
    replay = Replay(GeoSettings(**DOWN, mount="stabilised"), messages)
    early, flying, late = (
        replay.locate(result(found([630, 350, 650, 370]), time_s))
        for time_s in (1436056010, 1436056533.1, 1436057100)
    )
    assert (early.geo.status, late.geo.status) == ("no_fix", "stale_telemetry")
    position = flying.record()["detections"][0]["position"]
    assert off_m({"position": position}, [0, 0, 1], -35.3620972, 149.1657296, 5) < 1.5


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    cli("demo", "--seconds", 1, "--out", folder)
    return folder


def debrief(demo, start="2026-06-21T19:00:00Z"):
    log = "--telemetry", demo / "flight.tlog", "--start-time", start
    return "run", demo / "flight.mp4", *log, "--fov-deg", 60, "--pitch-deg", -90


def test_the_demo_measures_its_own_position_error(demo):
    summary = json.loads((demo / "summary.json").read_text())
    assert summary["positions"] > 200 and summary["position_error_m"]["median"] < 0.3


def test_run_writes_a_feature_and_a_crop_for_each_track(demo, tmp_path):
    done = cli(*debrief(demo), "--geojson", tmp_path / "a.geojson")
    assert "Located 15 of 15 frames" in done.stderr
    seen = [each for record in records(done.stdout) for each in record["detections"]]
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    numbers = sorted(feature["properties"]["track"] for feature in features)
    assert numbers == sorted({each["track"] for each in seen} - {None}) and len(numbers) > 20
    for feature in features:
        own = [each["position"] for each in seen if each["track"] == feature["properties"]["track"]]
        assert feature["geometry"]["coordinates"] in [[p["lon"], p["lat"]] for p in own]
        jpeg = base64.b64decode(feature["properties"]["crop"].partition(",")[2])
        assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).std() > 3


def test_a_debrief_that_cannot_work_is_refused_before_any_work(demo):
    words = debrief(demo)
    assert "--start-time" in refused(*words[:4], *words[6:])
    assert "--pitch-deg" in refused(*words[:-2])
    assert "runs from 2026-06-21T18:59:59Z" in refused(*debrief(demo, "2026-06-21T19:00:00+02:00"))
    assert "holds vehicle 1, not 2" in refused(*words, "--system-id", 2)
    assert "would overwrite" in refused(*words, "--geojson", demo / "flight.tlog")
    assert "--telemetry" in refused(*words[:2], "--geojson", demo / "a.geojson")


def test_messages_of_mavlink_1_which_lack_extensions_are_read():
    from pymavlink.dialects.v10 import common as first

    link, telemetry = first.MAVLink(None, 1, 1), Telemetry()
    for message in (
        link.heartbeat_encode(2, 3, 0, 0, 4),
        link.gps_raw_int_encode(0, 3, 0, 0, 0, 100, 100, 0, 0, 12),
        link.distance_sensor_encode(0, 10, 9000, 4200, 0, 0, 25, 0),
    ):
        message.pack(link)
        telemetry.feed(message, 10**9)
    assert telemetry._flight.ranges_m.last(1.0, 1.0)[1] == 42
    assert telemetry._flight.gps_errors_m["GPS_RAW_INT"].last(1.0, 1.0)[1] > 0
