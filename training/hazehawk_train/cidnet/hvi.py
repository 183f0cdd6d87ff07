"""The HVI colour space and its inverse, for BGR (batch, 3, height, width) in [0, 1].

Both are elementwise, with no modulo and no atan2, so that they export to ONNX and hold in FP16.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_FLOOR = 1e-4  # the reference's 1e-8 is zero in FP16
_SIXTH = math.pi / 3


def to_hvi(bgr: Tensor, k: Tensor) -> Tensor:
    blue, green, red = bgr.chunk(3, dim=1)
    intensity = red.maximum(green).maximum(blue)
    chroma = intensity - red.minimum(green).minimum(blue)
    spread = chroma.clamp(_FLOOR, 1.0)
    sixths = torch.where(
        red >= intensity,
        (green - blue) / spread,
        torch.where(green >= intensity, 2 + (blue - red) / spread, 4 + (red - green) / spread),
    )
    radius = _collapse(intensity, k) * chroma / intensity.clamp(_FLOOR, 1.0)
    angle = sixths * _SIXTH
    return torch.cat([radius * angle.cos(), radius * angle.sin(), intensity], dim=1)


def from_hvi(hvi: Tensor, k: Tensor) -> Tensor:
    intensity = hvi[:, 2:].clamp(0, 1)
    plane = (hvi[:, :2].clamp(-1, 1) / _collapse(intensity, k.detach())).clamp(-1, 1)
    h, v = plane.chunk(2, dim=1)
    larger, smaller = h.abs().maximum(v.abs()), h.abs().minimum(v.abs())
    slope = smaller / larger.clamp(_FLOOR, 1.0)
    saturation = (larger * (1 + slope * slope).sqrt()).clamp(0, 1)
    sixths = slope.atan() / _SIXTH
    sixths = torch.where(v.abs() > h.abs(), 1.5 - sixths, sixths)
    sixths = torch.where(h < 0, 3 - sixths, sixths)
    sixths = torch.where(v < 0, -sixths, sixths)
    apart = torch.cat([sixths + 2, sixths - 2, sixths], dim=1).abs()  # from blue, green and red
    return intensity * (1 - saturation * (apart.minimum(6 - apart) - 1).clamp(0, 1))


def _collapse(intensity: Tensor, k: Tensor) -> Tensor:
    """The radius of the colour plane, which shrinks towards black."""
    return (intensity * (math.pi / 2)).sin().clamp(_FLOOR, 1.0) ** k.clamp(0.01, 0.9)
