"""What training any detector takes, and `flight`'s task."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.boxes import Selection, decode_boxes, decode_grid
from hazehawk.detections import Detections
from hazehawk.picture import Picture, Size, fit
from hazehawk.tone import PAD_LEVEL
from hazehawk_data import visdrone
from hazehawk_data.dataset import Dataset, Sample
from hazehawk_data.matching import drop_ignored, hits
from hazehawk_data.render import TRAINING_SEED, rendered_dataset
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.crops import FRAME_SIDE_PX, MAX_OBJECTS, Crops, CropSampler
from hazehawk_train.detector import BoxDetector
from hazehawk_train.flight import Detector
from hazehawk_train.grid_loss import grid_loss
from hazehawk_train.task import Recipe, mixed_precision

_RENDERED_SHARE = 0.02
_CALIBRATION_SIZE = 640
_MIN_CALIBRATION_HITS = 50


class CropTask:
    """Crops to learn from, and score calibration at the end. A detector's task adds `losses`."""

    SAMPLER: ClassVar[type[CropSampler]] = CropSampler

    def __init__(
        self,
        train: Dataset,
        aside: Dataset,
        device: torch.device,
        batch: int,
        side: int,
        frame_side_px: tuple[float, float] = FRAME_SIDE_PX,
        weather: bool = True,
        max_objects: int = MAX_OBJECTS,
    ) -> None:
        samples = train.samples
        if train.classes == visdrone.CLASSES:
            samples += rendered_dataset(int(_RENDERED_SHARE * len(samples)), TRAINING_SEED).samples
        self.recipe = Recipe(batch, samples_per_epoch=4 * len(samples))
        self.bank, self.dice = Bank(samples, int(frame_side_px[1]), device), TorchDice(device)
        self.sampler = self.SAMPLER(
            self.bank, self.dice, batch, side, frame_side_px, weather, max_objects
        )
        self.aside, self.device = aside, device

    def draw(self) -> Any:
        return self.sampler()

    def finish(self, model: nn.Module) -> dict[str, float]:
        """Fit the scores to the odds of being right, on the flights set aside."""
        assert isinstance(model, Detector | BoxDetector)
        logits, right, objects = self._outcomes(model)
        if min(right.sum(), (1 - right).sum()) < _MIN_CALIBRATION_HITS:
            return {}
        features = torch.stack([logits, torch.ones_like(logits)], dim=1)
        line = torch.zeros(2)
        for _ in range(20):  # logistic regression by Newton's method
            belief = (features @ line).sigmoid()
            curvature = features.T @ (features * (belief * (1 - belief))[:, None]) + torch.eye(2)
            line += torch.linalg.solve(curvature, features.T @ (right - belief))
        if line[0] > 0:
            model.calibration.copy_(line)
        accepted = right[features @ line >= 0]
        return {
            "precision": float(accepted.sum() / max(1, len(accepted))),
            "recall": float(accepted.sum() / objects),
        }

    def _outcomes(self, model: Detector | BoxDetector) -> tuple[Tensor, Tensor, int]:
        """Every detection's logit, whether it was right, and the number of objects."""
        selection = Selection.of(self.aside.classes, conf=0.05, max_det=500)
        scores: list[Any] = [np.zeros(0)]
        right, objects = scores.copy(), 0
        for sample in self.aside.samples:
            found, truth = drop_ignored(detect(model, sample, selection), sample)
            scores.append(found.scores)
            right.append(hits(found, truth))
            objects += len(truth.class_ids)
        logits = torch.tensor(np.concatenate(scores)).float().logit(1e-6)
        return logits, torch.tensor(np.concatenate(right)).float(), objects


class DetectTask(CropTask):
    FRAME_SIDE_PX = FRAME_SIDE_PX

    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        batch, side = (96, 256) if device.type == "cuda" else (32, 192)
        super().__init__(train, aside, device, batch, side, self.FRAME_SIDE_PX)

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        with mixed_precision(self.device):
            grid = model(batch.images)
        return grid_loss(grid, batch)


def letterbox(picture: Picture, size: int, stride: int) -> tuple[Tensor, Size]:
    """A batch of one, as the runtime presents it, and the size that the picture fills in it."""
    width, height = content = fit(picture.size_wh, size)
    image = torch.tensor(picture.bgr(content)).permute(2, 0, 1)
    padding = (0, -width % stride, 0, -height % stride)
    return F.pad(image[None], padding, value=PAD_LEVEL) / 255, content


@torch.no_grad()
def detect(
    model: Detector | BoxDetector,
    sample: Sample,
    selection: Selection,
    size: int = _CALIBRATION_SIZE,
) -> Detections:
    """What an evaluating model finds in a whole image, with uncalibrated scores."""
    picture = sample.read(size)
    image, content = letterbox(picture, size, model.STRIDE)
    image = image.to(model.calibration.device)
    if isinstance(model, Detector):
        return decode_grid(model(image)[0].cpu().numpy(), selection, content, picture.size_wh)
    rows = model.boxes(image)[0].cpu().numpy()
    return decode_boxes(rows, selection, content, picture.size_wh, model.nms_iou)
