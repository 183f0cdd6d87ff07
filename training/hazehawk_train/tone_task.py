"""Training the `flight` dehazer and illumination. Each learns alone, so either can be swapped."""

from __future__ import annotations

from collections.abc import Callable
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
_SENSOR_NOISE = (0.0, 1.0)


class Pairs(NamedTuple):
    inputs: Tensor
    targets: Tensor
    needed: Tensor  # (batch, 1, 1, 1): whether the stage should act


Lesson = Callable[[TorchDice, Tensor, Tensor], Pairs]


def dehaze_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor) -> Pairs:
    """Remove haze, by day or at dusk, and leave the light as it is."""
    batch = len(clear)
    needed = chance(dice, 0.68, batch) & ~is_night
    seen = torch.where(needed, augment.some_haze(dice, clear).apply(clear), clear)
    dusk = augment.some_dusk(dice, clear, _SENSOR_NOISE)
    dark = chance(dice, 0.42, batch) & ~is_night
    inputs = torch.where(dark, dusk.apply(seen, dice), seen)
    targets = torch.where(dark, clear * dusk.gain, clear)
    return Pairs(inputs, torch.where(needed, targets, inputs), needed)


def illumination_lesson(dice: TorchDice, clear: Tensor, is_night: Tensor) -> Pairs:
    """Undo dusk, lift the shadows of night, and leave daylight and haze as they are."""
    batch, _, height, width = clear.shape
    haze = augment.some_haze(dice, clear)
    hazy = haze.apply(clear)
    scene = torch.where(chance(dice, 0.12, batch), hazy, clear)
    dusk = augment.some_dusk(dice, clear, _SENSOR_NOISE)
    dark = chance(dice, 0.6, batch) & ~is_night
    inputs = torch.where(dark, dusk.apply(scene, dice), scene)
    # What the dehazer hands on is close to the clear scene, but never equal to it.
    dehazed = augment.roughly_undo(dice, hazy, haze, None).lerp(clear, 0.5)
    after_dehaze = chance(dice, 0.2, batch)
    inputs = torch.where(after_dehaze, dehazed * torch.where(dark, dusk.gain, 1.0), inputs)
    targets = torch.where(dark, torch.where(after_dehaze, clear, scene), inputs)

    lamplit = chance(dice, 0.06, batch)
    night = torch.where(is_night, clear, draw_lamps(dice, batch, height, width).apply(clear, dice))
    lifted = (night * augment.night_gain(night, (8, 12))).clamp(0, 1)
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
        on_gpu = device.type == "cuda"
        self.recipe = Recipe(128 if on_gpu else 32, samples_per_epoch=len(samples))
        # Noise is clipped at black before a thumbnail averages it, so views are degraded larger.
        self._oversampling = 3 if on_gpu else 2
        self._lesson, self._dice = lesson, TorchDice(device)
        self._bank = Bank(samples, _BANK_SIDE, device)
        self._aside = Bank(aside.samples, _BANK_SIDE, device) if aside.samples else None

    def draw(self) -> Pairs:
        return self._pairs(self._bank)

    def losses(self, model: nn.Module, batch: Pairs) -> dict[str, Tensor]:
        restored, gate_logit = _restore(model, batch.inputs)
        # The logarithm of the error is what PSNR averages; it also weighs dark and bright alike.
        error = (restored - batch.targets).square().mean(dim=(1, 2, 3), keepdim=True)
        floor = torch.where(batch.needed, 2e-4, 2e-3)
        return {
            "image": (error / floor).log1p().mean(),
            "gate": F.binary_cross_entropy_with_logits(gate_logit, batch.needed.float()),
        }

    @torch.no_grad()
    def finish(self, model: nn.Module) -> dict[str, float]:
        if self._aside is None:
            return {}
        batches = [self._pairs(self._aside) for _ in range(8)]
        inputs, targets, needed = (torch.cat(part) for part in zip(*batches, strict=True))
        restored, gate_logit = _restore(model, inputs)
        error = (restored.clamp(0, 1) - targets).square().mean(dim=(1, 2, 3))
        return {
            "thumbnail_psnr_db": float(-10 * error[needed.flatten()].log10().mean()),
            "gate_accuracy": float(((gate_logit > 0) == needed).float().mean()),
        }

    def _pairs(self, bank: Bank) -> Pairs:
        dice, batch = self._dice, self.recipe.batch
        width, height = (side * self._oversampling for side in THUMBNAIL_WH)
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
        grey = clear.mean(dim=1, keepdim=True)
        clear = grey.lerp(clear, log_between(dice, (0.75, 1.3), batch) * ~chance(dice, 0.03, batch))
        clear = (clear * log_between(dice, (0.97, 1.1), batch, 3)).clamp(0, 1)
        inputs, targets, needed = self._lesson(dice, clear, bank.is_night[index].view(-1, 1, 1, 1))
        inputs, targets = (F.avg_pool2d(part, self._oversampling) for part in (inputs, targets))
        return Pairs(augment.quantise(inputs), targets, needed)


def _restore(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    gain, offset, gate_logit = model(inputs)
    gain, offset = (F.interpolate(m, inputs.shape[2:], mode="bilinear") for m in (gain, offset))
    return gain * inputs + offset, gate_logit
