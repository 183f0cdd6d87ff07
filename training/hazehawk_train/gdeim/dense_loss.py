"""A one-to-many loss on every cell, which teaches the selection far sooner than matching does."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk_train.gdeim.decoder import Queries, pick
from hazehawk_train.gdeim.fdr import to_xyxy
from hazehawk_train.gdeim.matching import Truth
from hazehawk_train.gml.heads import Cells
from hazehawk_train.gml.loss import assign
from hazehawk_train.overlaps import iou_and_giou

_CLASS_WEIGHT, _BOX_WEIGHT = 2.0, 8.0


def dense_losses(proposals: Queries, centres_xy: Tensor, truth: Truth) -> dict[str, Tensor]:
    logits, boxes = proposals.logits, to_xyxy(proposals.boxes_cxcywh)
    with torch.no_grad():
        cells = Cells(torch.empty(0), logits, centres_xy, torch.empty(0))
        quality, owner = assign(cells, boxes, truth.boxes_xyxy, truth.class_ids)
        class_ids = truth.class_ids.gather(1, owner).clamp(min=0)
        target = torch.zeros_like(logits).scatter(2, class_ids[..., None], quality[..., None])
        counted = (quality > 0) | ~truth.ignores(centres_xy)
        total = quality.sum().clamp(min=len(logits))
    errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none").sum(dim=2)
    giou = iou_and_giou(boxes, pick(truth.boxes_xyxy, owner))[1]
    return {
        "cell_class": _CLASS_WEIGHT * (errors * counted).sum() / total,
        "cell_box": _BOX_WEIGHT * ((1 - giou) * quality).sum() / total,
    }
