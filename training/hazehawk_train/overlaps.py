"""How well boxes overlap. Boxes are (..., 4) as x1, y1, x2, y2, and the two sides broadcast."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_EPSILON = 1e-9


def iou(boxes: Tensor, truth: Tensor) -> Tensor:
    shared, union = _shared_and_union(boxes, truth)
    return shared / union


def iou_and_giou(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The second is generalised IoU: less the share of the hull that neither box covers."""
    shared, union = _shared_and_union(boxes, truth)
    plain = shared / union
    return plain, plain - 1 + union / _area(_hull(boxes, truth)).clamp(min=_EPSILON)


def ciou(boxes: Tensor, truth: Tensor) -> Tensor:
    """Complete IoU: less the centres' distance and the difference in shape."""
    plain = iou(boxes, truth)
    apart = (boxes - truth)[..., :2] + (boxes - truth)[..., 2:]
    distance = apart.square().sum(-1) / (4 * _hull(boxes, truth).square().sum(-1) + _EPSILON)
    shape = (2 / math.pi * (_slant(boxes) - _slant(truth))).square()
    weight = (shape / (1 - plain + shape + 1e-7)).detach()
    return plain - distance - weight * shape


def _shared_and_union(boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes[..., :2].maximum(truth[..., :2]), boxes[..., 2:].minimum(truth[..., 2:])
    shared = _area((high - low).clamp(min=0))
    return shared, (_area(_sides(boxes)) + _area(_sides(truth)) - shared).clamp(min=_EPSILON)


def _hull(boxes: Tensor, truth: Tensor) -> Tensor:
    return boxes[..., 2:].maximum(truth[..., 2:]) - boxes[..., :2].minimum(truth[..., :2])


def _sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]  # prod's backward pass waits for the GPU


def _slant(boxes: Tensor) -> Tensor:
    width, height = _sides(boxes).unbind(-1)
    return torch.atan(width / (height + 1e-7))
