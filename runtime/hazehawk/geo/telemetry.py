"""What one vehicle has lately said of itself, and from that its pose at any recent time."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from hazehawk.geo import earth
from hazehawk.geo.earth import Array
from hazehawk.geo.history import KEPT_S, Clock, Series
from hazehawk.packets import Message, scan

T = TypeVar("T")

# Ids, by which a log is searched.
MESSAGES = {
    "GPS_RAW_INT": 24, "ATTITUDE": 30, "ATTITUDE_QUATERNION": 31, "GLOBAL_POSITION_INT": 33,
    "TIMESYNC": 111, "GPS2_RAW": 124, "DISTANCE_SENSOR": 132, "HOME_POSITION": 242,
    "CAMERA_SETTINGS": 260, "CAMERA_FOV_STATUS": 271, "GIMBAL_DEVICE_ATTITUDE_STATUS": 285,
}  # fmt: skip
SLOW_FRESH_S = 3.0  # for what comes about once a second: the fix and the zoom
_FIX_3D, _FACING_DOWN, _NO_SIGNAL = 3, 25, 1
_YAW_LOCK, _YAW_FROM_VEHICLE, _YAW_FROM_NORTH = 16, 32, 64
_GIMBAL_FAULTS = 0b1_1111_1000  # all but being at a limit, or without a manager
_ERROR_PER_HDOP_M, _UNKNOWN_GPS_ERROR_M = 3.0, 5.0
_MIN_RANGING_COSINE = math.cos(math.radians(35))


class Withheld(Exception):
    """No position can be given. The argument is the reason that the record states."""


class Turning(NamedTuple):
    rotation: Array  # from forward-right-down to north-east-down
    rate: float  # radians a second
    slack_s2: float  # times an unforeseen acceleration, this is the error between samples


class Pose(NamedTuple):
    place: Array  # the ellipsoid's normal
    alt_msl_m: float
    above_home_m: float
    speed_m_s: float
    slack_s2: float
    body: Turning
    gps_error_m: float
    clock_error_s: float
    home: Array | None


class Zoom(NamedTuple):
    is_fov: bool
    value: float  # degrees across the frame, or per cent of the range


class _Position(NamedTuple):
    place: Array
    heights_m: Array  # above sea level and above home
    velocity_ned: Array


class _Flight:
    """All that is known since the autopilot booted."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.home: Array | None = None
        self.attitudes: Series[tuple[Array, Array]] = Series()  # with the body's rates
        self.positions: Series[_Position] = Series()
        self.ranges_m: Series[float] = Series()
        self.gps_errors_m: dict[str, Series[float]] = defaultdict(Series)  # NaN without a fix
        self.gimbals: dict[int, Series[tuple[Array, bool]]] = defaultdict(Series)  # from north?
        self.gimbal_clocks: dict[int, Clock] = defaultdict(Clock)
        self.zooms: dict[tuple[int, bool], Series[float]] = defaultdict(Series)


