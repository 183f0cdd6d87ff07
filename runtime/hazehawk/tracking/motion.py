"""How the camera moved between two frames, from their pixels or from their boxes.

A point is a complex number, x + iy, from the frame's centre, on a long side of `SPAN`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.picture import Floats, Picture, Pixels, fit

Points = NDArray[np.complex128]
Reals = NDArray[np.float64]
Thumbnail = Pixels

SPAN = 1000.0
_THUMBNAIL_SIDE = 160
_MIN_THUMBNAIL_SIDE = 24
_MIN_CONTRAST = 1.0  # the standard deviation of levels below which a frame shows nothing
_GRID = np.stack(np.meshgrid(np.linspace(0.1, 0.9, 7), np.linspace(0.14, 0.86, 4)), -1)
_MIN_AGREEING = 9  # of the grid's points
_LEVER = 300.0  # a turn that moves a point this far out is as likely as an equal shift
_MAX_ZOOM = 1.4  # between two frames
_CONSENSUS: dict[str, Any] = {"ransacReprojThreshold": 0.6, "maxIters": 30, "refineIters": 0}
_FLOW: dict[str, Any] = {
    "winSize": (8, 8),
    "maxLevel": 2,
    "criteria": (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03),
    "flags": cv2.OPTFLOW_USE_INITIAL_FLOW,
}


class Warp(NamedTuple):
    """The rotation, zoom and shift that take `point` to `point + turn * point + shift`."""

    turn: complex = 0j
    shift: complex = 0j

    def times(self, factor: float) -> Warp:
        return Warp(self.turn * factor, self.shift * factor)

    def plus(self, other: Warp) -> Warp:
        return Warp(self.turn + other.turn, self.shift + other.shift)

    def __call__(self, points: Points) -> Points:
        return points * (1 + self.turn) + self.shift


def thumbnail(picture: Picture) -> Thumbnail | None:
    """A small grey copy of even contrast; none of a blank picture or one in GPU memory."""
    width, height = fit(picture.size_wh, _THUMBNAIL_SIDE)
    if picture.on_gpu or min(width, height) < _MIN_THUMBNAIL_SIDE:
        return None
    # Four samples a pixel: reading the whole frame would cost more than all the rest.
    samples = cv2.resize(picture.planes[0], (2 * width, 2 * height), None, 0, 0, cv2.INTER_NEAREST)
    small = cv2.resize(samples, (width, height))
    grey = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY) if small.ndim == 3 else small
    mean, contrast = (value.item() for value in cv2.meanStdDev(grey))
    if contrast < _MIN_CONTRAST:
        return None
    return cast(Pixels, cv2.addWeighted(grey, 40 / contrast, grey, 0, 128 - 40 * mean / contrast))


def warp_of_pixels(before: Thumbnail | None, after: Thumbnail | None) -> Warp | None:
    """By optical flow on a grid, if enough of it agrees."""
    if before is None or after is None or before.shape != after.shape:
        return None
    if warp := _flow(before, after, (0.0, 0.0)):
        return warp
    # A pan may be too fast for flow to find unaided.
    window = cv2.createHanningWindow(before.shape[::-1], cv2.CV_32F)
    shift, _ = cv2.phaseCorrelate(before - np.float32(128), after - np.float32(128), window)
    return _flow(before, after, (shift[0], shift[1]))


def _flow(before: Thumbnail, after: Thumbnail, guess_xy: tuple[float, float]) -> Warp | None:
    height, width = before.shape
    start, guess = _grid(width, height, *guess_xy)
    end, found, _ = cv2.calcOpticalFlowPyrLK(before, after, start, guess.copy(), **_FLOW)
    if len(good := found.nonzero()[0]) < _MIN_AGREEING:
        return None
    start, end = start[good], end[good]
    _, agreeing = cv2.estimateAffinePartial2D(start, end, **_CONSENSUS)
    if len(good := agreeing.nonzero()[0]) < max(_MIN_AGREEING, 0.4 * len(agreeing)):
        return None
    # Least squares, at a fraction of the cost of OpenCV's refinement.
    sources, targets = (points.view(np.complex64)[good, 0] for points in (start, end))
    source, target = (complex(points.sum()) / len(good) for points in (sources, targets))
    sources -= source
    scale = complex(np.vdot(sources, targets - target) / np.vdot(sources, sources))
    if not 1 / _MAX_ZOOM < abs(scale) < _MAX_ZOOM:
        return None
    centre = complex(width - 1, height - 1) / 2
    return Warp(scale - 1, (target - centre - scale * (source - centre)) * SPAN / _THUMBNAIL_SIDE)


@lru_cache(maxsize=8)
def _grid(width: int, height: int, right: float, down: float) -> tuple[Floats, Floats]:
    """Points that this shift keeps in view, and where it takes them."""
    shift = np.array([right, down])
    start = _GRID.reshape(-1, 2) * ((width, height) - abs(shift)) + (-shift).clip(0)
    return start.astype(np.float32), (start + shift).astype(np.float32)


def warp_of_pairs(points: Points, moves: Points, variances: Reals, prior_sd: float) -> Warp:
    """What these points' moves share, given that the camera's own is about `prior_sd`."""
    warp, trust = Warp(), 1 / variances
    squares, prior = points.real**2 + points.imag**2, 1 / prior_sd**2
    weights = trust
    for again in (True, False):
        weighted = weights * points.conj()
        a, b, d = (
            float(weights @ squares) + prior * _LEVER**2,
            weighted.sum(),
            weights.sum() + prior,
        )
        first, second = weighted @ moves, weights @ moves
        determinant = a * d - abs(b) ** 2
        warp = Warp(
            complex(d * first - b * second) / determinant,
            complex(a * second - b.conjugate() * first) / determinant,
        )
        if again:  # a wrong pair, or a swerving car, then counts for little
            weights = trust / (1 + abs(moves - warp.turn * points - warp.shift) ** 2 * trust / 4)
    return warp


def commonest_shift(shifts: Points, weights: Reals, cell: float) -> complex:
    """Where the weights lie densest, to within about `cell`."""
    side = int(2 * SPAN / cell) + 2
    x, y = (((part + SPAN) / cell).astype(np.intp).clip(0, side - 1) for part in _xy(shifts))
    votes = np.bincount(y * side + x, weights, side * side).astype(np.float32).reshape(side, side)
    best = cv2.GaussianBlur(votes, (3, 3), 0)[y, x].argmax()
    near = abs(shifts - shifts[best]) < 1.5 * cell
    return complex(np.average(shifts[near], weights=weights[near] + 1e-9))


def _xy(points: Points) -> tuple[Reals, Reals]:
    return points.real, points.imag
