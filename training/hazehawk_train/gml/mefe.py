"""MEFE, multi-scale edge feature enhancement: the inner block of C3k2-MEFE."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.gml.blocks import Conv

BINS = (3, 6, 9, 12)


class EdgeEnhancer(nn.Module):
    """With `groups`, that many independent enhancers side by side."""

    def __init__(self, width: int, groups: int = 1) -> None:
        super().__init__()
        self.weigh = Conv(width, width, groups=groups, linear=True)

    def forward(self, features: Tensor) -> Tensor:
        edges: Tensor = self.weigh(features - F.avg_pool2d(features, 3, 1, 1))
        return features + edges.sigmoid()


class MEFE(nn.Module):
    def __init__(self, width: int, enhance_first: bool = False) -> None:
        """`enhance_first` enhances each pooled map before it is upsampled, and not after."""
        super().__init__()
        part = width // len(BINS)
        self.scales = nn.ModuleList(
            nn.Sequential(
                Conv(width, part),
                Conv(part, part, 3, groups=part),
                EdgeEnhancer(part) if enhance_first else nn.Identity(),
            )
            for _ in BINS
        )
        self.enhance = nn.Identity() if enhance_first else EdgeEnhancer(width, len(BINS))
        self.local, self.merge = Conv(width, width, 3), Conv(2 * width, width)
        with torch.no_grad():  # untrained, the pooled branches would drown the local one in noise
            next(self.merge.parameters())[:, width:] = 0
        self._pool = pool_adaptively

    def forward(self, features: Tensor) -> Tensor:
        spread = [
            F.interpolate(scale(pooled), features.shape[2:], mode="bilinear", align_corners=True)
            for scale, pooled in zip(self.scales, self._pool(features), strict=True)
        ]
        context = self.enhance(torch.cat(spread, dim=1))
        merged: Tensor = self.merge(torch.cat([self.local(features), context], dim=1))
        return merged

    def fold(self) -> None:
        self._pool = pool_by_matrices


def pool_adaptively(features: Tensor) -> list[Tensor]:
    return [F.adaptive_avg_pool2d(features, bins) for bins in BINS]


def pool_by_matrices(features: Tensor) -> list[Tensor]:
    """The same as two matrix products, since ONNX has no pooling into uneven bins."""
    pooled = _averages(features, 2).T @ (features @ _averages(features, 3))
    ends = list(itertools.accumulate(BINS, initial=0))
    return [pooled[:, :, low:high, low:high] for low, high in itertools.pairwise(ends)]


def _averages(features: Tensor, axis: int) -> Tensor:
    """(length, every bin of every scale): the weights that average each bin along an axis."""
    length, device = features.shape[axis], features.device
    counts = torch.tensor([bins for bins in BINS for _ in range(bins)], device=device)
    index = torch.tensor([index for bins in BINS for index in range(bins)], device=device)
    at = torch.arange(length, device=device)[:, None] * counts - index * length
    inside = ((at > -counts) & (at < length)).to(features.dtype)
    return inside / inside.sum(dim=0, keepdim=True)
