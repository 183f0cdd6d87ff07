"""YOLO-GML's loss: task-aligned assignment, then class, CIoU and distribution focal terms."""

from __future__ import annotations

import torch
from torch import Tensor

from hazehawk_train.assignment import assign
from hazehawk_train.crops import Crops
from hazehawk_train.gml.heads import BINS, Cells
from hazehawk_train.overlaps import ciou

_CLASS, _BOX, _DFL = 0.5, 7.5, 1.5


def gml_loss(cells: Cells, crops: Crops) -> dict[str, Tensor]:
    boxes, logits = cells.boxes_xyxy(), cells.class_logits
    wanted = assign(logits, boxes, cells.centres_xy, crops.boxes_xyxy, crops.class_ids)
    quality, truth = wanted.quality, wanted.boxes_xyxy
    total = quality.sum().clamp(min=1)
    reach = torch.cat([cells.centres_xy - truth[..., :2], truth[..., 2:] - cells.centres_xy], 2)
    reach = (reach / cells.strides).clamp(0, BINS - 1.01)[..., None]
    shares = (1 - (reach - torch.arange(BINS, device=reach.device)).abs()).clamp(min=0)
    surprise = -(shares * cells.box_logits.log_softmax(dim=3)).sum(dim=3).mean(dim=2)
    return {
        "class": _CLASS * wanted.class_loss(logits, cells.centres_xy, crops.ignored_xyxy) / total,
        "box": _BOX * ((1 - ciou(boxes, truth)) * quality).sum() / total,
        "dfl": _DFL * (surprise * quality).sum() / total,
    }
