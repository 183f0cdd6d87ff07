"""Fine-grained distribution refinement: each edge of a box as a distribution over offsets."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hazehawk_train.task import Readout

BINS = 33
_SCALE = 4  # an offset of this much moves an edge by the box's whole side
_TOP = 4
_MIN_SIDE_PX = 1.0
_MAX_GROWTH = 4.0  # as a logarithm


def bin_values() -> Tensor:
    """Offsets from -4 to 4, closest together around 0."""
    half = torch.cat([3 ** (torch.arange(1, 16) / 15) - 1, torch.tensor([4.0])])
    return torch.cat([-half.flip(0), torch.zeros(1), half])


def decode(odds: Tensor, values: Tensor, base_cxcywh: Tensor) -> Tensor:
    """x1, y1, x2, y2 from probabilities (..., 4, BINS) for the left, top, right and bottom edge."""
    near, far = (0.5 + (odds * values).sum(dim=-1) / _SCALE).chunk(2, dim=-1)
    centre, size = base_cxcywh.chunk(2, dim=-1)
    return torch.cat([centre - near * size, centre + far * size], dim=-1)


def encode(boxes_xyxy: Tensor, values: Tensor, base_cxcywh: Tensor) -> Tensor:
    """The probabilities, on two neighbouring bins, that decode to the boxes or nearest to them."""
    centre, size = base_cxcywh.chunk(2, dim=-1)
    low, high = boxes_xyxy.chunk(2, dim=-1)
    reach = torch.cat([(centre - low) / size, (high - centre) / size], dim=-1)
    offset = (reach[..., None] - 0.5) * _SCALE
    passed = ((offset - values[:-1]) / values.diff()).clamp(0, 1)
    ones = torch.ones_like(offset)
    return -passed.diff(prepend=ones, append=0 * ones)


def shifted(boxes_cxcywh: Tensor, change: Tensor) -> Tensor:
    """Moves the centre by a share of the box's sides, and scales the sides by an exponential."""
    (centre, size), (move, growth) = boxes_cxcywh.chunk(2, dim=-1), change.chunk(2, dim=-1)
    grown = size * growth.clamp(-_MAX_GROWTH, _MAX_GROWTH).exp()
    return torch.cat([centre + move * size, grown], dim=-1)


def to_xyxy(boxes_cxcywh: Tensor) -> Tensor:
    centre, size = boxes_cxcywh.chunk(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def to_cxcywh(boxes_xyxy: Tensor) -> Tensor:
    low, high = boxes_xyxy.chunk(2, dim=-1)
    return torch.cat([(low + high) / 2, (high - low).clamp(min=_MIN_SIDE_PX)], dim=-1)


class Lqe(nn.Module):
    """Localisation quality: what the sharpness of a box's edges adds to its logits."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4 * (_TOP + 1), 64), nn.SiLU(), Readout.zeroed(64, 1))

    def forward(self, odds: Tensor) -> Tensor:
        top = odds.topk(_TOP, dim=-1).values
        quality: Tensor = self.body(torch.cat([top, top.mean(-1, keepdim=True)], -1).flatten(-2))
        return quality
