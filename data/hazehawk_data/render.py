"""A synthetic flight over a town, with exact boxes. It serves the demo, tests and training."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.picture import Picture, Pixels, Size
from hazehawk_data import town
from hazehawk_data.dataset import IGNORED, Dataset, Sample
from hazehawk_data.visdrone import CLASSES

TRAINING_SEED = 1_000_000  # towns from here up are trained on; demos and tests stay below
VELOCITY_M_S, TURN_RATE = (3.5, 0.6), 0.02  # east and south; radians a second

Points = NDArray[np.float64]
_VEHICLES_M = {"car": (4.4, 1.85), "van": (5.2, 2.05), "truck": (7.6, 2.45), "bus": (11.0, 2.55)}
_VEHICLE_SHARES = (0.7, 0.14, 0.09, 0.07)
_PAINTS = (
    (235, 235, 235), (225, 228, 230), (38, 36, 36), (170, 168, 165),
    (45, 45, 190), (160, 85, 40), (50, 190, 225), (70, 68, 70),
)  # fmt: skip
_GLASS = np.array([48.0, 40.0, 34.0])
_SUBPIXEL_BITS = 4


@dataclass(frozen=True, slots=True)
class _Actor:
    label: str
    start_m: Points
    heading: Points
    speed_m_s: float
    paint: Points


class Flight:
    """Traffic and walkers under a camera that drifts and turns; `view_m` is its long side."""

    def __init__(self, seed: int = 0, size_wh: Size = (1280, 720), view_m: float = 85) -> None:
        rng = np.random.default_rng(seed)
        self.size_wh, self.view_m = size_wh, view_m
        self._px_per_m = max(size_wh) / view_m
        self._ground = town.paint_town(rng)
        self._start_m, self._yaw = rng.uniform(-8, 8, 2), rng.uniform(0, 2 * math.pi)
        self._actors = _populate(rng)

    def pose(self, time_s: float) -> tuple[Points, float]:
        """The camera's metres east and south, and the heading of its picture's top, in radians."""
        return self._start_m + np.array(VELOCITY_M_S) * time_s, self._yaw + TURN_RATE * time_s

    def frame(self, time_s: float) -> Sample:
        return self.frame_and_places(time_s)[0]

    def frame_and_places(self, time_s: float) -> tuple[Sample, Points]:
        """With where each box's object stands, in metres east and south."""
        camera_m, yaw = self.pose(time_s)
        cos, sin = math.cos(yaw), math.sin(yaw)
        to_px = np.array([[cos, sin], [-sin, cos]]) * self._px_per_m
        centre = np.array(self.size_wh) / 2
        affine = np.column_stack([to_px / town.PX_PER_M, centre - to_px @ camera_m])
        image = cast(
            Pixels, cv2.warpAffine(self._ground, affine, self.size_wh, borderMode=cv2.BORDER_WRAP)
        )
        rows, places_m = [], []
        for actor in self._actors:
            offset_m = actor.start_m + actor.heading * actor.speed_m_s * time_s - camera_m
            offset_m = (offset_m + town.TOWN_M / 2) % town.TOWN_M - town.TOWN_M / 2
            at = centre + to_px @ offset_m
            if (abs(at - centre) > centre + 7 * self._px_per_m).any():
                continue
            draw = _walker if actor.label == "pedestrian" else _vehicle
            outline = draw(image, actor, at, to_px)
            whole = np.array([outline.min(axis=0), outline.max(axis=0)])
            seen = whole.clip(0, self.size_wh)
            share = np.prod(seen[1] - seen[0]) / np.prod(whole[1] - whole[0])
            if share > 0:
                rows.append([*seen.flat, CLASSES.index(actor.label) if share > 0.5 else IGNORED])
                places_m.append(camera_m + offset_m)
        table = np.array(rows, np.float32).reshape(-1, 5)
        picture = Picture.from_array(cv2.GaussianBlur(image, (3, 3), 0.5))
        name, class_ids = f"rendered_{time_s:.3f}", table[:, 4].astype(np.intp)
        return Sample(name, picture, table[:, :4], class_ids), np.reshape(places_m, (-1, 2))


def rendered_dataset(count: int, seed: int = 0, size_wh: Size = (960, 540)) -> Dataset:
    """`count` unrelated views; each town gives four."""
    samples: list[Sample] = []
    for index in range(0, count, 4):
        flight = Flight(seed + index, size_wh, view_m=70 + 13 * index % 45)
        for view in range(min(4, count - index)):
            frame = flight.frame(17.0 * view)
            name = f"town{seed + index}_{view}"
            samples.append(Sample(name, frame.image, frame.boxes_xyxy, frame.class_ids))
    return Dataset(CLASSES, tuple(samples))


