"""A one-to-many loss on every cell, which teaches the selection far sooner than matching does."""

from __future__ import annotations

from torch import Tensor

from hazehawk_train.assignment import assign
from hazehawk_train.gdeim.decoder import Queries
from hazehawk_train.gdeim.fdr import to_xyxy
from hazehawk_train.gdeim.matching import Truth
from hazehawk_train.overlaps import iou_and_giou

_CLASS_WEIGHT, _BOX_WEIGHT = 2.0, 8.0


def dense_losses(proposals: Queries, centres_xy: Tensor, truth: Truth) -> dict[str, Tensor]:
    logits, boxes = proposals.logits, to_xyxy(proposals.boxes_cxcywh)
    wanted = assign(logits, boxes, centres_xy, truth.boxes_xyxy, truth.class_ids)
    total = wanted.quality.sum().clamp(min=len(logits))
    errors = wanted.class_loss(logits, centres_xy, truth.ignored_xyxy)
    giou = iou_and_giou(boxes, wanted.boxes_xyxy)[1]
    return {
        "cell_class": _CLASS_WEIGHT * errors / total,
        "cell_box": _BOX_WEIGHT * ((1 - giou) * wanted.quality).sum() / total,
    }
