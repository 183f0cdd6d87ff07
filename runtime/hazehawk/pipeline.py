"""The Python interface."""

from __future__ import annotations

import itertools
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hazehawk.cascades import Cascade, open_cascade
from hazehawk.detections import Detections
from hazehawk.errors import InputError, SetupError
from hazehawk.frames import Frame, Result
from hazehawk.live.address import is_live, parse_address
from hazehawk.options import Options
from hazehawk.picture import Picture, Pixels, carve, plane_shapes
from hazehawk.plan import Plan
from hazehawk.sources import Files
from hazehawk.tone import Smoother
from hazehawk.tracking import Tracker, thumbnail

Image = NDArray[Any] | Picture
Source = str | os.PathLike[str] | Files | Iterable[Image | Frame]


class Pipeline:
    """Dehaze, illumination and detect. The keywords are the fields of `Options`.

    Every method is safe from several threads, and nothing returned shares a reused buffer.
    """

    def __init__(self, model: str | os.PathLike[str] = "flight", **options: Any) -> None:
        plan = Plan.of(Options(model, **options))
        self.options, self._decode_side = plan.options, plan.decode_side
        self.classes = plan.classes
        cascade, self.backend, self.precision = open_cascade(plan)
        self._cascade: Cascade | None = cascade
        self._trackers: weakref.WeakKeyDictionary[Smoother, Tracker] = weakref.WeakKeyDictionary()
        self._track_numbers = itertools.count(1)

    def detect(self, image_bgr: Image) -> Detections:
        """What one still image shows."""
        result = self.process(image_bgr)
        if result.status != "ok":
            raise SetupError(f"{self} gave values that are not finite; run hazehawk verify")
        return result.detections

    def process(self, frame: Image | Frame) -> Result:
        """The whole result for one frame, as soon as possible. It keeps the borrowed picture."""
        frame = _frame(frame, 0, kept=False)
        return self._tracking(frame)(self._open().process(frame))

    def enhance(self, image_bgr: Image) -> Pixels:
        """A copy of one still image, corrected as the detector would see it, at full size."""
        picture = _picture(image_bgr)
        return self._open().correction(picture).apply(picture.bgr())

    def stream(self, source: Source, *, pictures: bool = False) -> Generator[Result, None, None]:
        """A result for every frame of a file, a folder or an iterable, in order.

        Damaged files cost only their own bad frames: after the last good one, `InputError` names
        them. With `pictures`, each result keeps its frame, for `Result.image`. A camera's address
        gives its newest frame's result each time, without end.
        """
        if isinstance(source, np.ndarray) and source.ndim != 4:
            raise InputError("stream takes a path or several images; for one image, call detect")
        if isinstance(source, str | os.PathLike) and is_live(source):
            from hazehawk.live.watch import watch

            seen = watch(parse_address(os.fspath(source)), self)
            return seen if pictures else (replace(result, picture=None) for result in seen)
        if isinstance(source, str | os.PathLike):
            source = Files(source)
        if isinstance(source, Files):
            whole = pictures or self.options.tile
            frames = source.frames(None if whole else self._decode_side)
            return self._results(frames, source, pictures)
        frames = (_frame(item, index, pictures) for index, item in enumerate(source))
        return self._results(frames, None, pictures)

    def input_picture(
        self, width: int, height: int, layout: Literal["bgr", "nv12", "i420"] = "bgr", **colour: Any
    ) -> Picture:
        """A picture whose planes a producer fills in place; on a GPU they are pinned memory.

        Write it again only after its result is back. `colour` is as for `Picture.from_planes`.
        """
        shapes = plane_shapes(layout, width, height)
        block = self._open().buffer(sum(map(math.prod, shapes)))
        return Picture.from_planes(*carve(block, shapes), **colour)

    def close(self) -> None:
        cascade, self._cascade = self._cascade, None
        if cascade:
            cascade.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        options = self.options
        return f"{options.model} at size {options.size} on {self.backend}, {self.precision}"

    def _open(self) -> Cascade:
        if self._cascade is None:
            raise InputError("the pipeline is closed")
        return self._cascade

    def _tracking(self, frame: Frame) -> Callable[[Result], Result]:
        """Take what tracking needs of the borrowed pixels now, and return the rest of its work."""
        if not (self.options.track and frame.smoother):
            return lambda result: result
        tracker = self._trackers.get(frame.smoother)
        if tracker is None:
            tracker = self._trackers.setdefault(frame.smoother, Tracker(self._track_numbers))
        loaded = isinstance(frame.picture, Picture)
        early = thumbnail(frame.read()) if loaded else None

        def tracked(result: Result) -> Result:
            if result.status != "ok":
                return result
            start_ns, size_wh = time.monotonic_ns(), (result.width, result.height)
            small = thumbnail(result.picture) if result.picture and not loaded else early
            found = tracker.update(result.detections, result.time_s, size_wh, small)
            spent_ms = (frame.note("track", start_ns) - start_ns) / 1e6
            return replace(result, detections=found, latency_ms=result.latency_ms + spent_ms)

        return tracked

    def _results(
        self, frames: Iterable[Frame], files: Files | None, pictures: bool
    ) -> Generator[Result, None, None]:
        pending: deque[Callable[[Result], Result]] = deque()

        def noted() -> Iterator[Frame]:
            for frame in frames:
                pending.append(self._tracking(frame))
                yield frame

        with closing(self._open().stream(noted(), owned=files is not None)) as outcomes:
            for outcome in outcomes:
                tracked = pending.popleft()
                if isinstance(outcome, Result):
                    outcome = tracked(outcome)
                    yield outcome if pictures else replace(outcome, picture=None)
                elif files:
                    files.note(outcome)
                else:
                    raise outcome
        if files:
            files.raise_faults()


def _picture(image: Image) -> Picture:
    return image if isinstance(image, Picture) else Picture.from_array(image)


def _frame(item: Image | Frame, index: int, kept: bool) -> Frame:
    frame = item if isinstance(item, Frame) else Frame(_picture(item), index=index)
    if kept and isinstance(frame.picture, Picture) and not frame.picture.on_gpu:
        # The caller may fill its buffer again.
        return replace(frame, picture=frame.picture.copy())
    return frame
