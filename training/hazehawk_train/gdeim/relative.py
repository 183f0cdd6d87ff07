"""What queries can know of each other wherever they lie, so that crops teach for whole frames."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hazehawk_train.task import Readout

_UNIT_PX = 32  # areas in pixels would overflow FP16
_TIE = 0.05  # logits closer than this share the lead, so that rounding cannot flip a result


def nearness(boxes_cxcywh: Tensor, heads: int) -> Tensor:
    """Attention's bias, (batch, heads, queries, queries). Heads reach from 4 to 64 pixels."""
    x, y = boxes_cxcywh[:, None, :, :1], boxes_cxcywh[:, None, :, 1:2]
    slopes = [-(2 ** -(2 + 4 * head / max(1, heads - 1))) for head in range(heads)]
    return ((x - x.mT).abs() + (y - y.mT).abs()) * x.new_tensor(slopes).view(-1, 1, 1)


class Rivalry(nn.Module):
    """What a query's logits gain or lose from the other boxes on the same spot.

    Self-attention can learn to silence duplicates, but takes far more steps than a CPU affords.
    """

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), Readout.zeroed(32, 1))

    def forward(self, boxes_cxcywh: Tensor, logits: Tensor, visible: Tensor | None) -> Tensor:
        x, y, width, height = (boxes_cxcywh / _UNIT_PX).chunk(4, dim=-1)
        shared, area = _shared(x, width) * _shared(y, height), width * height
        overlap = shared / (area + area.mT - shared).clamp(min=1e-4)
        if visible is not None:
            overlap = overlap * visible
        best, kinds = logits.amax(dim=-1, keepdim=True), logits.softmax(dim=-1).sqrt()
        beaten = overlap * ((best.mT - best) / _TIE).clamp(0, 1)
        score = best.sigmoid()
        clues = [
            beaten.amax(dim=-1, keepdim=True),
            (beaten * (kinds @ kinds.mT)).amax(dim=-1, keepdim=True),
            (overlap @ score).clamp(max=2) / 2,
            score,
        ]
        change: Tensor = self.body(4 * torch.cat(clues, dim=-1) - 1)
        return change


def _shared(centre: Tensor, side: Tensor) -> Tensor:
    """The length that each pair of intervals has in common."""
    reach = (side + side.mT) / 2 - (centre - centre.mT).abs()
    return reach.minimum(side.minimum(side.mT)).clamp(min=0)
