"""YOLO-GML's loss: task-aligned assignment, then class, CIoU and distribution focal terms."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk_data.dataset import IGNORED
from hazehawk_train.crops import Crops
from hazehawk_train.gml.heads import BINS, STRIDES, Cells
from hazehawk_train.overlaps import ciou

_POSITIVES = 10
_CLASS, _BOX, _DFL = 0.5, 7.5, 1.5


def gml_loss(cells: Cells, crops: Crops) -> dict[str, Tensor]:
    boxes, logits = cells.boxes_xyxy(), cells.class_logits
    with torch.no_grad():
        quality, owner = assign(cells, boxes, crops.boxes_xyxy, crops.class_ids)
        truth = crops.boxes_xyxy.gather(1, owner[..., None].expand(-1, -1, 4))
        class_ids = crops.class_ids.gather(1, owner).clamp(min=0)
        target = torch.zeros_like(logits).scatter(2, class_ids[..., None], quality[..., None])
        counted = (quality > 0) | ~_inside(cells.centres_xy, crops.ignored_xyxy).any(dim=1)
        total = quality.sum().clamp(min=1)
        reach = torch.cat([cells.centres_xy - truth[..., :2], truth[..., 2:] - cells.centres_xy], 2)
        reach = (reach / cells.strides).clamp(0, BINS - 1.01)[..., None]
        shares = (1 - (reach - torch.arange(BINS, device=reach.device)).abs()).clamp(min=0)

    errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    surprise = -(shares * cells.box_logits.log_softmax(dim=3)).sum(dim=3).mean(dim=2)
    return {
        "class": _CLASS * (errors.sum(dim=2) * counted).sum() / total,
        "box": _BOX * ((1 - ciou(boxes, truth)) * quality).sum() / total,
        "dfl": _DFL * (surprise * quality).sum() / total,
    }


def assign(
    cells: Cells, boxes_xyxy: Tensor, truth_xyxy: Tensor, class_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Per (batch, cell): its target score, 0 for background, and the row of its object."""
    low, high = truth_xyxy.chunk(2, dim=2)
    # Grown to the finest stride, even the smallest box holds a cell's centre.
    growth = (STRIDES[0] + 0.01 - (high - low)).clamp(min=0) / 2
    allowed = _inside(cells.centres_xy, torch.cat([low - growth, high + growth], dim=2))
    allowed &= class_ids[..., None] != IGNORED
    # The floor lets an object that nothing hits yet be learnt.
    overlap = ciou(boxes_xyxy[:, None], truth_xyxy[:, :, None]).clamp(min=0.02) * allowed
    rows = class_ids.clamp(min=0)[..., None].expand_as(overlap)
    belief = (cells.class_logits.sigmoid() + 1e-9).sqrt().mT.gather(1, rows)
    alignment = belief * overlap.square() ** 3  # a sixth power is ten times as slow
    best = alignment.topk(min(_POSITIVES, alignment.shape[2]), dim=2).indices
    chosen = torch.zeros_like(allowed).scatter(2, best, True) & allowed
    owner = (overlap * chosen).argmax(dim=1, keepdim=True)
    won = torch.zeros_like(chosen).scatter(1, owner, True) & chosen
    alignment = alignment * won
    ceiling = (overlap * won).amax(dim=2, keepdim=True).clamp(min=0.15)
    quality = alignment / alignment.amax(dim=2, keepdim=True).clamp(min=1e-30) * ceiling
    return quality.amax(dim=1), owner[:, 0]


def _inside(points_xy: Tensor, boxes_xyxy: Tensor) -> Tensor:
    """(batch, boxes, points)."""
    (x, y), (x1, y1, x2, y2) = points_xy.T.contiguous(), boxes_xyxy[:, :, None].unbind(3)
    inside: Tensor = (x > x1) & (x < x2) & (y > y1) & (y < y2)
    return inside
