"""The neck: CAPR, Low-GD and High-GD gather; Inject-ASF and SAF distribute."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.gdeim.blocks import ConvNorm, Foldable, rep_vggs
from hazehawk_train.gdeim.config import STRIDES, GdeimConfig

_HEADS, _KEY, _VALUE = 4, 8, 16  # High-GD's attention
_DROP_PATH = (0.0, 0.1)


def _enlarge(features: Tensor, factor: int, mode: str = "nearest") -> Tensor:
    return features if factor == 1 else F.interpolate(features, None, float(factor), mode)


class Capr(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            ConvNorm(width, width, 3, groups=width), nn.SiLU(), ConvNorm(width, width)
        )

    def forward(self, features: Tensor) -> Tensor:
        detail: Tensor = self.body(features)
        return features + detail


class LowGd(nn.Module):
    def __init__(self, finest: int, width: int, repeats: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            ConvNorm(finest + 3 * width, width),
            nn.ReLU(inplace=True),
            rep_vggs(width, repeats),
            ConvNorm(width, 2 * width),
            nn.ReLU(inplace=True),
        )

    def forward(self, p2: Tensor, p3: Tensor, p4: Tensor, p5: Tensor) -> Sequence[Tensor]:
        """Two maps at stride 16."""
        levels = [F.avg_pool2d(p2, 4), F.avg_pool2d(p3, 2), p4, _enlarge(p5, 2, "bilinear")]
        return torch.chunk(self.body(torch.cat(levels, dim=1)), 2, dim=1)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.project = ConvNorm(width, _HEADS * (2 * _KEY + _VALUE))
        output = ConvNorm(_HEADS * _VALUE, width)
        nn.init.zeros_(output.norm.weight)
        self.output = nn.Sequential(nn.ReLU6(), output)
        self.mlp = nn.Sequential(
            ConvNorm(width, width),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.ReLU6(),
            ConvNorm(width, width),
        )
        self.drop_path = drop_path

    def forward(self, features: Tensor) -> Tensor:
        batch, _, rows, columns = features.shape
        heads = self.project(features).reshape(batch, _HEADS, 2 * _KEY + _VALUE, -1)
        query, key, value = heads.split([_KEY, _KEY, _VALUE], dim=2)
        attended = value @ (query.mT @ key).softmax(dim=-1).mT
        attended = attended.reshape(batch, _HEADS * _VALUE, rows, columns)
        features = features + self._drop(self.output(attended))
        return features + self._drop(self.mlp(features))

    def _drop(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1, 1), self.drop_path)


class HighGd(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        blocks = (TransformerBlock(3 * width, rate) for rate in _DROP_PATH)
        self.body = nn.Sequential(*blocks, nn.Conv2d(3 * width, 2 * width, 1))

    def forward(self, b3: Tensor, b4: Tensor, b5: Tensor) -> Sequence[Tensor]:
        """Two maps at stride 64."""
        levels = [F.avg_pool2d(b3, 8), F.avg_pool2d(b4, 4), F.avg_pool2d(b5, 2)]
        return torch.chunk(self.body(torch.cat(levels, dim=1)), 2, dim=1)


class Asf(Foldable):
    """A 1x1x1 Conv3D, BN and SiLU over a stack of three maps, then the maximum over the stack.

    Stacked along the batch, the maps share the convolution and BN's statistics just as in 3D.
    """

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.mix, self.factor = ConvNorm(width, width), factor

    def forward(self, local: Tensor, first: Tensor, second: Tensor) -> Tensor:
        stack = torch.cat([local, _enlarge(first, self.factor), _enlarge(second, self.factor)])
        slices = torch.unflatten(F.silu(self.mix(stack)).permute(0, 2, 3, 1), 0, (3, -1))
        return slices.amax(dim=0).permute(0, 3, 1, 2)

    def fold(self) -> nn.Module:
        return FlatAsf(self.mix, self.factor)


class FlatAsf(nn.Module):
    """With BN folded every step is per pixel, so the two coarse maps are enlarged last, as one."""

    def __init__(self, mix: nn.Module, factor: int) -> None:
        super().__init__()
        self.mix, self.factor = mix, factor

    def forward(self, local: Tensor, first: Tensor, second: Tensor) -> Tensor:
        # SiLU is not monotonic, so it must come before the maximum.
        local, first, second = (F.silu(self.mix(part)) for part in (local, first, second))
        return local.maximum(_enlarge(first.maximum(second), self.factor))


class Saf(nn.Module):
    """Adds a gated share of the high frequencies: what a binomial blur takes away."""

    blur: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("blur", taps.outer(taps).repeat(width, 1, 1, 1), persistent=False)
        self.gate = nn.Conv2d(width, width, 1)
        self.share = nn.Parameter(torch.zeros(width, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        padded = F.pad(features, (1, 1, 1, 1), mode="replicate")
        high = features - F.conv2d(padded, self.blur, groups=len(self.blur))
        return features + self.share * torch.sigmoid(self.gate(high)) * high


class Inject(nn.Module):
    """Brings two gathered maps, `factor` times coarser, into one level.

    Without ASF this is Gold-YOLO's injection, which reads only the map numbered `own`.
    """

    def __init__(self, config: GdeimConfig, factor: int, own: int, repeats: int) -> None:
        super().__init__()
        width = config.neck
        self.asf = Asf(width, factor) if config.asf else None
        self.local, self.gate, self.shift = (ConvNorm(width, width) for _ in range(3))
        self.saf = Saf(width) if config.saf else nn.Identity()
        self.blocks = rep_vggs(width, repeats)
        self.factor, self.own = 1 if config.asf else factor, own

    def forward(self, local: Tensor, gathered: Sequence[Tensor]) -> Tensor:
        guide = self.asf(local, *gathered) if self.asf else gathered[self.own]
        gate = _enlarge(F.hardsigmoid(self.gate(guide)), self.factor, "bilinear")
        shift = _enlarge(self.shift(guide), self.factor, "bilinear")
        injected: Tensor = self.blocks(self.saf(self.local(local) * gate + shift))
        return injected


class Neck(nn.Module):
    def __init__(self, config: GdeimConfig) -> None:
        super().__init__()
        width, (gathering, finest, elsewhere) = config.neck, config.repeats
        self.capr = Capr(config.widths[0]) if config.capr else nn.Identity()
        self.inputs = nn.ModuleList(ConvNorm(wide, width) for wide in config.widths[1:])
        self.low, self.high = LowGd(config.widths[0], width, gathering), HighGd(width)
        self.low3, self.low4 = Inject(config, 2, 0, finest), Inject(config, 1, 1, elsewhere)
        self.high4, self.high5 = Inject(config, 4, 0, elsewhere), Inject(config, 2, 1, elsewhere)
        self.outputs = nn.ModuleList(ConvNorm(width, config.width) for _ in STRIDES)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """From the backbone's four maps to the decoder's three."""
        p3, p4, p5 = (project(c) for project, c in zip(self.inputs, maps[1:], strict=True))
        low = self.low(self.capr(maps[0]), p3, p4, p5)
        b3, b4 = self.low3(p3, low), self.low4(p4, low)
        high = self.high(b3, b4, p5)
        levels = b3, self.high4(b4, high), self.high5(p5, high)
        return [project(level) for project, level in zip(self.outputs, levels, strict=True)]
