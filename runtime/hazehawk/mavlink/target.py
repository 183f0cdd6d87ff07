"""The one track that a ground station has chosen, and its status messages."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hazehawk.frames import Result
from hazehawk.geometry import areas, intersections, ious
from hazehawk.packets import Message, dialect
from hazehawk.tracking.tracker import LOST_S

IDLE, ACTIVE, ERROR, COASTING = 0, 1, 2, 8
POINT, RECTANGLE = 1, 2
FRESH_S = 1.0  # a result older than this says nothing of now
_SEARCH_S = 1.0  # the chosen object may be missing from the newest frame
_MIN_RADIUS = 0.02  # of the frame's width: a finger is not exact
_MIN_OVERLAP = 0.02
_IN_STATUS = 4
_UNKNOWN_E7 = 2**31 - 1


class Target:
    """Coordinates run from 0 to 1 across and down the frame."""

    def __init__(self) -> None:
        self.stop()

    def stop(self) -> None:
        self.mode = self.number = 0
        self._asked: tuple[float, ...] = ()
        self._asked_s = self._seen_s = -math.inf
        self._in_view = False
        self._box = [math.nan] * 4
        self._position: Any = None
        self._height_error_m = math.nan

    def choose(self, mode: int, asked: tuple[float, ...], now_s: float) -> None:
        """A point with its radius, or two corners."""
        self.stop()
        self.mode, self._asked, self._asked_s = mode, asked, now_s

    def see(self, result: Result, now_s: float) -> None:
        found, self._in_view = result.detections, False
        if not self.mode or result.is_blind or found.track_ids is None:
            return
        boxes = found.boxes_xyxy / ((result.width, result.height) * 2)
        if not self.number and now_s - self._asked_s < _SEARCH_S:
            fits = self._fits(boxes, result.height / result.width) * (found.track_ids > 0)
            self.number = int(found.track_ids[fits.argmax()]) if fits.any() else 0
        if self.number and len(rows := np.flatnonzero(found.track_ids == self.number)):
            self._in_view, self._seen_s, self._box = True, now_s, boxes[rows[0]].tolist()
            self._position = None if found.positions is None else found.positions[rows[0]]
            self._height_error_m = (result.geo and result.geo.height_error_m) or math.nan

    def status(self, now_s: float) -> int:
        if not self.mode:
            return IDLE
        if now_s - self._seen_s > LOST_S:
            return ERROR
        return ACTIVE if self._in_view and now_s - self._seen_s < FRESH_S else ACTIVE | COASTING

    def image_status(self, now_s: float) -> Message:
        status = self.status(now_s)
        x1, y1, x2, y2 = self._box if status & ACTIVE else [math.nan] * 4
        return dialect().MAVLink_camera_tracking_image_status_message(
            status, self.mode, _IN_STATUS if status & ACTIVE else 0,
            (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, x1, y1, x2, y2,
        )  # fmt: skip

    def geo_status(self, now_s: float) -> Message:
        status, message = self.status(now_s), dialect().MAVLink_camera_tracking_geo_status_message
        if not status & ACTIVE or self._position is None or math.isnan(self._position["lat"]):
            return message(ERROR if status else IDLE, _UNKNOWN_E7, _UNKNOWN_E7, *[math.nan] * 10)
        lat, lon, alt_m, radius_m, range_m = self._position.tolist()
        return message(
            status, round(lat * 1e7), round(lon * 1e7), alt_m, radius_m, self._height_error_m,
            *[math.nan] * 4, range_m, math.nan, math.nan,
        )  # fmt: skip

    def _fits(self, boxes: Any, aspect: float) -> Any:
        """How well each box answers the request; 0 for one that does not."""
        if self.mode == POINT:
            low, high = boxes[:, :2], boxes[:, 2:]
            point, radius = np.array(self._asked[:2]), max(self._asked[2], _MIN_RADIUS)
            outside = np.hypot(*((point - point.clip(low, high)) * (1, aspect)).T)
            off_centre = np.hypot(*((point - (low + high) / 2) * (1, aspect)).T)
            return (outside <= radius) / (1 + 10 * outside + off_centre)
        drawn = np.sort(np.reshape(self._asked, (2, 2)), axis=0).reshape(1, 4)
        overlap, shared = ious(drawn, boxes)[0], intersections(drawn, boxes)[0]
        return overlap * ((overlap > _MIN_OVERLAP) | (shared > areas(boxes) / 2))
