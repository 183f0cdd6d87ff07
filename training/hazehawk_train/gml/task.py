"""Training YOLO-GML: quickly, or by its paper's recipe."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from hazehawk_data.dataset import IGNORED, Dataset
from hazehawk_train.crops import FRAME_SIDE_PX, Crops
from hazehawk_train.detect_task import CropTask
from hazehawk_train.gml.heads import Cells
from hazehawk_train.gml.loss import gml_loss
from hazehawk_train.gml.network import YoloGml
from hazehawk_train.gml.quickstart import imitation_loss, lend_layers, start_shallow
from hazehawk_train.mosaic import SCALE, Mixing, MosaicSampler
from hazehawk_train.task import Recipe, mixed_precision
from hazehawk_train.teacher import TEACHER, teacher_for

_CPU_FRAME_SIDE_PX = (560.0, 900.0)
_SETTLING_BATCHES = 50
_CLASS_BOOST = 2.0  # over the paper's weight
_TEACHER_WEIGHT = 8.0
_PAPER_SIDE_PX, _PAPER_BATCH, _PAPER_EPOCHS = 640, 16, 200


class QuickTask(CropTask):
    """The network sees crops laid side by side into whole frames, and the loss sees them singly.

    MEFE pools over the whole input, and attention spans it. Trained on lone crops, both would
    meet a different scale in use.
    """

    def __init__(
        self, train: Dataset, aside: Dataset, device: torch.device, taught: bool = True
    ) -> None:
        on_gpu = device.type == "cuda"
        frames, self._grid, side = (12, (2, 3), 256) if on_gpu else (1, (3, 5), 128)
        batch = frames * self._grid[0] * self._grid[1]
        scales = FRAME_SIDE_PX if on_gpu else _CPU_FRAME_SIDE_PX
        super().__init__(train, aside, device, batch, side, scales, on_gpu, max_objects=side // 2)
        blend = 1e-3 if on_gpu else 5e-3
        self.recipe = replace(self.recipe, rate=5e-3, blend=blend, replayable=False)
        self._teacher, self._started = teacher_for(train, device) if taught else None, False
        if self._teacher:
            self.recipe = replace(self.recipe, teacher=TEACHER)

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        assert isinstance(model, YoloGml)
        if not self._started:
            self._start(model)
        images = join(batch.images, *self._grid)
        with mixed_precision(self.device):
            backbone, neck = model.features(images)
            maps = model.head(neck)
        singly = [(part(boxes, *self._grid), part(classes, *self._grid)) for boxes, classes in maps]
        losses = gml_loss(Cells.of(singly), batch)
        losses["class"] = _CLASS_BOOST * losses["class"]
        if self._teacher:
            missed = imitation_loss(self._teacher, images, backbone, neck)
            losses["teacher"] = _TEACHER_WEIGHT * missed
        return losses

    def finish(self, model: nn.Module) -> dict[str, float]:
        """Averaged weights need their own statistics, which are not the average of the steps'."""
        update_bn((join(self.draw().images, *self._grid) for _ in range(_SETTLING_BATCHES)), model)
        return super().finish(model)

    def _start(self, model: YoloGml) -> None:
        """Weights that have seen no image yet get a better start than a random one."""
        self._started = True
        if not model.get_buffer("stem.0.1.running_mean").any():
            start_shallow(model)
            if self._teacher:
                lend_layers(self._teacher, model)


class PaperTask(CropTask):
    """The paper's epochs, batch and size, and YOLO11's defaults for what it leaves out."""

    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        side, batch = _PAPER_SIDE_PX, _PAPER_BATCH
        super().__init__(train, aside, device, batch, side, (side * SCALE[0], side * SCALE[1]))
        mixing = Mixing(mosaic=1.0, during=(0.0, 1 - 10 / _PAPER_EPOCHS))
        self.sampler = sampler = MosaicSampler(self.bank, self.dice, batch, side, mixing)
        self.recipe = Recipe(
            batch,
            samples_per_epoch=len(train.samples),
            rate=0.01,
            decay=5e-4,
            optimiser="sgd",
            betas=(0.937, 0.0),
            accumulate=4,
            fall="linear",
            warmup_epochs=3,
            epochs=_PAPER_EPOCHS,
            blend=1e-4,
            replayable=False,
            advance=sampler.advance,
        )

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        with mixed_precision(self.device):
            maps = model(batch.images)
        # Assignment takes memory for every pair of cell and row, and the used rows come first.
        rows = max(1, int((batch.class_ids != IGNORED).sum(dim=1).max()))
        batch = batch._replace(
            boxes_xyxy=batch.boxes_xyxy[:, :rows], class_ids=batch.class_ids[:, :rows]
        )
        images = self.recipe.batch * self.recipe.accumulate  # the rate is for their summed loss
        return {name: images * loss for name, loss in gml_loss(Cells.of(maps), batch).items()}


def join(crops: Tensor, rows: int, columns: int) -> Tensor:
    _, channels, height, width = crops.shape
    tiles = crops.reshape(-1, rows, columns, channels, height, width).permute(0, 1, 4, 2, 5, 3)
    return tiles.reshape(-1, rows * height, columns * width, channels).permute(0, 3, 1, 2)


def part(mosaics: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `join`, at any stride."""
    _, channels, height, width = mosaics.shape
    tiles = mosaics.reshape(-1, channels, rows, height // rows, columns, width // columns)
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)
