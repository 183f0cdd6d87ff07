"""Training the `flight` dehazer and illumination. Each learns alone, so either can be swapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.tone import SAMPLES_WH
from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import between, draw_lamps, log_between
from hazehawk_data.render import TRAINING_SEED, rendered_dataset
from hazehawk_train import augment
from hazehawk_train.augment import chance
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.panels import panels_of, stacked
from hazehawk_train.task import Recipe

_BANK_SIDE = 640
_RENDERED_SHARE = 0.02
_SENSOR_NOISE = (0.5, 1.15)
_BINNING = (6.0, 22.0)  # sensor pixels to a thumbnail's, along a side
_EXTREME_NOISE = 8.0  # a cell's darkest or brightest sample is this much noisier than its mean
_GLINT_SHARE = 0.15
_ECHOES = 4  # weathers to a view, which costs more than the network does
_STREET_SHARE, _FARMLAND_SHARE, _DRIFT_SHARE = 0.06, 0.05, 0.25
_DUSK_EVERY = 3  # of the dehazer's views
_STREET_GAIN = 2.5  # at most: a sky holds nothing to restore
_NIGHT_LIFT = 0.6  # the power of `night_gain`
_CAST_WEIGHT = 1.5  # how much more an error of colour counts than PSNR has it


class Pairs(NamedTuple):
    inputs: Tensor  # panels
    targets: Tensor
    needed: Tensor  # (batch, 1, 1, 1): whether the stage should act


# From dice, clear panels, which views are of real night, and each panel's binning.
Lesson = Callable[[TorchDice, Tensor, Tensor, Tensor], Pairs]


def dehaze_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor, binning: Tensor) -> Pairs:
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
    wanted = torch.cat([thinned.apply(near[0]), far[0]])
    rows = slice(None, None, _DUSK_EVERY)
    dusk = augment.some_dusk(dice, wanted[rows], _SENSOR_NOISE)
    dimmed = augment.binned_dusk(dice, seen[:, rows], dusk, binning[:, rows])
    seen[:, rows] = torch.where(is_night[rows], seen[:, rows], dimmed)
    wanted[rows] *= dusk.gain
    return Pairs(seen, torch.where(needed, wanted, seen[0]), needed)


def illumination_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor, binning: Tensor) -> Pairs:
    """Undo dusk, lift the shadows of night, and leave daylight and haze as they are."""
    _, batch, _, height, width = clear.shape
    haze = augment.some_haze(dice, clear[0])
    scene = torch.where(chance(dice, 0.08, batch), haze.apply(clear), clear)
    dusk = augment.some_dusk(dice, clear[0], _SENSOR_NOISE)
    dark = chance(dice, 0.7, batch) & ~is_night
    # What the dehazer hands on is close to the clear scene, but never equal to it, and noisier.
    after_dehaze = chance(dice, 0.2, batch)
    dehazed = augment.roughly_undo(dice, haze.apply(clear), haze, None).lerp(clear, 0.5)
    seen = torch.where(after_dehaze, dehazed, scene)
    binning = binning * torch.where(after_dehaze, haze.transmission.sqrt(), 1.0)
    inputs = torch.where(dark, augment.binned_dusk(dice, seen, dusk, binning), seen)
    targets = torch.where(dark, torch.where(after_dehaze, clear[0], scene[0]), inputs[0])

    lamplit = chance(dice, 0.06, batch)
    night = torch.where(is_night, clear, clear * draw_lamps(dice, batch, height, width).gain)
    night = night.clamp(max=1)
    lifted = (night[0] * augment.night_gain(night[0], (8, 12)) ** _NIGHT_LIFT).clamp(0, 1)
    at_night = is_night | lamplit
    return Pairs(
        torch.where(at_night, night, inputs),
        torch.where(at_night, lifted, targets),
        dark | at_night,
    )


class ToneTask:
    def __init__(
        self, lesson: Lesson, train: Dataset, aside: Dataset, device: torch.device
    ) -> None:
        rendered = rendered_dataset(int(_RENDERED_SHARE * len(train.samples)), TRAINING_SEED)
        samples = train.samples + rendered.samples
        self.recipe = Recipe(128 if device.type == "cuda" else 48, samples_per_epoch=len(samples))
        self._lesson, self._dice = lesson, TorchDice(device)
        self._bank = Bank(samples, _BANK_SIDE, device)
        self._aside = Bank(aside.samples, _BANK_SIDE, device) if aside.samples else None

    def draw(self) -> Pairs:
        return self._pairs(self._bank)

    def losses(self, model: nn.Module, batch: Pairs) -> dict[str, Tensor]:
        gain, offset, gate_logit = model(stacked(batch.inputs))
        seen, wanted = (
            F.interpolate(images, scale_factor=0.5) for images in (batch.inputs[0], batch.targets)
        )
        miss = corrected(seen, gain, offset) - wanted
        coarse = F.avg_pool2d(miss, 4)
        cast = coarse - coarse.mean(dim=1, keepdim=True)
        error, tint = (part.square().mean(dim=(1, 2, 3), keepdim=True) for part in (miss, cast))
        # The logarithm of the error is what PSNR averages; it also weighs dark and bright alike.
        floor = torch.where(batch.needed, 2e-4, 2e-3)
        return {
            "image": ((error + _CAST_WEIGHT * tint) / floor).log1p().mean(),
            "gate": F.binary_cross_entropy_with_logits(gate_logit, batch.needed.float()),
        }

    @torch.no_grad()
    def finish(self, model: nn.Module) -> dict[str, float]:
        if self._aside is None:
            return {}
        batches = [self._pairs(self._aside) for _ in range(8)]
        inputs, targets, needed = (torch.cat(part, -4) for part in zip(*batches, strict=True))
        gain, offset, gate_logit = model(stacked(inputs))
        miss = corrected(inputs[0], gain, offset).clamp(0, 1) - targets
        error = miss.square().mean(dim=(1, 2, 3))
        return {
            "thumbnail_psnr_db": float(-10 * error[needed.flatten()].log10().mean()),
            "gate_accuracy": float(((gate_logit > 0) == needed).float().mean()),
        }

    def _pairs(self, bank: Bank) -> Pairs:
        dice, batch = self._dice, self.recipe.batch // _ECHOES
        width, height = SAMPLES_WH
        index = dice.choose(torch.ones_like(bank.is_night), batch)
        size = bank.sizes_wh[index]
        span = (
            size
            * (1 - 0.6 * dice.uniform(batch, 1) ** 3)
            * between(dice, (0.75, 1), batch, 2).view(-1, 2)
        )
        centre = span / 2 + dice.uniform(batch, 2) * (size - span)
        mirror = torch.where(dice.uniform(batch) < 0.5, -1.0, 1.0)
        axes = torch.stack([span[:, 0] / width * mirror, span[:, 1] / height], dim=1).diag_embed()
        clear = panels_of(bank.view(index, centre, axes, height, width)[0])
        clear = torch.cat([clear, clear.flip(4)] * (_ECHOES // 2), dim=1)
        is_night = bank.is_night[index].repeat(_ECHOES).view(-1, 1, 1, 1)
        batch, grey = len(is_night), clear.mean(dim=2, keepdim=True)
        clear = grey.lerp(clear, log_between(dice, (0.8, 1.25), batch) * ~chance(dice, 0.03, batch))
        clear = (clear * log_between(dice, (0.98, 1.05), batch, 3)).clamp(0, 1)
        binning = log_between(dice, _BINNING, batch)
        binning = torch.stack([binning, *[binning / _EXTREME_NOISE] * 2])
        pairs = self._lesson(dice, clear, is_night, binning)
        return pairs._replace(inputs=_with_glints(dice, augment.quantise(pairs.inputs)))


def _with_glints(dice: TorchDice, panels: Tensor) -> Tensor:
    """Lamps, dead pixels and a camera's captions are white or black whatever the weather."""
    mean, darkest, brightest = panels
    batch, _, height, width = mean.shape
    density = log_between(dice, (3e-4, 0.02), batch) * chance(dice, _GLINT_SHARE, batch)
    spots = dice.uniform(batch, 1, height, width) < density
    white = between(dice, (0.8, 1.3), batch).clamp(max=1) * spots
    black = spots & chance(dice, 0.4, batch)
    return torch.stack([mean, darkest * ~black, brightest.maximum(white)])


def corrected(images: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    gain, offset = (F.interpolate(m, images.shape[2:], mode="bilinear") for m in (gain, offset))
    return gain * images + offset
