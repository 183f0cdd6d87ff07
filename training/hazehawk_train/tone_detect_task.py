"""Fine-tuning a `flight` enhancer through the loss of the frozen `flight` detector."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hazehawk.errors import InputError
from hazehawk_data.dataset import Dataset, class_key
from hazehawk_data.degrade import Dusk, between
from hazehawk_train import augment
from hazehawk_train.crops import Crops, CropSampler
from hazehawk_train.grid_loss import grid_loss
from hazehawk_train.panels import thumbnail_panels
from hazehawk_train.teacher import TEACHER
from hazehawk_train.tone_lessons import Lesson
from hazehawk_train.tone_task import BANK_SIDE, BINNING, ToneTask, corrected

_CROP_SIDE = 256
_WEIGHT = 0.2


class ToneDetectTask(ToneTask):
    """The usual lesson, and a few crops at the detector's scale that it must then read well.

    The usual losses stay, or the stage would learn to paint for the detector alone.
    """

    def __init__(
        self, lesson: Lesson, train: Dataset, aside: Dataset, device: torch.device
    ) -> None:
        from hazehawk_train.checkpoint import load_checkpoint  # which imports every task

        detector: Any = load_checkpoint(TEACHER).model
        known = detector.config.classes
        if [*map(class_key, train.classes)] != [*map(class_key, known)]:
            raise InputError(f"this recipe needs data of the classes {', '.join(known)}, in order")
        super().__init__(lesson, train, aside, device)
        self.recipe = replace(self.recipe, rate=3e-4, teacher=TEACHER, replayable=False)
        self._detector = detector.to(device).requires_grad_(False)
        crops = 32 if device.type == "cuda" else 2
        sampler = CropSampler(self._bank, self._dice, crops, _CROP_SIDE, weather=False)
        self._sampler = sampler.plain(BANK_SIDE)

    def draw(self) -> Any:
        crops, dice = self._sampler(), self._dice

        def dim(images: Tensor, dusk: Dusk) -> Tensor:
            return augment.binned_dusk(dice, images, dusk, between(dice, BINNING, images.shape[1]))

        seen = self._lesson(dice, crops.images[None], augment.is_night(crops.images), dim)
        return super().draw(), crops._replace(images=augment.quantise(seen.inputs[0])), seen.needed

    def losses(self, model: nn.Module, batch: tuple[Tensor, Crops, Tensor]) -> dict[str, Tensor]:
        rows, crops, needed = batch
        thumbnails = thumbnail_panels(crops.images)
        model.eval()  # a few crops would spoil the statistics that batch normalisation has learnt
        restored = corrected(crops.images, *model(thumbnails)[:2]).clamp(0, 1)
        grid = self._detector(torch.where(needed, restored, crops.images))
        detect = torch.stack(list(grid_loss(grid, crops).values())).sum()
        return super().losses(model, rows) | {"detect": _WEIGHT * detect}
