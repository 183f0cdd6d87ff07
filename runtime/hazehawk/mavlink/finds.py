"""Telling the pilot of new tracks, no faster than they can be heard."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from hazehawk.frames import Result
from hazehawk.tracking.tracker import LOST_S, MAX_GAP_S

MAX_WAITING = 12
SIGHTINGS = 3  # as a chosen class, before a track is a find
_TEXT_BYTES = 50
_POSITION_WAIT_S = 1.0


@dataclass(slots=True)
class _Find:
    label: str
    first_s: float
    seen_s: float
    sightings: int = 0
    position: Any = None


class Finds:
    def __init__(self, classes: tuple[str, ...], every_s: float) -> None:
        self._classes, self._every_s = frozenset(map(str.casefold, classes)), every_s
        self._known: dict[int, _Find] = {}
        self._waiting: deque[_Find] = deque(maxlen=MAX_WAITING)
        self._dropped, self._told_s, self._locates = 0, -math.inf, False

    def see(self, result: Result, now_s: float) -> None:
        found = result.detections
        if found.track_ids is None:
            return
        self._locates = found.positions is not None
        for row, label in enumerate(found.labels):
            number = int(found.track_ids[row])
            if number in self._known:
                self._known[number].seen_s = now_s
            if not number or label.casefold() not in self._classes:
                continue
            find = self._known.setdefault(number, _Find(label, now_s, now_s))
            find.sightings += 1
            if found.positions is not None and not math.isnan(found.positions["lat"][row]):
                find.position = found.positions[row]
            if find.sightings == SIGHTINGS:
                self._dropped += len(self._waiting) == MAX_WAITING
                self._waiting.append(find)
        oldest_s = now_s - LOST_S - MAX_GAP_S
        self._known = {n: find for n, find in self._known.items() if find.seen_s > oldest_s}

    def next_text(self, now_s: float) -> bytes | None:
        """The oldest find, at its newest position, if it is time."""
        if not self._waiting or now_s - self._told_s < self._every_s:
            return None
        find = self._waiting[0]
        if find.position is not None:
            lat, lon, _, radius_m, _ = find.position.tolist()
            where = f" {lat:.5f},{lon:.5f} ~{math.ceil(radius_m)}m"
        elif self._locates and now_s - find.first_s < _POSITION_WAIT_S:
            return None
        else:
            where = " found, no position"
        self._waiting.popleft()
        more, self._dropped, self._told_s = len(self._waiting) + self._dropped, 0, now_s
        where += f" +{more}" if more else ""
        label = find.label.encode(errors="replace")[: _TEXT_BYTES - len(where)]
        return (label.decode(errors="ignore") + where).encode()
