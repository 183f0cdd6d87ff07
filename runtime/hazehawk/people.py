"""One `person` class from a detector that tells those on foot from the rest.

From the air the two look alike, so a person's score is often split between them and neither half
passes the threshold. A score is the chance that a box is right and of its class, and the classes
exclude each other, so the scores of two boxes on one person add up.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hazehawk.boxes import NMS_IOU, Selection
from hazehawk.detections import Detections
from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.geometry import ious
from hazehawk.options import MAX_DET_RANGE
from hazehawk.picture import Picture, Pixels
from hazehawk.plan import PERSON_KINDS, Plan
from hazehawk.tone import Correction

if TYPE_CHECKING:
    from hazehawk.cascades import Cascade

_LEAST_SHARE = 1 / 6  # of the threshold: a box that scores less adds too little to matter


class PeopleCascade:
    def __init__(self, plan: Plan, open_inner: Callable[[Plan], Cascade]) -> None:
        self._plan, own = plan, plan.selection
        options = replace(
            plan.options, classes=plan.own_wanted, conf=plan.options.conf * _LEAST_SHARE,
            max_det=MAX_DET_RANGE[1],
        )  # fmt: skip
        doubtful = Selection.of(own.classes, options.conf, options.max_det, PERSON_KINDS)
        selection = replace(doubtful, min_logits=np.minimum(doubtful.min_logits, own.min_logits))
        self._inner = open_inner(replace(plan, options=options, selection=selection))

    def process(self, frame: Frame) -> Result:
        return self._merged(self._inner.process(frame))

    def stream(
        self, frames: Iterable[Frame], *, owned: bool
    ) -> Generator[Result | InputError, None, None]:
        with closing(self._inner.stream(frames, owned=owned)) as outcomes:
            for outcome in outcomes:
                yield self._merged(outcome) if isinstance(outcome, Result) else outcome

    def correction(self, picture: Picture) -> Correction:
        return self._inner.correction(picture)

    def buffer(self, size: int) -> Pixels:
        return self._inner.buffer(size)

    def close(self) -> None:
        self._inner.close()

    def _merged(self, result: Result) -> Result:
        options, start_ns = self._plan.options, time.monotonic_ns()
        found = merge_people(result.detections, self._plan.classes)
        found = found[found.scores >= options.conf][: options.max_det]
        spent_ms = (time.monotonic_ns() - start_ns) / 1e6
        return replace(result, detections=found, latency_ms=result.latency_ms + spent_ms)


def merge_people(found: Detections, classes: tuple[str, ...]) -> Detections:
    """`classes` are the detector's and then `person`. Each box joins one other at most."""
    boxes, scores = found.boxes_xyxy.copy(), found.scores.copy()
    first, second = (np.flatnonzero(found.class_ids == classes.index(k)) for k in PERSON_KINDS)
    one, other = np.nonzero(ious(boxes[first], boxes[second]) > NMS_IOU)
    pairs = np.sort(np.column_stack([first[one], second[other]]), axis=1)  # the better one first
    kept, free = np.ones(len(found), bool), np.ones(len(found), bool)
    for better, worse in sorted(pairs.tolist()):
        if kept[better] and free[better] and kept[worse]:
            total = scores[better] + scores[worse]
            boxes[better] += (boxes[worse] - boxes[better]) * (scores[worse] / total)
            scores[better], free[better] = min(total, 1), False
        kept[worse] &= ~kept[better]
    class_ids = found.class_ids.copy()
    class_ids[first] = class_ids[second] = len(classes) - 1
    merged = Detections(boxes, scores, class_ids, classes)[kept]
    return merged[np.argsort(-merged.scores, kind="stable")]
