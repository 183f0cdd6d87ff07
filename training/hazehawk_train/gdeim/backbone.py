"""HGNetV2."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.gdeim.blocks import ConvNorm
from hazehawk_train.gdeim.config import GdeimConfig

_CHAIN = 3  # layers in a block


class Affine(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        return features * self.scale + self.shift


def _unit(
    affine: bool, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    layers = [ConvNorm(inputs, outputs, kernel, stride, groups), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *([Affine()] if affine else []))


class Stem(nn.Module):
    def __init__(self, mid: int, outputs: int, affine: bool) -> None:
        super().__init__()
        unit, half = partial(_unit, affine), -(-mid // 2)
        self.first = unit(3, mid, 3, 2)
        self.narrow, self.widen = unit(mid, half, 2), unit(half, mid, 2)
        self.last = nn.Sequential(unit(2 * mid, mid, 3, 2), unit(mid, outputs))

    def forward(self, images: Tensor) -> Tensor:
        padded = F.pad(self.first(images), (0, 1, 0, 1))
        convolved = self.widen(F.pad(self.narrow(padded), (0, 1, 0, 1)))
        features: Tensor = self.last(torch.cat([F.max_pool2d(padded, 2, 1), convolved], dim=1))
        return features


class Block(nn.Module):
    def __init__(
        self, inputs: int, mid: int, outputs: int, light: bool, affine: bool, residual: bool
    ) -> None:
        super().__init__()
        unit, half = partial(_unit, affine), -(-outputs // 2)
        self.chain = nn.ModuleList(
            nn.Sequential(ConvNorm(width, mid), unit(mid, mid, 5, groups=mid))
            if light
            else unit(width, mid, 3)
            for width in (inputs, *[mid] * (_CHAIN - 1))
        )
        self.merge = nn.Sequential(unit(inputs + _CHAIN * mid, half), unit(half, outputs))
        self.residual = residual

    def forward(self, features: Tensor) -> Tensor:
        steps = [features]
        for layer in self.chain:
            steps.append(layer(steps[-1]))
        merged: Tensor = self.merge(torch.cat(steps, dim=1))
        return merged + features if self.residual else merged


class Backbone(nn.Module):
    def __init__(self, config: GdeimConfig) -> None:
        super().__init__()
        mid, inputs = config.stem
        self.stem = Stem(mid, inputs, config.affine)
        self.stages = nn.ModuleList()
        for mid, width, blocks, light in zip(
            config.mids, config.widths, config.blocks, config.light, strict=True
        ):
            stage = nn.Sequential()
            if self.stages:
                stage.append(ConvNorm(inputs, inputs, 3, 2, groups=inputs))
            for index in range(blocks):
                stage.append(Block(inputs, mid, width, light, config.affine, residual=index > 0))
                inputs = width
            self.stages.append(stage)

    def forward(self, images: Tensor) -> list[Tensor]:
        """The maps at strides 4, 8, 16 and 32."""
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
