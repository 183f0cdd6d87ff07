"""A training pass through the selection and the decoder, and all of its losses."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hazehawk_train.gdeim.decoder import Decoded, Queries
from hazehawk_train.gdeim.denoising import noised
from hazehawk_train.gdeim.dense_loss import dense_losses
from hazehawk_train.gdeim.fdr import to_xyxy
from hazehawk_train.gdeim.loss import Answers, set_losses
from hazehawk_train.gdeim.matching import UNMATCHED, Truth, hungarian
from hazehawk_train.gdeim.network import Gdeim


def detection_losses(
    model: Gdeim, maps: Sequence[Tensor], truth: Truth, queries: int, denoising: int
) -> dict[str, Tensor]:
    cells = model.selector(maps)
    asked = selected = model.selector.best(cells, queries)
    noise = noised(truth, len(model.config.classes), denoising) if denoising else None
    visible, extra = None, 0
    if noise:
        content = model.labels(noise.class_ids)
        made = content, noise.boxes_cxcywh, model.selector.classify(content).detach()
        asked = Queries(*(torch.cat(pair, 1) for pair in zip(made, _detached(asked), strict=True)))
        visible, extra = noise.visible(selected.content.shape[1]), len(noise.group)
    decoded = model.decoder(asked if noise else _detached(asked), maps, visible)

    answers = _answers(decoded, slice(extra, None))
    if model.config.relative:
        # The decoder silences duplicates, so the cells are free to learn one-to-many.
        losses = dense_losses(model.selector.propose(cells), cells.boxes_cxcywh[0, :, :2], truth)
    else:
        losses = {}
        answers = answers._replace(
            logits=torch.cat([selected.logits[None], answers.logits]),
            boxes_xyxy=torch.cat([to_xyxy(selected.boxes_cxcywh)[None], answers.boxes_xyxy]),
        )
    matches = hungarian(answers.logits, answers.boxes_xyxy, truth)
    losses |= set_losses(answers, matches, truth, sum(truth.counts))
    if noise:
        answers = _answers(decoded, slice(extra))
        matches = noise.matches.expand(len(answers.logits), -1, -1)
        terms = set_losses(answers, matches, truth, int((noise.matches != UNMATCHED).sum()))
        losses["denoising"] = torch.stack(list(terms.values())).sum()
    return losses


def _detached(queries: Queries) -> Queries:
    return Queries(*(part.detach() for part in queries))


def _answers(decoded: Decoded, queries: slice) -> Answers:
    logits, boxes, edges = (torch.stack(part)[:, :, queries] for part in decoded[:3])
    return Answers(logits, boxes, edges, decoded.base_cxcywh[:, queries])
