"""Training GDEIM-SF."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from hazehawk_data import visdrone
from hazehawk_data.dataset import Dataset
from hazehawk_train.crops import Crops
from hazehawk_train.detect_task import CropTask
from hazehawk_train.gdeim.distil import TEACHER, Teacher
from hazehawk_train.gdeim.matching import Truth
from hazehawk_train.gdeim.network import Gdeim
from hazehawk_train.gdeim.objective import detection_losses
from hazehawk_train.task import mixed_precision

_TEACHER_WEIGHT = 12.0


class GdeimTask(CropTask):
    """The network runs in mixed precision up to the decoder, whose boxes need FP32."""

    teacher: Teacher | None = None
    queries: int | None = None  # if not the model's own number
    denoise = True

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        assert isinstance(model, Gdeim)
        with mixed_precision(self.device):
            stages = model.backbone(batch.images)
            maps = [level.float() for level in model.neck(stages)]
        queries, denoising = self.queries or model.config.queries, model.config.denoising
        losses = detection_losses(model, maps, Truth.of(batch), queries, denoising * self.denoise)
        if self.teacher:
            losses["teacher"] = _TEACHER_WEIGHT * self.teacher.loss(batch.images, stages, maps)
        return losses


def quick(train: Dataset, aside: Dataset, device: torch.device, taught: bool = True) -> GdeimTask:
    """Small crops and few queries, for a model whose queries are `relative`."""
    if device.type == "cuda":
        task = GdeimTask(train, aside, device, 64, 320)
        task.queries = 150
    else:
        task = GdeimTask(train, aside, device, 8, 192, (540.0, 950.0), weather=False)
        task.queries, task.denoise = 64, False
    task.recipe = replace(task.recipe, rate=4e-3, replayable=False)
    # The teacher's terms would pass to weights that otherwise owe nothing to VisDrone.
    if taught and train.classes == visdrone.CLASSES:
        task.teacher, task.recipe = Teacher(device), replace(task.recipe, teacher=TEACHER)
    return task
