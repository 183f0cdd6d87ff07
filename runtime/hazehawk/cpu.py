"""The cascade on a CPU.

For throughput, one thread decodes and estimates the corrections, in order, while single-threaded
workers each correct and detect a frame of their own. For latency, all cores share one frame.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import lru_cache, partial

import numpy as np

from hazehawk.backends import OpenRunner, Runner
from hazehawk.boxes import decode_grid
from hazehawk.bundle import Precision
from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.overlap import read_ahead
from hazehawk.picture import Picture, Pixels, Size, resize
from hazehawk.plan import Plan
from hazehawk.tone import IDENTITY, PAD_LEVEL, THUMBNAIL_WH, Correction, Tone, gate_weight

_MAX_WORKERS = 8  # one decoder feeds no more
_SHAPES_KEPT = 4
_UNTOUCHED = Correction(IDENTITY, {})


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Slot:
    """A detector and its buffers. One thread owns it, from taking it until giving it back."""

    def __init__(self, runner: Runner, input_wh: Size, threads: int) -> None:
        self.runner, self.key = runner, (input_wh, threads)
        self.canvas = np.empty((input_wh[1], input_wh[0], 3), np.uint8)
        self.scratch = np.empty(self.canvas.shape, np.float32)


class CpuCascade:
    def __init__(self, plan: Plan, open_runner: OpenRunner, precision: Precision) -> None:
        self._plan, self._open_runner = plan, open_runner
        self._cores = min(usable_cores(), _MAX_WORKERS)
        self._detector = plan.detector.graph(precision).read()
        # The enhancers are too small for INT8 to save time on a CPU, so bundles hold none for it.
        self._enhancers = {
            stage.name: open_runner(
                stage.graphs.get(precision, stage.graphs["fp32"]).read(), THUMBNAIL_WH, 1
            )
            for stage in plan.enhancers
        }
        self._enhancer_lock, self._slot_lock = threading.Lock(), threading.Lock()
        self._idle: list[_Slot] = []
        self._spread = lru_cache(maxsize=2)(Tone.spread)

    def process(self, frame: Frame) -> Result:
        """One frame, as soon as possible."""
        return self._begin(frame, self._cores)()

    def stream(self, frames: Iterable[Frame]) -> Generator[Result | InputError, None, None]:
        """Results in order; a still that does not load gives its error instead."""
        if self._plan.options.mode == "latency":
            for frame in frames:
                yield _attempt(partial(self.process, frame))
            return
        with ThreadPoolExecutor(self._cores, "hazehawk-worker") as pool:
            begun = (pool.submit(_attempt, self._begin(frame, 1)) for frame in frames)
            with closing(read_ahead(begun, 2 * self._cores + 1)) as futures:
                for future in futures:
                    yield future.result()

    def correction(self, picture: Picture) -> Correction:
        return self._estimate(picture.bgr(self._plan.content_wh(picture.size_wh)))

    def close(self) -> None:
        with self._slot_lock:
            self._idle.clear()

    def _begin(self, frame: Frame, threads: int) -> Callable[[], Result]:
        """Do what needs the frames' order or the caller's pixels, and return the rest."""
        picture = frame.picture
        if not isinstance(picture, Picture):
            return lambda: self._begin(frame.loaded(), threads)()
        image = picture.bgr(self._plan.content_wh(picture.size_wh))
        if image is picture.planes[0]:
            image = image.copy()  # the source may fill its buffer again
        correction = None
        if frame.smoother and self._enhancers:
            correction = frame.smoother.follow(image, frame.time_s, self._estimate)
        return partial(self._finish, frame, picture, image, correction, threads)

    def _finish(
        self,
        frame: Frame,
        picture: Picture,
        image: Pixels,
        correction: Correction | None,
        threads: int,
    ) -> Result:
        correction = correction or self._estimate(image)
        height, width = image.shape[:2]
        with self._slot(self._plan.input_wh((width, height)), threads) as slot:
            content = slot.canvas[:height, :width]
            if correction.stages:
                tone = self._spread(correction.tone, (width, height))
                tone.write(image, content, slot.scratch[:height, :width])
            else:
                content[:] = image
            slot.canvas[height:] = slot.canvas[:, width:] = PAD_LEVEL
            grid = slot.runner(slot.canvas)
            found = decode_grid(grid, self._plan.selection, (width, height), picture.size_wh)
        return Result.of(frame, picture, found, correction)

    def _estimate(self, image: Pixels) -> Correction:
        if not self._enhancers:
            return _UNTOUCHED
        thumbnail = resize(image, THUMBNAIL_WH)
        tone, weights = IDENTITY, {}
        with self._enhancer_lock:
            for name, runner in self._enhancers.items():
                maps = runner(thumbnail if tone is IDENTITY else tone.apply(thumbnail))
                weight = (
                    1.0 if self._plan.options.enhance == "on" else gate_weight(float(maps[0, 0, 6]))
                )
                weights[str(name)] = weight
                if weight > 0:
                    tone = tone.then(IDENTITY.towards(Tone(maps[..., :3], maps[..., 3:6]), weight))
        return Correction(tone, weights)

    @contextmanager
    def _slot(self, input_wh: Size, threads: int) -> Iterator[_Slot]:
        with self._slot_lock:
            slot = next((s for s in reversed(self._idle) if s.key == (input_wh, threads)), None)
            if slot:
                self._idle.remove(slot)
        slot = slot or _Slot(
            self._open_runner(self._detector, input_wh, threads), input_wh, threads
        )
        yield slot
        with self._slot_lock:
            self._idle.append(slot)
            del self._idle[: -_SHAPES_KEPT * self._cores]


def _attempt(work: Callable[[], Result]) -> Result | InputError:
    try:
        return work()
    except InputError as fault:
        return fault
