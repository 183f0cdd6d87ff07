"""Two U-Nets, for colour and for intensity, that attend to each other."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from hazehawk_train.cidnet.hvi import from_hvi, to_hvi

STRIDE = 8


@dataclass(frozen=True, slots=True)
class CidnetConfig:
    widths: tuple[int, ...] = (36, 36, 72, 144)  # at strides 1 to 8
    heads: tuple[int, ...] = (2, 4, 8)  # at strides 2 to 8
    expansion: float = 2.66
    guided: bool = False  # whether it reads the frame after `flight`'s maps have set the exposure
    input_wh: tuple[int, int] = (704, 416)  # of the exported graph; a larger frame is tiled

    def __post_init__(self) -> None:
        if min(self.heads) < 1 or any(
            width % heads for width, heads in zip(self.widths[1:], self.heads, strict=True)
        ):
            raise ValueError("each level's width must be a multiple of its heads")
        if any(side % STRIDE or not 96 <= side <= 4096 for side in self.input_wh):
            raise ValueError(f"input_wh must be multiples of {STRIDE}, from 96 to 4096")


def _conv(inputs: int, outputs: int, kernel: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)


def _edge_conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="replicate", bias=False)


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_conv(inputs, outputs), _conv(outputs, outputs, 3, groups=outputs))


def _unit(rows: Tensor) -> Tensor:
    """The bounds are FP16's; TensorRT warns of a clamp that leaves one open."""
    length: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / length.clamp(1e-4, 6e4)


class CrossAttention(nn.Module):
    """CAB: each channel of one branch attends to the other's channels, over all pixels."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query, self.key_value = _projection(width, width), _projection(width, 2 * width)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.out = _conv(width, width)

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        query, key, value = (
            part.flatten(2).unflatten(1, (len(self.temperature), -1))
            for part in (self.query(own), *self.key_value(other).chunk(2, dim=1))
        )
        query, key = (_unit(part.contiguous()) for part in (query, key))
        attention = (query @ key.transpose(2, 3) * self.temperature).softmax(dim=-1)
        mixed: Tensor = self.out((attention @ value).reshape(own.shape))
        return mixed


class GatedLayer(nn.Module):
    """IEL."""

    def __init__(self, width: int, expansion: float) -> None:
        super().__init__()
        hidden = int(width * expansion)
        self.widen = _projection(width, 2 * hidden)
        self.refine = _conv(2 * hidden, 2 * hidden, 3, groups=2 * hidden)
        self.out = _conv(hidden, width)

    def forward(self, features: Tensor) -> Tensor:
        wide = self.widen(features)
        first, second = (wide + self.refine(wide).tanh()).chunk(2, dim=1)
        gated: Tensor = self.out(first * second)
        return gated


class Lca(nn.Module):
    """Updates one branch from the other. The colour branch's has no second residual."""

    def __init__(self, width: int, heads: int, expansion: float, *, residual: bool) -> None:
        super().__init__()
        self.norm, self.residual = nn.LayerNorm(width, eps=1e-6), residual
        self.attention, self.gated = CrossAttention(width, heads), GatedLayer(width, expansion)

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        mixed = own + self.attention(self._normed(own), self._normed(other))
        update: Tensor = self.gated(self._normed(mixed))
        return mixed + update if self.residual else update

    def _normed(self, features: Tensor) -> Tensor:
        normed: Tensor = self.norm(features.permute(0, 2, 3, 1))
        return normed.permute(0, 3, 1, 2)


class Up(nn.Module):
    def __init__(self, wide: int, narrow: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(_conv(wide, narrow, 3), nn.UpsamplingBilinear2d(scale_factor=2))
        self.merge = nn.Sequential(_conv(2 * narrow, narrow), nn.PReLU())

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([self.narrow(features), skip], dim=1))
        return merged


class Branch(nn.Module):
    def __init__(self, config: CidnetConfig, *, is_colour: bool) -> None:
        super().__init__()
        widths = config.widths
        self.stem = _edge_conv(3 if is_colour else 1, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(_conv(a, b, 3), nn.UpsamplingBilinear2d(scale_factor=0.5), nn.PReLU())
            for a, b in pairwise(widths)
        )
        self.up = nn.ModuleList(Up(wide, narrow) for narrow, wide in pairwise(widths))
        # The reference computes the intensity's fifth block and discards its output.
        self.lca = nn.ModuleList(
            Lca(widths[level + 1], config.heads[level], config.expansion, residual=not is_colour)
            if is_colour or number != 5
            else Unchanged()
            for number, level in enumerate((0, 1, 2, 2, 1, 0), 1)
        )
        self.out = _edge_conv(widths[0], 2 if is_colour else 1)
        nn.init.zeros_(self.out.weight)


class Unchanged(nn.Module):
    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        return own


class Cidnet(nn.Module):
    """From BGR (batch, 3, height, width) in [0, 1] to the same. Sides are multiples of 8."""

    def __init__(self, config: CidnetConfig) -> None:
        super().__init__()
        self.config = config
        self.k = nn.Parameter(torch.tensor([0.2]))
        self.colour = Branch(config, is_colour=True)
        self.intensity = Branch(config, is_colour=False)

    def forward(self, images: Tensor) -> Tensor:
        branches = self.colour, self.intensity

        def down(level: int, pair: list[Tensor]) -> list[Tensor]:
            return [b.down[level](x) for b, x in zip(branches, pair, strict=True)]

        def up(level: int, pair: list[Tensor], skips: list[Tensor]) -> list[Tensor]:
            return [b.up[level](x, s) for b, x, s in zip(branches, pair, skips, strict=True)]

        def attend(index: int, pair: list[Tensor]) -> list[Tensor]:
            return [self.colour.lca[index](*pair), self.intensity.lca[index](*pair[::-1])]

        hvi = to_hvi(images, self.k)
        at1 = [self.colour.stem(hvi), self.intensity.stem(hvi[:, 2:])]
        at2 = attend(0, down(0, at1))
        at4 = down(1, at2)
        at8 = attend(3, attend(2, down(2, at4)))  # as in the reference, LCA2 feeds only the skip
        at4 = attend(4, up(2, at8, attend(1, at4)))
        colour, intensity = up(0, attend(5, up(1, at4, at2)), at1)
        change = torch.cat([self.colour.out(colour), self.intensity.out(intensity)], dim=1)
        return from_hvi(hvi + change, self.k)
