"""Carrying `flight`'s head over to other classes, so that a fine-tune need not learn it anew."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from hazehawk.boxes import Selection
from hazehawk_data.dataset import Dataset, class_key
from hazehawk_data.matching import hits
from hazehawk_train.detect_task import detect
from hazehawk_train.flight import Detector

_PROBES = 32  # images


@torch.no_grad()
def inherit_head(parent: nn.Module, model: nn.Module, training: Dataset) -> None:
    """Keep the boxes, and start each class from the parent's that is most like it, if any is.

    The score calibration stays too, since a small dataset has too few objects to fit its own.
    """
    if not (isinstance(parent, Detector) and isinstance(model, Detector)):
        return
    model.calibration.copy_(parent.calibration)
    if parent.config.classes == model.config.classes or parent.config.head != model.config.head:
        return
    old, new = len(parent.config.classes), len(model.config.classes)
    likest = _likest_classes(parent.eval(), training)
    for source, target in zip(parent.head.parameters(), model.head.parameters(), strict=True):
        target[4 * new :] = source[4 * old :]
        for own, theirs in likest.items():
            target[own : 4 * new : new] = source[theirs : 4 * old : old]


def _likest_classes(parent: Detector, training: Dataset) -> dict[int, int]:
    """A class of the same name, or else the one that fires most on its objects."""
    selection = Selection.of(parent.config.classes, conf=0.02, max_det=500)
    votes = np.zeros((len(training.classes), len(selection.classes)))
    for sample in training.samples[:: -(-len(training.samples) // _PROBES)]:
        found = detect(parent, sample, selection)
        for own in set(sample.class_ids[sample.class_ids >= 0].tolist()):
            on = hits(replace(found, class_ids=np.full(len(found), own)), sample)
            np.add.at(votes[own], found.class_ids[on], found.scores[on])
    named = {class_key(name): at for at, name in enumerate(selection.classes)}
    return {
        own: named.get(class_key(name), int(votes[own].argmax()))
        for own, name in enumerate(training.classes)
        if class_key(name) in named or votes[own].any()
    }
