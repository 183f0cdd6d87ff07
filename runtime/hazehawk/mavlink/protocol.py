"""The camera protocol without its transport: messages in, messages out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import hazehawk
from hazehawk.frames import Result
from hazehawk.mavlink.finds import Finds
from hazehawk.mavlink.rates import SET_MESSAGE_INTERVAL
from hazehawk.mavlink.settings import MavlinkSettings
from hazehawk.mavlink.target import POINT, RECTANGLE, Target
from hazehawk.packets import Message, dialect
from hazehawk.tracking.tracker import LOST_S

_REQUEST_MESSAGE = 512
_TRACK_POINT, _TRACK_RECTANGLE, _STOP_TRACKING = 2004, 2005, 2010
_INFORMATION, _SETTINGS, _STORAGE, _CAPTURE = 259, 260, 261, 262
_IMAGE_STATUS, _GEO_STATUS = 275, 276
_LEGACY_REQUESTS = {521: _INFORMATION, 522: _SETTINGS, 525: _STORAGE, 527: _CAPTURE}
_ACCEPTED, _NOT_NOW, _DENIED, _UNSUPPORTED = 0, 1, 2, 3
_MIN_INTERVAL_S = 0.02


class Camera:
    """Not thread-safe. `now_s` is CLOCK_MONOTONIC throughout."""

    def __init__(self, settings: MavlinkSettings, now_s: float) -> None:
        self.target = Target()
        self._settings, self._booted_s = settings, now_s
        self._finds = Finds(settings.announce, settings.announce_every_s)
        self._result: Result | None = None
        self._result_s, self._size_wh = -math.inf, (0, 0)
        self._asked_intervals_s: dict[int, float] = {}
        self._due_s: dict[int | str, float] = {}

    def see(self, result: Result, now_s: float) -> None:
        self._result, self._result_s = result, now_s
        if not result.is_blind:
            self._size_wh = result.width, result.height
        self.target.see(result, now_s)
        self._finds.see(result, now_s)

    def due(self, now_s: float, *, heard: bool) -> Iterator[Message]:
        """What to send unasked. Finds wait while no one is `heard`."""
        mavlink = dialect()
        if self._is_time("heartbeat", 1.0, now_s):
            kind, autopilot = mavlink.MAV_TYPE_CAMERA, mavlink.MAV_AUTOPILOT_INVALID
            yield mavlink.MAVLink_heartbeat_message(
                kind, autopilot, 0, 0, mavlink.MAV_STATE_ACTIVE, 3
            )
        for number in (_IMAGE_STATUS, _GEO_STATUS):
            usual_s = 1 / self._settings.status_hz if self.target.mode else math.inf
            if self._is_time(number, self._asked_intervals_s.get(number, usual_s), now_s):
                yield self._answers(now_s)[number]()
        if heard and (text := self._finds.next_text(now_s)):
            yield mavlink.MAVLink_statustext_message(mavlink.MAV_SEVERITY_WARNING, text)

    def answer(self, m: Message, now_s: float) -> list[Message]:
        """A broadcast is never refused, since that could pass for the vehicle's answer."""
        settings = self._settings
        if (
            m.get_type() not in ("COMMAND_LONG", "COMMAND_INT")
            or m.target_system not in (0, settings.system_id)
            or m.target_component not in (0, settings.component_id)
        ):
            return []
        fifth = m.param5 if m.get_type() == "COMMAND_LONG" else m.x
        params = m.param1, m.param2, m.param3, m.param4, fifth
        whose = {_TRACK_POINT: params[3], _TRACK_RECTANGLE: fifth, _STOP_TRACKING: params[0]}
        camera = whose.get(m.command, 0)
        if not m.target_component and 0 < camera < 256 and camera != settings.component_id:
            return []
        outcome, replies = self._obey(m.command, params, now_s)
        if not m.target_component and outcome != _ACCEPTED:
            return []
        ack = dialect().MAVLink_command_ack_message(
            m.command, outcome, 0, 0, m.get_srcSystem(), m.get_srcComponent()
        )
        return [ack, *replies]

    def _obey(
        self, command: int, params: tuple[float, ...], now_s: float
    ) -> tuple[int, list[Message]]:
        number = round(params[0]) if math.isfinite(params[0]) else -1
        if command == _REQUEST_MESSAGE or command in _LEGACY_REQUESTS:
            answer = self._answers(now_s).get(_LEGACY_REQUESTS.get(command, number))
            return (_ACCEPTED, [answer()]) if answer else (_UNSUPPORTED, [])
        if command == SET_MESSAGE_INTERVAL and number in (_IMAGE_STATUS, _GEO_STATUS):
            return self._set_interval(number, params[1] / 1e6), []
        if command == _TRACK_POINT:
            radius = 0.0 if math.isnan(params[2]) else params[2]
            return self._track(POINT, (*params[:2], radius), now_s), []
        if command == _TRACK_RECTANGLE:
            return self._track(RECTANGLE, params[:4], now_s), []
        if command == _STOP_TRACKING:
            self.target.stop()
            return _ACCEPTED, [self.target.image_status(now_s), self.target.geo_status(now_s)]
        return _UNSUPPORTED, []

    def _set_interval(self, number: int, interval_s: float) -> int:
        if math.isnan(interval_s):
            return _DENIED
        self._due_s.pop(number, None)
        self._asked_intervals_s.pop(number, None)
        if interval_s:
            asked_s = max(interval_s, _MIN_INTERVAL_S) if interval_s > 0 else math.inf
            self._asked_intervals_s[number] = asked_s
        return _ACCEPTED

    def _track(self, mode: int, asked: tuple[float, ...], now_s: float) -> int:
        if not all(0 <= value <= 1 for value in asked):
            return _DENIED
        result = self._result
        if not result or result.is_blind or now_s - self._result_s > LOST_S:
            return _NOT_NOW
        if result.detections.track_ids is None:
            return _UNSUPPORTED
        self.target.choose(mode, asked, now_s)
        self.target.see(result, self._result_s)
        return _ACCEPTED

    def _is_time(self, what: int | str, interval_s: float, now_s: float) -> bool:
        due_s = self._due_s.get(what, -math.inf)
        if math.isinf(interval_s) or now_s < due_s:
            return False
        self._due_s[what] = (due_s if now_s - due_s < interval_s else now_s) + interval_s
        return True

    def _answers(self, now_s: float) -> dict[int, Callable[[], Message]]:
        """Ground stations ask any camera for settings, storage and capture; it has none."""
        mavlink, nan = dialect(), math.nan
        boot_ms = round((now_s - self._booted_s) * 1e3) % 2**32
        return {
            _INFORMATION: partial(self._information, boot_ms),
            _SETTINGS: partial(
                mavlink.MAVLink_camera_settings_message, boot_ms,
                mavlink.CAMERA_MODE_VIDEO, nan, nan,
            ),
            _STORAGE: partial(
                mavlink.MAVLink_storage_information_message,
                boot_ms, 0, 0, mavlink.STORAGE_STATUS_NOT_SUPPORTED, 0, 0, 0, 0, 0,
            ),
            _CAPTURE: partial(mavlink.MAVLink_camera_capture_status_message, boot_ms, *[0] * 5),
            _IMAGE_STATUS: partial(self.target.image_status, now_s),
            _GEO_STATUS: partial(self.target.geo_status, now_s),
        }  # fmt: skip

    def _information(self, boot_ms: int) -> Message:
        mavlink = dialect()
        flags = (
            mavlink.CAMERA_CAP_FLAGS_HAS_TRACKING_POINT
            | mavlink.CAMERA_CAP_FLAGS_HAS_TRACKING_RECTANGLE
            | mavlink.CAMERA_CAP_FLAGS_HAS_TRACKING_GEO_STATUS
        )
        version = int.from_bytes(bytes(map(int, hazehawk.__version__.split(".")[:3])), "little")
        vendor, model = (list(name.ljust(32, b"\0")) for name in (b"hazehawk", b"detector"))
        return mavlink.MAVLink_camera_information_message(
            boot_ms, vendor, model, version, *[math.nan] * 3, *self._size_wh, 0, flags, 0, b""
        )
