"""Training the `flight` dehazer and illumination. Each learns alone, so either can be swapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.tone import THUMBNAIL_WH
from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import between, draw_lamps, log_between
from hazehawk_data.render import TRAINING_SEED, rendered_dataset
from hazehawk_train import augment
from hazehawk_train.augment import chance
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.task import Recipe

_BANK_SIDE = 400
_RENDERED_SHARE = 0.02
_SENSOR_NOISE = (0.5, 1.15)
_BINNING = (3.0, 16.0)  # sensor pixels to a thumbnail's, along a side
_ECHOES = 2  # weathers to a view, which costs more than the network does
_STREET_SHARE, _FARMLAND_SHARE = 0.1, 0.05
_STREET_GAIN = 2.5  # at most: a sky holds nothing to restore
_NIGHT_LIFT = 0.6  # the power of `night_gain`
_CAST_WEIGHT = 1.5  # how much more an error of colour counts than PSNR has it


class Pairs(NamedTuple):
    inputs: Tensor
    targets: Tensor
    needed: Tensor  # (batch, 1, 1, 1): whether the stage should act


Lesson = Callable[[TorchDice, Tensor, Tensor, Tensor], Pairs]


def dehaze_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor, binning: Tensor) -> Pairs:
    """Remove haze, by day or at dusk, and leave the light as it is."""
    batch = len(clear)
    # The last rows get the wide ranges of haze, with their views straight down.
    streets, farms = round(_STREET_SHARE * batch), round(_FARMLAND_SHARE * batch)
    clear = torch.cat([clear[: batch - farms], augment.flatten(dice, clear[batch - farms :])])
    near, far = clear[:streets], clear[streets:]
    street = augment.street_haze(dice, near)
    thinned = replace(street, transmission=(street.transmission * _STREET_GAIN).clamp(max=1))
    needed = chance(dice, 0.72, batch) & ~is_night
    hazy = torch.cat([street.apply(near), augment.some_haze(dice, far).apply(far)])
    seen, wanted = torch.where(needed, hazy, clear), torch.cat([thinned.apply(near), far])
    dusk = augment.some_dusk(dice, clear, _SENSOR_NOISE)
    dark = chance(dice, 0.36, batch) & ~is_night
    inputs = torch.where(dark, augment.binned_dusk(dice, seen, dusk, binning), seen)
    targets = torch.where(dark, wanted * dusk.gain, wanted)
    return Pairs(inputs, torch.where(needed, targets, inputs), needed)


def illumination_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor, binning: Tensor) -> Pairs:
    """Undo dusk, lift the shadows of night, and leave daylight and haze as they are."""
    batch, _, height, width = clear.shape
    haze = augment.some_haze(dice, clear)
    hazy = haze.apply(clear)
    scene = torch.where(chance(dice, 0.12, batch), hazy, clear)
    dusk = augment.some_dusk(dice, clear, _SENSOR_NOISE)
    dark = chance(dice, 0.68, batch) & ~is_night
    inputs = torch.where(dark, augment.binned_dusk(dice, scene, dusk, binning), scene)
    # What the dehazer hands on is close to the clear scene, but never equal to it.
    dehazed = augment.roughly_undo(dice, hazy, haze, None).lerp(clear, 0.5)
    after_dehaze = chance(dice, 0.2, batch)
    inputs = torch.where(after_dehaze, dehazed * torch.where(dark, dusk.gain, 1.0), inputs)
    targets = torch.where(dark, torch.where(after_dehaze, clear, scene), inputs)

    lamplit = chance(dice, 0.06, batch)
    night = torch.where(is_night, clear, clear * draw_lamps(dice, batch, height, width).gain)
    night = night.clamp(max=1)
    lifted = (night * augment.night_gain(night, (8, 12)) ** _NIGHT_LIFT).clamp(0, 1)
    at_night = is_night | lamplit
    return Pairs(
        torch.where(at_night, night, inputs),
        torch.where(at_night, lifted, targets),
        dark | at_night,
    )


class ToneTask:
    bank_side = _BANK_SIDE

    def __init__(
        self, lesson: Lesson, train: Dataset, aside: Dataset, device: torch.device
    ) -> None:
        rendered = rendered_dataset(int(_RENDERED_SHARE * len(train.samples)), TRAINING_SEED)
        samples = train.samples + rendered.samples
        self.recipe = Recipe(128 if device.type == "cuda" else 32, samples_per_epoch=len(samples))
        self._lesson, self._dice = lesson, TorchDice(device)
        self._bank = Bank(samples, self.bank_side, device)
        self._aside = Bank(aside.samples, _BANK_SIDE, device) if aside.samples else None

    def draw(self) -> Pairs:
        return self._pairs(self._bank)

    def losses(self, model: nn.Module, batch: Pairs) -> dict[str, Tensor]:
        gain, offset, gate_logit = model(batch.inputs)
        miss = corrected(batch.inputs, gain, offset) - batch.targets
        coarse = F.avg_pool2d(miss, 8)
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
        inputs, targets, needed = (torch.cat(part) for part in zip(*batches, strict=True))
        gain, offset, gate_logit = model(inputs)
        error = (corrected(inputs, gain, offset).clamp(0, 1) - targets).square().mean(dim=(1, 2, 3))
        return {
            "thumbnail_psnr_db": float(-10 * error[needed.flatten()].log10().mean()),
            "gate_accuracy": float(((gate_logit > 0) == needed).float().mean()),
        }

    def _pairs(self, bank: Bank) -> Pairs:
        dice, batch = self._dice, self.recipe.batch // _ECHOES
        width, height = (2 * side for side in THUMBNAIL_WH)
        index = dice.choose(torch.ones_like(bank.is_night), batch)
        size = bank.sizes_wh[index]
        span = (
            size
            * (1 - 0.65 * dice.uniform(batch, 1) ** 2)
            * between(dice, (0.75, 1), batch, 2).view(-1, 2)
        )
        centre = span / 2 + dice.uniform(batch, 2) * (size - span)
        mirror = torch.where(dice.uniform(batch) < 0.5, -1.0, 1.0)
        axes = torch.stack([span[:, 0] / width * mirror, span[:, 1] / height], dim=1).diag_embed()
        clear, _ = bank.view(index, centre, axes, height, width)
        clear = F.avg_pool2d(clear, 2).contiguous()
        clear = torch.cat([clear, clear.flip(3)] * (_ECHOES // 2))
        batch, is_night = len(clear), bank.is_night[index].repeat(_ECHOES).view(-1, 1, 1, 1)
        grey = clear.mean(dim=1, keepdim=True)
        clear = grey.lerp(clear, log_between(dice, (0.8, 1.25), batch) * ~chance(dice, 0.03, batch))
        clear = (clear * log_between(dice, (0.98, 1.05), batch, 3)).clamp(0, 1)
        pairs = self._lesson(dice, clear, is_night, log_between(dice, _BINNING, batch))
        return pairs._replace(inputs=augment.quantise(pairs.inputs))


def corrected(images: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    gain, offset = (F.interpolate(m, images.shape[2:], mode="bilinear") for m in (gain, offset))
    return gain * images + offset
