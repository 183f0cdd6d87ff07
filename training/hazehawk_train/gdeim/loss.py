"""DEIM's losses: MAL on the scores, L1 and GIoU on the boxes, FGL and DDF on the edges."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk_train.gdeim import fdr
from hazehawk_train.gdeim.matching import (
    GIOU_WEIGHT,
    L1_WEIGHT,
    UNMATCHED,
    Truth,
    l1_distance,
    union,
)
from hazehawk_train.overlaps import inside_any, iou, iou_and_giou

_GAMMA = 1.5
_FGL_WEIGHT, _DDF_WEIGHT = 0.15, 1.5
_TEMPERATURE = 5


class Answers(NamedTuple):
    """What a set of queries gave at each output. The decoder's layers come last."""

    logits: Tensor  # (outputs, batch, queries, classes)
    boxes_xyxy: Tensor  # (outputs, batch, queries, 4)
    edges: Tensor  # (layers, batch, queries, 4, BINS)
    base_cxcywh: Tensor  # (batch, queries, 4)


def set_losses(answers: Answers, matches: Tensor, truth: Truth, objects: int) -> dict[str, Tensor]:
    """Summed over the outputs. Scores follow each one's `matches`, and boxes their union."""
    shared = union(matches)
    matched = shared != UNMATCHED
    image, query = matched.nonzero(as_tuple=True)
    count = max(1, len(image))
    boxes, wanted = answers.boxes_xyxy[:, image, query], truth.boxes_xyxy[image, shared[matched]]
    overlap, giou = iou_and_giou(boxes, wanted)
    overlap = overlap.detach()[-len(answers.edges) :]
    shares = fdr.encode(wanted, fdr.bin_values().to(wanted), answers.base_cxcywh[matched])
    surprise = -(shares * answers.edges[:, image, query].log_softmax(dim=-1)).sum(dim=(2, 3))
    return {
        "mal": _mal(answers, matches, truth) / max(1, objects),
        "l1": L1_WEIGHT * l1_distance(boxes, wanted, truth.side_px).sum() / count,
        "giou": GIOU_WEIGHT * (1 - giou).sum() / count,
        "fgl": _FGL_WEIGHT * (surprise * overlap).sum() / count,
        "ddf": _DDF_WEIGHT * _ddf(answers, matched, overlap),
    }


def _mal(answers: Answers, matches: Tensor, truth: Truth) -> Tensor:
    logits, boxes = answers.logits, answers.boxes_xyxy.detach()
    output, image, query = (matches != UNMATCHED).nonzero(as_tuple=True)
    rows = matches[output, image, query]
    hit = output, image, query, truth.class_ids[image, rows]
    target = torch.zeros_like(logits)
    target[hit] = iou(boxes[output, image, query], truth.boxes_xyxy[image, rows]) ** _GAMMA
    counted = ~inside_any((boxes[..., :2] + boxes[..., 2:]) / 2, truth.ignored_xyxy)
    weight = logits.detach().sigmoid() ** _GAMMA * counted[..., None]
    weight[hit] = 1
    return F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")


def _ddf(answers: Answers, matched: Tensor, overlap: Tensor) -> Tensor:
    """The last layer's edges teach the earlier layers'."""
    softened = (answers.edges / _TEMPERATURE).log_softmax(dim=-1)
    students, teacher = softened[:-1], softened[-1].detach()
    divergence = _TEMPERATURE**2 * (teacher.exp() * (teacher - students)).sum(dim=-1).mean(dim=-1)
    belief = answers.logits[-1].detach().amax(dim=-1).sigmoid()
    groups = divergence[:, matched] * overlap[:-1], (divergence * belief)[:, ~matched]
    roots = [group.shape[1] ** 0.5 for group in groups]
    # Each group's mean, in proportion to the root of its size.
    terms = [group.sum() / max(1, root) for group, root in zip(groups, roots, strict=True)]
    return (terms[0] + terms[1]) / float(sum(roots))
