"""Training images held on the training device, and random views of them.

On a GPU everything here has fixed shapes and never reads a value back, so that a whole training
step can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from hazehawk.picture import Floats, Pixels, Size, fit
from hazehawk.progress import track
from hazehawk_data.dataset import IGNORED, Sample

_NIGHT_LEVEL = 52  # an image whose median brightest channel is below this was taken at night


@dataclass(frozen=True, slots=True)
class TorchDice:
    device: torch.device
    xp = torch

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def ramp(self, length: int) -> Tensor:
        return (torch.arange(length, device=self.device) + 0.5) / length

    def choose(self, weights: Tensor, count: int) -> Tensor:
        """`count` indices, drawn in proportion to `weights`."""
        totals = weights.double().cumsum(0)
        drawn = torch.searchsorted(totals, self.uniform(count) * totals[-1], right=True)
        return drawn.clamp(max=len(weights) - 1)


class Bank:
    """Images end to end in one byte tensor, no longer than `long_side`, with padded box tables."""

    def __init__(self, samples: Sequence[Sample], long_side: int, device: torch.device) -> None:
        def load(sample: Sample) -> tuple[Pixels, Floats, bool]:
            picture = sample.read(long_side)
            size = fit(picture.size_wh, min(long_side, max(picture.size_wh)))
            pixels = picture.bgr(size)
            boxes = (sample.boxes_xyxy / (picture.size_wh * 2) * (size * 2)).clip(0, size * 2)
            return pixels, boxes, bool(np.median(pixels[::8, ::8].max(axis=2)) < _NIGHT_LEVEL)

        with ThreadPoolExecutor() as pool:
            loaded = list(track(pool.map(load, samples), "Loading images", len(samples)))
        sizes = np.array([pixels.shape[1::-1] for pixels, _, _ in loaded])
        ends = sizes.prod(axis=1).cumsum()
        slots = max(1, *(len(sample.class_ids) for sample in samples))
        boxes = np.zeros((len(samples), slots, 4), np.float32)
        class_ids = np.full((len(samples), slots), IGNORED)
        self.is_night = torch.tensor([night for _, _, night in loaded], device=device)
        self._pixels = torch.empty((int(ends[-1]), 3), dtype=torch.uint8, device=device)
        for index in reversed(range(len(samples))):
            pixels, scaled, _ = loaded.pop()
            flat = torch.tensor(pixels.reshape(-1, 3))
            self._pixels[ends[index] - len(flat) : ends[index]] = flat
            boxes[index, : len(scaled)] = scaled
            class_ids[index, : len(scaled)] = samples[index].class_ids
        self._starts = torch.tensor(ends - sizes.prod(axis=1), device=device)
        self._ones = np.ones(sizes.max(axis=0)[::-1], np.uint8)
        self.sizes_wh = torch.tensor(sizes, device=device)
        self.boxes_xyxy = torch.tensor(boxes, device=device)
        self.class_ids = torch.tensor(class_ids, device=device)

    def view(
        self, index: Tensor, centre_xy: Tensor, axes: Tensor, height: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """Bilinear views in [0, 1], and a mask of where they lie inside their images.

        `axes[b] @ (dx, dy)` is the step in image `index[b]` for a step in its view.
        """
        view = self._warped if index.device.type == "cpu" else self._gathered
        views, inside = view(index, centre_xy, axes, height, width)
        return views.permute(0, 3, 1, 2).contiguous() / 255, inside

    def anywhere(self, dice: TorchDice, index: Tensor, span_wh: Tensor, size_wh: Size) -> Tensor:
        """Views of `span_wh` bank pixels, from random places, and mirrored at random."""
        centre = span_wh / 2 + dice.uniform(len(index), 2) * (self.sizes_wh[index] - span_wh)
        steps = torch.stack([span_wh[:, 0] / size_wh[0], span_wh[:, 1] / size_wh[1]], dim=1)
        steps[:, 0] *= torch.where(dice.uniform(len(index)) < 0.5, -1.0, 1.0)
        return self.view(index, centre, steps.diag_embed(), size_wh[1], size_wh[0])[0]

    def _warped(
        self, index: Tensor, centre_xy: Tensor, axes: Tensor, height: int, width: int
    ) -> tuple[Tensor, Tensor]:
        """By OpenCV. On a CPU, gathering costs more than a small network's whole step."""
        corner = centre_xy - 0.5 + axes @ torch.tensor([0.5 - width / 2, 0.5 - height / 2])
        maps = torch.cat([axes, corner[..., None]], dim=2).numpy()
        views = np.empty((len(index), height, width, 3), np.uint8)
        inside = np.zeros((len(index), height, width), np.uint8)
        for row, image in enumerate(index.tolist()):
            columns, rows = self.sizes_wh[image].tolist()
            flat = self._pixels[self._starts[image] :][: rows * columns].numpy()
            ones = self._ones[:rows, :columns]
            for source, out, how, border in (
                (flat.reshape(rows, columns, 3), views, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE),
                (ones, inside, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT),
            ):
                how |= cv2.WARP_INVERSE_MAP
                cv2.warpAffine(source, maps[row], (width, height), out[row], how, border)
        return torch.from_numpy(views), torch.from_numpy(inside).bool()[:, None]

    def _gathered(
        self, index: Tensor, centre_xy: Tensor, axes: Tensor, height: int, width: int
    ) -> tuple[Tensor, Tensor]:
        dx = torch.arange(width, device=index.device) + 0.5 - width / 2
        dy = torch.arange(height, device=index.device)[:, None] + 0.5 - height / 2
        axes, centre_xy = axes[..., None, None], centre_xy[..., None, None] - 0.5
        at = (centre_xy + axes[:, :, 0] * dx) + axes[:, :, 1] * dy
        last = self.sizes_wh[index][..., None, None] - 1
        inside = ((at >= -0.5) & (at <= last + 0.5)).all(dim=1, keepdim=True)
        at = at.clamp(min=0).minimum(last)
        low = at.long()
        share_x, share_y = (at - low)[..., None].unbind(1)
        step_x, step_y = (low < last).unbind(1)
        pitch = last[:, 0] + 1
        top = self._starts[index][:, None, None] + low[:, 1] * pitch + low[:, 0]

        def row(left: Tensor) -> Tensor:
            return self._pixels[left].float().lerp(self._pixels[left + step_x].float(), share_x)

        return row(top).lerp(row(top + step_y * pitch), share_y), inside
