"""Telling a camera that sends pictures from one that sees."""

from __future__ import annotations

import statistics
from collections import deque

import cv2

from hazehawk.picture import Picture, Pixels

FROZEN_S = 1.0
_ROWS = 48
_BLACK_LEVEL = 8  # of 255, for the brightest patch; night scenes reach several times this
# Mean change in levels between frames. A codec repeats a still picture exactly, but for small
# changes at key frames; a sensor's noise, or any movement of the aircraft, changes every frame.
_REPEATED, _RECODED = 0.01, 2.0


class Sight:
    """One camera's recent pictures, from a sample of their rows."""

    def __init__(self) -> None:
        self._rows: Pixels | None = None
        self._changes: deque[tuple[float, float]] = deque()

    def status(self, picture: Picture, time_s: float) -> str:
        """`ok`, `black` or `frozen`."""
        plane = picture.planes[0]
        rows, before = plane[:: max(1, len(plane) // _ROWS)].copy(), self._rows
        self._rows, changes = rows, self._changes
        if before is None or before.shape != rows.shape:
            changes.clear()
        else:
            changes.append((time_s, cv2.norm(rows, before, cv2.NORM_L1) / rows.size))
            if changes[-1][1] > _RECODED:
                changes.clear()
        while len(changes) > 3 and time_s - changes[1][0] >= FROZEN_S:
            changes.popleft()

        black = _BLACK_LEVEL + (0 if len(picture.planes) == 1 or picture.full_range else 16)
        # The mean is quick, and settles it by day.
        if max(cv2.mean(rows)) < black and cv2.blur(rows, (9, 1)).max() < black:
            return "black"
        watched = len(changes) >= 3 and time_s - changes[0][0] >= FROZEN_S
        if watched and statistics.quantiles([change for _, change in changes])[2] <= _REPEATED:
            return "frozen"
        return "ok"
