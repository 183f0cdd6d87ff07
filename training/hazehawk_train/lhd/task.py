"""Training HazeGen, and DiffDehaze with HazeGen's help."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.errors import InputError
from hazehawk.picture import Floats, Size
from hazehawk.restoring.diffusion import ALPHA_BAR, SIGNAL, TIMESTEPS, sample
from hazehawk.sources import images_by_stem
from hazehawk_data.dataset import Dataset, Sample
from hazehawk_train import augment
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.lhd.network import Denoiser, DiffDehazeConfig, HazeGenConfig
from hazehawk_train.scenes import Guide, by_day, draw_views, psnr_db
from hazehawk_train.task import Preset, Recipe

log = logging.getLogger("hazehawk.train")

_PAIRED = 0.3  # of HazeGen's batches; the rest are photographs, with no condition
_CONDITIONAL = 0.85  # of its prediction when it samples
_GENERATING_STEPS = 8
_GENERATED = 1 / 8  # of DiffDehaze's batches
_AT_DUSK = 1 / 8
_OVERSIZE = 2  # the guide reads a frame at the detector's size, where it is sharper
_DRAFTING = 0.5, 780  # this share of its timesteps are at least this, where AccSamp's draft is made


def denoised(
    model: nn.Module, target: Tensor, timesteps: Tensor, condition: Tensor, estimate: Tensor
) -> Tensor:
    """The model's prediction of `target` from its noised state."""
    kept = target.new_tensor(ALPHA_BAR)[timesteps].view(-1, 1, 1, 1)
    # Drawn in the order of memory, channels last, noise comes several times faster.
    noise = torch.randn(target.permute(0, 2, 3, 1).shape, device=target.device).permute(0, 3, 1, 2)
    state = torch.addcmul((target - 0.5) * (SIGNAL * kept.sqrt()), noise, (1 - kept).sqrt())
    image: Tensor = model(state, (1 / kept - 1).sqrt(), condition, estimate)
    return image


def image_loss(image: Tensor, target: Tensor) -> dict[str, Tensor]:
    """The image's error, not the noise's: that would give the noisiest steps almost no weight."""
    error = F.mse_loss(image, target, reduction="none").mean(dim=(1, 2, 3))
    return {"image": (error + 1e-6).sqrt().mean()}


@torch.no_grad()
def generate_haze(hazegen: nn.Module, clear: Tensor, seed: int) -> Tensor:
    """Hazy twins of a batch of images, which are sampled at HazeGen's own size."""
    assert isinstance(hazegen, Denoiser)
    small = F.adaptive_avg_pool2d(clear, hazegen.config.input_wh[::-1])
    conditions = torch.cat([small, torch.zeros_like(small)])

    def predict(state: Floats, ratio: float) -> Floats:
        states = small.new_tensor(state).repeat(2, 1, 1, 1)
        ratios = small.new_full((len(states), 1, 1, 1), ratio)
        paired, free = hazegen(states, ratios, conditions, conditions).chunk(2)
        return np.asarray(free.lerp(paired, _CONDITIONAL).cpu())

    hazy = small.new_tensor(sample(predict, tuple(small.shape), _GENERATING_STEPS, seed))
    # Back at full size, as a guided filter: the local slope and intercept from clear to hazy.
    mean, mean_hazy, square, product = (
        F.avg_pool2d(values, 7, 1, 3, count_include_pad=False)
        for values in (small, hazy, small * small, small * hazy)
    )
    slope = ((product - mean * mean_hazy + 1e-4 * 0.3) / (square - mean * mean + 1e-4)).clamp(0, 1)
    slope, intercept = (
        F.interpolate(values, clear.shape[2:], mode="bilinear")
        for values in (slope, hazy - slope * small)
    )
    return (slope * clear + intercept).clamp(0, 1)


class _Task:
    def __init__(self, train: Dataset, aside: Dataset, device: torch.device, side: int) -> None:
        batch = 32 if device.type == "cuda" else 8
        self.recipe = Recipe(batch, len(train.samples), rate=4e-3, clip=1.0, replayable=False)
        self._dice, self._bank = TorchDice(device), Bank(train.samples, side, device)
        self._aside = Bank(aside.samples, side, device) if aside.samples else None

    def draw(self) -> Tensor:
        """Only the images' indices: the size of a view is in the model's config."""
        return by_day(self._bank, self._dice, self.recipe.batch)

    def _timesteps(self, least: Tensor | int = 0) -> Tensor:
        shares = self._dice.uniform(self.recipe.batch)
        return (least + shares * (TIMESTEPS - least)).long().clamp(max=TIMESTEPS - 1)


