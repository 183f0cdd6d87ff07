"""Which detections are right: the rules that scoring and score calibration share."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import Detections
from hazehawk.picture import Floats
from hazehawk_data.dataset import IGNORED, Sample


def drop_ignored(found: Detections, sample: Sample) -> tuple[Detections, Sample]:
    """Both without the boxes that lie at least half inside an ignored region."""
    is_region = sample.class_ids == IGNORED
    regions = sample.boxes_xyxy[is_region]

    def outside(boxes: Floats) -> NDArray[np.bool_]:
        covered = _intersections(boxes, regions).max(axis=1, initial=0)
        return np.asarray(covered < 0.5 * _areas(boxes))

    kept = outside(sample.boxes_xyxy) & ~is_region
    truth = Sample(sample.name, sample.image, sample.boxes_xyxy[kept], sample.class_ids[kept])
    return found[outside(found.boxes_xyxy)], truth


def hits(found: Detections, truth: Sample) -> NDArray[np.bool_]:
    """Per detection, best first: does it claim a free object of its class at IoU 0.5?"""
    shared = _intersections(found.boxes_xyxy, truth.boxes_xyxy)
    iou = shared / (_areas(found.boxes_xyxy)[:, None] + _areas(truth.boxes_xyxy) - shared)
    iou *= found.class_ids[:, None] == truth.class_ids
    right = np.zeros(len(found), bool)
    for index in np.flatnonzero((iou >= 0.5).any(axis=1)):
        claimed = iou[index].argmax()
        if iou[index, claimed] >= 0.5:
            right[index] = True
            iou[:, claimed] = 0
    return right


def _areas(boxes: Floats) -> Floats:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _intersections(these: Floats, those: Floats) -> Floats:
    low = np.maximum(these[:, None, :2], those[:, :2])
    high = np.minimum(these[:, None, 2:], those[:, 2:])
    return np.asarray((high - low).clip(0).prod(axis=2))
