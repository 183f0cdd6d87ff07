"""The enhancers that need no training, as baselines."""

from __future__ import annotations

from typing import Any, cast

import cv2
import numpy as np

from hazehawk.picture import Pixels, fit, resize
from hazehawk.tone import Tone

_WORKING_SIDE = 640  # the windows below are in pixels at this size
_WINDOW, _GUIDE_WINDOW, _GUIDE_EPSILON = 15, 61, 1e-3
_REMOVED, _LEAST_TRANSMISSION = 0.95, 0.1


def dark_channel_prior(image_bgr: Pixels) -> Pixels:
    """He, Sun and Tang's dehazer, with the transmission refined by a guided filter."""
    size_wh = image_bgr.shape[1], image_bgr.shape[0]
    small = resize(image_bgr, fit(size_wh, min(_WORKING_SIDE, max(size_wh))))
    dark, count = _dark(cv2.split(small)).ravel(), max(1, small.size // 3000)
    haziest = small.reshape(-1, 3)[np.argpartition(dark, -count)[-count:]]
    airlight = haziest[haziest.sum(axis=1).argmax()].clip(min=1).astype(np.float32)
    veil = _dark([plane / level for plane, level in zip(cv2.split(small), airlight, strict=True)])
    grey = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY).astype(np.float32) / 255
    gain = 1 / _guided(grey, 1 - _REMOVED * veil).clip(_LEAST_TRANSMISSION, 1)
    offset = cv2.merge([level * (1 - gain) for level in airlight])
    return Tone(cast(Any, cv2.merge([gain] * 3)), cast(Any, offset)).apply(image_bgr)


def clahe(image_bgr: Pixels) -> Pixels:
    """Contrast-limited adaptive histogram equalisation of lightness: 8x8 tiles, limit 2."""
    lab = cv2.cvtColor(image_bgr, cv2.COLOR_BGR2Lab)
    lab[..., 0] = cv2.createCLAHE(2.0, (8, 8)).apply(cv2.extractChannel(lab, 0))
    return cast(Pixels, cv2.cvtColor(lab, cv2.COLOR_Lab2BGR))


def _dark(planes: Any) -> Any:
    least = np.minimum(np.minimum(planes[0], planes[1]), planes[2])
    return cv2.erode(least, np.ones((_WINDOW, _WINDOW), np.uint8))


def _guided(guide: Any, values: Any) -> Any:
    def mean(field: Any) -> Any:
        return cv2.blur(field, (_GUIDE_WINDOW, _GUIDE_WINDOW))

    level, value = mean(guide), mean(values)
    slope = (mean(guide * values) - level * value) / (mean(guide**2) - level**2 + _GUIDE_EPSILON)
    return mean(slope) * guide + mean(value - slope * level)
