"""Convolution blocks, and their folding for export."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Foldable(nn.Module):
    def fold(self) -> nn.Module:
        """An equivalent for evaluation, with fewer layers."""
        raise NotImplementedError


def fold_within(module: nn.Module) -> None:
    for name, child in module.named_children():
        fold_within(child)
        if isinstance(child, Foldable):
            setattr(module, name, child.fold())


class ConvNorm(Foldable):
    """A convolution and batch normalisation. An even kernel is not padded."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        padding = (kernel - 1) // 2
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, momentum=0.03)

    def forward(self, features: Tensor) -> Tensor:
        normalised: Tensor = self.norm(self.conv(features))
        return normalised

    def fold(self) -> nn.Conv2d:
        return fuse_conv_bn_eval(self.conv, self.norm)


class RepVgg(Foldable):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.wide, self.point = ConvNorm(width, width, 3), ConvNorm(width, width)
        self.skip = nn.BatchNorm2d(width, momentum=0.03)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu_(self.wide(features).add_(self.point(features)).add_(self.skip(features)))

    def fold(self) -> nn.Module:
        """The two convolutions have been folded already."""
        wide, point = self.get_submodule("wide"), self.get_submodule("point")
        assert isinstance(wide, nn.Conv2d) and isinstance(point, nn.Conv2d)
        width = wide.in_channels
        identity = nn.Conv2d(width, width, 1, bias=False, device=wide.weight.device).eval()
        nn.init.dirac_(identity.weight)
        with torch.no_grad():
            for branch in (point, fuse_conv_bn_eval(identity, self.skip)):
                assert wide.bias is not None and branch.bias is not None
                wide.weight[..., 1:2, 1:2] += branch.weight
                wide.bias += branch.bias
        return nn.Sequential(wide, nn.ReLU(inplace=True))


def rep_vggs(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(RepVgg(width) for _ in range(count)))
