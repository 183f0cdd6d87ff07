"""The cascade on a CPU.

For throughput, single-threaded workers each correct and detect a frame of their own; decoding a
video and estimating its corrections go in order. For latency, all cores share one frame.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import lru_cache, partial
from typing import cast

import numpy as np

from hazehawk.backends import OpenRunner, Runner, SparseRunner
from hazehawk.boxes import decode
from hazehawk.bundle import SPARSE, Precision
from hazehawk.errors import InputError, attempt
from hazehawk.frames import Frame, Result
from hazehawk.overlap import Shelf, in_turns, opencv_unthreaded, read_ahead, usable_cores
from hazehawk.picture import Picture, Pixels, Size
from hazehawk.plan import Plan
from hazehawk.tone import (
    IDENTITY,
    PAD_LEVEL,
    ByteTone,
    Correction,
    Tone,
    gate_weight,
    thumbnail_panels,
)

_SHAPES_KEPT = 4
_REUSED_BYTES = 8 << 20
_SPARSE_FROM_LOGIT = -2.5  # a score of 0.08; below it so many boxes pass that dense is faster
_UNTOUCHED = Correction(IDENTITY, {})


class _Slot:
    """A detector and its buffers. One thread owns it, from taking it until giving it back."""

    def __init__(self, runner: Runner, input_wh: Size) -> None:
        self.runner = runner
        self.canvas = np.empty((input_wh[1], input_wh[0], 3), np.uint8)


class CpuCascade:
    def __init__(self, plan: Plan, open_runner: OpenRunner, precision: Precision) -> None:
        self._plan, self._open_runner = plan, open_runner
        self._cores = usable_cores()
        self._min_logit = float(plan.selection.min_logits.min())
        sparse = plan.detector.graphs.get(precision + SPARSE)
        self._sparse = sparse if self._min_logit >= _SPARSE_FROM_LOGIT else None
        self._detector = (self._sparse or plan.detector.graph(precision)).read()
        # The enhancers are too small for INT8 to save time on a CPU, so bundles hold none for it.
        self._enhancers = {
            stage.name: open_runner(
                stage.graphs.get(precision, stage.graphs["fp32"]).read(), stage.enhancer_wh, 1
            )
            for stage in plan.enhancers
        }
        self._enhancer_lock = threading.Lock()
        self._shelf: Shelf[tuple[Size, int], _Slot] = Shelf(_SHAPES_KEPT * self._cores)
        self._spread = lru_cache(maxsize=4)(ByteTone)
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Until then it
        # returns each frame's arrays to the kernel, and the next frame faults their pages in again.
        np.empty(_REUSED_BYTES, np.uint8)

    def process(self, frame: Frame) -> Result:
        return self._begin(frame, self._cores, owned=True)()

    def stream(
        self, frames: Iterable[Frame], *, owned: bool
    ) -> Generator[Result | InputError, None, None]:
        if self._plan.options.mode == "latency":
            for frame in frames:
                yield attempt(partial(self.process, frame))
            return
        jobs = (partial(attempt, self._begin(frame, 1, owned=owned)) for frame in frames)
        depth = 2 * self._cores + 1
        with opencv_unthreaded(), ThreadPoolExecutor(self._cores, "hazehawk-worker") as pool:
            if owned:  # a frame stays in the cache of the core that decoded it
                yield from in_turns(jobs, pool, depth)
                return
            # A caller's source may block, or be bound to a thread, so it gets one of its own.
            with closing(read_ahead(map(pool.submit, jobs), depth)) as futures:
                for future in futures:
                    yield future.result()

    def correction(self, picture: Picture) -> Correction:
        return self._estimate(Frame(picture), self._plan.scaled(picture))

    def buffer(self, size: int) -> Pixels:
        return np.zeros(size, np.uint8)

    def close(self) -> None:
        self._shelf.clear()

    def _begin(self, frame: Frame, threads: int, *, owned: bool) -> Callable[[], Result]:
        """Do what needs the frames' order or the caller's pixels, and return the rest."""
        picture = frame.picture
        if not isinstance(picture, Picture):
            return lambda: self._begin(frame.loaded(), threads, owned=True)()
        image = None

        def scaled() -> Pixels:
            nonlocal image
            if image is None:
                start_ns, image = time.monotonic_ns(), self._plan.scaled(picture)
                image = image.copy() if image is picture.planes[0] and not owned else image
                frame.note("scale", start_ns)
            return image

        if not owned:  # the source may fill its buffer again
            scaled()
        correction = None
        if frame.smoother and self._enhancers:
            correction = frame.smoother.follow(
                picture, frame.time_s, lambda: self._estimate(frame, scaled())
            )
            if correction.stages:  # here once, or each worker would spread the same maps
                self._spread(correction.tone, self._plan.content_wh(picture.size_wh))
        return lambda: self._finish(frame, picture, scaled(), correction, threads)

    def _finish(
        self,
        frame: Frame,
        picture: Picture,
        image: Pixels,
        correction: Correction | None,
        threads: int,
    ) -> Result:
        correction = correction or self._estimate(frame, image)
        height, width = image.shape[:2]
        input_wh = self._plan.input_wh((width, height))
        slot = self._shelf.take((input_wh, threads))
        slot = slot or _Slot(self._open_runner(self._detector, input_wh, threads), input_wh)
        clock_ns = time.monotonic_ns()
        left, top = origin_xy = self._plan.origin_xy((width, height), input_wh)
        content = slot.canvas[top : top + height, left : left + width]
        if correction.stages:
            self._spread(correction.tone, (width, height)).write(image, content)
        else:
            content[:] = image
        slot.canvas[top + height :] = slot.canvas[:, left + width :] = PAD_LEVEL
        slot.canvas[:top] = slot.canvas[:, :left] = PAD_LEVEL
        clock_ns = frame.note("correct", clock_ns)
        if self._sparse:
            output = cast(SparseRunner, slot.runner)(slot.canvas, self._min_logit)
        else:
            output = slot.runner(slot.canvas)
        clock_ns = frame.note("detect", clock_ns)
        finite = correction.finite and bool(np.isfinite(output).all())
        found = decode(
            output if finite else output[:0], self._plan.detector.contract, self._plan.selection,
            (width, height), picture.size_wh, origin_xy,
        )  # fmt: skip
        frame.note("boxes", clock_ns)
        self._shelf.put((input_wh, threads), slot)
        return Result.of(frame, picture, found, correction, finite=finite)

    def _estimate(self, frame: Frame, image: Pixels) -> Correction:
        if not self._enhancers:
            return _UNTOUCHED
        clock_ns = time.monotonic_ns()
        panels = thumbnail_panels(image)
        tone, weights = IDENTITY, {}
        with self._enhancer_lock:
            for stage in self._plan.enhancers:
                name, seen = stage.name, panels if tone is IDENTITY else tone.apply_each(panels)
                maps = self._enhancers[name](np.concatenate(seen)[: stage.enhancer_wh[1]])
                if not np.isfinite(maps).all():
                    return Correction(IDENTITY, {}, finite=False)
                weight = (
                    1.0 if self._plan.options.enhance == "on" else gate_weight(float(maps[0, 0, 6]))
                )
                weights[str(name)] = weight
                if weight > 0:
                    tone = tone.then(IDENTITY.towards(Tone(maps[..., :3], maps[..., 3:6]), weight))
                clock_ns = frame.note(name, clock_ns)
        return Correction(tone, weights)
