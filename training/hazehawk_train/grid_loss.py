"""The `flight` detector's loss: task-aligned assignment among the cells near each object."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from hazehawk.boxes import CELL_PX, MAX_LOG_SIDE, SIDE_PX
from hazehawk_data.dataset import IGNORED
from hazehawk_train.crops import Crops
from hazehawk_train.overlaps import iou_and_giou

_REACH = 2  # an object's candidates are the cells this near to its centre
_POSITIVES = 6


def grid_loss(grid: Tensor, crops: Crops) -> dict[str, Tensor]:
    batch, rows, columns, channels = grid.shape
    class_count = (channels - 16) // 4
    logits = grid[..., : 4 * class_count].float().reshape(batch, -1, class_count)
    shapes = grid[..., 4 * class_count :].float().reshape(batch, -1, 4)

    truth = crops.boxes_xyxy[:, :, None]
    centre, side = (
        (truth[..., :2] + truth[..., 2:]) / 2,
        (truth[..., 2:] - truth[..., :2]).clamp(min=1),
    )
    steps = torch.arange(-_REACH, _REACH + 1, device=grid.device)
    cell_xy = (centre / CELL_PX).long() + torch.cartesian_prod(steps, steps)
    x, y = cell_xy.unbind(-1)
    offset = centre / CELL_PX - (cell_xy + 0.5)
    allowed = (x >= 0) & (x < 2 * columns) & (y >= 0) & (y < 2 * rows)
    allowed &= (offset.abs() <= (side / (2 * CELL_PX)).clamp(min=1)).all(dim=-1)
    allowed &= crops.class_ids[..., None] != IGNORED
    cell = ((y // 2 * columns + x // 2) * 4 + y % 2 * 2 + x % 2) * allowed
    entry = (cell * class_count + crops.class_ids[..., None].clamp(min=0)).flatten(1)

    shape = shapes.gather(1, cell.flatten(1)[..., None].expand(-1, -1, 4)).view(*cell.shape, 4)
    middle = (cell_xy + 0.5 + shape[..., :2]) * CELL_PX
    half = shape[..., 2:].clamp(max=MAX_LOG_SIDE).exp() * (SIDE_PX / 2)
    iou, giou = iou_and_giou(
        torch.cat([middle - half, middle + half], dim=-1),
        torch.cat([centre - side / 2, centre + side / 2], dim=-1),
    )

    with torch.no_grad():
        score = logits.flatten(1).gather(1, entry).view_as(iou).sigmoid()
        quality = _assign(score, iou, cell, allowed, logits.shape[1])
        target = torch.zeros_like(logits).flatten(1)
        target = target.scatter_reduce(1, entry, quality.flatten(1), "amax").view_as(logits)
        counted = (target > 0) | ~_covered(crops.ignored_xyxy, rows, columns)
        total = quality.sum().clamp(min=batch)

    errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    wanted = torch.cat([offset, (side / SIDE_PX).log().expand_as(offset)], dim=-1)
    distance = (shape - wanted).abs().mean(dim=-1)
    return {
        "class": (errors * counted).sum() / total,
        "box": ((4 * (1 - giou) + 0.75 * distance) * quality).sum() / total,
    }


def _assign(score: Tensor, iou: Tensor, cell: Tensor, allowed: Tensor, cell_count: int) -> Tensor:
    """Each candidate's target score: up to its object's best IoU, and 0 if it is not chosen."""
    overlap = (iou + 0.02) * allowed  # the floor lets an object that nothing hits yet be learnt
    alignment = (score + 1e-6).sqrt() * overlap**4
    overlap = overlap * (alignment >= alignment.topk(_POSITIVES, dim=-1).values[..., -1:])
    claims = overlap.new_zeros(len(cell), cell_count)
    claims = claims.scatter_reduce(1, cell.flatten(1), overlap.flatten(1), "amax")
    won = (overlap > 0) & (overlap >= claims.gather(1, cell.flatten(1)).view_as(overlap))
    alignment = alignment * won
    best = (overlap * won).amax(dim=-1, keepdim=True).clamp(0.15, 1)
    return alignment / alignment.amax(dim=-1, keepdim=True).clamp(min=1e-20) * best


def _covered(regions_xyxy: Tensor, rows: int, columns: int) -> Tensor:
    """(batch, cells, 1): which cells lie in any of the regions."""

    def within(count: int, axis: int) -> Tensor:
        at = (torch.arange(2 * count, device=regions_xyxy.device) + 0.5) * CELL_PX
        return (
            (at > regions_xyxy[..., axis, None]) & (at < regions_xyxy[..., axis + 2, None])
        ).float()

    inside = within(rows, 1).transpose(1, 2) @ within(columns, 0) > 0
    return inside.view(-1, rows, 2, columns, 2).transpose(2, 3).reshape(len(inside), -1, 1)
