"""Deformable attention. It samples by gathering rows, which every runtime does quickly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.gdeim.config import STRIDES
from hazehawk_train.task import Readout


class Level(NamedTuple):
    """A map inside a border of zeros, which stands for everything beyond it."""

    table: Tensor  # (batch * (rows + 3) * (columns + 3) * heads, width / heads)
    rows: int
    columns: int

    @classmethod
    def of(cls, features: Tensor, heads: int) -> Level:
        _, width, rows, columns = features.shape
        bordered = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 2, 1, 2))
        return cls(bordered.reshape(-1, width // heads), rows, columns)

    def sample(self, at_xy: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of bilinear samples, as (batch, queries, heads, width / heads).

        `weights` is (batch, queries, heads, points). `at_xy` adds an axis, and is in cells from
        the map's corner.
        """
        batch, queries, heads, points = weights.shape
        x = (at_xy[..., 0] + 0.5).clamp(0, self.columns + 1)
        y = (at_xy[..., 1] + 0.5).clamp(0, self.rows + 1)
        left, top = x.detach().floor(), y.detach().floor()
        right_share, lower = x - left, (y - top) * weights
        upper = weights - lower
        shares = [row * share for row in (upper, lower) for share in (1 - right_share, right_share)]
        # In integers, because FP16 counts only to 2,048.
        pitch = self.columns + 3
        image = torch.arange(batch, device=x.device).view(-1, 1, 1, 1)
        cell = (image * (self.rows + 3) + top.long()) * pitch + left.long()
        cell = cell.clamp(0, (batch * (self.rows + 3) - 1) * pitch - 2)  # a NaN must reach the loss
        cells = torch.cat([cell, cell + 1, cell + pitch, cell + pitch + 1], dim=-1)
        index = cells * heads + torch.arange(heads, device=x.device)[:, None]
        corners = self.table.index_select(0, index.flatten())
        corners = corners.view(batch, queries, heads, 4 * points, self.table.shape[1])
        return (torch.cat(shares, dim=-1)[..., None] * corners).sum(dim=3)


class DeformableAttention(nn.Module):
    def __init__(self, width: int, heads: int, points: Sequence[int]) -> None:
        super().__init__()
        self.heads, self.points = heads, list(points)
        self.offsets = Readout.zeroed(width, heads * sum(points) * 2)
        self.weights = Readout.zeroed(width, heads * sum(points))
        angle = torch.arange(heads) * (2 * math.pi / heads)
        ray = torch.stack([angle.cos(), angle.sin()], dim=1)
        ray = ray / ray.abs().amax(dim=1, keepdim=True)
        reach = torch.cat([torch.arange(1, count + 1) for count in points])
        self.offsets.bias = nn.Parameter((ray[:, None] * reach[:, None]).flatten())

    def forward(self, queries: Tensor, boxes_cxcywh: Tensor, levels: Sequence[Level]) -> Tensor:
        offsets = self.offsets(queries).unflatten(-1, (self.heads, -1, 2)).split(self.points, 3)
        weights = self.weights(queries).unflatten(-1, (self.heads, -1)).softmax(dim=-1)
        centre, size = boxes_cxcywh[:, :, None, None].chunk(2, dim=-1)
        first, *rest = (
            level.sample(centre / stride + offset * (size * (0.5 / count / stride)), weight)
            for level, stride, count, offset, weight in zip(
                levels, STRIDES, self.points, offsets, weights.split(self.points, 3), strict=True
            )
        )
        return sum(rest, first).flatten(2)
