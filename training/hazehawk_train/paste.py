"""Moving objects into other scenes, so that a rare class is not learnt from where it was filmed."""

from __future__ import annotations

import torch
from torch import Tensor

PATCH_PX = 64
_FEATHER_PX = 4.0


def paste(
    images: Tensor,
    middle: Tensor,
    half: Tensor,
    patches: Tensor,
    patch_half: Tensor,
    shift: Tensor,
    jitter: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Blend each (batch, count) patch's central object into a square of its own in the images.

    `jitter` in [0, 1) picks the squares. Returns the images, the pasted objects' centres, and
    which of the images' own objects, at `middle` with `half` sides, are now mostly covered.
    """
    batch, count = patch_half.shape[:2]
    across = images.shape[2] // PATCH_PX
    squares = jitter.argsort(dim=1)[:, :count]
    centres = (torch.stack([squares % across, squares // across], dim=2) + 0.5) * PATCH_PX + shift
    distance = (
        torch.arange(PATCH_PX, device=images.device) + 0.5 - PATCH_PX / 2 - shift[..., None]
    ).abs()
    edges = (
        (patch_half[..., None] + 4 * jitter[:, :count, None, None] ** 0.5 - distance) / _FEATHER_PX
        + 1
    ).clamp(0, 1)
    alpha = (edges[:, :, 1, :, None] * edges[:, :, 0, None, :] * (patch_half[..., :1, None] > 0))[
        :, :, None
    ]

    tiles = images.reshape(batch, 3, across, PATCH_PX, across, PATCH_PX).permute(0, 2, 4, 1, 3, 5)
    tiles = tiles.reshape(batch, across * across, 3, PATCH_PX, PATCH_PX)
    where = squares[..., None, None, None].expand_as(patches)
    tiles = tiles.scatter(1, where, tiles.gather(1, where).lerp(patches, alpha))
    images = tiles.view(batch, across, across, 3, PATCH_PX, PATCH_PX).permute(0, 3, 1, 4, 2, 5)

    low = torch.maximum((middle - half)[:, :, None], (centres - patch_half)[:, None])
    high = torch.minimum((middle + half)[:, :, None], (centres + patch_half)[:, None])
    shared = (high - low).clamp(min=0)
    covered = (shared[..., 0] * shared[..., 1]).sum(dim=2) > 2 * half[..., 0] * half[..., 1]
    return images.reshape(batch, 3, across * PATCH_PX, -1), centres, covered
