"""The `flight` enhancers: from a thumbnail to coarse maps of gain and offset, and a gate."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.tone import THUMBNAIL_WH
from hazehawk_train.flight import conv

Maps = tuple[Tensor, Tensor, Tensor]  # gain, offset, and the logit that the frame needs them
_GRID_HW = THUMBNAIL_WH[1] // 8, THUMBNAIL_WH[0] // 8
_LOG_GAIN = (-1, 3)
_BAR_LEVELS, _BLANK_LEVELS = 5, 4  # of 255
_SHUT = 100  # more than any gate's logit


@dataclass(frozen=True, slots=True)
class ToneConfig:
    pivot: float  # the grey level that a gain starts by leaving alone: the airlight, or black
    width: int = 48
    extremes: bool = False  # whether it reads the darkest and brightest panels, or only the means


class ToneNet(nn.Module):
    """Reads a thumbnail's panels, one above another: BGR (batch, 3, rows, columns) in [0, 1]."""

    def __init__(self, config: ToneConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, stacked: Tensor) -> Maps:
        return self.estimate(self.digest(stacked))

    def digest(self, stacked: Tensor) -> list[Tensor]:
        """Images that weather changes as it does the frame, so training can start from them."""
        raise NotImplementedError

    def estimate(self, digest: list[Tensor]) -> Maps:
        raise NotImplementedError


def tone_net(config: ToneConfig) -> ToneNet:
    return ExtremesNet(config) if config.extremes else MeansNet(config)


class ExtremesNet(ToneNet):
    """Haze lifts a scene's blacks and dusk lowers its whites, which its means do not show."""

    def __init__(self, config: ToneConfig) -> None:
        super().__init__(config)
        width, cues = config.width, 30
        self.cells = nn.Sequential(conv(cues, 32, kernel=1), conv(32, width, 2))
        self.place = nn.Parameter(torch.zeros(1, width, *_GRID_HW))
        self.peaks = _zeroed(cues, width)
        self.regions = nn.Sequential(conv(width, 48, 2), conv(48, 48))
        self.whole = nn.Sequential(conv(96 + cues, 96, kernel=1), conv(96, 64, kernel=1))
        self.to_regions, self.to_cells = nn.Conv2d(64, 48, 1), conv(48, width)
        self.blend = conv(width, 32)
        self.by_cell, self.by_whole, self.by_peaks = (_zeroed(n, 6) for n in (32, 64, cues))
        self.needed = nn.Conv2d(64, 1, 1)

    def digest(self, stacked: Tensor) -> list[Tensor]:
        """Per 4x4 pixels: the mean, the mean darkest and brightest, and the very extremes."""
        rows = THUMBNAIL_WH[1]
        mean, dark, bright = (stacked[:, :, at : at + rows] for at in (0, rows, 2 * rows))
        means = [F.avg_pool2d(panel, 4) for panel in (mean, dark, bright)]
        digest = [*means, 1 - F.max_pool2d(1 - dark, 4), F.max_pool2d(bright, 4)]
        # Black bars would pass for the blacks of a clear scene, so the picture's mean fills them.
        bars = _bars(bright)
        picture = 1 - bars
        share = _mean(picture) + 1e-3
        return [image * picture + bars * (_mean(image * picture) / share) for image in digest]

    def forward(self, stacked: Tensor) -> Maps:
        digest = self.digest(stacked)
        gain, offset, gate_logit = self.estimate(digest)
        # A white-out or a lens cap holds nothing to restore, and only its noise would grow.
        spread = (_greatest(digest[0]) + _greatest(1 - digest[0]) - 1).mean(dim=1, keepdim=True)
        return gain, offset, gate_logit - _SHUT * _below(spread, _BLANK_LEVELS)

    def estimate(self, digest: list[Tensor]) -> Maps:
        mean, dark, bright, darkest, brightest = digest
        depth, span, texture = 1 - darkest, F.relu(brightest - darkest), F.relu(bright - dark)
        # In logarithms, a change of exposure or of transmission is a shift.
        logs = torch.cat([mean + 0.01, brightest + 0.01, depth + 0.01, texture, span], dim=1)
        cues = torch.cat([mean, dark, brightest, depth, span, torch.log(logs + 0.01)], dim=1)
        cues = cues.contiguous(memory_format=torch.channels_last)
        peaks = _greatest(cues)
        cells = self.cells(cues) + self.place + self.peaks(peaks)
        regions = self.regions(cells)
        whole = self.whole(torch.cat([_mean(regions), _greatest(regions), peaks], dim=1))
        around = F.interpolate(self.to_cells(regions + self.to_regions(whole)), scale_factor=2.0)
        maps = self.by_cell(self.blend(cells + around))
        maps = maps + (self.by_whole(whole) + self.by_peaks(peaks))
        gain = torch.exp(maps[:, :3].clamp(*_LOG_GAIN))
        if self.config.pivot:
            # About the frame's own mean: a guessed airlight's error would grow with the gain.
            return gain, _mean(mean) * (1 - gain) + maps[:, 3:] * 0.3, self.needed(whole)
        return gain, (1 - gain) * maps[:, 3:] * 0.25, self.needed(whole)


class MeansNet(ToneNet):
    def __init__(self, config: ToneConfig) -> None:
        super().__init__(config)
        width = config.width
        self.local = nn.Sequential(conv(6, 16, 2), conv(16, 32, 2), conv(32, width, 2))
        self.position = nn.Parameter(torch.zeros(1, width, *_GRID_HW))
        self.scene = nn.Sequential(
            conv(width, 64, 2), conv(64, 64, 2), _Mean(), conv(64, 64, kernel=1)
        )
        self.context, self.gate = nn.Conv2d(64, width, 1), nn.Conv2d(64, 1, 1)
        self.fuse = nn.Sequential(conv(width, width), conv(width, 32))
        self.head = _zeroed(32, 6)

    def digest(self, stacked: Tensor) -> list[Tensor]:
        return [stacked[:, :, : THUMBNAIL_WH[1]]]

    def estimate(self, digest: list[Tensor]) -> Maps:
        (mean,) = digest
        local = self.local(torch.cat([mean, torch.log(mean + 0.02)], dim=1)) + self.position
        scene = self.scene(local)
        maps = self.head(self.fuse(local + self.context(scene)))
        gain = torch.exp(maps[:, :3].clamp(*_LOG_GAIN))
        return gain, (1 - gain) * (maps[:, 3:] * 0.25 + self.config.pivot), self.gate(scene)


class _Mean(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return _mean(features)


def _bars(brightest: Tensor) -> Tensor:
    """1 for the 4x4 cells that touch a row or column of nothing but black, and else 0."""
    grey = brightest.mean(dim=1, keepdim=True)
    rows, columns = (
        _below(F.max_pool2d(grey, line), _BAR_LEVELS)
        for line in ((1, THUMBNAIL_WH[0]), (THUMBNAIL_WH[1], 1))
    )
    rows = F.max_pool2d(rows, (6, 1), (4, 1), (1, 0))
    return (rows + F.max_pool2d(columns, (1, 6), (1, 4), (0, 1))).clamp(0, 1)


def _below(values: Tensor, levels: int) -> Tensor:
    """From 1 at one level under `levels` to 0 at it."""
    return (levels - values * 255).clamp(0, 1)


def _mean(features: Tensor) -> Tensor:
    """Over the picture. Channels-last, adaptive pooling exports with a needless gather."""
    return features.mean(dim=(2, 3), keepdim=True)


def _greatest(features: Tensor) -> Tensor:
    return F.max_pool2d(features, features.shape[2:])


def _zeroed(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
