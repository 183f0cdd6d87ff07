"""Contrastive denoising: extra queries made from the truth, whose matches are known."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hazehawk_data.dataset import IGNORED
from hazehawk_train.gdeim.fdr import to_cxcywh
from hazehawk_train.gdeim.matching import UNMATCHED, Truth

_RELABELLED = 0.25


class Noised(NamedTuple):
    """Groups of queries: in each, a positive for every object and then a negative."""

    class_ids: Tensor  # (batch, queries)
    boxes_cxcywh: Tensor
    matches: Tensor  # (batch, queries): a positive's row of the truth, else UNMATCHED
    group: Tensor  # (queries,)

    def visible(self, ordinary: int) -> Tensor:
        """Who may attend to whom, with `ordinary` queries after these. Answers must not leak."""
        group = torch.cat([self.group, self.group.new_full([ordinary], -1)])
        return (group[:, None] == group) | (group == -1)


def noised(truth: Truth, class_count: int, most: int) -> Noised:
    """Up to `most` positives per image; a fuller image leaves objects out."""
    objects = min(truth.class_ids.shape[1], most)
    index = torch.arange(most // objects * 2 * objects, device=truth.class_ids.device)
    rows, negative = index % objects, index // objects % 2
    class_ids, boxes = truth.class_ids[:, rows], truth.boxes_xyxy[:, rows]
    matches = torch.where((class_ids != IGNORED) & (negative == 0), rows, UNMATCHED)

    relabel = (torch.rand_like(boxes[..., 0]) < _RELABELLED) | (class_ids == IGNORED)
    class_ids = torch.where(relabel, torch.randint_like(class_ids, class_count), class_ids)
    half = to_cxcywh(boxes)[..., 2:].repeat(1, 1, 2) / 2
    move = (torch.rand_like(boxes) + negative[:, None]) * (2 * torch.randint_like(boxes, 2) - 1)
    first, second = (boxes + move * half).clamp(0, truth.side_px).chunk(2, dim=-1)
    boxes = torch.cat([first.minimum(second), first.maximum(second)], dim=-1)
    return Noised(class_ids, to_cxcywh(boxes), matches, index // (2 * objects))
