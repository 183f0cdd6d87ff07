"""The papers' batches: whole frames, some as mosaics of four, some mixed with another."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from hazehawk.tone import PAD_LEVEL
from hazehawk_data.dataset import IGNORED
from hazehawk_data.degrade import between
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.crops import Crops, CropSampler

SCALE = (0.5, 1.5)
_TRANSLATION = 0.1
_MIXUP_SHARE = (0.45, 0.55)
_MAX_OBJECTS = 600  # per mosaic; any more are ignored
_QUADRANTS = ((-1, -1), (1, -1), (-1, 1), (1, 1))


@dataclass(frozen=True, slots=True)
class Mixing:
    mosaic: float  # the share of samples
    mixup: float = 0.0
    during: tuple[float, float] = (0.0, 1.0)  # the part of the budget in which both happen
    turn_deg: float = 0.0


class MosaicSampler(CropSampler):
    """Give `advance` to the recipe, so that mixing starts and stops on time."""

    def __init__(self, bank: Bank, dice: TorchDice, batch: int, side: int, mixing: Mixing) -> None:
        super().__init__(bank, dice, batch, side, weather=False, max_objects=_MAX_OBJECTS)
        self._mixing, self._active = mixing, True

    def advance(self, done: float) -> None:
        self._active = self._mixing.during[0] <= done < self._mixing.during[1]

    def __call__(self) -> Crops:
        if not self._varied:
            return super().__call__()
        crops = self._frames(self._chosen(self._mixing.mosaic))
        return self._mix(crops, self._chosen(self._mixing.mixup)) if self._mixing.mixup else crops

    def _chosen(self, share: float) -> Tensor:
        return self._dice.uniform(self._batch) < share * self._active

    def _frames(self, tiled: Tensor) -> Crops:
        """Four frames that meet at a corner, or only the first, centred on that point."""
        dice, bank, batch, side = self._dice, self._bank, self._batch, self._side
        angle = between(dice, (-1, 1), batch).view(-1).mul(self._mixing.turn_deg).deg2rad()
        mirror = torch.where(dice.uniform(batch) < 0.5, -1.0, 1.0)
        cos, sin = angle.cos(), angle.sin()
        turn = torch.stack([cos * mirror, -sin, sin * mirror, cos], dim=1).view(-1, 2, 2)
        scale = between(dice, SCALE, batch).view(-1, 1)
        slip = between(dice, (-_TRANSLATION, _TRANSLATION), batch, 2).view(-1, 2) * side

        images = torch.full((batch, 3, side, side), PAD_LEVEL / 255, device=dice.device)
        labels = []
        for place, quadrant in enumerate(torch.tensor(_QUADRANTS, device=dice.device)):
            index = dice.choose(torch.ones_like(bank.is_night), batch)
            size, used = bank.sizes_wh[index], tiled | (place == 0)
            fits = torch.where(tiled, side / 2 / size.amin(dim=1), side / size.amax(dim=1))
            zoom = scale * fits[:, None]
            centre = size / 2 * (1 - quadrant * tiled[:, None]) + slip / zoom
            view, inside = self._view(index, centre, turn / zoom[:, :, None], side, side)
            shown = inside & used.view(-1, 1, 1, 1)
            images = torch.where(shown, self._recolour(dice, view), images)
            low, high = bank.boxes_xyxy[index].chunk(2, dim=2)
            middle = (((low + high) / 2 - centre[:, None]) * zoom[:, None]) @ turn + side / 2
            half = (((high - low) / 2 * zoom[:, None]) ** 2 @ turn**2).sqrt() * used.view(-1, 1, 1)
            labels.append((middle, half, bank.class_ids[index]))
        return self._label(images, *(torch.cat(part, dim=1) for part in zip(*labels, strict=True)))

    def _mix(self, crops: Crops, mixed: Tensor) -> Crops:
        other = Crops(*(part.roll(1, dims=0) for part in crops))
        share = between(self._dice, _MIXUP_SHARE, self._batch) * mixed.view(-1, 1, 1, 1)
        return Crops(
            crops.images.lerp(other.images, share),
            torch.cat([crops.boxes_xyxy, other.boxes_xyxy], dim=1),
            torch.cat([crops.class_ids, other.class_ids.masked_fill(~mixed[:, None], IGNORED)], 1),
            torch.cat([crops.ignored_xyxy, other.ignored_xyxy * mixed.view(-1, 1, 1)], dim=1),
        )
