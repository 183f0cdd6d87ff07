"""Where a camera's newest frame waits for the detector."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from hazehawk.live.sight import Sight
from hazehawk.picture import Picture

LATE_S = 0.3  # a frame that arrives older than this no longer shows the present

# Called once, when a frame's pixels are no longer needed: with its record, or None if dropped.
Release = Callable[[bytes | None], None]


@dataclass(frozen=True, slots=True)
class Shot:
    picture: Picture
    frame_id: int
    capture_ns: int
    status: str
    release: Release | None  # without one, the pixels are never written again


class Feed:
    """Holds one frame. Its source offers from one thread, and the detector takes from another."""

    def __init__(self, name: str, ready: threading.Condition) -> None:
        self.name, self._ready, self._sight = name, ready, Sight()
        self._shot: Shot | None = None
        self.arrived_s = time.monotonic()
        self.dropped = self.connections = 0
        self.fault = "no frame has come yet"  # why there is no video, if there is none

    def offer(
        self, picture: Picture, frame_id: int, capture_ns: int, release: Release | None = None
    ) -> None:
        now_s = time.monotonic()
        status = self._sight.status(picture, now_s)
        if status == "ok" and now_s - capture_ns / 1e9 > LATE_S:
            status = "late"
        with self._ready:
            overtaken, self._shot = self._shot, Shot(picture, frame_id, capture_ns, status, release)
            self.arrived_s, self.fault = now_s, "frames have stopped"
            self.dropped += overtaken is not None
            self._ready.notify()
        if overtaken and overtaken.release:
            overtaken.release(None)

    @property
    def has_shot(self) -> bool:
        return self._shot is not None

    def take(self) -> Shot | None:
        with self._ready:
            shot, self._shot = self._shot, None
        return shot
