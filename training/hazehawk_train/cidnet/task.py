"""Training HVI-CIDNet on synthetic dusk."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import Haze, between
from hazehawk_train import augment
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.cidnet.loss import joint_losses, ssim
from hazehawk_train.cidnet.network import Cidnet, CidnetConfig
from hazehawk_train.scenes import Guide, by_day, draw_views, psnr_db
from hazehawk_train.task import Preset, Recipe

_BANK_SIDE, _STEP = 704, (1.0, 1.5)
_SENSOR_NOISE = (0.7, 1.0)
_SCALED_DOWN, _BINNING = 0.65, (1.3, 3.2)  # as for the detector; the rest are at full size
_CROP = 64  # on a CPU, two of these from each view


class Views(NamedTuple):
    dark: Tensor
    clear: Tensor
    is_night: Tensor  # (batch, 1, 1, 1): real night, which has no bright twin


class CidnetTask:
    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        self.recipe = Recipe(8, len(train.samples), clip=1.0, replayable=False)
        self._crops = device.type == "cpu"
        self._view_wh = (192, 128) if self._crops else (256, 256)
        if self._crops:
            self.recipe = replace(self.recipe, batch=4)
        self._dice, self._guide = TorchDice(device), Guide("flight-illumination", device)
        self._bank = Bank(train.samples, _BANK_SIDE, device)
        self._aside = Bank(aside.samples, _BANK_SIDE, device) if aside.samples else None

    def draw(self) -> Views:
        return self._views(self._bank)

    def losses(self, model: nn.Module, batch: Views) -> dict[str, Tensor]:
        assert isinstance(model, Cidnet)
        inputs = self._inputs(model, batch)
        targets = torch.where(batch.is_night, self._guide(batch.clear), batch.clear).clamp(0, 1)
        if model.config.guided:
            if self._crops:
                inputs, targets = self._cropped(torch.cat([inputs, targets], dim=1)).chunk(2, 1)
            # Exposure is the guide's to judge: a part of a frame says nothing of its error.
            level, true = (x.mean(dim=(1, 2, 3), keepdim=True) + 1e-3 for x in (inputs, targets))
            targets = (targets * (level / true)).clamp(0, 1)
        return joint_losses(model(inputs), targets, model.k)

    @torch.no_grad()
    def finish(self, model: nn.Module) -> dict[str, float]:
        assert isinstance(model, Cidnet)
        if self._aside is None:
            return {}
        batches = [self._views(self._aside, night_weight=0) for _ in range(8)]
        restored = torch.cat([model(self._inputs(model, batch)) for batch in batches])
        clear = torch.cat([batch.clear for batch in batches])
        return {"view_psnr_db": psnr_db(restored, clear), "view_ssim": float(ssim(restored, clear))}

    def _views(self, bank: Bank, night_weight: float = 0.4) -> Views:
        dice, batch = self._dice, self.recipe.batch
        index = by_day(bank, dice, batch, night_weight)
        clear = draw_views(bank, dice, index, self._view_wh, _STEP)
        dusk = augment.some_dusk(dice, clear, _SENSOR_NOISE)
        # A dehazer that ran first has amplified the noise of a frame that was hazy too.
        haze = augment.some_haze(dice, clear)
        haze = Haze(haze.transmission ** (0.7 * augment.chance(dice, 0.15, batch)), haze.airlight)
        veil = haze.airlight * (1 - haze.transmission) * dusk.gain
        hazy = haze.apply(clear)
        binned = augment.binned_dusk(dice, hazy, dusk, between(dice, _BINNING, batch))
        dark = torch.where(
            augment.chance(dice, _SCALED_DOWN, batch), binned, dusk.apply(hazy, dice)
        )
        dark = (augment.quantise(dark) - veil) / haze.transmission
        is_night = bank.is_night[index].view(-1, 1, 1, 1)
        return Views(torch.where(is_night, clear, dark.clamp(0, 1)), clear, is_night)

    def _inputs(self, model: Cidnet, batch: Views) -> Tensor:
        seen = self._guide(batch.dark).clamp(0, 1) if model.config.guided else batch.dark
        return augment.quantise(seen)

    def _cropped(self, views: Tensor) -> Tensor:
        cells = views.unfold(2, _CROP, _CROP).unfold(3, _CROP, _CROP).flatten(2, 3)
        return cells[:, :, torch.randperm(cells.shape[2])[:2]].transpose(1, 2).flatten(0, 1)


class PaperTask(CidnetTask):
    """The reference's optimiser, schedule, batch and crops."""

    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        super().__init__(train, aside, device)
        self._crops, self._view_wh = False, (256, 256)
        self.recipe = Recipe(
            8, len(train.samples), rate=1e-4, decay=0.0, optimiser="adamw", betas=(0.9, 0.999),
            fall="cosine", warmup_epochs=3, epochs=1000, replayable=False,
        )  # fmt: skip


_NARROW = CidnetConfig((16, 16, 24, 32), (1, 2, 2), expansion=1.0, guided=True)
PRESETS = {
    name: Preset("illumination", Cidnet, config, CidnetTask, {"paper": PaperTask})
    for name, config in (("cidnet", _NARROW), ("cidnet-full", CidnetConfig()))
}
