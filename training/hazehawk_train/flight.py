"""The `flight` networks. They read BGR (batch, 3, height, width) in [0, 1]."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.tone import THUMBNAIL_WH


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


@dataclass(frozen=True, slots=True)
class ToneConfig:
    pivot: float  # the grey level that a gain starts by leaving alone: the airlight, or black
    width: int = 48
    extremes: bool = False  # whether it reads the thumbnail's darkest and brightest panels


class Mean(nn.Module):
    """Over the picture. Channels-last, AdaptiveAvgPool2d exports with a needless gather."""

    def forward(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3), keepdim=True)


class Extremes(nn.Module):
    """Haze lifts a scene's blacks and dusk lowers its whites; a thumbnail's means hide both."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.near = nn.Sequential(conv(12, 32, kernel=1), conv(32, 32, 2))
        self.around, self.overall = nn.Conv2d(12, 32, 1), nn.Conv2d(12, 32, 1)
        self.mix = nn.Sequential(conv(32, 64, kernel=1), conv(64, 32))
        self.out = nn.Conv2d(32, width + 6, 1)
        for parameter in self.out.parameters():  # so that a model without it can be fine-tuned
            nn.init.zeros_(parameter)

    def forward(self, darkest: Tensor, brightest: Tensor) -> Tensor:
        """Features for each cell of the maps, and then a direct term for the maps themselves."""
        bounds = torch.cat([F.max_pool2d(1 - darkest, 4), F.max_pool2d(brightest, 4)], dim=1)
        near = torch.cat([bounds, torch.log(bounds + 0.02)], dim=1)
        cells = F.max_pool2d(near, 2)
        around, overall = F.max_pool2d(cells, 3, 1, 1), F.max_pool2d(cells, cells.shape[2:])
        mixed = self.mix(self.near(near) + self.around(around) + self.overall(overall))
        out: Tensor = self.out(mixed)
        return out


class ToneNet(nn.Module):
    """From a thumbnail's panels to coarse gain and offset maps, and the logit that it needs them."""

    def __init__(self, config: ToneConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.local = nn.Sequential(conv(6, 16, 2), conv(16, 32, 2), conv(32, width, 2))
        self.position = nn.Parameter(
            torch.zeros(1, width, THUMBNAIL_WH[1] // 8, THUMBNAIL_WH[0] // 8)
        )
        self.scene = nn.Sequential(
            conv(width, 64, 2), conv(64, 64, 2), Mean(), conv(64, 64, kernel=1)
        )
        self.context, self.gate = nn.Conv2d(64, width, 1), nn.Conv2d(64, 1, 1)
        self.fuse = nn.Sequential(conv(width, width), conv(width, 32))
        self.head = nn.Conv2d(32, 6, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.extremes = Extremes(width) if config.extremes else None

    def forward(self, panels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, width = THUMBNAIL_WH[1], self.config.width
        thumbnails = panels[:, :, :rows]
        # In logarithms a change of exposure is a shift, and dark frames keep their contrast.
        features = torch.cat([thumbnails, torch.log(thumbnails + 0.02)], dim=1)
        local = self.local(features) + self.position
        if self.extremes:
            hints = self.extremes(panels[:, :, rows : 2 * rows], panels[:, :, 2 * rows :])
            local = local + hints[:, :width]
        scene = self.scene(local)
        maps = self.head(self.fuse(local + self.context(scene)))
        if self.extremes:
            maps = maps + hints[:, width:]
        gain = torch.exp(maps[:, :3].clamp(-1, 3))
        offset = (1 - gain) * (maps[:, 3:] * 0.25 + self.config.pivot)
        return gain, offset, self.gate(scene)
