"""Which object each query answers for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk_data.dataset import IGNORED
from hazehawk_train.crops import Crops
from hazehawk_train.gdeim.fdr import to_cxcywh
from hazehawk_train.overlaps import iou_and_giou

UNMATCHED = -1
L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0
_CLASS_WEIGHT = 2.0


class Truth(NamedTuple):
    """A batch's objects, each image's first, in no more rows than the fullest image needs."""

    boxes_xyxy: Tensor  # (batch, rows, 4)
    class_ids: Tensor  # (batch, rows), IGNORED in unused rows
    counts: list[int]
    ignored_xyxy: Tensor
    side_px: int

    @classmethod
    def of(cls, crops: Crops) -> Truth:
        unused = crops.class_ids == IGNORED
        counts = (~unused).sum(dim=1).tolist()
        rows = unused.byte().argsort(dim=1, stable=True)[:, : max(1, *counts)]
        boxes = crops.boxes_xyxy.take_along_dim(rows[..., None], dim=1)
        side = max(crops.images.shape[2:])
        return cls(boxes, crops.class_ids.gather(1, rows), counts, crops.ignored_xyxy, side)


def l1_distance(boxes_xyxy: Tensor, truth_xyxy: Tensor, side_px: int) -> Tensor:
    """Over centre and size, in sides of the input."""
    return (to_cxcywh(boxes_xyxy) - to_cxcywh(truth_xyxy)).abs().sum(dim=-1) / side_px


@torch.no_grad()
def hungarian(logits: Tensor, boxes_xyxy: Tensor, truth: Truth) -> Tensor:
    """(outputs, batch, queries): each query's row of `truth`, or UNMATCHED."""
    from scipy.optimize import linear_sum_assignment

    belief = logits.sigmoid()
    focal = 0.25 * (1 - belief) ** 2 * F.softplus(-logits) - 0.75 * belief**2 * F.softplus(logits)
    rows = np.full(logits.shape[:3], UNMATCHED)
    for image, count in enumerate(truth.counts):
        boxes, wanted = boxes_xyxy[:, image, :, None], truth.boxes_xyxy[image, :count]
        costs = (
            _CLASS_WEIGHT * focal[:, image][..., truth.class_ids[image, :count]]
            + L1_WEIGHT * l1_distance(boxes, wanted, truth.side_px)
            - GIOU_WEIGHT * iou_and_giou(boxes, wanted)[1]
        )
        # A NaN is left for the loop to report, from the loss.
        for output, cost in enumerate(costs.nan_to_num(0, 0, 0).cpu().numpy()):
            queries, objects = linear_sum_assignment(cost)
            rows[output, image, queries] = objects
    return torch.from_numpy(rows).to(logits.device)


def union(matches: Tensor) -> Tensor:
    """(batch, queries): the object that most outputs gave each query, if any did."""
    votes = (matches[:, None] == matches).sum(dim=1) * (matches != UNMATCHED)
    return matches.gather(0, votes.argmax(dim=0, keepdim=True))[0]
