"""The thumbnail that `hazehawk.tone.thumbnail_panels` makes, for batches in PyTorch.

Panels are (3, batch, 3, height, width): each cell's mean, darkest and brightest sample.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk.tone import CELL_SAMPLES, SAMPLES_WH
from hazehawk_train.augment import quantise


def panels_of(images: Tensor) -> Tensor:
    samples = images
    if images.shape[2:] != SAMPLES_WH[::-1]:
        samples = F.interpolate(images, SAMPLES_WH[::-1])
    rows = samples.unflatten(2, (-1, CELL_SAMPLES))
    mean, darkest, brightest = (
        reduce(reduce(rows, 3).unflatten(3, (-1, CELL_SAMPLES)).movedim(4, 0).contiguous(), 0)
        for reduce in (torch.mean, torch.amin, torch.amax)
    )
    return torch.stack([mean, darkest, brightest])


def stacked(panels: Tensor) -> Tensor:
    """As the network reads them: in whole levels, one above another."""
    mean, darkest, brightest = panels
    return quantise(torch.cat([mean, darkest.minimum(mean), brightest.maximum(mean)], dim=2))