class Telemetry:
    """One thread may feed it while others ask. Times are on the clock that stamps the arrivals."""

    def __init__(self, system_id: int = 1, autopilot_id: int = 1) -> None:
        self.system_id, self.autopilot_id = system_id, autopilot_id
        self.reboots = 0
        self._flight, self._lock = _Flight(), threading.RLock()

    def feed(self, message: Message | bytes, arrived_ns: int) -> None:
        """Take a pymavlink message or whole packets. What is not the vehicle's is ignored."""
        if isinstance(message, bytes | bytearray):
            for _, _, decoded in scan(message, MESSAGES.values()):
                self.feed(decoded, arrived_ns)
        elif message.get_type() in MESSAGES and message.get_srcSystem() == self.system_id:
            with self._lock:
                self._take_from_any(message, arrived_ns / 1e9)
                if message.get_srcComponent() == self.autopilot_id:
                    self._take_from_autopilot(message, arrived_ns / 1e9)

    def pose(self, time_s: float, stale_s: float) -> Pose:
        """Between two messages it is interpolated; past the last, carried on by the rates."""
        with self._lock:
            flight = self._flight
            if not flight.attitudes:
                raise Withheld("no_telemetry")
            body = self._body(time_s, stale_s)
            fixes = (series.last(time_s, SLOW_FRESH_S) for series in flight.gps_errors_m.values())
            errors_m = [fix[1] for fix in fixes if fix and not math.isnan(fix[1])]
            if not errors_m:
                raise Withheld("no_fix")
            (place, (alt_m, above_home_m), velocity), slack_s2 = self._position(time_s, stale_s)
            return Pose(
                place, alt_m, above_home_m, math.hypot(*velocity), slack_s2, body,
                min(errors_m), flight.clock.error_s, flight.home,
            )  # fmt: skip

    def gimbal(self, time_s: float, stale_s: float, number: int, body: Turning) -> Turning:
        """Its roll and pitch are from the horizon, so at most the vehicle's heading is added."""
        with self._lock:
            gimbals = self._flight.gimbals.items()
            heard = [s.around(time_s, stale_s) for key, s in gimbals if number in (0, key)]
        if len(heard := [samples for samples in heard if samples]) != 1:
            raise Withheld("several_gimbals" if heard else "no_gimbal")
        samples = heard[0]
        if samples[0][1][1] != samples[-1][1][1]:  # it changed its frame of yaw
            samples = [min(samples, key=lambda sample: abs(sample[0] - time_s))]
        (first_s, (first, from_north)), (last_s, (last, _)) = samples[0], samples[-1]
        rates = earth.turn_between(first, last) / (last_s - first_s or 1)
        rotation = first @ earth.from_vector(rates * (time_s - first_s))
        turning = Turning(rotation, math.hypot(*rates), _slack_s2(samples, time_s))
        if from_north:
            return turning
        return Turning(
            earth.heading_only(body.rotation) @ rotation,
            turning.rate + body.rate,
            max(turning.slack_s2, body.slack_s2),
        )

    def ranged_ground_m(self, time_s: float, stale_s: float) -> float | None:
        """The elevation of the ground below, by a rangefinder that is fixed looking down."""
        with self._lock:
            if not (ranged := self._flight.ranges_m.last(time_s, stale_s)):
                return None
            ranged_s, range_m = ranged
            try:
                upright = self._body(ranged_s, stale_s).rotation[2, 2]
                alt_m = self._position(ranged_s, stale_s)[0].heights_m[0]
            except Withheld:
                return None
        return float(alt_m - range_m * upright) if upright > _MIN_RANGING_COSINE else None

    def zoom(self, time_s: float, number: int) -> Zoom | None:
        """None if no camera has reported one. A zoom that is changing is unknown."""
        with self._lock:
            heard = {
                key: series.around(time_s, 2 * SLOW_FRESH_S)
                for key, series in self._flight.zooms.items()
                if number in (0, key[0])
            }
        if not heard:
            return None
        fresh = sorted(key for key, samples in heard.items() if samples)
        if fresh and fresh[0][0] == fresh[-1][0]:
            samples = heard[fresh[-1]]  # a field of view says more than a level
            if math.isclose(samples[0][1], samples[-1][1], rel_tol=0.02):
                return Zoom(fresh[-1][1], samples[-1][1])
        raise Withheld("unknown_zoom")

    def _body(self, time_s: float, stale_s: float) -> Turning:
        samples = _fresh(self._flight.attitudes, time_s, stale_s)
        (first_s, (first, _)), (last_s, (last, rates)) = samples[0], samples[-1]
        if time_s < last_s:
            rates = earth.turn_between(first, last) / (last_s - first_s)
        rotation = last @ earth.from_vector(rates * (time_s - last_s))
        return Turning(rotation, math.hypot(*rates), _slack_s2(samples, time_s))

    def _position(self, time_s: float, stale_s: float) -> tuple[_Position, float]:
        samples = _fresh(self._flight.positions, time_s, stale_s)
        (first_s, first), (last_s, last) = samples[0], samples[-1]
        if time_s < last_s:
            share = (time_s - first_s) / (last_s - first_s)
            place, heights_m, velocity = (
                a + (b - a) * share for a, b in zip(first, last, strict=True)
            )
        else:
            step_m = (velocity := last.velocity_ned) * (time_s - last_s)
            place = earth.stepped(last.place, step_m[:2], last.heights_m[0])
            heights_m = last.heights_m - step_m[2]
        position = _Position(place / math.hypot(*place), heights_m, velocity)
        return position, _slack_s2(samples, time_s)

    def _stamp(self, m: Message, arrived_s: float) -> float:
        boot_s = m.time_boot_ms / 1e3
        if self._flight.clock.has_restarted(boot_s, arrived_s):
            self._flight, self.reboots = _Flight(), self.reboots + 1
        self._flight.clock.observe(boot_s, arrived_s)
        return self._flight.clock.ours(boot_s)

    def _take_from_autopilot(self, m: Message, arrived_s: float) -> None:
        kind = m.get_type()
        if kind in ("ATTITUDE", "ATTITUDE_QUATERNION"):
            time_s, rates = self._stamp(m, arrived_s), (m.rollspeed, m.pitchspeed, m.yawspeed)
            if kind != "ATTITUDE":
                rotation = _rotation((m.q1, m.q2, m.q3, m.q4))
            elif math.isfinite(m.roll + m.pitch + m.yaw):
                rotation = earth.from_euler(m.roll, m.pitch, m.yaw)
            else:
                rotation = None
            if rotation is not None and math.isfinite(sum(rates)):
                self._flight.attitudes.add(time_s, (rotation, np.array(rates)))
        elif kind == "GLOBAL_POSITION_INT":
            time_s = self._stamp(m, arrived_s)
            if (place := _place(m.lat, m.lon)) is not None:
                heights_m, velocity = (
                    np.array([m.alt, m.relative_alt]),
                    np.array([m.vx, m.vy, m.vz]),
                )
                self._flight.positions.add(
                    time_s, _Position(place, heights_m / 1e3, velocity / 100)
                )
        elif kind in ("GPS_RAW_INT", "GPS2_RAW"):
            by_hdop_m = _ERROR_PER_HDOP_M * m.eph / 100 if m.eph < 9999 else 0
            error_m = 2 * _extra(m, "h_acc") / 1e3 or by_hdop_m or _UNKNOWN_GPS_ERROR_M
            error_m = error_m if m.fix_type >= _FIX_3D else math.nan
            self._flight.gps_errors_m[kind].add(arrived_s, error_m)
        elif kind == "HOME_POSITION":
            self._flight.home = _place(m.latitude, m.longitude)
        elif kind == "TIMESYNC" and m.tc1:
            self._flight.clock.sync(m.ts1 / 1e9, m.tc1 / 1e9, arrived_s)

    def _take_from_any(self, m: Message, arrived_s: float) -> None:
        flight, kind, sender = self._flight, m.get_type(), m.get_srcComponent()
        if kind == "DISTANCE_SENSOR" and m.orientation == _FACING_DOWN:
            in_range = m.min_distance < m.current_distance < m.max_distance
            if in_range and _extra(m, "signal_quality") != _NO_SIGNAL:
                flight.ranges_m.add(arrived_s, m.current_distance / 100)
        elif kind == "CAMERA_FOV_STATUS" and 0 < m.hfov < 180:
            flight.zooms[_extra(m, "camera_device_id") or sender, True].add(arrived_s, m.hfov)
        elif kind == "CAMERA_SETTINGS" and 0 <= m.zoomLevel <= 100:
            flight.zooms[_extra(m, "camera_device_id") or sender, False].add(arrived_s, m.zoomLevel)
        elif kind == "GIMBAL_DEVICE_ATTITUDE_STATUS":
            frame, rotation = m.flags & (_YAW_FROM_VEHICLE | _YAW_FROM_NORTH), _rotation(m.q)
            clear = frame != _YAW_FROM_VEHICLE | _YAW_FROM_NORTH
            if rotation is not None and clear and not m.failure_flags & _GIMBAL_FAULTS:
                from_north = frame == _YAW_FROM_NORTH if frame else bool(m.flags & _YAW_LOCK)
                time_s = self._gimbal_time(sender, m.time_boot_ms / 1e3, arrived_s)
                flight.gimbals[_extra(m, "gimbal_device_id") or sender].add(
                    time_s, (rotation, from_north)
                )

    def _gimbal_time(self, sender: int, boot_s: float, arrived_s: float) -> float:
        """A gimbal has its own clock, or none; an autopilot that speaks for it may use either."""
        if not boot_s:
            return arrived_s
        time_s, clocks = self._flight.clock.ours(boot_s), self._flight.gimbal_clocks
        if sender == self.autopilot_id and -0.1 < arrived_s - time_s < KEPT_S:
            return time_s
        if clocks[sender].has_restarted(boot_s, arrived_s):
            del clocks[sender]
        clocks[sender].observe(boot_s, arrived_s)
        return clocks[sender].ours(boot_s)


def _fresh(series: Series[T], time_s: float, stale_s: float) -> list[tuple[float, T]]:
    if not (samples := series.around(time_s, stale_s)):
        raise Withheld("stale_telemetry")
    return samples


def _slack_s2(samples: Sequence[tuple[float, object]], time_s: float) -> float:
    return abs((time_s - samples[0][0]) * (time_s - samples[-1][0])) / 2


def _rotation(wxyz: Sequence[float]) -> Array | None:
    return earth.from_quaternion(*wxyz) if 0.9 < math.hypot(*wxyz) < 1.1 else None


def _place(lat_e7: int, lon_e7: int) -> Array | None:
    """Autopilots send zeros until they know."""
    known = (lat_e7 or lon_e7) and abs(lat_e7) <= 90e7 and abs(lon_e7) <= 180e7
    return earth.normal_at(lat_e7 / 1e7, lon_e7 / 1e7) if known else None


def _extra(message: Message, field: str) -> int:
    """An extension, which pymavlink's default dialect, MAVLink 1, leaves out. 0 means unknown."""
    return int(getattr(message, field, 0))
