"""What the `flight` dehazer and illumination learn. Each learns alone, so either can be swapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hazehawk_data.degrade import Dusk, draw_lamps
from hazehawk_train import augment
from hazehawk_train.augment import chance
from hazehawk_train.bank import TorchDice

_SENSOR_NOISE = (0.3, 1.15)
_STREET_SHARE, _FARMLAND_SHARE, _DRIFT_SHARE = 0.07, 0.1, 0.25
_STREET_GAIN = 2.5  # at most: a sky holds nothing to restore
_NOISE_KEPT = 0.8  # the power of the dehazer's gain with which noise may grow


class Pairs(NamedTuple):
    inputs: Tensor  # (images, batch, 3, height, width): crops, or the several images of a digest
    targets: Tensor
    needed: Tensor  # (batch, 1, 1, 1): whether the stage should act


Dim = Callable[[Tensor, Dusk], Tensor]  # how dusk and its noise show in such images
Lesson = Callable[[TorchDice, Tensor, Tensor, Dim], Pairs]


def dehaze_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor, dim: Dim) -> Pairs:
    """Remove haze, by day or at dusk, and leave the light as it is."""
    batch = clear.shape[1]
    # The last rows get the wide ranges of haze, with their views straight down.
    streets, land = round(_STREET_SHARE * batch), batch - round(_FARMLAND_SHARE * batch)
    clear = torch.cat([clear[:, :land], augment.flatten(dice, clear[:, land:])], dim=1)
    near, far = clear[:, :streets], clear[:, streets:]
    street = augment.street_haze(dice, near[0])
    thinned = replace(street, transmission=(street.transmission * _STREET_GAIN).clamp(max=1))
    needed = chance(dice, 0.75, batch) & ~is_night
    haze = augment.drifted(dice, augment.some_haze(dice, far[0]), _DRIFT_SHARE)
    seen = torch.where(needed, torch.cat([street.apply(near), haze.apply(far)], dim=1), clear)
    wanted = torch.cat([thinned.apply(near), far], dim=1)
    dusk = augment.some_dusk(dice, clear[0], _SENSOR_NOISE)
    dark = chance(dice, 0.33, batch) & ~is_night
    inputs = torch.where(dark, dim(seen, dusk), seen)
    light = torch.where(dark, dusk.gain, 1.0)
    targets = wanted * light
    # Noise widens a cell's extremes. A target without it would ask for the haze to stay.
    louder = haze.transmission**-_NOISE_KEPT
    targets[1:, streets:] += (inputs - seen * light)[1:, streets:] * louder
    return Pairs(inputs, torch.where(needed, targets, inputs), needed)


def illumination_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor, dim: Dim) -> Pairs:
    """Undo dusk, lift the shadows of night, and leave daylight and haze as they are."""
    _, batch, _, height, width = clear.shape
    haze = augment.some_haze(dice, clear[0])
    hazy = haze.apply(clear)
    scene = torch.where(chance(dice, 0.08, batch), hazy, clear)
    dusk = augment.some_dusk(dice, clear[0], _SENSOR_NOISE)
    dark = chance(dice, 0.7, batch) & ~is_night
    # What the dehazer hands on is close to the clear scene, but never equal to it, and noisier.
    after_dehaze = chance(dice, 0.22, batch)
    dehazed = augment.roughly_undo(dice, hazy, haze, None).lerp(clear, 0.5)
    seen = torch.where(after_dehaze, dehazed, scene)
    louder = torch.where(after_dehaze, haze.transmission**-_NOISE_KEPT, 1.0)
    dusk = Dusk(dusk.light, dusk.shot_noise * louder**2, dusk.read_noise * louder)
    inputs = torch.where(dark, dim(seen, dusk), seen)
    targets = torch.where(dark, torch.where(after_dehaze, clear, scene), inputs)

    lamplit = chance(dice, 0.06, batch)
    night = torch.where(is_night, clear, clear * draw_lamps(dice, batch, height, width).gain)
    night = night.clamp(max=1)
    lifted = night * augment.night_gain(night[0], (8, 12))
    at_night = is_night | lamplit
    return Pairs(
        torch.where(at_night, night, inputs),
        torch.where(at_night, lifted, targets),
        dark | at_night,
    )
