"""Haze and low-light synthesis, after the GDEIM-SF paper.

Images are float (batch, 3, height, width) in [0, 1], BGR. The arithmetic is written against the
operations that NumPy and PyTorch share, so evaluation on a CPU and training on a GPU run the same
code; a `Dice` decides which.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from hazehawk.picture import Pixels
from hazehawk_data.smog import smog

Array = Any  # a NumPy array or a torch tensor
Range = tuple[float, float]
Condition = Literal["haze", "dark", "both", "smog"]
LEARNT: tuple[Condition, ...] = ("haze", "dark", "both")  # smog is kept for evaluation

GAMMA = 2.2
_FIELD_KNOTS = 16
_BAND_PIXELS = 1 << 18  # a photograph is degraded in bands this large, to bound memory


class Dice(Protocol):
    """Random float32 arrays of one library, on one device."""

    @property
    def xp(self) -> Any: ...
    def uniform(self, *shape: int) -> Array: ...
    def normal(self, *shape: int) -> Array: ...
    def ramp(self, length: int) -> Array:
        """The centres of `length` equal steps from 0 to 1."""


class NumpyDice:
    xp = np

    def __init__(self, seed: int, name: str = "") -> None:
        """Each name has its own sequence, so an image's fate does not depend on its neighbours."""
        self.rng = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace"))])

    def uniform(self, *shape: int) -> Array:
        return self.rng.random(shape, np.float32)

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape, np.float32)

    def ramp(self, length: int) -> Array:
        return (np.arange(length, dtype=np.float32) + 0.5) / length


@dataclass(frozen=True, slots=True)
class Severity:
    """The ranges from which each image's conditions are drawn."""

    beta: Range = (0.6, 3.0)
    airlight: Range = (0.7, 1.0)
    airlight_tint: float = 0.025
    depth_ramp: Range = (1.0, 1.0)  # 1 is an oblique view, far at the top; 0 looks straight down
    depth_noise: Range = (0.1, 0.4)
    depth_near: Range = (0.3, 0.3)
    exposure_stops: Range = (1.0, 4.0)
    ambient: Range = (0.15, 0.35)
    vignette: Range = (0.0, 0.6)
    shot_noise: Range = (1e-4, 1e-2)  # drawn log-uniformly
    read_noise: Range = (1e-3, 1e-2)


STANDARD = Severity()


@dataclass(frozen=True, slots=True)
class Haze:
    transmission: Array  # (batch, 1, height, width)
    airlight: Array  # (batch, 3, 1, 1)

    def apply(self, image: Array) -> Array:
        return (image - self.airlight) * self.transmission + self.airlight


@dataclass(frozen=True, slots=True)
class Dusk:
    light: Array  # (batch, 1 or 3, height, width), the share of linear light that is left
    shot_noise: Array  # (batch, 1, 1, 1), variance per unit of light
    read_noise: Array  # (batch, 1, 1, 1), standard deviation

    @property
    def gain(self) -> Array:
        """What the pixel values are multiplied by, noise aside."""
        return self.light ** (1 / GAMMA)

    def apply(self, image: Array, dice: Dice) -> Array:
        linear = image**GAMMA * self.light
        sigma = (linear * self.shot_noise + self.read_noise**2) ** 0.5
        return (linear + sigma * dice.normal(*linear.shape)).clip(0, 1) ** (1 / GAMMA)


def between(dice: Dice, span: Range, batch: int, channels: int = 1) -> Array:
    """One uniform draw per image and channel, shaped to broadcast over images."""
    return span[0] + (span[1] - span[0]) * dice.uniform(batch, channels, 1, 1)


def log_between(dice: Dice, span: Range, batch: int, channels: int = 1) -> Array:
    return dice.xp.exp(between(dice, (math.log(span[0]), math.log(span[1])), batch, channels))


def smooth_field(dice: Dice, batch: int, height: int, width: int, blur: float = 1 / 8) -> Array:
    """Gaussian noise blurred by `blur` of the short side: zero mean, peak magnitude 1."""
    knots = dice.ramp(_FIELD_KNOTS)

    def weights(length: int) -> Array:
        sigma = max(blur * min(height, width) / length, 0.6 / _FIELD_KNOTS)
        return dice.xp.exp(-0.5 * ((dice.ramp(length)[:, None] - knots) / sigma) ** 2)

    field = weights(height) @ dice.normal(batch, 1, _FIELD_KNOTS, _FIELD_KNOTS) @ weights(width).T
    field = field - field.mean(axis=(2, 3), keepdims=True)
    return field / (_peak(dice, abs(field)) + 1e-6)


