"""The two decoders of `image` stages. Each turns its look at one frame into a function that
restores that frame at any size."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.backends import Runner
from hazehawk.bundle import Stage
from hazehawk.errors import SetupError
from hazehawk.picture import Floats, Pixels, resize
from hazehawk.restoring.diffusion import Sampling, acc_samp
from hazehawk.restoring.patches import detail_gain
from hazehawk.tone import Tone

Restore = Callable[[Pixels], Pixels]

_OVERLAP_PX = 32


class NotFiniteError(SetupError):
    pass


class ImageStage:
    """Safe from several threads, which take turns."""

    def __init__(self, stage: Stage, runner: Runner) -> None:
        assert stage.contract.native_wh
        self._name, self._size_wh, self._runner = stage.name, stage.contract.native_wh, runner
        self._lock = threading.Lock()

    def look(self, image: Pixels, guide: Tone, weight: float) -> Restore:
        """`weight` is the network's share of the result; the rest is the image after `guide`."""
        raise NotImplementedError

    def _run(self, tensor: Floats) -> Floats:
        with self._lock:
            output = self._runner(tensor).copy()
        if not np.isfinite(output).all():
            raise NotFiniteError(f"the {self._name} stage gave values that are not finite")
        return output


class Tiled(ImageStage):
    """One pass over the image's own pixels, in tiles that fade into each other."""

    _last: tuple[object, Pixels, Floats] | None = None

    def look(self, image: Pixels, guide: Tone, weight: float) -> Restore:
        return partial(self._restore, object(), guide, weight)

    def _restore(self, frame: object, guide: Tone, weight: float, image: Pixels) -> Pixels:
        guided = guide.apply(image)
        restored = guided.copy()
        spans = map(_spans, image.shape[:2], self._size_wh[::-1])
        for (rows, fade_y), (columns, fade_x) in itertools.product(*spans):
            tile, under = guided[rows, columns], restored[rows, columns]
            change = tile + (self._tile(frame, tile) * 255 - tile) * weight - under
            under[:] = _bytes(under + change * (fade_y[:, None] * fade_x)[..., None])
        return restored

    def _tile(self, frame: object, tile: Pixels) -> Floats:
        """The last is kept for its own frame, whose picture may be asked for next."""
        last, (height, width) = self._last, tile.shape[:2]
        if last is None or last[0] is not frame or not np.array_equal(last[1], tile):
            spare = 0, self._size_wh[1] - height, 0, self._size_wh[0] - width
            padded = cv2.copyMakeBorder(tile, *spare, cv2.BORDER_REFLECT)
            self._last = last = frame, tile.copy(), self._run(shares(padded))[:height, :width]
        return last[2]


class Diffusion(ImageStage):
    """Samples at the graph's size. Finer detail gains the contrast that its surroundings did."""

    sampling = Sampling()

    def look(self, image: Pixels, guide: Tone, weight: float) -> Restore:
        small = resize(image, self._size_wh).copy()
        hazy, tone = shares(small), guide.spread(self._size_wh)
        estimate = tone.gain * hazy + tone.offset / 255

        def predict(state: Floats, ratio: float) -> Floats:
            return self._run(stacked(state, ratio, hazy, estimate))

        clear = acc_samp(predict, hazy, self.sampling)
        return partial(_carried, small, _bytes(255 * (estimate + (clear - estimate) * weight)))


DECODERS: dict[str, type[ImageStage]] = {"image": Tiled, "diffusion": Diffusion}


def stacked(state: Floats, ratio: float, condition: Floats, estimate: Floats) -> Floats:
    """The denoiser's one input: three images, one above another, over a row that holds `ratio`."""
    return np.concatenate([state, condition, estimate, np.full_like(state[:1], ratio)])


def _carried(before: Pixels, after: Pixels, image: Pixels) -> Pixels:
    """The change from `before` to `after`, made to the same frame at another size."""
    gain = detail_gain(shares(before), shares(after))
    return Tone(gain, after - gain * before).apply(image)


def _spans(length: int, side: int) -> list[tuple[slice, Floats]]:
    """Tiles along one axis, and how each fades in over the one before."""
    side = min(side, length)
    count = 1 + math.ceil((length - side) / max(1, side - _OVERLAP_PX))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    ramp = np.arange(side, dtype=np.float32) + 0.5
    fades = [(ramp / (before + side - at)).clip(max=1) for before, at in itertools.pairwise(starts)]
    parts = (slice(start, start + side) for start in starts)
    return list(zip(parts, [np.ones_like(ramp), *fades], strict=True))


def shares(pixels: Pixels | cv2.typing.MatLike) -> Floats:
    return np.asarray(pixels / np.float32(255), np.float32)


def _bytes(levels: NDArray[Any]) -> Pixels:
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)
