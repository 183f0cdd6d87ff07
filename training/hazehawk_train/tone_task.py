"""Training a `flight` enhancer on one of the lessons."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.tone import SAMPLES_WH
from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import Dusk, between, log_between
from hazehawk_data.render import TRAINING_SEED, rendered_dataset
from hazehawk_train import panels
from hazehawk_train.augment import chance
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.task import Recipe
from hazehawk_train.tone_lessons import Lesson, Pairs
from hazehawk_train.tone_nets import ToneNet

BANK_SIDE = 640
BINNING = (0.9, 3.5)  # sensor pixels to the detector's, along a side
_RENDERED_SHARE = 0.02
_POOL_PER_IMAGE, _MAX_POOL = 3, 4096
_FRESH = 2  # views per step: one costs as much as the network's step on three digests
_CAST_WEIGHT = 1.0  # how much more an error of colour counts than PSNR has it
_SPAN_WEIGHT = 0.04  # a cell's variance, as a share of its span squared


class ToneTask:
    """Weather is put on digests of clear views, from a pool that is renewed as it is used."""

    def __init__(
        self, lesson: Lesson, train: Dataset, aside: Dataset, device: torch.device
    ) -> None:
        rendered = rendered_dataset(int(_RENDERED_SHARE * len(train.samples)), TRAINING_SEED)
        samples = train.samples + rendered.samples
        self.recipe = Recipe(256 if device.type == "cuda" else 96, len(samples), rate=8e-3)
        self._lesson, self._dice = lesson, TorchDice(device)
        self._bank = Bank(samples, BANK_SIDE, device)
        self._aside = Bank(aside.samples, BANK_SIDE, device) if aside.samples else None
        self._pool_size = min(_POOL_PER_IMAGE * len(samples), _MAX_POOL)
        self._pool: tuple[Tensor, Tensor] | None = None

    def draw(self) -> Any:
        """Only rows of the pool: what a digest holds is the model's own."""
        return torch.randint(self._pool_size, [self.recipe.batch], device=self._dice.device)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        assert isinstance(model, ToneNet)
        with torch.no_grad():
            pairs = self._pairs(*self._pooled(model, batch))
            seen = panels.with_glints(self._dice, pairs.inputs)
        gain, offset, gate_logit = model.estimate(list(seen))
        error, tint = _errors(pairs, gain, offset)
        # The logarithm of the error is what PSNR averages. A dark frame's will be amplified.
        level = pairs.targets[0].mean(dim=(1, 2, 3), keepdim=True)
        floor = torch.where(pairs.needed, 2e-4 * (level / 0.4).clamp(0.3, 1) ** 2, 2e-3)
        return {
            "image": ((error + _CAST_WEIGHT * tint) / floor).log1p().mean(),
            "gate": F.binary_cross_entropy_with_logits(gate_logit, pairs.needed.float()),
        }

    @torch.no_grad()
    def finish(self, model: nn.Module) -> dict[str, float]:
        assert isinstance(model, ToneNet)
        if self._aside is None:
            return {}
        pairs = self._pairs(*self._digests(model, self._aside, 256))
        gain, offset, gate_logit = model.estimate(list(pairs.inputs))
        error = _errors(pairs, gain, offset)[0]
        return {
            "thumbnail_psnr_db": float(-10 * error[pairs.needed].log10().mean()),
            "gate_accuracy": float(((gate_logit > 0) == pairs.needed).float().mean()),
        }

    def _pooled(self, model: ToneNet, rows: Tensor) -> tuple[Tensor, Tensor]:
        self._pool = self._pool or self._digests(model, self._bank, self._pool_size)
        digests, is_night = self._pool
        digests[:, rows[:_FRESH]], is_night[rows[:_FRESH]] = self._digests(
            model, self._bank, _FRESH
        )
        return digests[:, rows], is_night[rows]

    def _digests(self, model: ToneNet, bank: Bank, count: int) -> tuple[Tensor, Tensor]:
        """Of random views, and which of them are of real night."""
        dice = self._dice
        index = dice.choose(torch.ones_like(bank.is_night), count)
        size = bank.sizes_wh[index]
        span = size * (1 - 0.6 * dice.uniform(count, 1) ** 3) * (1 - 0.25 * dice.uniform(count, 2))
        parts = (
            panels.thumbnail_panels(bank.anywhere(dice, index[at], span[at], SAMPLES_WH))
            for at in (slice(start, start + 16) for start in range(0, count, 16))
        )
        digests = torch.cat([torch.stack(model.digest(part)) for part in parts], dim=1)
        return digests, bank.is_night[index]

    def _pairs(self, digests: Tensor, is_night: Tensor) -> Pairs:
        dice, batch = self._dice, len(is_night)
        clear = panels.refocused(dice, digests)
        saturation = log_between(dice, (0.8, 1.25), batch) * ~chance(dice, 0.03, batch)
        clear = clear.mean(dim=2, keepdim=True).lerp(clear, saturation)
        # The gamma keeps black and white, so that a scene's brightness cannot be learnt by heart.
        clear = (clear.clamp(1e-4, 1).log() * between(dice, (0.88, 1.12), batch)).exp()
        clear = (clear * log_between(dice, (0.985, 1.03), batch, 3)).clamp(0, 1)

        def dim(images: Tensor, dusk: Dusk) -> Tensor:
            return panels.at_dusk(dice, images, dusk, log_between(dice, BINNING, batch))

        return self._lesson(dice, clear, is_night.view(-1, 1, 1, 1), dim)


def corrected(images: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return torch.addcmul(_spread(offset, images), _spread(gain, images), images)


def _errors(pairs: Pairs, gain: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Per view, the mean square error, and that of its colour alone."""
    gain, offset = (_spread(maps, pairs.inputs) for maps in (gain, offset))
    miss = gain * pairs.inputs[0] + offset - pairs.targets[0]
    error = miss.square()
    if len(pairs.inputs) > 1:
        seen, wanted = (digest[4] - digest[3] for digest in (pairs.inputs, pairs.targets))
        error = error + _SPAN_WEIGHT * (gain * seen - wanted).square()
    cast = miss - miss.mean(dim=1, keepdim=True)
    return error.mean((1, 2, 3), keepdim=True), cast.square().mean((1, 2, 3), keepdim=True)


def _spread(maps: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(maps.contiguous(), like.shape[-2:], mode="bilinear")
