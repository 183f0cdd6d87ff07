"""The correction that the enhancement stages emit, and how it reaches the pixels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from hazehawk.picture import Floats, Picture, Pixels, Size, resize

THUMBNAIL_WH = (96, 64)
PANELS_WH = (THUMBNAIL_WH[0], 3 * THUMBNAIL_WH[1])
CELL_SAMPLES = 4  # along each side of a thumbnail's pixel, for its darkest and brightest
SAMPLES_WH = (CELL_SAMPLES * THUMBNAIL_WH[0], CELL_SAMPLES * THUMBNAIL_WH[1])
PAD_LEVEL = 114
_BAND_PIXELS = 1 << 16  # a large picture is corrected in bands, to bound memory

GATE_OPENS, GATE_FULL = 0.0, 1.0  # the gate logits between which `auto` blends a stage in
MIN_WEIGHT = 0.01  # below this a stage is off, and leaves the pixels exactly as they were
SMOOTHING_S = 0.7  # the time constant with which a video's correction follows its scene
CUT_RATIO = 1.06  # a change of mean level this large between estimates is followed at once
_REFRESH_S = 0.15  # maps this fresh are used again


@dataclass(frozen=True, slots=True, eq=False)
class Tone:
    """A per-pixel affine correction of BGR in 0..255, held on a coarse grid."""

    gain: Floats  # (rows, columns, 3)
    offset: Floats

    def then(self, after: Tone) -> Tone:
        """The single correction equal to applying this one and then `after`."""
        return Tone(after.gain * self.gain, after.gain * self.offset + after.offset)

    def towards(self, other: Tone, share: float) -> Tone:
        return Tone(
            self.gain + (other.gain - self.gain) * share,
            self.offset + (other.offset - self.offset) * share,
        )

    def spread(self, size_wh: Size) -> Tone:
        """The same correction on another grid."""
        gain, offset = (cast(Floats, cv2.resize(m, size_wh)) for m in (self.gain, self.offset))
        return Tone(gain, offset)

    def apply(self, image: Pixels) -> Pixels:
        """A corrected copy of an image of any size."""
        height, width = image.shape[:2]
        tall = self.spread((self.gain.shape[1], height))
        out = np.empty(image.shape, np.uint8)
        step = max(1, _BAND_PIXELS // width)
        for top in range(0, height, step):
            rows = slice(top, top + step)
            band = Tone(tall.gain[rows], tall.offset[rows])
            band = band.spread((width, len(band.gain)))
            scaled = cv2.multiply(image[rows], band.gain, dtype=cv2.CV_32F)
            cv2.add(scaled, band.offset, out[rows], dtype=cv2.CV_8U)
        return out

    def apply_each(self, panels: Pixels) -> Pixels:
        """Corrected copies of several small images of one size."""
        tone = self.spread((panels.shape[2], panels.shape[1]))
        return np.rint(panels * tone.gain + tone.offset).clip(0, 255).astype(np.uint8)


class ByteTone:
    """A tone at one size in bytes, `(pixel - black) * gain + lift`, for the detector's input.

    It costs a third of what floats do, which do not fit a core's cache. Its steps of a level or
    two mean nothing to the detector but would show in a picture; pictures use `Tone.apply`.
    """

    def __init__(self, tone: Tone, size_wh: Size) -> None:
        def spread(levels: Floats) -> Pixels:
            return cast(Pixels, cv2.resize(np.rint(levels).clip(0, 255).astype(np.uint8), size_wh))

        black = np.rint(-tone.offset / tone.gain).clip(0, 255)
        lift = tone.offset.clip(min=0)
        self._step = float(tone.gain.max()) / 255
        self._gain, self._black = spread(tone.gain / self._step), spread(black)
        self._lift = spread(lift) if lift.max() >= 1 else None

    def write(self, image: Pixels, out: Pixels) -> None:
        cv2.multiply(cv2.subtract(image, self._black, out), self._gain, out, self._step)
        if self._lift is not None:
            cv2.add(out, self._lift, out)


_GRID = (THUMBNAIL_WH[1] // 8, THUMBNAIL_WH[0] // 8, 3)
IDENTITY = Tone(np.ones(_GRID, np.float32), np.zeros(_GRID, np.float32))


@dataclass(frozen=True, slots=True, eq=False)
class Correction:
    """The composed maps of all stages, and how far each stage's gate was open."""

    tone: Tone
    weights: dict[str, float]
    finite: bool = True

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(name for name, weight in self.weights.items() if weight >= MIN_WEIGHT)

    def apply(self, image: Pixels) -> Pixels:
        return self.tone.apply(image) if self.stages else image.copy()


def thumbnail_panels(image: Pixels) -> Pixels:
    """(3, rows, columns, 3): the thumbnail, and its pixels' darkest and brightest samples."""
    columns, rows = SAMPLES_WH
    bands = image[np.arange(rows) * len(image) // rows].reshape(-1, CELL_SAMPLES, *image.shape[1:])
    panels, across = [resize(image, THUMBNAIL_WH)], np.ones((1, CELL_SAMPLES), np.uint8)
    # Down first: picking columns is slow, and this leaves a quarter of the rows to pick them in.
    for band, extreme in ((bands.min(axis=1), cv2.erode), (bands.max(axis=1), cv2.dilate)):
        samples = cv2.resize(band, (columns, len(band)), interpolation=cv2.INTER_NEAREST)
        panels.append(cast(Pixels, extreme(samples, across, anchor=(0, 0)))[:, ::CELL_SAMPLES])
    return np.stack(panels)


def gate_weight(logit: float) -> float:
    return min(max((logit - GATE_OPENS) / (GATE_FULL - GATE_OPENS), 0.0), 1.0)


def follow_share(elapsed_s: float) -> float:
    """How far a video's correction moves to a new estimate. A clock that went back starts anew."""
    return 1 - math.exp(-elapsed_s / SMOOTHING_S) if elapsed_s >= 0 else 1.0


class Smoother:
    """One video's or camera's correction over time."""

    def __init__(self) -> None:
        self._held: Correction | None = None
        self._time_s = self._level = 0.0

    def follow(
        self, picture: Picture, time_s: float, estimate: Callable[[], Correction]
    ) -> Correction:
        """The frame's correction: the same object for as long as the maps are fresh."""
        level = picture.level() + 2
        cut = max(level / self._level, self._level / level) > CUT_RATIO if self._level else True
        elapsed_s, held = time_s - self._time_s, self._held
        if held and not cut and 0 <= elapsed_s < _REFRESH_S:
            return held
        fresh = estimate()
        if not fresh.finite:
            return fresh
        if held and not cut:
            share = follow_share(elapsed_s)
            weights = {k: w + (fresh.weights[k] - w) * share for k, w in held.weights.items()}
            fresh = Correction(held.tone.towards(fresh.tone, share), weights)
        self._held, self._time_s, self._level = fresh, time_s, level
        return fresh
