"""Training GDEIM-SF."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from hazehawk_data.dataset import Dataset
from hazehawk_train.crops import Crops
from hazehawk_train.detect_task import CropTask
from hazehawk_train.flight import Detector
from hazehawk_train.gdeim.distil import distillation_loss
from hazehawk_train.gdeim.matching import Truth
from hazehawk_train.gdeim.network import Gdeim
from hazehawk_train.gdeim.objective import detection_losses
from hazehawk_train.mosaic import SCALE, Mixing, MosaicSampler
from hazehawk_train.task import Recipe, mixed_precision
from hazehawk_train.teacher import TEACHER, teacher_for

_TEACHER_WEIGHT = 12.0
_FRAME_PX = 640


class GdeimTask(CropTask):
    """The network runs in mixed precision up to the decoder, whose boxes need FP32."""

    teacher: Detector | None = None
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
            missed = distillation_loss(self.teacher, batch.images, stages, maps)
            losses["teacher"] = _TEACHER_WEIGHT * missed
        return losses


def small_crops(
    train: Dataset, aside: Dataset, device: torch.device, taught: bool = True
) -> GdeimTask:
    """The quick recipe for a model whose queries are `relative`."""
    if device.type == "cuda":
        task = GdeimTask(train, aside, device, 64, 320)
        task.queries = 150
    else:
        task = GdeimTask(train, aside, device, 8, 192, (540.0, 950.0), weather=False)
        task.queries, task.denoise = 64, False
    task.recipe = replace(task.recipe, rate=4e-3, replayable=False)
    if taught and (teacher := teacher_for(train, device)):
        task.teacher, task.recipe = teacher, replace(task.recipe, teacher=TEACHER)
    return task


def large_crops(train: Dataset, aside: Dataset, device: torch.device) -> GdeimTask:
    """The quick recipe for a model that must see every position that it will meet in use."""
    on_gpu = device.type == "cuda"
    task = GdeimTask(
        train, aside, device, 16 if on_gpu else 2, _FRAME_PX, weather=on_gpu, max_objects=300
    )
    task.recipe = replace(task.recipe, rate=1e-3, replayable=False)
    return task


def paper(train: Dataset, aside: Dataset, device: torch.device) -> GdeimTask:
    """The paper's figures, and DEIM's where it gives none: the clip, and when mixing happens."""
    batch, sides = 8, (_FRAME_PX * SCALE[0], _FRAME_PX * SCALE[1])
    task = GdeimTask(train, aside, device, batch, _FRAME_PX, sides)
    mixing = Mixing(mosaic=0.5, mixup=0.1, during=(4 / 132, 64 / 132), turn_deg=5)
    task.sampler = sampler = MosaicSampler(task.bank, task.dice, batch, _FRAME_PX, mixing)
    task.recipe = Recipe(
        batch,
        samples_per_epoch=len(train.samples),
        rate=2e-4,
        decay=0.05,
        optimiser="adamw",
        betas=(0.9, 0.98),
        clip=0.1,
        accumulate=2,
        rate_per_process=True,
        fall="cosine",
        warmup_epochs=3,
        epochs=160,
        blend=2e-4,
        replayable=False,
        advance=sampler.advance,
    )
    return task
