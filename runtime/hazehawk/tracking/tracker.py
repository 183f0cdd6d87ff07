"""One camera's tracks: a constant-velocity Kalman filter each, on ground that the camera moves.

Lengths are those of `motion`. An object's noise scales with its side, the root of its box's area.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import Detections
from hazehawk.picture import Size
from hazehawk.tracking.motion import (
    SPAN,
    Points,
    Reals,
    Thumbnail,
    Warp,
    commonest_shift,
    warp_of_pairs,
    warp_of_pixels,
)

LOST_S = 3.0  # how long a confirmed track waits for its object
MAX_GAP_S = 5.0  # between frames; after a longer one every track starts anew
MAX_TRACKS = 4096
_PATIENCE = 2  # frames that a track may miss, times the square of its sightings

# Standard deviations.
_BOX_SD, _BOX_FLOOR = 0.055, 0.7  # of a box's centre: in sides, and at the least
_SHAPE_SD = 0.16  # of the logarithm of a box's width or height
_SPEED_SD = 2.0  # of a new object, in sides a second
_DASH = 8.0  # but a few new objects are very fast: this many times that variance
_SWERVE_SD = 0.25  # of an object's change of velocity over a second, in sides a second
_TURN_SD = 0.6  # and more, as a share of its speed
_LURCH_SD = 0.3  # now and then a box lands this many sides from its place
_SHAKE_SD = 110.0  # of the camera's unforeseen motion, a second
_FOLLOW_S = 0.12  # the time constant of the camera's rate

# Costs are twice a negative log likelihood.
_MAX_COST, _GATE = 21.0, 12.0
_LURCH_COST, _CLASS_COST, _YOUTH_COST = 8.0, 3.0, 4.0
_UNCONFIRMED_COST = 12.0  # it only orders the choosing
_LOST_COST = 5.0  # of a track unseen for `_ABSENT_S`, whose vagueness then counts for more too
_EDGE_COST = 8.0  # of one that was crossing the frame's edge outward `_EXIT_S` ago
_STRAIGHT_COST = 14.0  # the most, however long unseen, for turning up just where it should
_ABSENT_S, _EXIT_S = 0.4, 0.15

# Gains a box, below which the camera may have been jolted, and above which a jolt is believed.
_JOLT_BELOW, _JOLT_ABOVE = 0.5 * _MAX_COST, 0.3 * _MAX_COST
_JOLT_SHAKES = 3.0
_VOTERS = 32

_TRACK = np.dtype(
    [(name, np.complex128) for name in ("at", "velocity", "shape")]
    + [(name, np.float64) for name in ("var_at", "covar", "var_velocity", "unseen_s")]
    + [(name, np.float64) for name in ("area", "noise")]  # from the shape, once a frame
    + [(name, np.int64) for name in ("id", "class_id", "hits", "misses", "leaving")]
)


class _Seen(NamedTuple):
    at: Points
    shape: Points  # log width + i log height
    class_ids: NDArray[np.intp]
    edges: Points  # outward from the edge of the frame that a box is at; 0 for none


class _Pairing(NamedTuple):
    tracks: NDArray[np.intp]
    boxes: NDArray[np.intp]
    gain: float  # how much likelier than no pairs at all


class Tracker:
    """Give it one camera's frames in order. `numbers` supplies the identities."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or itertools.count(1)
        self._tracks: NDArray[Any] = np.zeros(0, _TRACK)
        self._lock = threading.Lock()
        self._thumbnail: Thumbnail | None = None
        self._rate = Warp()  # the camera's, a second
        self._adrift = 0.0  # the variance of its place, while neither pixels nor boxes tell
        self._time_s, self._step_s = math.nan, 1 / 30

    def __len__(self) -> int:
        return len(self._tracks)

    def update(
        self, found: Detections, time_s: float, size_wh: Size, thumbnail: Thumbnail | None = None
    ) -> Detections:
        """`found` with its `track_ids`. Past the first frame, an object has one when seen twice."""
        corners = found.boxes_xyxy.astype(np.float64, order="C").view(np.complex128)
        scale = SPAN / max(size_wh)
        sides = ((corners[:, 1] - corners[:, 0]) * scale).view(np.float64).clip(0.1)
        at = (corners[:, 0] + corners[:, 1] - complex(*size_wh)) * (scale / 2)
        outer = (2 * abs(at.view(np.float64)) + 1.4 * sides).reshape(-1, 2) / scale > size_wh
        shape = np.log(sides).view(np.complex128)
        edges = (np.sign(at.view(np.float64)) * outer.ravel()).view(np.complex128)
        seen = _Seen(at, shape, found.class_ids, edges)
        with self._lock:
            step_s, self._time_s = time_s - self._time_s, time_s
            if step_s > MAX_GAP_S:
                self._tracks, self._rate, self._thumbnail = self._tracks[:0], Warp(), None
            elif step_s > 0:  # a clock that stood still or went back keeps its last step
                self._step_s = max(step_s, 1e-3)
            warp, self._thumbnail = warp_of_pixels(self._thumbnail, thumbnail), thumbnail
            self._predict()
            ids = self._correct(seen, self._follow_camera(seen, warp), math.isnan(step_s))
        return replace(found, track_ids=ids)

    def _predict(self) -> None:
        tracks, step_s = self._tracks, self._step_s
        tracks["area"] = areas = _areas(tracks["shape"])
        tracks["noise"] = _box_variances(areas)
        swerve = step_s * (_SWERVE_SD**2 * areas + (_TURN_SD * abs(tracks["velocity"])) ** 2)
        tracks["at"] += tracks["velocity"] * step_s
        tracks["var_at"] += step_s * (
            2 * tracks["covar"] + step_s * (tracks["var_velocity"] + swerve / 3)
        )
        tracks["covar"] += step_s * (tracks["var_velocity"] + swerve / 2)
        tracks["var_velocity"] += swerve
        tracks["unseen_s"] += step_s

    def _follow_camera(self, seen: _Seen, measured: Warp | None) -> _Pairing:
        """Move the tracks as the camera moved, and pair them with the boxes.

        Without the pixels' word, the camera keeps its rate and the boxes say what is left over.
        """
        tracks, step_s = self._tracks, self._step_s
        shake = _SHAKE_SD * step_s
        if measured and not self._adrift:
            warp, pairing = measured, self._pair(seen, measured, 0.0)
        else:
            guess = measured or self._rate.times(step_s)
            warp, pairing = self._settle(seen, guess, math.sqrt(shake**2 + self._adrift))
        recent = np.flatnonzero(tracks["misses"] == 0)
        expected = min(len(recent), len(seen.at))
        if expected >= 3 and pairing.gain < _JOLT_BELOW * expected:
            # A jolt: look for a shift of any size, and for a sharp turn.
            enough = max(pairing.gain + 1.5 * _MAX_COST, _JOLT_ABOVE * expected)
            voters = recent[:_VOTERS]
            for start in (self._vote(seen, voters, warp), warp):
                other, _ = self._settle(seen, start, _JOLT_SHAKES * shake)
                other, better = self._settle(seen, other, shake)
                if better.gain > enough:
                    warp, pairing, enough = other, better, better.gain
        tracks["at"] = warp(tracks["at"])
        tracks["velocity"] *= 1 + warp.turn
        if measured:
            tracks["shape"] += math.log(abs(1 + warp.turn)) * (1 + 1j)
        share = 1 - math.exp(-step_s / _FOLLOW_S)
        if measured or (len(pairing.tracks) and not self._adrift):
            self._rate = self._rate.times(1 - share).plus((measured or warp).times(share / step_s))
        if len(pairing.tracks) or not len(tracks):
            self._adrift = 0.0
        elif not measured:
            self._rate = self._rate.times(math.exp(-step_s / LOST_S))
            self._adrift += shake**2
        return pairing

    def _settle(self, seen: _Seen, warp: Warp, shake: float) -> tuple[Warp, _Pairing]:
        """From a rough warp to the one that the boxes bear out."""
        tracks = self._tracks
        rough = self._pair(seen, warp, shake**2)
        if not len(rough.tracks):
            return warp, rough
        at = warp(tracks["at"][rough.tracks])
        variances = tracks["var_at"][rough.tracks] + tracks["noise"][rough.tracks]
        warp = warp.plus(warp_of_pairs(at, seen.at[rough.boxes] - at, variances, shake))
        return warp, self._pair(seen, warp, shake**2 / len(rough.tracks) + self._adrift)

    def _vote(self, seen: _Seen, voters: NDArray[np.intp], warp: Warp) -> Warp:
        """After a jolt: the shift that lays most tracks on boxes of their own shape."""
        shapes = self._tracks["shape"][voters]
        unlike = abs(seen.shape - shapes[:, None]).ravel() / _SHAPE_SD
        shifts = (seen.at - warp(self._tracks["at"][voters])[:, None]).ravel()
        weights = np.exp(-(unlike**2) / 4 - abs(shifts) / SPAN)
        cell = max(8.0, 0.4 * math.sqrt(_areas(shapes).mean()))
        return warp.plus(Warp(0j, commonest_shift(shifts, weights, cell)))

    def _pair(self, seen: _Seen, warp: Warp, var_camera: float) -> _Pairing:
        """Likeliest pairs first. A track that is sure of its place outbids a vague one."""
        tracks = self._tracks
        at, areas, noise = warp(tracks["at"]), tracks["area"], tracks["noise"]
        spread = tracks["var_at"] + noise + var_camera
        wide = spread + _LURCH_SD**2 * areas
        wide += _DASH * tracks["var_at"] * (tracks["hits"] + tracks["misses"] == 1)
        x, y, reach = np.array([at.real, at.imag, np.sqrt(_GATE * wide)], np.float32)[..., None]
        box_x, box_y = np.array([seen.at.real, seen.at.imag], np.float32)
        near = np.flatnonzero(np.maximum(abs(box_x - x), abs(box_y - y)) < reach)
        rows, columns = np.divmod(near, max(len(box_x), 1))
        absence = np.minimum((tracks["unseen_s"] - self._step_s) / _ABSENT_S, 1)
        vague = (2 + absence) * np.log(spread / (noise + self._adrift)) + _LOST_COST * absence
        doubt = _YOUTH_COST / tracks["hits"]
        doubt += _EDGE_COST * tracks["leaving"] * np.minimum(tracks["unseen_s"] / _EXIT_S, 1)
        # A shape is less sure when it is small, and the longer it has gone unseen.
        var_shape = _SHAPE_SD**2 * (1 + tracks["unseen_s"]) + 1 / areas
        squares = _squares(seen.at[columns] - at[rows])
        strayed = np.minimum(squares / spread[rows], squares / wide[rows] + _LURCH_COST)
        straight_on = squares / (noise + _LURCH_SD**2 * areas)[rows] + _STRAIGHT_COST
        costs = (
            np.minimum(strayed + vague[rows], straight_on)
            + _squares(seen.shape[columns] - tracks["shape"][rows]) / var_shape[rows]
            + _CLASS_COST * (seen.class_ids[columns] != tracks["class_id"][rows])
            + doubt[rows]
        )
        # A box that came twice starts a track on an object that has one, so new tracks choose late.
        turns = costs + _UNCONFIRMED_COST * (tracks["id"][rows] == 0)
        order = np.flatnonzero(costs < _MAX_COST)
        order = order[turns[order].argsort()]
        pairs: dict[int, int] = {}
        taken, gain = set(), 0.0
        for row, column, cost in zip(
            rows[order].tolist(), columns[order].tolist(), costs[order].tolist(), strict=True
        ):
            if row not in pairs and column not in taken:
                pairs[row] = column
                taken.add(column)
                gain += _MAX_COST - cost
        return _Pairing(np.fromiter(pairs, np.intp), np.fromiter(pairs.values(), np.intp), gain)

    def _correct(self, seen: _Seen, pairing: _Pairing, first: bool) -> NDArray[np.int64]:
        """Update the paired tracks, start and end others, and return each box's identity."""
        tracks, (rows, columns, _) = self._tracks, pairing
        var_at, covar = tracks["var_at"][rows], tracks["covar"][rows]
        spread = var_at + tracks["noise"][rows]
        surprise = (seen.at[columns] - tracks["at"][rows]) / spread
        tracks["at"][rows] += var_at * surprise
        tracks["velocity"][rows] += covar * surprise
        tracks["var_velocity"][rows] -= covar**2 / spread
        tracks["covar"][rows] = covar * (1 - var_at / spread)
        tracks["var_at"][rows] = var_at * (1 - var_at / spread)
        tracks["shape"][rows] += 0.5 * (seen.shape[columns] - tracks["shape"][rows])
        tracks["class_id"][rows] = seen.class_ids[columns]
        outward = (tracks["velocity"][rows] + self._rate.shift) * seen.edges[columns].conj()
        tracks["leaving"][rows] = outward.real > 0
        tracks["hits"][rows] += 1
        tracks["misses"] += 1
        tracks["misses"][rows] = tracks["unseen_s"][rows] = 0
        confirmed = rows[tracks["id"][rows] == 0]
        tracks["id"][confirmed] = list(itertools.islice(self._numbers, len(confirmed)))
        ids = np.zeros(len(seen.at), np.int64)
        ids[columns] = tracks["id"][rows]

        fresh = ids == 0
        born = np.zeros(np.count_nonzero(fresh), _TRACK)
        born["at"], born["shape"], born["class_id"] = (column[fresh] for column in seen[:3])
        born["var_at"], born["hits"] = _box_variances(areas := _areas(born["shape"])), 1
        born["var_velocity"] = _SPEED_SD**2 * areas
        if first:
            born["id"] = ids[:] = list(itertools.islice(self._numbers, len(born)))
        # A track of few sightings is soon forgotten: it may be a false box's.
        patient = tracks["misses"] <= _PATIENCE * tracks["hits"] ** 2
        kept = tracks.compress(patient & (tracks["unseen_s"] <= LOST_S))
        if len(kept) + len(born) > MAX_TRACKS:
            kept = kept[kept["misses"].argsort(kind="stable")[: max(MAX_TRACKS - len(born), 0)]]
        # As bytes, since joining records field by field costs as much as the filter.
        self._tracks = np.concatenate([kept.view(np.uint8), born.view(np.uint8)]).view(_TRACK)
        return ids


def _squares(points: Points) -> Reals:
    return (points * points.conj()).real


def _areas(shapes: Points) -> Reals:
    return np.exp(shapes.real + shapes.imag)


def _box_variances(areas: Reals) -> Reals:
    return _BOX_SD**2 * areas + _BOX_FLOOR**2
