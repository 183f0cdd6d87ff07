"""Task-aligned assignment of objects to cells, and the class loss that follows from it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk_data.dataset import IGNORED
from hazehawk_train.overlaps import ciou, inside, inside_any

_POSITIVES = 10
_FINEST_STRIDE = 8


class Assignment(NamedTuple):
    """What each cell is to predict. The first two axes are (batch, cells)."""

    quality: Tensor  # the target score, 0 for background
    boxes_xyxy: Tensor
    class_ids: Tensor

    def class_loss(self, logits: Tensor, centres_xy: Tensor, ignored_xyxy: Tensor) -> Tensor:
        """Summed over the cells. Background in an ignored region costs nothing."""
        index, quality = self.class_ids[..., None], self.quality[..., None]
        target = torch.zeros_like(logits).scatter(2, index, quality)
        counted = (self.quality > 0) | ~inside_any(centres_xy, ignored_xyxy)
        errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return (errors.sum(dim=2) * counted).sum()


@torch.no_grad()
def assign(
    logits: Tensor, boxes_xyxy: Tensor, centres_xy: Tensor, truth_xyxy: Tensor, class_ids: Tensor
) -> Assignment:
    """From the cells' predictions and centres, and the true objects."""
    low, high = truth_xyxy.chunk(2, dim=2)
    # Grown to the finest stride, even the smallest box holds a cell's centre.
    growth = (_FINEST_STRIDE + 0.01 - (high - low)).clamp(min=0) / 2
    allowed = inside(centres_xy, torch.cat([low - growth, high + growth], dim=2))
    allowed &= class_ids[..., None] != IGNORED
    # The floor lets an object that nothing hits yet be learnt.
    overlap = ciou(boxes_xyxy[:, None], truth_xyxy[:, :, None]).clamp(min=0.02) * allowed
    rows = class_ids.clamp(min=0)[..., None].expand_as(overlap)
    belief = (logits.sigmoid() + 1e-9).sqrt().mT.gather(1, rows)
    alignment = belief * overlap.square() ** 3  # a sixth power is ten times as slow
    best = alignment.topk(min(_POSITIVES, alignment.shape[2]), dim=2).indices
    chosen = torch.zeros_like(allowed).scatter(2, best, True) & allowed
    owner = (overlap * chosen).argmax(dim=1, keepdim=True)
    won = torch.zeros_like(chosen).scatter(1, owner, True) & chosen
    alignment = alignment * won
    ceiling = (overlap * won).amax(dim=2, keepdim=True).clamp(min=0.15)
    quality = alignment / alignment.amax(dim=2, keepdim=True).clamp(min=1e-30) * ceiling
    return Assignment(
        quality.amax(dim=1),
        truth_xyxy.take_along_dim(owner.mT, dim=1),
        class_ids.gather(1, owner[:, 0]).clamp(min=0),
    )
