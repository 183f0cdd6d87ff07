"""YOLO11's building blocks."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

Block = Callable[[int], nn.Module]  # from a width, which it keeps

_HEAD_WIDTH, _KEY_WIDTH = 64, 32


def norm(width: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(width, eps=1e-3, momentum=0.03)


class Conv(nn.Sequential):
    """A convolution, batch normalisation and, unless it is linear, SiLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        linear: bool = False,
    ) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
            norm(outputs),
            nn.Identity() if linear else nn.SiLU(),
        )

    def fold(self) -> None:
        convolution, normalisation, _ = self
        if isinstance(convolution, nn.Conv2d) and isinstance(normalisation, nn.BatchNorm2d):
            self[0], self[1] = fuse_conv_bn_eval(convolution, normalisation), nn.Identity()


class Bottleneck(nn.Module):
    def __init__(self, width: int, squeeze: int = 1) -> None:
        super().__init__()
        hidden = width // squeeze
        self.body = nn.Sequential(Conv(width, hidden, 3), Conv(hidden, width, 3))

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = features + self.body(features)
        return result


class Nested(nn.Module):
    """C3k: two inner blocks at half the width, beside a bypass."""

    def __init__(self, width: int, inner: Block) -> None:
        super().__init__()
        half = width // 2
        self.body = nn.Sequential(Conv(width, half), inner(half), inner(half))
        self.bypass, self.merge = Conv(width, half), Conv(width, width)

    def forward(self, features: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([self.body(features), self.bypass(features)], dim=1))
        return merged


class C3k2(nn.Module):
    def __init__(self, inputs: int, outputs: int, inner: Block, share: float = 0.5) -> None:
        super().__init__()
        self.width = width = int(share * outputs)
        self.split, self.inner = Conv(inputs, 2 * width), inner(width)
        self.merge = Conv(3 * width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        halves = self.split(features)
        merged: Tensor = self.merge(torch.cat([halves, self.inner(halves[:, self.width :])], dim=1))
        return merged


class SPPF(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce, self.merge = Conv(width, width // 2), Conv(2 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.reduce(features)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        merged: Tensor = self.merge(torch.cat(pooled, dim=1))
        return merged


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH
        self.project = Conv(width, width + 2 * self.heads * _KEY_WIDTH, linear=True)
        self.position = Conv(width, width, 3, groups=width, linear=True)
        self.out = Conv(width, width, linear=True)

    def forward(self, features: Tensor) -> Tensor:
        parts = [_KEY_WIDTH, _KEY_WIDTH, _HEAD_WIDTH]
        projected = self.project(features).reshape(features.shape[0], self.heads, sum(parts), -1)
        queries, keys, values = projected.split(parts, dim=2)
        weights = ((queries * _KEY_WIDTH**-0.5).transpose(2, 3) @ keys).softmax(dim=3)
        attended = (values @ weights.transpose(2, 3)).reshape(features.shape)
        result: Tensor = self.out(attended + self.position(values.reshape(features.shape)))
        return result


class C2PSA(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.half_width = half = width // 2
        self.split, self.attention = Conv(width, width), Attention(half)
        self.mlp = nn.Sequential(Conv(half, width), Conv(width, half, linear=True))
        self.merge = Conv(width, width)

    def forward(self, features: Tensor) -> Tensor:
        kept, worked = self.split(features).split(self.half_width, dim=1)
        worked = worked + self.attention(worked)
        merged: Tensor = self.merge(torch.cat([kept, worked + self.mlp(worked)], dim=1))
        return merged
