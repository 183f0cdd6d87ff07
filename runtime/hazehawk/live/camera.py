"""One live camera: its source, its own settings, and its results, blind ones included."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import replace

import numpy as np

from hazehawk.detections import Detections
from hazehawk.frames import Frame, Result
from hazehawk.live.address import Address
from hazehawk.live.feed import Feed, Shot
from hazehawk.live.reader import Reader
from hazehawk.options import Options
from hazehawk.pipeline import Pipeline
from hazehawk.tone import IDENTITY, Correction, Smoother

log = logging.getLogger("hazehawk")

TIMEOUT_S = 0.7
_BLIND_EVERY_S = 0.5
_REPEAT_LOG_S = 10.0
_MEANINGS = {
    "ok": "seeing",
    "late": "frames arrive late; if the camera sends B-frames, turn them off",
    "black": "the picture is black",
    "frozen": "the picture is frozen",
    "max_det": "more objects than max_det; some go unreported",
    "non_finite": "the network's output is not finite; run hazehawk verify",
}


class Camera:
    """Its pipeline may be shared, and so report more than this camera's options ask for."""

    def __init__(
        self,
        address: Address,
        feed: Feed,
        pipeline: Pipeline,
        options: Options,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self.name, self.address, self.feed, self.timeout_s = feed.name, address, feed, timeout_s
        self._pipeline, self._options = pipeline, options
        self._wanted = np.isin(pipeline.classes, options.wanted(pipeline.classes))
        self._smoother, self._size_wh = Smoother(), (0, 0)
        self._start_s, self._blind_s = time.monotonic(), 0.0
        self._said = ""
        self._logged_s: dict[str, float] = {}

    def connect(self, stop: threading.Event) -> None:
        self.feed.arrived_s = time.monotonic()
        if self.address.kind != "push":
            Reader(self.address, self.feed, self.timeout_s, stop).start()

    def see(self, shot: Shot) -> Result:
        """The result borrows the shot's picture."""
        if shot.picture.size_wh != self._size_wh:  # boxes of another size say nothing of these
            self._smoother, self._size_wh = Smoother(), shot.picture.size_wh
        time_s = shot.capture_ns / 1e9 - self._start_s
        frame = Frame(
            shot.picture, self.name, shot.frame_id, time_s, self._smoother,
            arrived_ns=shot.capture_ns, capture_ns=shot.capture_ns,
        )  # fmt: skip
        result, options = self._pipeline.process(frame), self._options
        found = result.detections
        full = len(found) >= self._pipeline.options.max_det
        full = full and bool(found.scores.min() >= options.conf)
        if options != self._pipeline.options:
            found = found[self._wanted[found.class_ids] & (found.scores >= options.conf)]
            found, full = found[: options.max_det], full or len(found) >= options.max_det
        statuses = (result.status, shot.status, "max_det" if full else "ok")
        status = next((status for status in statuses if status != "ok"), "ok")
        self._say(_MEANINGS[status])
        return replace(result, detections=found, status=status)

    def blindness(self) -> Result | None:
        """A `no_video` result, if one is due."""
        now_s = time.monotonic()
        if now_s - self.feed.arrived_s < self.timeout_s or now_s - self._blind_s < _BLIND_EVERY_S:
            return None
        self._blind_s = now_s
        self._say(f"no video ({self.feed.fault})")
        return Result(
            -1, self.name, now_s - self._start_s, 0, 0, 0.0,
            Detections.empty(self._pipeline.classes), Correction(IDENTITY, {}),
            is_still=False, status="no_video", capture_ns=int(now_s * 1e9),
        )  # fmt: skip

    def _say(self, state: str) -> None:
        """Log a new state, but not over and over if it comes and goes."""
        now_s = time.monotonic()
        if state != self._said and state not in self._logged_s:
            self._said, self._logged_s[state] = state, now_s
            log.info("Camera %s: %s.", self.name, state)
        self._logged_s = {k: s for k, s in self._logged_s.items() if now_s - s < _REPEAT_LOG_S}
