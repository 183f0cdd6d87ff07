"""GEIE, global edge information extraction, and the ConvEdgeFusion that takes its maps in."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.gml.blocks import Conv


class Sobel(nn.Module):
    """Each channel's Gx + Gy, which is blind to one diagonal, or with `magnitude` |Gx| + |Gy|."""

    kernels: Tensor

    def __init__(self, width: int, magnitude: bool = False) -> None:
        super().__init__()
        across = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([1.0, 0, -1]))
        kernels = torch.stack([across, across.T] if magnitude else [across + across.T])
        self.magnitude, self.width = magnitude, width
        self.register_buffer("kernels", kernels.repeat_interleave(width, 0)[:, None], False)

    def forward(self, features: Tensor) -> Tensor:
        def respond(kernel: Tensor) -> Tensor:
            return F.conv2d(features, kernel, padding=1, groups=self.width)

        if not self.magnitude:
            return respond(self.kernels)
        return respond(self.kernels[: self.width]).abs() + respond(self.kernels[self.width :]).abs()


class EdgePyramid(nn.Module):
    """From features at stride 4 to edge maps at strides 8, 16 and 32."""

    def __init__(self, inputs: int, widths: Sequence[int], magnitude: bool) -> None:
        super().__init__()
        self.sobel = Sobel(inputs, magnitude)
        self.projections = nn.ModuleList(Conv(inputs, width) for width in widths)

    def forward(self, features: Tensor) -> list[Tensor]:
        edges, maps = self.sobel(features), []
        for project in self.projections:
            edges = F.max_pool2d(edges, 2)
            maps.append(project(edges))
        return maps


class ConvEdgeFusion(nn.Module):
    def __init__(self, edge_width: int, width: int) -> None:
        super().__init__()
        half = width // 2
        self.body = nn.Sequential(
            Conv(edge_width + width, half), Conv(half, half, 3), Conv(half, width)
        )

    def forward(self, edges: Tensor, features: Tensor) -> Tensor:
        fused: Tensor = self.body(torch.cat([edges, features], dim=1))
        return fused
