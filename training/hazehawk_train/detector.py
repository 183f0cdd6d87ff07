"""What export, calibration and the benchmarks need of a detector that outputs boxes."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hazehawk.boxes import NMS_IOU


class BoxDetector(nn.Module):
    """Reads BGR (batch, 3, height, width) in [0, 1], padded right and below to its stride."""

    STRIDE: ClassVar[int]
    SUPPRESS: ClassVar[bool]  # whether NMS follows
    calibration: Tensor

    def __init__(self, config: Any) -> None:
        """`config` is a frozen dataclass of JSON's types, with `classes`."""
        super().__init__()
        self.config = config
        # The slope and intercept that turn a logit into the log-odds of being right.
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    @property
    def nms_iou(self) -> float | None:
        return NMS_IOU if self.SUPPRESS else None

    def boxes(self, images: Tensor) -> Tensor:
        """(batch, N, 4 + classes): x1, y1, x2, y2 in input pixels, then uncalibrated logits."""
        raise NotImplementedError

    def folded(self) -> BoxDetector:
        """An evaluating copy in the form that is exported. Its `boxes` gives the same result."""
        return copy.deepcopy(self).eval().requires_grad_(False)
