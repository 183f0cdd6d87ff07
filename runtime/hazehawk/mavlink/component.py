"""The camera component on its own thread, so that neither it nor detection can stall the other."""

from __future__ import annotations

import logging
import math
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from hazehawk.frames import Result
from hazehawk.geo.telemetry import Telemetry
from hazehawk.mavlink.ports import Port, open_port
from hazehawk.mavlink.protocol import Camera
from hazehawk.mavlink.rates import SET_MESSAGE_INTERVAL, Rates
from hazehawk.mavlink.settings import MavlinkSettings
from hazehawk.packets import Message, Splitter, dialect

log = logging.getLogger("hazehawk")

# All that may ever be sent. Of commands, only the one that sets a message's rate.
SENDABLE = frozenset(
    "HEARTBEAT TIMESYNC COMMAND_ACK STATUSTEXT CAMERA_INFORMATION CAMERA_SETTINGS"
    " STORAGE_INFORMATION CAMERA_CAPTURE_STATUS CAMERA_TRACKING_IMAGE_STATUS"
    " CAMERA_TRACKING_GEO_STATUS".split()
)
SILENCE_S = 3.0
MAX_READ_BYTES_S = 400_000  # above a 3 Mbaud line; a flood must not take detection's processor
_TICK_S, _RETRY_S, _SYNC_EVERY_S, _CLOSE_S = 0.02, 1.0, 1.0, 0.4
_RESULTS_KEPT = 64


class MavlinkCamera:
    """`start` it before the engines load. Every method returns at once, from any thread.

    `on_message` gets each packet received and its arrival on CLOCK_MONOTONIC, on the link's thread.
    """

    def __init__(
        self, settings: MavlinkSettings, on_message: Callable[[bytes, int], None] | None = None
    ) -> None:
        self.settings, self._on_message = settings, on_message
        self.telemetry = Telemetry(settings.system_id, settings.autopilot_id)
        self._encoder = dialect().MAVLink(None, settings.system_id, settings.component_id)
        self._camera, self._rates = Camera(settings, time.monotonic()), Rates(settings)
        self._results: deque[tuple[Result, float]] = deque(maxlen=_RESULTS_KEPT)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hazehawk-mavlink", daemon=True)
        self._heard_s = self._vehicle_s = self._synced_s = -math.inf
        self._received = self._sent = 0
        self._error: str | None = None
        self._logged = "waiting"
        self._faults: set[str] = set()

    def start(self) -> MavlinkCamera:
        self._thread.start()
        return self

    def report(self, result: Result) -> None:
        """Each result of the camera, tracked and located, and each blind one too."""
        self._results.append((replace(result, picture=None), time.monotonic()))

    def health(self) -> dict[str, Any]:
        """`status` is ok, waiting (for the autopilot), lost, or down (the port does not open)."""
        silent_s = time.monotonic() - self._vehicle_s
        status = "ok" if silent_s < SILENCE_S else "waiting" if math.isinf(silent_s) else "lost"
        return {
            "status": "down" if self._error else status,
            "error": self._error,
            "silent_s": None if math.isinf(silent_s) else round(silent_s, 1),
            "received": self._received,
            "sent": self._sent,
            "reboots": self.telemetry.reboots,
            "target": self._camera.target.number or None,
        }

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_S)

    def __enter__(self) -> MavlinkCamera:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                with closing(open_port(self.settings.address())) as port:
                    self._serve(port)
            except Exception as error:
                self._error = str(error) or repr(error)
                self._log_change()
            retry_s = time.monotonic() + _RETRY_S
            while time.monotonic() < retry_s and not self._stop.wait(_TICK_S):
                self._guarded(self._take_results)

    def _serve(self, port: Port) -> None:
        split, poll, self._error = Splitter(), select.poll(), None
        poll.register(port, select.POLLIN)
        while not self._stop.is_set():
            self._guarded(self._take_results)
            self._send(port, self._guarded(self._due))
            self._log_change()
            if poll.poll(_TICK_S * 1e3):
                chunk, arrived_ns = port.read(), time.monotonic_ns()
                for message in split(chunk):
                    if self._on_message:
                        self._guarded(self._on_message, bytes(message.get_msgbuf()), arrived_ns)
                    self._send(port, self._guarded(self._receive, message, arrived_ns))
                self._stop.wait(len(chunk) / MAX_READ_BYTES_S)

    def _take_results(self) -> None:
        while self._results:
            self._camera.see(*self._results.popleft())

    def _due(self) -> list[Message]:
        now_s = time.monotonic()
        # A receiver that never speaks may still listen; one that fell silent is gone.
        heard = now_s - self._heard_s < SILENCE_S or (
            math.isinf(self._heard_s) and self.settings.address().kind != "udpin"
        )
        due = list(self._camera.due(now_s, heard=heard))
        if now_s - self._vehicle_s < SILENCE_S:
            due += self._rates.due(now_s)
            if now_s - self._synced_s >= _SYNC_EVERY_S:
                self._synced_s = now_s
                due.insert(0, dialect().MAVLink_timesync_message(0, time.monotonic_ns()))
        return due

    def _receive(self, message: Message, arrived_ns: int) -> list[Message]:
        settings, now_s, reboots = self.settings, arrived_ns / 1e9, self.telemetry.reboots
        sender = message.get_srcSystem(), message.get_srcComponent()
        if sender == (settings.system_id, settings.component_id):
            return []  # our own, echoed
        self._received, self._heard_s = self._received + 1, now_s
        self.telemetry.feed(message, arrived_ns)
        if sender == (settings.system_id, settings.autopilot_id):
            if now_s - self._vehicle_s > SILENCE_S or self.telemetry.reboots != reboots:
                self._rates.restart()
            self._vehicle_s = now_s
        if sender[0] == settings.system_id:
            self._rates.hear(message, now_s)
        self._take_results()
        return self._camera.answer(message, now_s)

    def _send(self, port: Port, messages: Iterable[Message] | None) -> None:
        for message in messages or ():
            kind = message.get_type()
            asks_rate = kind == "COMMAND_LONG" and message.command == SET_MESSAGE_INTERVAL
            if not (kind in SENDABLE or asks_rate):
                raise RuntimeError(f"{kind} may not be sent")
            port.write(message.pack(self._encoder))
            self._encoder.seq, self._sent = (self._encoder.seq + 1) % 256, self._sent + 1

    def _guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """A fault in one message, result or callback costs only that one, and is logged once."""
        try:
            return work(*arguments)
        except Exception as error:
            if (kind := type(error).__name__) not in self._faults:
                self._faults.add(kind)
                log.error("MAVLink: %s: %s", kind, error)
            return None

    def _log_change(self) -> None:
        status = self.health()["status"]
        if status != self._logged and status != "waiting":
            self._logged, url = status, self.settings.url
            if status == "ok":
                log.info("MAVLink: vehicle %d is heard on %s.", self.settings.system_id, url)
            else:
                cause = self._error or "the autopilot is silent"
                log.warning("MAVLink: %s is %s: %s. Detection goes on.", url, status, cause)