def draw_haze(
    dice: Dice, batch: int, height: int, width: int, severity: Severity = STANDARD
) -> Haze:
    ramp = between(dice, severity.depth_ramp, batch) * (1 - dice.ramp(height)[:, None])
    relief = between(dice, severity.depth_noise, batch) * smooth_field(dice, batch, height, width)
    depth = ramp + relief
    depth = depth + _peak(dice, -depth)
    near = between(dice, severity.depth_near, batch)
    depth = near + (1 - near) * depth / (_peak(dice, depth) + 1e-6)
    tint = between(dice, (-severity.airlight_tint, severity.airlight_tint), batch, 3)
    airlight = (between(dice, severity.airlight, batch) + tint).clip(0, 1)
    return Haze(dice.xp.exp(-between(dice, severity.beta, batch) * depth), airlight)


def draw_dusk(
    dice: Dice, batch: int, height: int, width: int, severity: Severity = STANDARD
) -> Dusk:
    y, x = (dice.ramp(height)[:, None] - 0.5) * height, (dice.ramp(width) - 0.5) * width
    radius_squared = (x**2 + y**2) * (4 / (height**2 + width**2))
    falloff = 1 - between(dice, severity.vignette, batch) * radius_squared
    ripple = 1 + 0.3 * smooth_field(dice, batch, height, width)
    ambient = between(dice, severity.ambient, batch)
    light = (ambient + (1 - ambient) * falloff * ripple).clip(0, 1)
    return Dusk(
        light * 2 ** -between(dice, severity.exposure_stops, batch),
        log_between(dice, severity.shot_noise, batch),
        between(dice, severity.read_noise, batch),
    )


def draw_lamps(dice: Dice, batch: int, height: int, width: int) -> Dusk:
    """Night in a town: pools of tinted lamplight in black surroundings."""
    pools = smooth_field(dice, batch, height, width, blur=1 / 12) + between(
        dice, (-0.2, 0.3), batch
    )
    warmth = between(dice, (-0.6, 1.6), batch) * (dice.ramp(3)[:, None, None] - 5 / 6) * 1.5
    lamplight = pools.clip(0, 1) ** 2 * log_between(dice, (0.15, 1.5), batch) * dice.xp.exp(warmth)
    light = lamplight + log_between(dice, (3e-4, 3e-2), batch)
    # Cameras denoise what they record, and real night frames are nearly clean.
    return Dusk(light, log_between(dice, (1e-6, 3e-4), batch), between(dice, (0, 2e-4), batch))


def expose(image_bgr: Pixels, haze: Haze | None, dusk: Dusk | None, dice: Dice) -> Pixels:
    """An 8-bit (height, width, 3) image as seen through haze and then at dusk."""
    result = np.empty_like(image_bgr)
    step = max(1, _BAND_PIXELS // image_bgr.shape[1])
    for top in range(0, len(image_bgr), step):
        rows = slice(top, top + step)
        band = image_bgr[rows].transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255
        if haze:
            band = Haze(haze.transmission[:, :, rows], haze.airlight).apply(band)
        if dusk:
            band = Dusk(dusk.light[:, :, rows], dusk.shot_noise, dusk.read_noise).apply(band, dice)
        result[rows] = np.rint(band[0] * 255).transpose(1, 2, 0)
    return result


def degrade(
    image_bgr: Pixels, condition: Condition, seed: int = 0, name: str = "", frame: int = 0
) -> Pixels:
    """The image in the weather that `seed` and `name` decide; `frame` varies only the noise."""
    if condition == "smog":
        return smog(image_bgr, NumpyDice(seed, f"{name}/smog").rng)
    height, width = image_bgr.shape[:2]
    haze = (
        draw_haze(NumpyDice(seed, f"{name}/haze"), 1, height, width)
        if condition != "dark"
        else None
    )
    dusk = (
        draw_dusk(NumpyDice(seed, f"{name}/dusk"), 1, height, width)
        if condition != "haze"
        else None
    )
    return expose(image_bgr, haze, dusk, NumpyDice(seed, f"{name}/{frame}"))


def _peak(dice: Dice, field: Array) -> Array:
    return dice.xp.amax(field, axis=(2, 3), keepdims=True)
