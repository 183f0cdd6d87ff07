"""Training YOLO-GML on mosaics of crops."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from hazehawk_data.dataset import Dataset
from hazehawk_train.crops import Crops
from hazehawk_train.detect_task import CropTask
from hazehawk_train.gml.heads import Cells
from hazehawk_train.gml.loss import gml_loss
from hazehawk_train.task import mixed_precision

_FRAME_SIDE_PX = (540.0, 1000.0)


class GmlTask(CropTask):
    """The network sees crops laid side by side into whole frames, and the loss sees them singly.

    MEFE pools over the whole input, and attention spans it. Trained on lone crops, both would
    meet a different scale in use.
    """

    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        frames, self._grid, side = (12, (2, 3), 256) if device.type == "cuda" else (1, (3, 5), 128)
        batch = frames * self._grid[0] * self._grid[1]
        super().__init__(train, aside, device, batch, side, _FRAME_SIDE_PX, max_objects=side // 2)
        self.recipe = replace(self.recipe, rate=4e-3)

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        with mixed_precision(self.device):
            maps = model(join(batch.images, *self._grid))
        singly = [(part(boxes, *self._grid), part(classes, *self._grid)) for boxes, classes in maps]
        return gml_loss(Cells.of(singly), batch)


def join(crops: Tensor, rows: int, columns: int) -> Tensor:
    _, channels, height, width = crops.shape
    tiles = crops.reshape(-1, rows, columns, channels, height, width).permute(0, 1, 4, 2, 5, 3)
    return tiles.reshape(-1, rows * height, columns * width, channels).permute(0, 3, 1, 2)


def part(mosaics: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `join`, at any stride."""
    tiles = mosaics.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)