def _populate(rng: np.random.Generator) -> list[_Actor]:
    """Traffic flows along x and waits along y, so that nothing collides at a junction."""
    actors = []

    def add(label: str, axis: int, along: float, across: float, sense: float, speed: float) -> None:
        start, heading = np.roll([along, across], axis), np.roll([sense, 0.0], axis)
        paint = np.array(_PAINTS[rng.integers(len(_PAINTS))]) * rng.uniform(0.88, 1.08, 3) ** 0.5
        actors.append(_Actor(label, start, heading, speed, paint))

    streets = range(0, town.TOWN_M, town.BLOCK_M)
    for axis, street, sense in itertools.product((0, 1), streets, (-1, 1)):
        for lane_m in (1.8, 5.2):
            along, speed = rng.uniform(0, 15), 0 if axis else rng.uniform(5, 11)
            while along < town.TOWN_M - 12:
                label = str(rng.choice(list(_VEHICLES_M), p=_VEHICLE_SHARES))
                length = _VEHICLES_M[label][0]
                middle = along + length / 2
                if speed or abs(middle % town.BLOCK_M - town.BLOCK_M / 2) + length / 2 < 15:
                    add(label, axis, middle, street + sense * lane_m, sense, speed)
                along += length + rng.uniform(1.5, 12 if axis else 34)
        for along in rng.uniform(0, town.TOWN_M, 0 if axis else 16):
            across = street + sense * rng.uniform(town.KERB_M + 1, town.PLOT_M - 0.8)
            add("pedestrian", axis, along, across, int(rng.choice((-1, 1))), rng.uniform(0.8, 1.6))
    return actors


def _fill(image: Pixels, polygon: Points, colour: Points) -> None:
    fixed = np.rint((polygon - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.fillConvexPoly(image, fixed, colour.clip(0, 255).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)


def _panel(back: float, front: float, half_width: float, bevel: float = 0.0) -> Points:
    """A rectangle with cut corners, in units of half a body's length and width."""
    narrow = half_width * (1 - 4 * bevel)
    side = [
        (back, narrow),
        (back + bevel, half_width),
        (front - bevel, half_width),
        (front, narrow),
    ]
    return np.array(side + [(x, -y) for x, y in reversed(side)])


def _vehicle(image: Pixels, actor: _Actor, at: Points, to_px: Points) -> Points:
    sideways = np.array([-actor.heading[1], actor.heading[0]])
    axes = np.array([actor.heading, sideways]) * np.array(_VEHICLES_M[actor.label])[:, None] / 2
    axes = axes @ to_px.T
    paint, light = actor.paint, np.array([205.0, 208.0, 210.0])
    parts = {
        "car": [
            (_panel(-0.72, 0.48, 0.84, 0.05), _GLASS),
            (_panel(-0.46, 0.16, 0.72), paint * 1.08),
        ],
        "van": [
            (_panel(-0.96, 0.72, 0.86, 0.03), _GLASS),
            (_panel(-0.9, 0.46, 0.78), paint * 1.08),
        ],
        "truck": [
            (_panel(0.42, 0.95, 0.9), _GLASS),
            (_panel(0.52, 0.82, 0.9), paint),
            (_panel(-1, 0.42, 1), light),
        ],
        "bus": [
            (_panel(0.88, 0.98, 0.88), _GLASS),
            (_panel(-0.9, 0.85, 0.8), light),
            (_panel(-0.3, 0.15, 0.55), light * 0.7),
            (_panel(0.5, 0.6, 0.3), _GLASS * 2),
        ],
    }[actor.label]
    outline: Points = at + _panel(-1, 1, 1, 0.08 if actor.label == "car" else 0.03) @ axes
    _fill(image, outline + to_px @ town.SHADOW_XY * 0.6, _GLASS * 0.7)
    _fill(image, outline, paint)
    for polygon, colour in parts:
        _fill(image, at + polygon @ axes, colour)
    return outline


def _walker(image: Pixels, actor: _Actor, at: Points, to_px: Points) -> Points:
    """Upright in the picture, as a slightly tilted camera shows people."""
    upward = np.array([[0, -0.8], [0.3, 0]]) * np.hypot(*to_px[0])
    shadow = np.array([to_px @ town.SHADOW_XY * 0.8, to_px @ town.SHADOW_XY[::-1] * (0.3, -0.3)])
    _fill(image, at - upward[0] + _panel(0, 1.4, 0.6, 0.1) @ shadow, _GLASS * 1.9)
    _fill(image, at + _panel(-1, 0, 0.6) @ upward, _GLASS * 1.1)
    _fill(image, at + _panel(-0.1, 0.66, 0.95, 0.08) @ upward, actor.paint)
    _fill(image, at + _panel(0.66, 1, 0.45, 0.1) @ upward, _GLASS * 0.6)
    return np.asarray(at + _panel(-1.05, 1.05, 1.15) @ upward)
