"""Training YOLO-GML: quickly, or by its paper's recipe."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from hazehawk_data import visdrone
from hazehawk_data.dataset import IGNORED, Dataset
from hazehawk_train.crops import Crops
from hazehawk_train.detect_task import CropTask
from hazehawk_train.gdeim.distil import TEACHER, Teacher
from hazehawk_train.gml.heads import Cells
from hazehawk_train.gml.loss import gml_loss
from hazehawk_train.gml.network import YoloGml
from hazehawk_train.mosaic import SCALE, Mixing, MosaicSampler
from hazehawk_train.task import Recipe, mixed_precision

_FRAME_SIDE_PX = (540.0, 1000.0)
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
        frames, self._grid, side = (12, (2, 3), 256) if device.type == "cuda" else (1, (3, 5), 128)
        batch = frames * self._grid[0] * self._grid[1]
        super().__init__(train, aside, device, batch, side, _FRAME_SIDE_PX, max_objects=side // 2)
        self.recipe, self._teacher = replace(self.recipe, rate=4e-3), None
        # The teacher's terms would pass to weights that otherwise owe nothing to VisDrone.
        if taught and train.classes == visdrone.CLASSES:
            self._teacher = Teacher(device)
            self.recipe = replace(self.recipe, teacher=TEACHER, replayable=False)

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        assert isinstance(model, YoloGml)
        images = join(batch.images, *self._grid)
        with mixed_precision(self.device):
            backbone, neck = model.features(images)
            maps = model.head(neck)
        singly = [(part(boxes, *self._grid), part(classes, *self._grid)) for boxes, classes in maps]
        losses = gml_loss(Cells.of(singly), batch)
        losses["class"] = _CLASS_BOOST * losses["class"]
        if self._teacher:
            losses["teacher"] = _TEACHER_WEIGHT * self._teacher.loss(images, backbone, neck)
        return losses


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
    tiles = mosaics.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)
