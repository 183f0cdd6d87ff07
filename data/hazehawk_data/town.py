"""The ground of the rendered flight: a repeating town of streets, roofs, parks and trees."""

from __future__ import annotations

import itertools
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.picture import Pixels

PX_PER_M = 12
BLOCK_M = 52  # streets run along every multiple of this, in both directions
BLOCKS = 3
TOWN_M = BLOCK_M * BLOCKS
KERB_M = 7.0  # from a street's centre line
PLOT_M = 10.5
SHADOW_XY = np.array([0.55, 0.4])  # per metre of height

Colour = tuple[float, ...] | NDArray[np.floating]
_ROOFS = ((70, 85, 150), (150, 150, 155), (165, 120, 70), (95, 100, 110), (190, 195, 200))


def paint_town(rng: np.random.Generator) -> Pixels:
    ground = np.empty((TOWN_M * PX_PER_M, TOWN_M * PX_PER_M, 3), np.uint8)
    ground[:] = rng.uniform(85, 120) + rng.uniform(-4, 4, 3)
    corners = [np.array(c) * BLOCK_M for c in itertools.product(range(BLOCKS), repeat=2)]
    for corner in corners:
        _markings(ground, corner)
        pavement = rng.uniform(0.9, 1.1) * np.array([150, 158, 165])
        _box(ground, corner + KERB_M, corner + BLOCK_M - KERB_M, pavement)
        side = BLOCK_M / 2 - PLOT_M
        for plot in itertools.product((0, side), repeat=2):
            build = _park if rng.random() < 0.4 else _building
            build(ground, corner + PLOT_M + plot, side, rng)
    for blotch_px, strength in ((160, 5.0), (14, 3.0), (2, 4.0)):
        cells = len(ground) // blotch_px
        wear = cv2.resize(
            rng.normal(0, strength, (cells, cells)).astype(np.float32), ground.shape[:2]
        )
        ground = cast(Pixels, cv2.add(ground, cv2.merge([wear] * 3), dtype=cv2.CV_8U))
    return ground


def _box(
    ground: Pixels, low_m: NDArray[np.floating], high_m: NDArray[np.floating], colour: Colour
) -> None:
    (left, top), (right, bottom) = np.rint(np.array([low_m, high_m]) * PX_PER_M).astype(int).clip(0)
    ground[top:bottom, left:right] = np.clip(colour, 0, 255)


def _markings(ground: Pixels, corner: NDArray[np.floating]) -> None:
    white, yellow = (215, 215, 215), (70, 185, 210)
    start, end = KERB_M + 5, BLOCK_M - KERB_M - 5
    strokes = [(start, 0.1, end, 0.25, yellow), (start, BLOCK_M - 0.25, end, BLOCK_M - 0.1, yellow)]
    for along, lane in itertools.product(np.arange(start, end - 2, 5), (3.5, BLOCK_M - 3.5)):
        strokes.append((along, lane - 0.08, along + 2.2, lane + 0.08, white))
    for along, stripe in itertools.product((start - 4, end + 1), np.arange(0.3, KERB_M - 0.5, 1.1)):
        for across in (stripe, BLOCK_M - stripe - 0.5):
            strokes.append((along, across, along + 3, across + 0.5, white))
    for x1, y1, x2, y2, colour in strokes:
        _box(ground, corner + np.array([x1, y1]), corner + np.array([x2, y2]), colour)
        _box(ground, corner + np.array([y1, x1]), corner + np.array([y2, x2]), colour)


def _building(
    ground: Pixels, plot: NDArray[np.floating], side: float, rng: np.random.Generator
) -> None:
    low, high = plot + rng.uniform(0.3, 2, 2), plot + side - rng.uniform(1.5, 3, 2)
    roof = np.array(_ROOFS[rng.integers(len(_ROOFS))]) * rng.uniform(0.8, 1.15)
    _box(ground, low + 0.4, high + SHADOW_XY * rng.uniform(2, 3.5), (34, 30, 28))
    _box(ground, low, high, roof * 1.15)
    _box(ground, low + 0.35, high - 0.35, roof)
    if rng.random() < 0.5:
        _box(ground, np.array([low[0], (low[1] + high[1]) / 2]), high, roof * 0.72)
        for x in np.arange(low[0], high[0], 0.7):
            _box(ground, np.array([x, low[1]]), np.array([x + 0.1, high[1]]), roof * 0.6)
        return
    for _ in range(rng.integers(2, 6)):
        vent, size = rng.uniform(low + 1, high - 3), rng.uniform(0.7, 2, 2)
        _box(ground, vent, vent + size + SHADOW_XY * 0.6, roof * 0.35)
        _box(ground, vent, vent + size, (rng.uniform(130, 225),) * 3)


def _park(
    ground: Pixels, plot: NDArray[np.floating], side: float, rng: np.random.Generator
) -> None:
    _box(ground, plot, plot + side, np.array([62, 118, 88]) * rng.uniform(0.8, 1.2, 3))

    def disc(centre_m: NDArray[np.floating], radius_m: float, colour: Colour) -> None:
        x, y = (centre_m * PX_PER_M).astype(int).tolist()
        cv2.circle(
            ground, (x, y), int(radius_m * PX_PER_M), tuple(map(float, colour)), -1, cv2.LINE_AA
        )

    for _ in range(rng.integers(3, 8)):
        trunk, crown = plot + rng.uniform(2.5, side - 3, 2), rng.uniform(1.5, 2.8)
        leaf = np.array([40, 92, 58]) * rng.uniform(0.8, 1.25, 3)
        disc(trunk + SHADOW_XY * 1.6, crown, (18, 28, 20))
        for spot in rng.normal(0, 0.38, (70, 2)).clip(-0.8, 0.8):
            shade = 1 - 0.6 * spot @ SHADOW_XY + rng.uniform(-0.3, 0.3)
            disc(trunk + spot * crown, rng.uniform(0.2, 0.6), leaf * shade)
