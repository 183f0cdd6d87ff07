"""The `flight` detector. It reads BGR (batch, 3, height, width) in [0, 1]."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs, momentum=0.03),
        nn.ReLU(inplace=True),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*conv(width, width), *list(conv(width, width))[:-1])

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(features + self.body(features))


@dataclass(frozen=True, slots=True)
class DetectorConfig:
    classes: tuple[str, ...] = ()
    widths: tuple[int, ...] = (16, 32, 64, 96, 128)  # at strides 2 to 32
    blocks: tuple[int, ...] = (1, 1, 1)  # at strides 8 to 32
    head: int = 64


class Detector(nn.Module):
    """Plain convolutions down to stride 32 and back to 8, where each position predicts 2x2 cells.

    The output's channels are laid out as `hazehawk.boxes` reads them. Predicting stride-4 cells
    from stride 8 keeps small objects apart without a convolution at stride 4, the costliest level.
    """

    STRIDE = 32
    calibration: Tensor

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        widths, head = config.widths, config.head
        self.stem = nn.Sequential(conv(3, widths[0], 2), conv(widths[0], widths[1], 2))
        self.levels = nn.ModuleList(
            nn.Sequential(conv(narrow, wide, 2), *(Residual(wide) for _ in range(blocks)))
            for narrow, wide, blocks in zip(widths[1:-1], widths[2:], config.blocks, strict=True)
        )
        self.reduce32, self.merge16 = conv(widths[4], widths[3], kernel=1), conv(widths[3], head)
        self.reduce16, self.merge8 = conv(head, widths[2], kernel=1), conv(widths[2], head)
        self.dropout = nn.Dropout2d(
            0.25
        )  # the deep levels would learn the training scenes by heart
        self.logit_channels = 4 * len(config.classes)
        self.widen = conv(head, 2 * head, kernel=1)  # four cells share a position's features
        self.head = nn.Conv2d(2 * head, self.logit_channels + 16, 1)
        nn.init.normal_(self.head.weight, std=0.01)
        prior = torch.full([self.logit_channels], math.log(1e-3))
        self.head.bias = nn.Parameter(torch.cat([prior, torch.zeros(16)]))
        # The slope and intercept that turn a logit into the log-odds of being right.
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, images: Tensor) -> Tensor:
        """Uncalibrated (batch, height / 8, width / 8, 4 * classes + 16)."""
        grid: Tensor = self.head(self.widen(self.features(images)[2]))
        return grid.permute(0, 2, 3, 1)

    def features(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """At stride 8 on the way down, then at 16 and 8 on the way back."""
        at8 = self.levels[0](self.stem(images))
        at16 = self.levels[1](at8)
        at32 = self.levels[2](at16)
        at32, at16 = self.dropout(at32), self.dropout(at16)
        at16 = self.merge16(at16 + F.interpolate(self.reduce32(at32), scale_factor=2.0))
        return at8, at16, self.merge8(at8 + F.interpolate(self.reduce16(at16), scale_factor=2.0))

    @torch.no_grad()
    def fold_calibration(self) -> None:
        """Move the score calibration into the head."""
        slope, intercept = self.calibration
        assert self.head.bias is not None
        self.head.weight[: self.logit_channels].mul_(slope)
        self.head.bias[: self.logit_channels].mul_(slope).add_(intercept)
        self.calibration.copy_(torch.tensor([1.0, 0.0]))
