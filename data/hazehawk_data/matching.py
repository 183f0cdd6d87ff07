"""Which detections are right: the rules that scoring and score calibration share."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import Detections
from hazehawk.geometry import areas, intersections, ious
from hazehawk.picture import Floats
from hazehawk_data.dataset import IGNORED, Sample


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
        covered = intersections(boxes, regions).max(axis=1, initial=0)
        return np.asarray(covered < 0.5 * areas(boxes))

    return found[outside(found.boxes_xyxy)], sample.only(outside(sample.boxes_xyxy) & ~is_region)


def hits(found: Detections, truth: Sample) -> NDArray[np.bool_]:
    """Per detection, best first: does it claim a free object of its class at IoU 0.5?"""
    return claims(found, truth) >= 0


def judge(
    found: Detections, truth: Sample, min_iou: float = 0.5
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Per detection: is it a hit, and does `min_iou` of it lie in an ignored box of its class?"""
    boxes, is_ignored = found.boxes_xyxy.astype(float), truth.class_ids == IGNORED
    shared = intersections(boxes, truth.boxes_xyxy[is_ignored].astype(float))
    shared *= found.class_ids[:, None] == truth.held_ids[is_ignored]
    excused = shared.max(axis=1, initial=-1) >= min_iou * areas(boxes)
    return claims(found, truth, min_iou) >= 0, excused


def claims(found: Detections, truth: Sample, min_iou: float = 0.5) -> NDArray[np.intp]:
    """Per detection, best first: the row of the object that it hits, or -1."""
    iou = ious(found.boxes_xyxy.astype(float), truth.boxes_xyxy.astype(float))
    iou *= (found.class_ids[:, None] == truth.class_ids) & (truth.class_ids != IGNORED)
    rows = np.full(len(found), -1, np.intp)
    for index in np.flatnonzero((iou >= min_iou).any(axis=1)):
        claimed = iou[index].argmax()
        if iou[index, claimed] >= min_iou:
            rows[index] = claimed
            iou[:, claimed] = 0
    return rows
