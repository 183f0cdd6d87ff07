"""Training the `flight` detector."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.boxes import Selection, decode_grid
from hazehawk.picture import fit
from hazehawk.tone import PAD_LEVEL
from hazehawk_data import visdrone
from hazehawk_data.dataset import Dataset
from hazehawk_data.matching import drop_ignored, hits
from hazehawk_data.render import TRAINING_SEED, rendered_dataset
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.crops import FRAME_SIDE_PX, Crops, CropSampler
from hazehawk_train.flight import Detector
from hazehawk_train.grid_loss import grid_loss
from hazehawk_train.task import Recipe, mixed_precision

_RENDERED_SHARE = 0.02
_CALIBRATION_SIZE = 640
_MIN_CALIBRATION_HITS = 50


class DetectTask:
    def __init__(self, train: Dataset, aside: Dataset, device: torch.device) -> None:
        samples = train.samples
        if train.classes == visdrone.CLASSES:
            samples += rendered_dataset(int(_RENDERED_SHARE * len(samples)), TRAINING_SEED).samples
        batch, side = (96, 256) if device.type == "cuda" else (16, 192)
        self.recipe = Recipe(batch, samples_per_epoch=4 * len(samples))
        bank = Bank(samples, int(FRAME_SIDE_PX[1]), device)
        self._sampler = CropSampler(bank, TorchDice(device), batch, side)
        self._aside, self._device = aside, device

    def draw(self) -> Crops:
        return self._sampler()

    def losses(self, model: nn.Module, batch: Crops) -> dict[str, Tensor]:
        with mixed_precision(self._device):
            grid = model(batch.images)
        return grid_loss(grid, batch)

    def finish(self, model: nn.Module) -> dict[str, float]:
        """Fit the scores to the odds of being right, on the flights set aside."""
        assert isinstance(model, Detector)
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

    @torch.no_grad()
    def _outcomes(self, model: Detector) -> tuple[Tensor, Tensor, int]:
        """Every detection's logit, whether it was right, and the number of objects."""
        selection = Selection.of(self._aside.classes, conf=0.05, max_det=500)
        scores: list[Any] = [np.zeros(0)]
        right, objects = scores.copy(), 0
        for sample in self._aside.samples:
            picture = sample.read(_CALIBRATION_SIZE)
            width, height = content = fit(picture.size_wh, _CALIBRATION_SIZE)
            image = torch.tensor(picture.bgr(content), device=self._device).permute(2, 0, 1)
            padding = (0, -width % model.STRIDE, 0, -height % model.STRIDE)
            grid = model(F.pad(image[None], padding, value=PAD_LEVEL) / 255)[0].cpu().numpy()
            found, truth = drop_ignored(
                decode_grid(grid, selection, content, picture.size_wh), sample
            )
            scores.append(found.scores)
            right.append(hits(found, truth))
            objects += len(truth.class_ids)
        logits = torch.tensor(np.concatenate(scores)).float().logit(1e-6)
        return logits, torch.tensor(np.concatenate(right)).float(), objects
