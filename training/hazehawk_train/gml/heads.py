"""The two heads, LLSCB and YOLO11's own, and the boxes that their maps stand for.

A head gives each level a map of box logits, BINS for each of left, top, right and bottom, and a
map of class logits.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from hazehawk_train.gml.blocks import Conv, norm

STRIDES = (8, 16, 32)
BINS = 16  # of a side's distance from its cell's centre, one stride each

Maps = list[tuple[Tensor, Tensor]]


class Cells(NamedTuple):
    """The cells of every level, end to end."""

    box_logits: Tensor  # (batch, cells, 4, BINS)
    class_logits: Tensor  # (batch, cells, classes)
    centres_xy: Tensor  # (cells, 2), in pixels
    strides: Tensor  # (cells, 1)

    @classmethod
    def of(cls, maps: Maps) -> Cells:
        centres, strides = [], []
        for (boxes, _), stride in zip(maps, STRIDES, strict=True):
            y, x = (torch.arange(length, device=boxes.device) for length in boxes.shape[2:])
            cells = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).reshape(-1, 2)
            centres.append((cells * stride + stride // 2).float())
            strides.append(torch.full_like(centres[-1][:, :1], stride))
        box_logits, class_logits = (
            torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in kind], dim=1).float()
            for kind in zip(*maps, strict=True)
        )
        box_logits = box_logits.reshape(box_logits.shape[0], -1, 4, BINS)
        return cls(box_logits, class_logits, torch.cat(centres), torch.cat(strides))

    def boxes_xyxy(self) -> Tensor:
        bins = torch.arange(BINS, dtype=torch.float32, device=self.strides.device)
        reach = (self.box_logits.softmax(dim=3) * bins).sum(dim=3) * self.strides
        return torch.cat([self.centres_xy - reach[..., :2], self.centres_xy + reach[..., 2:]], 2)


def _box_predictor(width: int) -> nn.Conv2d:
    predictor = nn.Conv2d(width, 4 * BINS, 1)
    # Even odds would start every box at 15 strides a side. These start it at about two.
    predictor.bias = nn.Parameter(-0.8 * torch.arange(float(BINS)).repeat(4))
    return predictor


def _class_predictor(width: int, classes: int) -> nn.Conv2d:
    predictor = nn.Conv2d(width, classes, 1)
    predictor.bias = nn.Parameter(torch.full([classes], math.log(5 / classes / 1600)))
    return predictor


class StockHead(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        box, hidden = 4 * BINS, max(widths[0], min(classes, 100))
        self.boxes = nn.ModuleList(
            nn.Sequential(Conv(width, box, 3), Conv(box, box, 3), _box_predictor(box))
            for width in widths
        )
        self.classes = nn.ModuleList(
            nn.Sequential(
                Conv(width, width, 3, groups=width),
                Conv(width, hidden),
                Conv(hidden, hidden, 3, groups=hidden),
                Conv(hidden, hidden),
                _class_predictor(hidden, classes),
            )
            for width in widths
        )

    def forward(self, levels: Sequence[Tensor]) -> Maps:
        towers = zip(levels, self.boxes, self.classes, strict=True)
        return [(boxes(level), classes(level)) for level, boxes, classes in towers]


class LLSCB(nn.Module):
    """The levels share their convolutions and predictors, and each has its own normalisation."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        width = widths[0]
        self.adapters = nn.ModuleList(Conv(inputs, width) for inputs in widths)
        self.shared = nn.ModuleList(
            nn.Conv2d(width, width, kernel, padding=kernel // 2, bias=False) for kernel in (3, 1)
        )
        self.norms = nn.ModuleList(norm(width) for _ in widths for _ in self.shared)
        self.boxes, self.classes = _box_predictor(width), _class_predictor(width, classes)
        self.scales = nn.Parameter(torch.ones(len(widths)))

    def forward(self, levels: Sequence[Tensor]) -> Maps:
        maps, norms = [], iter(self.norms)
        for level, adapt, scale in zip(levels, self.adapters, self.scales, strict=True):
            features = adapt(level)
            for convolution in self.shared:
                features = F.silu(next(norms)(convolution(features)))
            maps.append((self.boxes(features) * scale, self.classes(features)))
        return maps

    @torch.no_grad()
    def unshared(self) -> nn.Module:
        """A copy of the convolutions for each level, with its normalisation and scale folded in."""
        towers, boxes, norms = [], [], iter(self.norms)
        for adapt, scale in zip(self.adapters, self.scales, strict=True):
            tower = nn.Sequential(adapt)
            for convolution in self.shared:
                tower.extend([fuse_conv_bn_eval(convolution, next(norms)), nn.SiLU()])  # type: ignore[arg-type, type-var]
            towers.append(tower)
            boxes.append(copy.deepcopy(self.boxes))
            for parameter in boxes[-1].parameters():
                parameter.mul_(scale)
        return _UnsharedHead(towers, boxes, self.classes)


class _UnsharedHead(nn.Module):
    def __init__(
        self, towers: Sequence[nn.Module], boxes: Sequence[nn.Module], classes: nn.Module
    ) -> None:
        super().__init__()
        self.towers, self.boxes, self.classes = nn.ModuleList(towers), nn.ModuleList(boxes), classes

    def forward(self, levels: Sequence[Tensor]) -> Maps:
        features = [tower(level) for tower, level in zip(self.towers, levels, strict=True)]
        return [(box(at), self.classes(at)) for box, at in zip(self.boxes, features, strict=True)]
