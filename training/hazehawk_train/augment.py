"""What cameras, weather and the enhancers do to a training view."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk_data.degrade import (
    GAMMA,
    Dusk,
    Haze,
    Severity,
    between,
    draw_dusk,
    draw_haze,
    log_between,
    smooth_field,
)
from hazehawk_train.bank import _NIGHT_LEVEL, TorchDice

# Beyond the standard ranges: thin, dim or tinted haze, views straight down, and deeper dusk.
WIDE = Severity(
    beta=(0.4, 3.2),
    airlight=(0.5, 1.0),
    airlight_tint=0.05,
    depth_ramp=(-0.3, 1.0),
    depth_noise=(0.05, 0.7),
    depth_near=(0.1, 0.9),
    exposure_stops=(1.0, 6.5),
    vignette=(0.0, 0.8),
)
_WIDE_SHARE = 0.3
_NOISE_STEPS, _NOISE_REACH = 256, 4.0  # of `_noise_table`
_Weather = TypeVar("_Weather", Haze, Dusk)


def chance(dice: TorchDice, probability: float, batch: int) -> Tensor:
    return dice.uniform(batch, 1, 1, 1) < probability


def some_haze(dice: TorchDice, like: Tensor) -> Haze:
    standard, wide = _shapes(like)
    return _join(draw_haze(dice, *standard), draw_haze(dice, *wide, WIDE))


def drifted(dice: TorchDice, haze: Haze, share: float) -> Haze:
    """For a share of the views, like smoke or dust: in patches, and coloured."""
    batch, _, height, width = haze.transmission.shape
    chosen = chance(dice, share, batch)
    patches = smooth_field(dice, batch, height, width, 1 / 14) * between(dice, (0.3, 1.2), batch)
    warmth = dice.ramp(3)[:, None, None] * 3 - 1.5  # -1 for blue, 1 for red
    thickness = patches - warmth * between(dice, (0, 0.15), batch)
    airlight = haze.airlight + chosen * (warmth * between(dice, (-0.07, 0.1), batch) - 0.06)
    transmission = (haze.transmission.log() * (thickness * chosen).exp()).exp()
    return Haze(transmission, airlight.clamp(0, 1))


def some_dusk(dice: TorchDice, like: Tensor, noise: tuple[float, float]) -> Dusk:
    """`noise` is the range of the share of a sensor's noise that scaling down has left."""
    standard, wide = _shapes(like)
    dusk = _join(draw_dusk(dice, *standard), draw_dusk(dice, *wide, WIDE))
    left = between(dice, noise, len(like))
    return replace(dusk, shot_noise=dusk.shot_noise * left**2, read_noise=dusk.read_noise * left)


def street_haze(dice: TorchDice, like: Tensor) -> Haze:
    """Haze seen from low down: none nearby, opaque at a horizon, and maybe a figure in front."""
    batch, _, height, width = like.shape
    y, x = dice.ramp(height)[:, None], dice.ramp(width)
    horizon = between(dice, (0.0, 0.55), batch) + 0.2 * smooth_field(dice, batch, height, width)
    distance = (1 - horizon) / (y - horizon).clamp(min=0.02) - between(dice, (0.3, 1), batch)
    depth = (distance * log_between(dice, (0.2, 1.2), batch)).minimum(between(dice, (1, 4), batch))
    across = (x - between(dice, (0, 1), batch)) / between(dice, (0.06, 0.3), batch)
    down = (y - between(dice, (0.6, 1), batch)) / between(dice, (0.25, 0.6), batch)
    figure = (across**2 + down**2 < 1) & chance(dice, 0.5, batch)
    airlight = between(dice, (0.55, 0.97), batch) + between(dice, (-0.03, 0.03), batch, 3)
    return Haze(torch.exp(-depth * torch.where(figure, 0.03, 1.0)), airlight)


def flatten(dice: TorchDice, images: Tensor) -> Tensor:
    """A digest like farmland's: green or earthy, with faint texture, and some of the scene left."""
    batch, _, height, width = images.shape[-4:]
    mean = images[0].mean(dim=(2, 3), keepdim=True)
    ground = between(dice, (0.2, 0.45), batch) * log_between(dice, (0.88, 1.14), batch, 3)
    green = 1 - 3 * (dice.ramp(3)[:, None, None] - 0.5).abs()
    ground = ground * (1 + green * between(dice, (0, 0.4), batch))
    images = images[0].lerp(images, between(dice, (0.25, 1), batch))
    field = smooth_field(dice, batch, height, width) + between(dice, (-0.9, -0.1), batch)
    contrast = between(dice, (0.12, 0.45), batch) + 2 * field.clamp(min=0)
    contrast = contrast.minimum(between(dice, (0.3, 0.9), batch))  # nothing black, nothing white
    return torch.clamp(ground + (images - mean) * contrast, 0, 1)


def binned_dusk(dice: TorchDice, images: Tensor, dusk: Dusk, binning: Tensor) -> Tensor:
    """`dusk.apply` on a sensor `binning` times as wide and high, scaled down again."""
    dimmed = images * dusk.gain
    bias, spread = dusk_noise(dimmed, dusk)
    return torch.clamp(dimmed + bias + spread * dice.normal(*images.shape) / binning, 0, 1)


def dusk_noise(dimmed: Tensor, dusk: Dusk) -> tuple[Tensor, Tensor]:
    """A sensor pixel's bias and spread. Noise is clipped at black, so averaging leaves a bias."""
    variance = _power(dimmed, GAMMA) * dusk.shot_noise + dusk.read_noise**2
    unit = _power(variance, 0.5 / GAMMA)
    step = (dimmed / unit * (_NOISE_STEPS / _NOISE_REACH)).clamp(0, _NOISE_STEPS - 1).long()
    bias, spread = _noise_table(dimmed.device)
    return unit * bias.take(step), unit * spread.take(step)


