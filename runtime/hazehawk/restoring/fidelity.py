"""MS-SSIM and its gradient, written out so that guidance needs no PyTorch."""

from __future__ import annotations

import math
from typing import Any, cast

import cv2

from hazehawk.picture import Floats

_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # Wang's, from the finest scale
_C1, _C2 = 0.01**2, 0.03**2


class MsSsim:
    """Against one (height, width, 3) image, whose sides are multiples of 16."""

    def __init__(self, reference: Floats) -> None:
        self._scales = []
        for _ in _WEIGHTS:
            mean = _blur(reference)
            self._scales.append((reference, mean, _blur(reference**2) - mean**2 + _C2))
            reference = _halved(reference)

    def gradient(self, image: Floats) -> Floats:
        factors, slopes, x = [], [], image
        for weight, (y, mean_y, spread_y) in zip(_WEIGHTS, self._scales, strict=True):
            mean_x = _blur(x)
            spread = _blur(x * x) - mean_x**2 + spread_y
            likeness = (2 * (_blur(x * y) - mean_x * mean_y) + _C2) / spread
            by_covariance: Any = 2 / spread
            by_mean: Any = 0.0
            if weight is _WEIGHTS[-1]:  # only the coarsest scale compares brightness
                squares = mean_x**2 + mean_y**2 + _C1
                light = (2 * mean_x * mean_y + _C1) / squares
                by_mean = likeness * 2 * (mean_y - light * mean_x) / squares
                by_covariance, by_variance = by_covariance * light, by_covariance * light * likeness
                likeness = likeness * light
            else:
                by_variance = by_covariance * likeness
            by_mean = by_mean + by_variance * mean_x - by_covariance * mean_y
            slope = y * _blur(by_covariance) - x * _blur(by_variance) + _blur(by_mean)
            score = max(float(likeness.mean()), 1e-3)
            factors.append(score**weight)
            slopes.append(slope * (weight / score))
            x = _halved(x)
        total = slopes.pop()
        for slope in reversed(slopes):
            total = slope + cv2.resize(total, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        return cast(Floats, total * (math.prod(factors) / image.size))


def _blur(values: Any) -> Any:
    """With this border the filter is its own transpose."""
    return cv2.GaussianBlur(values, (11, 11), 1.5, borderType=cv2.BORDER_REFLECT)


def _halved(values: Any) -> Any:
    half = max(1, values.shape[1] // 2), max(1, values.shape[0] // 2)
    return cv2.resize(values, half, interpolation=cv2.INTER_AREA)