class HazeGenTask(_Task):
    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        super().__init__(train, aside, device, 224)
        self._photos: dict[str, Bank | None] = {}

    def losses(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        config, dice = model.config, self._dice
        assert isinstance(config, HazeGenConfig)
        clear = draw_views(self._bank, dice, batch, config.input_wh)
        hazy = augment.some_haze(dice, clear).apply(clear)
        if photos := self._photographs(config.photos):
            rows = torch.nonzero(dice.uniform(len(batch)) >= _PAIRED).flatten()
            index = dice.choose(torch.ones_like(photos.is_night), len(rows))
            hazy[rows], clear[rows] = draw_views(photos, dice, index, config.input_wh), 0
        else:
            clear = clear * augment.chance(dice, 1 - _PAIRED, len(batch))
        return image_loss(denoised(model, hazy, self._timesteps(), clear, clear), hazy)

    def finish(self, model: nn.Module) -> dict[str, float]:
        if self._aside is None:
            return {}
        assert isinstance(model, Denoiser)
        index = by_day(self._aside, self._dice, 16)
        clear = draw_views(self._aside, self._dice, index, model.config.input_wh)
        left = generate_haze(model, clear, 0).diff().std((1, 2, 3)) / clear.diff().std((1, 2, 3))
        return {"contrast_left": float(left.mean()), "contrast_left_deviation": float(left.std())}

    def _photographs(self, folder: str) -> Bank | None:
        if folder not in self._photos:
            self._photos[folder] = _load_photographs(folder, self._dice.device)
        return self._photos[folder]


class DiffDehazeTask(_Task):
    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        super().__init__(train, aside, device, 640)
        self._guide = Guide("flight-dehaze", device)
        self._generated: Iterator[tuple[Tensor, Tensor]] | None = None

    def losses(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        config = model.config
        assert isinstance(config, DiffDehazeConfig)
        with torch.no_grad():
            generated = int(len(batch) * _GENERATED) * (config.hazegen != "off")
            pairs = [self._synthetic(self._bank, batch[generated:], config.input_wh, _AT_DUSK)]
            if generated:
                self._generated = self._generated or self._generate(config, generated)
                pairs.append(next(self._generated))
            hazy, clear = (torch.cat(part) for part in zip(*pairs, strict=True))
        share, least = _DRAFTING
        timesteps = self._timesteps(least * (self._dice.uniform(len(batch)) < share))
        image, _, clear = self._predicted(model, hazy, clear, timesteps)
        return image_loss(image, clear)

    @torch.no_grad()
    def finish(self, model: nn.Module) -> dict[str, float]:
        if self._aside is None:
            return {}
        assert isinstance(model, Denoiser)
        scores = []
        for _ in range(8):
            index = by_day(self._aside, self._dice, self.recipe.batch)
            hazy, clear = self._synthetic(self._aside, index, model.config.input_wh, 0)
            *images, clear = self._predicted(model, hazy, clear, self._timesteps(TIMESTEPS - 1))
            scores.append([psnr_db(image, clear) for image in images])
        names = "first_step_psnr_db", "estimate_psnr_db"
        return dict(zip(names, np.mean(scores, axis=0).tolist(), strict=True))

    def _predicted(
        self, model: nn.Module, hazy: Tensor, clear: Tensor, timesteps: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From oversized frames: the prediction, estimate and truth, at the model's size."""
        assert isinstance(model.config, DiffDehazeConfig)
        frames = hazy
        hazy, clear = (
            F.interpolate(images, model.config.input_wh[::-1], mode="bilinear").contiguous(
                memory_format=torch.channels_last
            )
            for images in (hazy, clear)
        )
        hazy = augment.quantise(hazy)
        estimate = self._guide(hazy, frames) if model.config.guided else hazy
        estimate = estimate.contiguous(memory_format=torch.channels_last)
        return denoised(model, clear, timesteps, hazy, estimate), estimate, clear

    def _synthetic(
        self, bank: Bank, index: Tensor, size_wh: Size, at_dusk: float
    ) -> tuple[Tensor, Tensor]:
        """At dusk the haze is to go and the light to stay."""
        dice = self._dice
        clear = draw_views(bank, dice, index, _oversized(size_wh))
        hazy = augment.some_haze(dice, clear).apply(clear)
        if count := round(len(index) * at_dusk):
            rows = torch.randperm(len(index), device=dice.device)[:count]
            dusk = augment.some_dusk(dice, clear[rows], (0.0, 0.4))
            hazy[rows], clear[rows] = dusk.apply(hazy[rows], dice), clear[rows] * dusk.gain
        return hazy, clear

    def _generate(self, config: DiffDehazeConfig, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        from hazehawk_train.checkpoint import load_checkpoint  # which imports every task

        checkpoint = load_checkpoint(config.hazegen)
        if checkpoint.name != "hazegen":
            raise InputError(f"{config.hazegen} is a checkpoint of {checkpoint.name}, not hazegen")
        hazegen = checkpoint.model.to(self._dice.device)
        while True:
            clear = draw_views(self._bank, self._dice, self.draw(), _oversized(config.input_wh))
            hazy = generate_haze(hazegen, clear, int(torch.randint(1 << 31, ())))
            for pair in ((hazy, clear), (hazy.flip(3), clear.flip(3))):
                yield from zip(*(torch.split(images, count) for images in pair), strict=True)


def _oversized(size_wh: Size) -> Size:
    return _OVERSIZE * size_wh[0], _OVERSIZE * size_wh[1]


def _load_photographs(folder: str, device: torch.device) -> Bank | None:
    if not folder:
        log.warning("Without --set photos=FOLDER, HazeGen learns synthetic haze only.")
        return None
    if not Path(folder).is_dir():
        raise InputError(f"--set photos={folder}: that is not a folder of hazy photographs")
    no_boxes = np.zeros((0, 4), np.float32), np.zeros(0, np.intp)
    files = images_by_stem(Path(folder))
    return Bank([Sample(name, file, *no_boxes) for name, file in files.items()], 224, device)


PRESETS = {
    "hazegen": Preset("dehaze", Denoiser, HazeGenConfig((16, 24, 32, 48), (160, 96)), HazeGenTask),
    "lhd": Preset("dehaze", Denoiser, DiffDehazeConfig(), DiffDehazeTask),
}
