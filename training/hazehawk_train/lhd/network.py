"""The conditional U-Net that HazeGen and DiffDehaze each have a copy of."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk.restoring.diffusion import SIGNAL
from hazehawk_train.task import Readout

STRIDE = 32
_CELL = 4  # the finest level's stride
_EMBEDDING = 48
_CUES = 10
_AIRLIGHT = 0.8  # haze scales contrast about a level near this
_TYPICAL_CHANGE = 0.1


@dataclass(frozen=True, slots=True)
class DenoiserConfig:
    widths: tuple[int, ...] = (24, 32, 48, 64)  # at strides 4 to 32
    input_wh: tuple[int, int] = (320, 192)  # every frame is stretched to this

    def __post_init__(self) -> None:
        if any(side % STRIDE or not 64 <= side <= 2048 for side in self.input_wh):
            raise ValueError(f"input_wh must be multiples of {STRIDE}, from 64 to 2048")


@dataclass(frozen=True, slots=True)
class HazeGenConfig(DenoiserConfig):
    photos: str = ""  # a folder of real hazy photographs


@dataclass(frozen=True, slots=True)
class DiffDehazeConfig(DenoiserConfig):
    guided: bool = True  # whether it corrects `flight`'s estimate, or the hazy image itself
    hazegen: str = "hazegen"  # the checkpoint that makes part of its training haze, or "off"


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return layer


class Block(nn.Module):
    """Residual, and scaled and shifted by the embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _conv(width, width), _conv(width, width)
        self.modulate = nn.Linear(_EMBEDDING, 2 * width)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulate(embedding)[..., None, None].chunk(2, dim=1)
        hidden = self.first(F.silu(features)) * (1 + scale) + shift
        update: Tensor = self.second(F.silu(hidden))
        return features + update


class Denoiser(nn.Module):
    """Predicts the clean image as a correction of an estimate: contrast, level and fine detail."""

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        self.level = nn.Sequential(nn.Linear(1, _EMBEDDING), nn.SiLU())
        self.stem = _conv(9, widths[0], _CELL, _CELL)
        self.cues = nn.ModuleList(nn.Conv2d(_CUES, width, 1) for width in widths)
        self.down = nn.ModuleList(_conv(a, b, stride=2) for a, b in pairwise(widths))
        self.encode = nn.ModuleList(Block(width) for width in widths[1:-1])
        self.scene = nn.Sequential(
            nn.Linear(2 * widths[-1] + _CUES + _EMBEDDING, 2 * _EMBEDDING),
            nn.SiLU(),
            nn.Linear(2 * _EMBEDDING, _EMBEDDING),
        )
        self.decode = nn.ModuleList(Block(width) for width in widths[1:])
        self.up = nn.ModuleList(_conv(b, a, 1) for a, b in pairwise(widths))
        self.fuse = _conv(widths[0], widths[0])
        self.head = nn.Conv2d(widths[0], 6 + 3 * _CELL**2, 1)
        self.overall = Readout.zeroed(_EMBEDDING, 6)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, state: Tensor, ratio: Tensor, condition: Tensor, estimate: Tensor) -> Tensor:
        """Images are (batch, 3, height, width); noise to signal is `ratio`, (batch, 1, 1, 1)."""
        deviation = ratio / SIGNAL
        change = state * ((1 + ratio * ratio).sqrt() / SIGNAL) + (0.5 - estimate)

        def normalised(mean_change: Tensor, pixels: int) -> Tensor:
            noise = deviation * pixels**-0.5
            return mean_change / torch.sqrt(noise * noise + _TYPICAL_CHANGE**2)

        def cues(pooled: Tensor, extremes: Tensor, pixels: int) -> Tensor:
            """The state averaged to this level, the darkest and brightest values, and the row."""
            rows = torch.linspace(-1, 1, pooled.shape[2], device=pooled.device)[:, None]
            parts = normalised(pooled, pixels), extremes, rows.expand_as(pooled[:, :1])
            return torch.cat(parts, dim=1)

        embedding = self.level(ratio.log().flatten(1) / 2)
        centred = (estimate - 0.4) * 4
        features = self.stem(torch.cat([normalised(change, 1), (condition - 0.5) * 2, centred], 1))
        pooled = F.avg_pool2d(change, _CELL)
        extremes = torch.cat([F.max_pool2d(centred, _CELL), F.max_pool2d(-centred, _CELL)], dim=1)
        skips = [features + self.cues[0](cues(pooled, extremes, _CELL**2))]
        for level, down in enumerate(self.down, 1):
            pooled, extremes = F.avg_pool2d(pooled, 2), F.max_pool2d(extremes, 2)
            known = cues(pooled, extremes, (_CELL << level) ** 2)
            features = down(F.silu(skips[-1])) + self.cues[level](known)
            if level <= len(self.encode):
                features = self.encode[level - 1](features, embedding)
            skips.append(features)

        pixels = state.shape[2] * state.shape[3]
        whole = cues(pooled.mean((2, 3), True), extremes.amax((2, 3), True), pixels).flatten(1)
        summary = F.silu(features).mean((2, 3)), features.amax((2, 3)) / 2, whole, embedding
        embedding = embedding + self.scene(torch.cat(summary, dim=1))
        for level in reversed(range(len(self.up))):
            features = self.up[level](self.decode[level](features, embedding))
            features = skips[level] + F.interpolate(features, scale_factor=2.0, mode="bilinear")
        head = self.head(F.silu(self.fuse(features)))
        maps = (head[:, :6] + self.overall(embedding)[..., None, None]) * _TYPICAL_CHANGE
        gain, offset = (
            F.interpolate(part, scale_factor=float(_CELL), mode="bilinear")
            for part in (maps[:, :3] * 2, maps[:, 3:])
        )
        detail = F.pixel_shuffle(head[:, 6:] * 0.01, _CELL)
        return estimate + gain * (estimate - _AIRLIGHT) + offset + detail
