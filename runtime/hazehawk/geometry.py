"""Areas and overlaps of boxes, each x1, y1, x2, y2 along the last axis."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.floating[Any]]


def clipped(boxes: Reals, within: Reals) -> Reals:
    low = np.maximum(boxes[..., :2], within[..., :2])
    return np.concatenate([low, np.minimum(boxes[..., 2:], within[..., 2:])], axis=-1)


def areas(boxes: Reals) -> Reals:
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return np.asarray(np.maximum(width, 0) * np.maximum(height, 0))


def intersections(these: Reals, those: Reals) -> Reals:
    """(len(these), len(those)) areas."""
    return areas(clipped(these[:, None], those))


def ious(these: Reals, those: Reals) -> Reals:
    shared = intersections(these, those)
    return np.asarray(shared / (areas(these)[:, None] + areas(those) - shared).clip(1e-9))
