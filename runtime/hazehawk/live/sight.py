"""Telling a camera that sends pictures from one that sees."""

from __future__ import annotations

from collections import deque
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.picture import Picture, Pixels

FROZEN_S = 1.0
_ROWS = 32
_BLACK_LEVEL = 8  # of 255, for the brightest patch; night scenes reach several times this
# A codec goes on refining a still picture, by little and evenly. A sensor's noise or the aircraft's
# movement changes the mean by more, a slow drift adds up, and a small moving object is a peak.
_STILL_MEAN, _STILL_PEAK, _DRIFT_MEAN = 0.2, 12, 3.0  # in levels


class Sight:
    """One camera's recent pictures, from a sample of their rows."""

    def __init__(self) -> None:
        self._first = self._last = np.zeros(0, np.uint8)
        self._moves: deque[tuple[float, bool]] = deque()  # since the first

    def status(self, picture: Picture, time_s: float) -> str:
        """`ok`, `black` or `frozen`."""
        plane, moves = picture.planes[0], self._moves
        rows = plane[:: max(1, len(plane) // _ROWS)].copy()
        if self._first.shape != rows.shape or _mean_change(rows, self._first) > _DRIFT_MEAN:
            self._first = rows
            moves.clear()
        else:
            moved = _mean_change(rows, self._last) > _STILL_MEAN
            moves.append((time_s, moved or _peak(cv2.absdiff(rows, self._last)) > _STILL_PEAK))
        self._last = rows
        while len(moves) > 3 and time_s - moves[1][0] >= FROZEN_S:
            moves.popleft()

        black = _BLACK_LEVEL + (0 if len(picture.planes) == 1 or picture.full_range else 16)
        # The mean is quick, and settles it by day.
        if max(cv2.mean(rows)) < black and _peak(rows) < black:
            return "black"
        watched = len(moves) >= 3 and time_s - moves[0][0] >= FROZEN_S
        # Key frames change a still picture too.
        return "frozen" if watched and sum(moved for _, moved in moves) < len(moves) / 2 else "ok"


def _mean_change(these: Pixels, those: Pixels) -> float:
    return cv2.norm(these, those, cv2.NORM_L1) / these.size


def _peak(rows: NDArray[Any]) -> int:
    """Of patches, so that noise does not count."""
    return int(cv2.blur(rows, (9, 1)).max())
