"""Thumbnails in PyTorch, and what a camera does to the digest that an enhancer makes of them.

A digest is (images, batch, 3, height, width): the means alone, or those of `ExtremesNet.digest`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk.tone import CELL_SAMPLES, SAMPLES_WH
from hazehawk_data.degrade import Dusk, between, log_between
from hazehawk_train.augment import chance, dusk_noise, quantise
from hazehawk_train.bank import TorchDice

_GLINT_SHARE = 0.15
_REACH = 1.77, 2.8  # the expected greatest of 16 and of 256 normal samples


def thumbnail_panels(images: Tensor) -> Tensor:
    """As `hazehawk.tone` makes them, one above another."""
    samples = F.interpolate(images, SAMPLES_WH[::-1]).contiguous()
    rows = torch.unflatten(samples, 2, (-1, CELL_SAMPLES))
    panels = []
    for reduce in (torch.mean, torch.amin, torch.amax):
        cells = torch.unflatten(reduce(rows, 3), 3, (-1, CELL_SAMPLES))
        panels.append(reduce(cells.movedim(4, 0).contiguous(), 0))
    return quantise(torch.cat(panels, dim=2))


def refocused(dice: TorchDice, digest: Tensor) -> Tensor:
    """Blur and compression cost texture first, and the extremes less."""
    if len(digest) == 1:
        return digest
    batch = digest.shape[1]
    texture = 1.1 - 0.6 * dice.uniform(batch, 1, 1, 1) ** 2
    kept = torch.stack([texture] * 3 + [texture.clamp(max=1) ** 0.25] * 2)
    return torch.lerp(digest[0], digest, kept)


def at_dusk(dice: TorchDice, digest: Tensor, dusk: Dusk, binning: Tensor) -> Tensor:
    """With `binning` sensor pixels to a side of each of the detector's."""
    dimmed = digest * dusk.gain
    bias, spread = dusk_noise(dimmed, dusk)
    levels, spread = dimmed + bias, spread / binning
    if len(digest) == 1:
        return torch.clamp(levels, 0, 1)
    mean, noisy = levels[0], [levels[0]]
    for at, level in enumerate(levels[1:]):
        # An extreme lies beyond the mean by the scene's reach and the noise's, in quadrature.
        reach = torch.hypot(level - mean, _REACH[at // 2] * spread[0])
        if at >= 2:
            reach = reach + spread[at + 1] * (dice.uniform(*mean.shape) * 2 - 0.5)
        noisy.append(mean + reach if at % 2 else mean - reach)
    return torch.stack(noisy).clamp(0, 1)


def with_glints(dice: TorchDice, digest: Tensor) -> Tensor:
    """Lamps, dead pixels and a camera's captions are white or black whatever the weather."""
    if len(digest) == 1:
        return digest
    images, batch, _, height, width = digest.shape
    # Scalers round differently, and in a dim frame a level is much of the texture.
    rounded = digest + between(dice, (-0.6, 0.6), images * batch).view(images, -1, 1, 1, 1) / 255
    mean, dark, bright, darkest, brightest = rounded.clamp(0, 1)
    density = log_between(dice, (0.003, 0.08), batch) * chance(dice, _GLINT_SHARE, batch)
    spots = dice.uniform(batch, 1, height, width) < density
    white = brightest.maximum(between(dice, (0.8, 1.3), batch).clamp(max=1) * spots)
    black = darkest * ~(spots & chance(dice, 0.4, batch))
    share = dice.uniform(batch, 1, height, width) ** 3 * spots  # of the cell that they touch
    return torch.stack(
        [mean.lerp(white, share / 4), dark.lerp(black, share), bright.lerp(white, share),
         quantise(black), quantise(white)]
    )  # fmt: skip
