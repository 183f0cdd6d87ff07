"""The D-FINE decoder. Boxes are in the input's pixels throughout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hazehawk_train.gdeim import fdr
from hazehawk_train.gdeim.config import STRIDES, GdeimConfig
from hazehawk_train.gdeim.deformable import DeformableAttention, Level
from hazehawk_train.gdeim.relative import Rivalry, nearness
from hazehawk_train.task import Readout

_PRIOR = 0.01
_FRAME_PX = 640  # the unit of the position embedding


class Queries(NamedTuple):
    content: Tensor  # (batch, queries, width)
    boxes_cxcywh: Tensor
    logits: Tensor


class Decoded(NamedTuple):
    """Each list has an entry per layer. In training, the first two start with the "pre" output."""

    logits: list[Tensor]  # (batch, queries, classes)
    boxes_xyxy: list[Tensor]
    edges: list[Tensor]  # FDR's logits, (batch, queries, 4, BINS)
    base_cxcywh: Tensor  # the box that they refine


def _box_head(width: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*hidden, Readout.zeroed(width, outputs))


def _class_head(config: GdeimConfig) -> Readout:
    head = Readout(config.width, len(config.classes))
    nn.init.constant_(head.bias, math.log(_PRIOR / (1 - _PRIOR)))
    return head


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """(batch, chosen, width) from (batch, rows, width) and (batch, chosen)."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))


class Selector(nn.Module):
    """Scores every cell of the maps, and proposes a box for it."""

    def __init__(self, config: GdeimConfig) -> None:
        super().__init__()
        self.anchor_px = config.anchor_px
        self.embed = nn.Sequential(
            nn.Linear(config.width, config.width), nn.LayerNorm(config.width)
        )
        self.classify, self.locate = _class_head(config), _box_head(config.width, 4)

    def forward(self, maps: Sequence[Tensor]) -> Queries:
        """Every cell, with its anchor for a box."""
        content = self.embed(torch.cat([level.flatten(2).mT for level in maps], dim=1))
        anchors = []
        for level, stride in zip(maps, STRIDES, strict=True):
            rows, columns = (torch.arange(n, device=level.device) for n in level.shape[2:])
            y, x = torch.meshgrid((rows + 0.5) * stride, (columns + 0.5) * stride, indexing="ij")
            side = torch.full_like(x, self.anchor_px * stride / STRIDES[0])
            anchors.append(torch.stack([x, y, side, side], dim=-1).flatten(0, 1))
        boxes = torch.cat(anchors).expand(content.shape[0], -1, -1)
        return Queries(content, boxes, self.classify(content))

    def propose(self, cells: Queries) -> Queries:
        boxes = fdr.shifted(cells.boxes_cxcywh, self.locate(cells.content))
        return cells._replace(boxes_cxcywh=boxes)

    def best(self, cells: Queries, count: int) -> Queries:
        scores = cells.logits.detach().amax(dim=-1)
        index = scores.topk(torch.sym_min(count, scores.shape[1]), dim=1).indices
        return self.propose(Queries(*(pick(part, index) for part in cells)))


class Layer(nn.Module):
    def __init__(self, config: GdeimConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.look = DeformableAttention(width, config.heads, config.points)
        self.gate = Readout.zeroed(2 * width, 2 * width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.refine, self.quality = _box_head(width, 4 * fdr.BINS), fdr.Lqe()
        self.rivalry = Rivalry() if config.relative else None
        self.classify = (
            Readout.zeroed(width, len(config.classes)) if config.relative else _class_head(config)
        )

    def forward(
        self, queries: Queries, position: Tensor, levels: Sequence[Level], visible: Tensor | None
    ) -> Tensor:
        content, boxes = queries.content, queries.boxes_cxcywh
        placed = content + position
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(placed), self.key(placed), self.value(content))
        )
        affinity = (query * query.shape[-1] ** -0.5) @ key.mT
        if self.rivalry:
            affinity = affinity + nearness(boxes, self.heads)
        if visible is not None:
            affinity = affinity.masked_fill(~visible, -math.inf)
        heard = (affinity.softmax(dim=-1) @ value).transpose(1, 2).flatten(2)
        content = self.norms[0](content + self.output(heard))
        seen = self.look(content + position, boxes, levels)
        keep, take = self.gate(torch.cat([content, seen], dim=-1)).sigmoid().chunk(2, dim=-1)
        content = self.norms[1](keep * content + take * seen)
        fed: Tensor = self.norms[2](content + self.feed(content))
        return fed


class Decoder(nn.Module):
    bin_values: Tensor

    def __init__(self, config: GdeimConfig) -> None:
        super().__init__()
        width, self.heads, self.relative = config.width, config.heads, config.relative
        self.position = nn.Sequential(
            nn.Linear(2 if config.relative else 4, 2 * width),
            nn.SiLU(),
            nn.Linear(2 * width, width),
        )
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.locate = _box_head(width, 4)
        self.register_buffer("bin_values", fdr.bin_values(), persistent=False)

    def forward(
        self, queries: Queries, maps: Sequence[Tensor], visible: Tensor | None = None
    ) -> Decoded:
        """`visible[i, j]` says whether query i may attend to query j."""
        levels = [Level.of(level, self.heads) for level in maps]
        selected = queries
        logits, boxes, edges = [], [], []
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            content = layer(queries, self._position(queries.boxes_cxcywh), levels, visible)
            scores = layer.classify(content)
            if layer.rivalry:
                change = layer.rivalry(queries.boxes_cxcywh, queries.logits, visible)
                scores = scores + selected.logits + change
            if index == 0:
                pre = fdr.shifted(queries.boxes_cxcywh, self.locate(content))
                base = pre.detach()
                edges.append(layer.refine(content).unflatten(-1, (4, fdr.BINS)))
                if self.training:
                    logits.append(scores)
                    boxes.append(fdr.to_xyxy(pre))
            else:
                step = layer.refine(content + queries.content.detach())
                edges.append(edges[-1] + step.unflatten(-1, (4, fdr.BINS)))
            odds = edges[-1].softmax(dim=-1)
            logits.append(scores + layer.quality(odds))
            boxes.append(fdr.decode(odds, self.bin_values, base))
            queries = Queries(content, fdr.to_cxcywh(boxes[-1].detach()), logits[-1].detach())
        return Decoded(logits, boxes, edges, base)

    def _position(self, boxes_cxcywh: Tensor) -> Tensor:
        known = (boxes_cxcywh[..., 2:] / 16).log() if self.relative else boxes_cxcywh / _FRAME_PX
        return torch.clamp(self.position(known), -10, 10)
