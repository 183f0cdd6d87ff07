"""Detection scores by the rules of VisDrone's own MATLAB toolkit, quirks included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import Detections
from hazehawk.picture import Floats, Size
from hazehawk_data.dataset import IGNORED, Sample
from hazehawk_data.matching import judge
from hazehawk_data.scoring import Tally, percent

_IOUS = np.arange(50, 100, 5) / 100
_LIMITS = (1, 10, 100, 500)  # detections per image, over all classes


def score_as_visdrone(
    outcomes: Sequence[tuple[Detections, Sample]],
    sizes_wh: Sequence[Size],
    classes: tuple[str, ...],
    conf: float,
) -> dict[str, Any]:
    """As `score_detections`. The means weight each class by the images that hold it."""
    objects, images = np.zeros(len(classes), int), np.zeros(len(classes), int)
    tally, rows = Tally(), []
    for (found, sample), size_wh in zip(outcomes, sizes_wh, strict=True):
        outside = _outside(sample.boxes_xyxy[sample.held_ids == IGNORED], size_wh)
        truth = sample.only(outside(sample.boxes_xyxy) & (sample.held_ids >= 0))
        found = found[outside(found.boxes_xyxy)][: _LIMITS[-1]]
        counts = np.bincount(truth.held_ids, minlength=len(classes))  # ignored objects too
        objects += counts
        images += counts > 0
        right, excused = np.array([judge(found, truth, iou) for iou in _IOUS]).transpose(1, 2, 0)
        wrong, sure = ~right & ~excused, found.scores >= conf
        tally += Tally(
            int(right[sure, 0].sum()), int((right | wrong)[sure, 0].sum()), int(counts.sum())
        )
        rows.append((found.scores, found.class_ids, np.arange(len(found)), right, wrong))
    scores, class_ids, ranks, right, wrong = map(np.concatenate, zip(*rows, strict=True))
    order = np.argsort(-scores, kind="stable")

    ap, recall = np.zeros((len(classes), len(_IOUS))), np.zeros((len(classes), len(_LIMITS)))
    for index in np.flatnonzero(objects):
        own = order[class_ids[order] == index]
        hits = right[own].cumsum(axis=0)
        precision = hits / np.maximum(1, hits + wrong[own].cumsum(axis=0))
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        ap[index] = (envelope * right[own]).sum(axis=0) / objects[index]
        found_within = [right[own[ranks[own] < limit]].sum() for limit in _LIMITS]
        recall[index] = np.divide(found_within, objects[index] * len(_IOUS))

    def mean(by_class: NDArray[np.floating]) -> float | None:
        return percent(by_class @ images / images.sum()) if images.any() else None

    return {
        "ap": mean(ap.mean(axis=1)),
        "ap50": mean(ap[:, 0]),
        "ap75": mean(ap[:, 5]),
        **{f"ar{limit}": mean(recall[:, at]) for at, limit in enumerate(_LIMITS)},
        **tally.figures(),
        "objects": tally.objects,
        "per_class": {
            name: {"ap": percent(row.mean()), "ap50": percent(row[0])}
            if count
            else {"ap": None, "ap50": None}
            for name, row, count in zip(classes, ap, objects, strict=True)
        },
    }


def _outside(regions_xyxy: Floats, size_wh: Size) -> Callable[[Floats], NDArray[np.bool_]]:
    """Which boxes lie less than half within the union of the regions.

    The toolkit counts whole pixels from 1 and includes both ends of a region, which so grows by a
    pixel to the left and up.
    """
    if not len(regions_xyxy):
        return lambda boxes: np.ones(len(boxes), bool)

    def whole(boxes: Floats) -> list[list[int]]:
        xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        rows: list[list[int]] = np.floor(xywh + 0.5).clip(1).astype(int).tolist()
        return rows

    mask = np.zeros(size_wh[::-1], bool)
    for x, y, width, height in whole(regions_xyxy):
        mask[y - 1 : y + height, x - 1 : x + width] = True
    return lambda boxes: np.array(
        [2 * np.count_nonzero(mask[y : y + h, x : x + w]) < w * h for x, y, w, h in whole(boxes)],
        bool,
    )