def recolour(dice: TorchDice, images: Tensor) -> Tensor:
    """Vary hue, saturation, white balance, contrast and exposure."""
    batch = len(images)
    grey = images.mean(dim=1, keepdim=True)
    quadrature = (images.roll(1, 1) - images.roll(-1, 1)) / 3**0.5
    turn = between(dice, (-1, 1), batch) * torch.where(chance(dice, 0.15, batch), 3.14, 0.2)
    saturation = log_between(dice, (0.55, 1.5), batch) * ~chance(dice, 0.04, batch)
    images = (
        grey + (images - grey) * (saturation * turn.cos()) + quadrature * (saturation * turn.sin())
    )
    gain = log_between(dice, (0.7, 1.35), batch) * log_between(dice, (0.94, 1.06), batch, 3)
    gamma = log_between(dice, (0.75, 1.33), batch)
    return torch.clamp(_power(images.clamp(max=1), gamma) * gain, 0, 1)


def refocus(dice: TorchDice, images: Tensor) -> Tensor:
    """Soften or sharpen, as lenses, codecs and scalers do."""
    wide = F.pad(images, (1, 1, 1, 1), mode="replicate")  # pooling takes several times as long
    rows = wide[:, :, :-2] + wide[:, :, 1:-1] + wide[:, :, 2:]
    soft = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
    amount = between(dice, (-0.6, 0.9), len(images)) * chance(dice, 0.5, len(images))
    return images.lerp(soft, amount).clamp(0, 1)


def compress(dice: TorchDice, images: Tensor) -> Tensor:
    """Lose faint detail and colour in blocks, as a codec does. Sides are multiples of four."""
    batch, _, height, width = images.shape
    order = dice.ramp(4) * 4 - 0.5
    waves = (torch.pi * order[:, None] * dice.ramp(4)).cos()
    waves = waves / waves.norm(dim=1, keepdim=True)
    basis = torch.kron(waves, waves)
    steps = (1 + 0.4 * (order[:, None] + order)).flatten() * log_between(dice, (0.004, 0.02), batch)
    luma = images.mean(dim=1, keepdim=True)
    blocks = F.pixel_unshuffle(luma, 4).permute(0, 2, 3, 1)
    blocks = ((blocks @ basis.T / steps).round() * steps) @ basis
    chroma = F.interpolate(images - luma, scale_factor=0.5, mode="bilinear")
    chroma = F.interpolate(chroma, scale_factor=0.5, mode="bilinear")
    chroma = F.interpolate(chroma, (height, width), mode="bilinear")
    return (F.pixel_shuffle(blocks.permute(0, 3, 1, 2), 4) + chroma).clamp(0, 1)


def quantise(images: Tensor) -> Tensor:
    return (images * 255).round() / 255


def roughly_undo(dice: TorchDice, images: Tensor, haze: Haze | None, dusk: Dusk | None) -> Tensor:
    """Correct as an enhancer would, with errors of level, contrast and colour."""
    batch, _, height, width = images.shape[-4:]

    def error(size: float) -> Tensor:
        return torch.exp(
            size * (between(dice, (-1, 1), batch) + smooth_field(dice, batch, height, width))
        )

    if dusk:
        images = images / dusk.gain * (1 if haze else error(0.15))
    if haze:
        airlight = haze.airlight + between(dice, (-0.012, 0.012), batch, 3)
        thinned = haze.transmission ** between(dice, (0.7, 1.03), batch) * error(0.08)
        images = ((images - airlight) / thinned + airlight).clamp(0, 1)
        images = images * (error(0.12) if dusk else 1)
    return images.clamp(0, 1)


def is_night(images: Tensor) -> Tensor:
    """By `Bank`'s rule, for views that do not say which image they came from."""
    level = images.amax(dim=1).flatten(1).median(dim=1).values
    return level.view(-1, 1, 1, 1) < _NIGHT_LEVEL / 255


def night_gain(images: Tensor, cells_hw: tuple[int, int]) -> Tensor:
    """The smooth gain that lifts a night scene's shadows and spares what lamps already light.

    Real night has no bright twin to learn from, so this stands as the illumination's target.
    """
    energy = F.adaptive_avg_pool2d(images.amax(dim=1, keepdim=True) ** 2, cells_hw)
    level = (energy + F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)).div(2).sqrt()
    gain = ((0.55 / (level + 0.01)) ** 0.7).clamp(1, 4.5)
    return F.interpolate(gain, images.shape[2:], mode="bilinear")


def _power(values: Tensor, exponent: Tensor | float) -> Tensor:
    """On a CPU, several times as fast as `**`."""
    return (values.clamp(min=1e-16).log() * exponent).exp()


@cache
def _noise_table(device: torch.device) -> tuple[Tensor, Tensor]:
    """By encoded level, the bias and spread that clipped noise of variance 1 leaves in it."""
    levels = (torch.arange(_NOISE_STEPS)[:, None] + 0.5) * (_NOISE_REACH / _NOISE_STEPS)
    noise = torch.special.ndtri((torch.arange(1000) + 0.5) / 1000)
    errors = (levels**GAMMA + noise).clamp(min=0) ** (1 / GAMMA) - levels
    return errors.mean(dim=1).to(device), errors.std(dim=1).to(device)


def _shapes(like: Tensor) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    batch, _, height, width = like.shape
    wide = round(batch * _WIDE_SHARE)
    return (batch - wide, height, width), (wide, height, width)


def _join(first: _Weather, second: _Weather) -> _Weather:
    names = first.__dataclass_fields__
    return type(first)(*(torch.cat([getattr(first, n), getattr(second, n)]) for n in names))
