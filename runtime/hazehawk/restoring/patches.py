"""Statistics of patches of (height, width, 3) images in [0, 1]: AlignOp and the dark channel."""

from __future__ import annotations

from typing import Any, cast

import cv2
import numpy as np

from hazehawk.picture import Floats

PATCH, PATCH_STEP = 37, 10
_DARK_WINDOW, _NEAR = 15, 9


def align(hazy: Floats, draft: Floats) -> Floats:
    """AlignOp: each patch of `hazy` takes the draft's mean and deviation; overlaps are averaged."""
    rows, columns = (_patches(length) for length in hazy.shape[:2])

    def averaged(values: Any, down: Any, across: Any) -> Any:
        down, across = (m / m.sum(axis=1, keepdims=True) for m in (down, across))
        return (down @ values.transpose(2, 0, 1) @ across.T).transpose(1, 2, 0)

    def moments(image: Any) -> tuple[Any, Any]:
        mean, square = (averaged(image.astype(np.float64) ** n, rows, columns) for n in (1, 2))
        return mean, np.sqrt(square - mean**2 + 1e-6)

    (mean, deviation), (draft_mean, draft_deviation) = moments(hazy), moments(draft)
    gain = draft_deviation / deviation
    gain, offset = (averaged(m, rows.T, columns.T) for m in (gain, draft_mean - gain * mean))
    return np.ascontiguousarray(gain * hazy + offset, np.float32)


def transmission(hazy: Floats) -> Floats:
    """(height, width, 1), by the dark channel prior."""
    dark, pixels = _dark_channel(hazy).ravel(), hazy.reshape(-1, 3)
    count = max(1, dark.size // 1000)
    haziest = pixels[np.argpartition(dark, -count)[-count:]]
    airlight = haziest[haziest.sum(axis=1).argmax()].clip(min=1 / 255)
    return (1 - 0.95 * _dark_channel(hazy / airlight)).clip(0.05, 1)[..., None]


def detail_gain(before: Floats, after: Floats) -> Floats:
    """How much a change multiplied local contrast; where a patch is flat, as around it."""
    gain: Any = 1.0
    for side, flat in ((PATCH, 1e-6), (_NEAR, 3e-5)):
        mean, mean_after, square, product = (
            cv2.blur(values.astype(np.float64), (side, side))
            for values in (before, after, before * before, before * after)
        )
        gain = (product - mean * mean_after + flat * gain) / (square - mean * mean + flat)
    return cast(Floats, cv2.blur(gain.clip(min=0), (_NEAR, _NEAR)).astype(np.float32))


def _patches(length: int) -> Any:
    """Which pixels each patch covers. The last is flush with the edge."""
    side = min(PATCH, length)
    starts = np.unique([*range(0, length - side, PATCH_STEP), length - side])[:, None]
    return ((np.arange(length) >= starts) & (np.arange(length) < starts + side)).astype(float)


def _dark_channel(image: Floats) -> Floats:
    return cast(Floats, cv2.erode(image.min(axis=2), np.ones((_DARK_WINDOW,) * 2, np.uint8)))
