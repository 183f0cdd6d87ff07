"""A second haze, for evaluation only: patchy, tinted and compressed.

It shares no code with the haze that the models learn from. Training on it would void its use.
"""

from __future__ import annotations

from typing import cast

import cv2
import numpy as np

from hazehawk.picture import Pixels, fit
from hazehawk.tone import Tone

_GRID_SIDE = 160
_OCTAVES = (3, 6, 12)  # knots along the long side
_WAVELENGTHS = np.array([465, 540, 610]) / 540  # BGR


def smog(image_bgr: Pixels, rng: np.random.Generator) -> Pixels:
    """As thick on average as the standard haze, but in banks, with no ramp from near to far."""
    width, height = grid_wh = fit((image_bgr.shape[1], image_bgr.shape[0]), _GRID_SIDE)

    def clouds() -> np.ndarray:
        total = np.zeros((height, width))
        for knots in _OCTAVES:
            noise = rng.standard_normal([1 + side for side in fit(grid_wh, knots)[::-1]])
            total += cv2.resize(noise, grid_wh, interpolation=cv2.INTER_CUBIC) / knots
        return np.asarray((total - total.mean()) / (total.std() + 1e-9))[..., None]

    banks = np.exp(rng.uniform(0.2, 0.45) * clouds())
    thickness = rng.uniform(0.4, 1.95) * banks / banks.mean()
    # By Angstrom's law, fine particles scatter blue more than red.
    transmission = np.exp(-thickness * _WAVELENGTHS ** -rng.uniform(0, 1))
    tint = rng.uniform(-0.06, 0.1) * np.array([-1, 0.2, 0.8])  # from blue to sand
    airlight = (rng.uniform(0.62, 0.92) + tint + 0.02 * clouds()).clip(0, 1)
    veil = 255 * airlight * (1 - transmission)
    hazy = Tone(transmission.astype(np.float32), veil.astype(np.float32)).apply(image_bgr)
    jpeg = cv2.imencode(".jpg", hazy, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 81))])[1]
    return cast(Pixels, cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
