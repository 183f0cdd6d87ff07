"""How well boxes overlap. Boxes are (..., 4) as x1, y1, x2, y2, and the two sides broadcast."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

_EPSILON = 1e-9


def iou(boxes: Tensor, truth: Tensor) -> Tensor:
    shared, union = _shared_and_union(_edges(boxes), _edges(truth))
    return shared / union


def iou_and_giou(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The second is generalised IoU: less the share of the hull that neither box covers."""
    ours, theirs = _edges(boxes), _edges(truth)
    shared, union = _shared_and_union(ours, theirs)
    plain, (width, height) = shared / union, _hull(ours, theirs)
    return plain, plain - 1 + union / (width * height).clamp(min=_EPSILON)


def ciou(boxes: Tensor, truth: Tensor) -> Tensor:
    """Complete IoU: less the centres' distance and the difference in shape."""
    a, b = _edges(boxes), _edges(truth)
    shared, union = _shared_and_union(a, b)
    plain, (width, height) = shared / union, _hull(a, b)
    apart = ((a.x1 + a.x2) - (b.x1 + b.x2)).square() + ((a.y1 + a.y2) - (b.y1 + b.y2)).square()
    distance = apart / (4 * (width.square() + height.square()) + _EPSILON)
    shape = (_slant(a) - _slant(b)).square()
    weight = (shape / (1 - plain + shape + 1e-7)).detach()
    return plain - distance - weight * shape


def inside(points_xy: Tensor, boxes: Tensor) -> Tensor:
    """(..., batch, boxes, points), from (batch, boxes, 4) and points that may lack a batch."""
    x, y = points_xy.movedim(-1, 0).contiguous()[..., None, :]
    x1, y1, x2, y2 = boxes[:, :, None].unbind(3)
    within: Tensor = (x > x1) & (x < x2) & (y > y1) & (y < y2)
    return within


def inside_any(points_xy: Tensor, regions: Tensor) -> Tensor:
    """(..., batch, points). Most rows of `regions` are empty, and those are not tested."""
    used = (regions[..., 2:] > regions[..., :2]).all(dim=2)
    rows = used.byte().topk(int(used.sum(dim=1).max()), dim=1).indices
    return inside(points_xy, regions.take_along_dim(rows[..., None], 1)).any(dim=-2)


class _Edges(NamedTuple):
    x1: Tensor
    y1: Tensor
    x2: Tensor
    y2: Tensor


def _edges(boxes: Tensor) -> _Edges:
    return _Edges(*boxes.movedim(-1, 0).contiguous())  # strided, they are not vectorised


def _shared_and_union(a: _Edges, b: _Edges) -> tuple[Tensor, Tensor]:
    width = (a.x2.minimum(b.x2) - a.x1.maximum(b.x1)).clamp(min=0)
    shared = width * (a.y2.minimum(b.y2) - a.y1.maximum(b.y1)).clamp(min=0)
    both = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1)
    return shared, (both - shared).clamp(min=_EPSILON)


def _hull(a: _Edges, b: _Edges) -> tuple[Tensor, Tensor]:
    return a.x2.maximum(b.x2) - a.x1.minimum(b.x1), a.y2.maximum(b.y2) - a.y1.minimum(b.y1)


def _slant(box: _Edges) -> Tensor:
    return 2 / math.pi * torch.atan((box.x2 - box.x1) / (box.y2 - box.y1 + 1e-7))
