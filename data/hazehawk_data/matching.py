"""Which detections are right: the rules that scoring and score calibration share."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import Detections
from hazehawk.picture import Floats
from hazehawk_data.dataset import IGNORED, Sample

_Boxes = NDArray[np.floating]


def drop_ignored(found: Detections, sample: Sample) -> tuple[Detections, Sample]:
    """Both without what counts neither way at IoU 0.5."""
    found, sample = drop_regions(found, sample)
    right, excused = judge(found, sample)
    return found[right | ~excused], sample.only(sample.class_ids != IGNORED)


def drop_regions(found: Detections, sample: Sample) -> tuple[Detections, Sample]:
    """Both without the boxes that lie at least half inside a region of no one class."""
    is_region = sample.held_ids < 0
    regions = sample.boxes_xyxy[is_region]

    def outside(boxes: Floats) -> NDArray[np.bool_]:
        covered = _intersections(boxes, regions).max(axis=1, initial=0)
        return np.asarray(covered < 0.5 * _areas(boxes))

    return found[outside(found.boxes_xyxy)], sample.only(outside(sample.boxes_xyxy) & ~is_region)


def hits(found: Detections, truth: Sample) -> NDArray[np.bool_]:
    """Per detection, best first: does it claim a free object of its class at IoU 0.5?"""
    return judge(found, truth)[0]


def judge(
    found: Detections, truth: Sample, min_iou: float = 0.5
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Per detection: is it a hit, and does `min_iou` of it lie in an ignored box of its class?"""
    boxes, true_boxes = found.boxes_xyxy.astype(float), truth.boxes_xyxy.astype(float)
    shared = _intersections(boxes, true_boxes) * (found.class_ids[:, None] == truth.held_ids)
    is_ignored = truth.class_ids == IGNORED
    excused = shared[:, is_ignored].max(axis=1, initial=-1) >= min_iou * _areas(boxes)
    iou = shared / (_areas(boxes)[:, None] + _areas(true_boxes) - shared) * ~is_ignored
    right = np.zeros(len(found), bool)
    for index in np.flatnonzero((iou >= min_iou).any(axis=1)):
        claimed = iou[index].argmax()
        if iou[index, claimed] >= min_iou:
            right[index] = True
            iou[:, claimed] = 0
    return right, excused


def _areas(boxes: _Boxes) -> _Boxes:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _intersections(these: _Boxes, those: _Boxes) -> _Boxes:
    low = np.maximum(these[:, None, :2], those[:, :2])
    high = np.minimum(these[:, None, 2:], those[:, 2:])
    return np.asarray((high - low).clip(0).prod(axis=2))
