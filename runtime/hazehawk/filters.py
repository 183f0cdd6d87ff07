"""Other libraries' ways of resizing, for the detectors that were trained with them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hazehawk.picture import Pixels, Size


def linear(plane: Pixels, size_wh: Size) -> Pixels:
    return cast(Pixels, cv2.resize(plane, size_wh))


def antialiased(plane: Pixels, size_wh: Size) -> Pixels:
    """Pillow's bilinear filter, which widens as it shrinks."""
    if plane.shape[2:] == (2,):  # Pillow would take the second of two channels for opacity
        return np.dstack([antialiased(plane[..., at], size_wh) for at in range(2)])
    return np.asarray(Image.fromarray(plane).resize(size_wh, Image.Resampling.BILINEAR))


def torchvision(plane: Pixels, size_wh: Size) -> Pixels:
    """The same filter with 16-bit weights.

    A value in a thousand differs from Pillow's by one level, which can move a DETR's box by pixels.
    """
    for length in size_wh:
        plane = _resize_rows(cast(Pixels, cv2.transpose(plane)), length)
    return plane


BY_NAME: dict[str, Callable[[Pixels, Size], Pixels]] = {
    "linear": linear,
    "antialiased": antialiased,
    "torchvision": torchvision,
}


def _resize_rows(plane: Pixels, length: int) -> Pixels:
    rows, weights, bits = _taps(len(plane), length)
    flat = plane.reshape(len(plane), -1)
    total = np.full((length, flat.shape[1]), 1 << bits - 1, np.int32)
    for at, weight in zip(rows, weights, strict=True):
        total += flat[at] * weight[:, None]
    return (total >> bits).clip(max=255).astype(np.uint8).reshape(length, *plane.shape[1:])


@lru_cache(maxsize=16)
def _taps(source: int, length: int) -> tuple[NDArray[np.intp], NDArray[np.int32], int]:
    """Each tap's source rows and fixed-point weights, and the weights' fractional bits."""
    step = source / length
    reach, centres = max(step, 1), (np.arange(length) + 0.5) * step
    first = (centres - reach + 0.5).astype(np.intp).clip(min=0)
    rows = first + np.arange(math.ceil(2 * reach))[:, None]
    weights = (1 - np.abs(rows + 0.5 - centres) / reach).clip(min=0) * (rows < source)
    weights /= weights.sum(axis=0)
    bits = max(n for n in range(23) if weights.max() * 2**n + 0.5 < 2**15)
    return rows.clip(max=source - 1), (weights * 2**bits + 0.5).astype(np.int32), bits
