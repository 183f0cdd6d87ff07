"""Asking the vehicle for the telemetry that geolocation needs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from hazehawk.geo.telemetry import MESSAGES
from hazehawk.mavlink.settings import MavlinkSettings
from hazehawk.packets import Message, dialect

SET_MESSAGE_INTERVAL = 511
_ZOOM_HZ = {"CAMERA_FOV_STATUS": 2.0, "CAMERA_SETTINGS": 2.0}
_ASK_EVERY_S, _ASKS = 2.0, 3


class Rates:
    """Asks for the telemetry that comes too slowly. It never slows what another asked for."""

    def __init__(self, settings: MavlinkSettings) -> None:
        self._settings = settings
        self.restart()

    def restart(self) -> None:
        self._counts: Counter[tuple[int, str]] = Counter()
        self._asks_left: dict[int, int] = {}
        self._since_s = math.inf

    def hear(self, message: Message, now_s: float) -> None:
        sender, kind = message.get_srcComponent(), message.get_type()
        self._counts[sender, "ATTITUDE" if kind == "ATTITUDE_QUATERNION" else kind] += 1
        is_camera = kind == "HEARTBEAT" and message.type == dialect().MAV_TYPE_CAMERA
        if is_camera or sender == self._settings.autopilot_id:
            self._asks_left.setdefault(sender, _ASKS)
            self._since_s = min(self._since_s, now_s)

    def due(self, now_s: float) -> Iterator[Message]:
        settings, elapsed_s = self._settings, now_s - self._since_s
        if elapsed_s < _ASK_EVERY_S / 2 or not settings.attitude_hz:
            return
        if elapsed_s < _ASK_EVERY_S and _ASKS not in self._asks_left.values():
            return
        rate_hz = settings.attitude_hz
        of_autopilot = _ZOOM_HZ | {
            "ATTITUDE": rate_hz, "GLOBAL_POSITION_INT": min(rate_hz, 10), "GPS_RAW_INT": 2,
            "GIMBAL_DEVICE_ATTITUDE_STATUS": min(rate_hz, 10), "DISTANCE_SENSOR": 5,
            "HOME_POSITION": 0.2,
        }  # fmt: skip
        for sender, left in self._asks_left.items():
            self._asks_left[sender] = max(left - 1, 0)
            for kind, hz in (of_autopilot if sender == settings.autopilot_id else _ZOOM_HZ).items():
                if left and self._counts[sender, kind] < 0.7 * hz * elapsed_s:
                    yield dialect().MAVLink_command_long_message(
                        settings.system_id, sender, SET_MESSAGE_INTERVAL, 0,
                        MESSAGES[kind], 1e6 / hz, 0, 0, 0, 0, 0,
                    )  # fmt: skip
        self._counts.clear()
        self._since_s = now_s
