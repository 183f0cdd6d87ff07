"""The joint loss: L1, SSIM and edges, in RGB and in HVI."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from hazehawk_train.cidnet.hvi import to_hvi

_SSIM_WEIGHT, _EDGE_WEIGHT = 0.5, 50.0
_EDGE_TAPS = (0.05, 0.25, 0.4, 0.25, 0.05)


def joint_losses(restored: Tensor, target: Tensor, k: Tensor) -> dict[str, Tensor]:
    """`k` learns through the network only: here it could shrink the error by shrinking colour."""
    in_hvi = (to_hvi(images, k.detach()) for images in (restored, target))
    return {"rgb": image_loss(restored, target), "hvi": image_loss(*in_hvi)}


def image_loss(images: Tensor, target: Tensor) -> Tensor:
    images, target = images.contiguous(), target.contiguous()
    error = images - target
    structure, edges = 1 - ssim(images, target), laplacian(error).square().mean()
    return error.abs().mean() + _SSIM_WEIGHT * structure + _EDGE_WEIGHT * edges


def ssim(x: Tensor, y: Tensor) -> Tensor:
    rows, columns = (_gaussian(length, x.device) for length in x.shape[2:])
    mean_x, mean_y, mean_xy, energy = (rows @ m @ columns.T for m in (x, y, x * y, x * x + y * y))
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    likeness = (2 * product + 0.01**2) * (2 * (mean_xy - product) + 0.03**2)
    return (likeness / ((squares + 0.01**2) * (energy - squares + 0.03**2))).mean()


def laplacian(images: Tensor) -> Tensor:
    """What is lost by going one level down a Gaussian pyramid and up again."""
    rows, columns = (_down_and_up(length, images.device) for length in images.shape[2:])
    return images - rows @ images @ columns.T


# As matrices, these separable filters cost a CPU a fraction of what depthwise convolutions do.
@cache
def _gaussian(length: int, device: torch.device) -> Tensor:
    apart = (
        torch.arange(length, device=device) - torch.arange(5, length - 5, device=device)[:, None]
    )
    weights = torch.exp(-0.5 * (apart / 1.5) ** 2) * (apart.abs() <= 5)
    return weights / weights.sum(dim=1, keepdim=True)


@cache
def _down_and_up(length: int, device: torch.device) -> Tensor:
    at, same = torch.arange(length, device=device), torch.eye(length, device=device)
    taps = [tap * same[(at + step).clamp(0, length - 1)] for step, tap in enumerate(_EDGE_TAPS, -2)]
    blur = torch.stack(taps).sum(dim=0)
    return 2 * blur[:, ::2] @ blur[::2]
