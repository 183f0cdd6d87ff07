"""What the image stages learn from: clear views, and `flight`'s first estimate of a spoilt one."""

from __future__ import annotations

import torch
from torch import Tensor

from hazehawk.picture import Size
from hazehawk_data.degrade import Range, between, log_between
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.panels import thumbnail_panels
from hazehawk_train.tone_task import corrected


def draw_views(
    bank: Bank, dice: TorchDice, index: Tensor, size_wh: Size, step: Range | None = None
) -> Tensor:
    """Mirrored at random. With `step`, bank pixels per pixel; else most of a frame, stretched."""
    batch, size = len(index), bank.sizes_wh[index]
    if step:
        span = (size.new_tensor(size_wh) * between(dice, step, batch).view(-1, 1)).minimum(size)
    else:
        span = size * (1 - 0.5 * dice.uniform(batch, 1) ** 2) * (1 - 0.2 * dice.uniform(batch, 2))
    views = bank.anywhere(dice, index, span, size_wh)
    return torch.clamp(views.contiguous() * log_between(dice, (0.97, 1.08), batch, 3), 0, 1)


def by_day(bank: Bank, dice: TorchDice, count: int, night_weight: float = 0.0) -> Tensor:
    """Indices of images, in which real night counts for `night_weight` of a day."""
    return dice.choose(torch.where(bank.is_night, night_weight + 1e-6, 1.0), count)


class Guide:
    """A shipped `flight` stage with its gate open."""

    def __init__(self, name: str, device: torch.device) -> None:
        from hazehawk_train.checkpoint import load_checkpoint  # which imports every task

        self._network = load_checkpoint(name).model.to(device)

    @torch.no_grad()
    def __call__(self, images: Tensor, frames: Tensor | None = None) -> Tensor:
        """`images` corrected, as judged from the same views at another size or from themselves."""
        panels = thumbnail_panels(images if frames is None else frames)
        return corrected(images, *self._network(panels)[:2])


def psnr_db(images: Tensor, targets: Tensor) -> float:
    error = (images.clamp(0, 1) - targets).square().mean(dim=(1, 2, 3))
    return float(-10 * error.clamp(min=1e-10).log10().mean())
