"""The ablation's baseline: a detector that learns to see through haze and dusk with no enhancer."""

from __future__ import annotations

import torch
from torch import Tensor

from hazehawk_data.degrade import between
from hazehawk_train import augment
from hazehawk_train.crops import CropSampler
from hazehawk_train.detect_task import DetectTask


class RawSampler(CropSampler):
    """By day, a quarter each of clear, hazy, dark, and hazy and dark crops. None is corrected."""

    def _weather(self, images: Tensor, is_night: Tensor) -> Tensor:
        dice, batch, by_day = self._dice, len(images), ~is_night.view(-1, 1, 1, 1)
        hazy, dark = (augment.chance(dice, 0.5, batch) & by_day for _ in range(2))
        images = torch.where(hazy, augment.some_haze(dice, images).apply(images), images)
        dusk = augment.some_dusk(dice, images, noise=(0.5, 1.15))
        dimmed = augment.binned_dusk(dice, images, dusk, between(dice, (1.3, 3.5), batch))
        return augment.quantise(torch.where(dark, dimmed, images))


class RawTask(DetectTask):
    SAMPLER = RawSampler
    FRAME_SIDE_PX = (500.0, 800.0)  # around the default size, at which it is compared
