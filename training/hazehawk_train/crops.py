"""Batches for a detector: crops that show clear, degraded and corrected frames."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from hazehawk.tone import PAD_LEVEL
from hazehawk_data.dataset import IGNORED
from hazehawk_data.degrade import between, draw_lamps, log_between
from hazehawk_train import augment
from hazehawk_train.augment import chance
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.task import fused

FRAME_SIDE_PX = (500.0, 1150.0)  # the range of a whole frame's long side, as the network sees it
MAX_OBJECTS = 128  # per crop; any more are ignored
_OBJECT_CENTRED = 0.65  # the other crops fall anywhere, and show the clutter between objects
_SHARES = {"haze": 0.12, "dark": 0.1, "both": 0.1, "lamps": 0.03}  # the rest stay as they are
_TURN = 0.2  # radians
_CORRECTED = 0.85


class Crops(NamedTuple):
    images: Tensor  # (batch, 3, side, side)
    boxes_xyxy: Tensor  # (batch, objects, 4)
    class_ids: Tensor  # (batch, objects), IGNORED in unused rows
    ignored_xyxy: Tensor  # (batch, regions, 4), empty in unused rows


class CropSampler:
    """With `weather`, every batch holds each of the four kinds, so it needs four crops or more."""

    def __init__(
        self,
        bank: Bank,
        dice: TorchDice,
        batch: int,
        side: int,
        frame_side_px: tuple[float, float] = FRAME_SIDE_PX,
        weather: bool = True,
        max_objects: int = MAX_OBJECTS,
    ) -> None:
        self._bank, self._dice, self._batch, self._side = bank, dice, batch, side
        self._frame_side_px, self._max_objects = frame_side_px, max_objects
        self._counts = [max(1, round(share * batch)) for share in _SHARES.values() if weather]
        self._varied = True
        self._view = fused(bank.view, dice.device)
        self._recolour = fused(augment.recolour, dice.device)
        self._refocus = fused(augment.refocus, dice.device)
        frequency = torch.bincount(bank.class_ids.flatten() + 1)[bank.class_ids + 1]
        objects = (bank.class_ids != IGNORED) / frequency.sqrt()
        # Without the root, a few crowded images would supply most crops.
        per_image = objects.sum(dim=1)
        self._object_weights = objects + 1e-12
        self._image_weights = per_image.sqrt() + 0.25 * per_image.sqrt().mean() + 1e-6
        self._day_weights = self._image_weights * (~bank.is_night + 1e-6)
        self._any_weights = self._image_weights * (1 + bank.is_night)

    def plain(self, frame_side_px: float) -> CropSampler:
        """One that only crops: at one scale, and without turns, mirroring, colour or weather."""
        sampler = copy.copy(self)
        sampler._varied, sampler._counts = False, []
        sampler._frame_side_px = frame_side_px, frame_side_px
        return sampler

    def __call__(self) -> Crops:
        dice, bank, batch, side = self._dice, self._bank, self._batch, self._side
        degraded = sum(self._counts)
        index = torch.cat(
            [
                dice.choose(self._day_weights, degraded),
                dice.choose(self._any_weights, batch - degraded),
            ]
        )
        size = bank.sizes_wh[index]
        zoom = log_between(dice, self._frame_side_px, batch).view(-1, 1) / size.amax(1, True)
        zoom = zoom * log_between(dice, (0.87, 1.15) if self._varied else (1, 1), batch, 2).view(
            -1, 2
        )
        centre = self._centres(index, side / zoom)

        angle = (between(dice, (-_TURN, _TURN), batch) * chance(dice, 0.35, batch)).view(-1)
        mirror = torch.where(dice.uniform(batch) < 0.5 * self._varied, -1.0, 1.0)
        cos, sin = (angle * self._varied).cos(), (angle * self._varied).sin()
        turn = torch.stack([cos * mirror, -sin, sin * mirror, cos], dim=1).view(-1, 2, 2)
        images, inside = self._view(index, centre, turn / zoom[:, :, None], side, side)
        if self._varied:
            images = self._refocus(dice, self._recolour(dice, images))
        if degraded:
            images = self._weather(images, bank.is_night[index])
        images = torch.where(inside, images, PAD_LEVEL / 255)

        low, high = bank.boxes_xyxy[index].chunk(2, dim=2)
        middle = (((low + high) / 2 - centre[:, None]) * zoom[:, None]) @ turn + side / 2
        # The box of the turned inscribed ellipse: a turned box's own corners overstate an object.
        half = (((high - low) / 2 * zoom[:, None]) ** 2 @ turn**2).sqrt()
        return self._label(images, middle, half, bank.class_ids[index])

    def _centres(self, index: Tensor, span: Tensor) -> Tensor:
        dice, bank, batch = self._dice, self._bank, self._batch
        weights = self._object_weights[index]
        chosen = (weights / -dice.uniform(*weights.shape).clamp(min=1e-9).log()).argmax(dim=1)
        target = bank.boxes_xyxy[index, chosen].view(-1, 2, 2).mean(dim=1)
        near = target + (dice.uniform(batch, 2) - 0.5) * span * 0.8
        size = bank.sizes_wh[index]
        centre = torch.where(
            dice.uniform(batch, 1) < _OBJECT_CENTRED, near, dice.uniform(batch, 2) * size
        )
        margin = (span * 0.42).minimum(size / 2)
        return centre.maximum(margin).minimum(size - margin)

    def _weather(self, images: Tensor, is_night: Tensor) -> Tensor:
        dice = self._dice
        hazy, dark, both, lamplit, plain = torch.split(
            images, [*self._counts, self._batch - sum(self._counts)]
        )
        parts = []
        for clear, has_haze, has_dusk in (
            (hazy, True, False),
            (dark, False, True),
            (both, True, True),
        ):
            haze = augment.some_haze(dice, clear) if has_haze else None
            dusk = augment.some_dusk(dice, clear, noise=(0.15, 0.8)) if has_dusk else None
            raw = haze.apply(clear) if haze else clear
            if dusk:
                raw = augment.refocus(dice, dusk.apply(raw, dice))
            else:
                raw = raw.where(chance(dice, 0.5, len(raw)), augment.compress(dice, raw))
            raw = augment.quantise(raw)
            corrected = augment.roughly_undo(dice, raw, haze, dusk)
            parts.append(torch.where(chance(dice, _CORRECTED, len(raw)), corrected, raw))
        lamps = draw_lamps(dice, len(lamplit), self._side, self._side)
        rest = torch.cat([augment.quantise(lamps.apply(lamplit, dice)), plain])
        at_night = is_night[-len(rest) :] | (
            torch.arange(len(rest), device=dice.device) < len(lamplit)
        )
        lift = between(dice, (0.6, 1.1), len(rest)) * chance(dice, 0.7, len(rest))
        gain = augment.night_gain(rest, (4, 4)) ** (lift * at_night.view(-1, 1, 1, 1))
        return torch.cat([*parts, (rest * gain).clamp(0, 1)])

    def _label(self, images: Tensor, middle: Tensor, half: Tensor, class_ids: Tensor) -> Crops:
        boxes = torch.cat([middle - half, middle + half], dim=2).clamp(0, self._side)
        seen = boxes[..., 2:] - boxes[..., :2]
        usable = (class_ids != IGNORED) & (
            seen[..., 0] * seen[..., 1] > 1.6 * half[..., 0] * half[..., 1]
        )
        usable &= seen.amin(dim=2) >= 1
        usable &= usable.cumsum(dim=1) <= self._max_objects
        rows = usable.float().topk(min(self._max_objects, usable.shape[1]), dim=1).indices
        return Crops(
            images.contiguous(memory_format=torch.channels_last),
            boxes.gather(1, rows[..., None].expand(-1, -1, 4)),
            class_ids.masked_fill(~usable, IGNORED).gather(1, rows),
            boxes * ~usable[..., None],
        )
