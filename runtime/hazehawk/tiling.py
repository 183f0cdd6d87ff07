"""A cascade that looks at the whole frame and then at tiles of it, at its own resolution."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from hazehawk.boxes import Selection
from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.overlap import one_by_one
from hazehawk.picture import Floats, Picture, Pixels, Size
from hazehawk.plan import Plan
from hazehawk.seams import Views
from hazehawk.tone import ByteTone, Correction, Tone

if TYPE_CHECKING:
    from hazehawk.cascades import Cascade

Rectangle = tuple[int, int, int, int]  # x1, y1, x2, y2

MAX_TILES = 2048
_OVERLAP = 1 / 8  # of a tile's long side, at least
_QUARTER = 0.55  # of each side of the frame
_QUARTERS_FROM = 3.25  # tiles per long side; objects then outgrow a tile before the whole sees them
_VOTE_CONF = 0.15  # a view's doubt counts towards the mean, so it must be heard
_TONE_CELL_PX = 16


class TiledCascade:
    def __init__(
        self, plan: Plan, open_inner: Callable[[Plan], Cascade], shapes: Sequence[Size] = ()
    ) -> None:
        """`shapes` are the detector's fixed inputs, if it takes no others."""
        options, classes = plan.options, plan.selection.classes
        conf = min(options.conf, _VOTE_CONF)
        inner = replace(
            plan, selection=Selection.of(classes, conf, options.max_det, options.wanted(classes))
        )
        self._plan, self._shapes = plan, shapes
        self._whole = open_inner(replace(inner, options=replace(options, mode="latency")))
        self._parts = open_inner(
            replace(inner, options=replace(options, mode="throughput"), enhancers=())
        )

    def process(self, frame: Frame) -> Result:
        frame, plan = frame.loaded(), self._plan
        picture = frame.read()
        if picture.on_gpu:
            raise InputError("this frame is in GPU memory; tiling needs it on the host")
        rectangles = lay_out(picture.size_wh, plan, self._shapes)
        whole = self._whole.process(frame)
        found, finite = whole.detections, whole.status == "ok"
        if finite and len(rectangles) > 1:
            parts = (
                Frame(partial(_cut, picture, part, whole.correction, plan), spans=frame.spans)
                for part in rectangles[1:]
            )
            seen = [found]
            with closing(self._parts.stream(parts, owned=True)) as outcomes:
                for outcome in outcomes:
                    if isinstance(outcome, InputError):
                        raise outcome
                    seen.append(outcome.detections)
                    finite &= outcome.status == "ok"
            start_ns = time.monotonic_ns()
            sizes = [(x2 - x1, y2 - y1) for x1, y1, x2, y2 in rectangles]
            scales = [math.sqrt(math.prod(plan.content_wh(wh)) / math.prod(wh)) for wh in sizes]
            found = Views(rectangles, scales).merge(seen)
            frame.note("merge", start_ns)
        found = found[found.scores >= plan.options.conf][: plan.options.max_det]
        return Result.of(frame, picture, found, whole.correction, finite=finite)

    def stream(
        self, frames: Iterable[Frame], *, owned: bool
    ) -> Generator[Result | InputError, None, None]:
        """One frame's tiles fill the cores, so only the next frame's decoding overlaps them."""
        ahead = owned and self._plan.options.mode == "throughput"
        return one_by_one(self.process, frames, ahead=ahead)

    def correction(self, picture: Picture) -> Correction:
        return self._whole.correction(picture)

    def buffer(self, size: int) -> Pixels:
        return self._whole.buffer(size)

    def close(self) -> None:
        self._whole.close()
        self._parts.close()


def lay_out(frame_wh: Size, plan: Plan, shapes: Sequence[Size] = ()) -> list[Rectangle]:
    """The whole frame, then a large frame's quarters, then the tiles that cost fewest pixels."""
    (width, height), size = frame_wh, plan.size
    contract, overlap = plan.detector.contract, int(size * _OVERLAP)

    def count(length: int, side: int) -> int:
        return 1 + max(0, math.ceil((length - side) / (side - min(overlap, side // 2))))

    def shortest(length: int) -> int:
        """The side that needs no more tiles than the longest does."""
        tiles = count(length, size)
        side = math.ceil((length + (tiles - 1) * overlap) / tiles)
        return min(size, side + -side % contract.stride)

    def counts(tile_wh: Size) -> Size:
        return count(width, tile_wh[0]), count(height, tile_wh[1])

    def grid(part_wh: Size, columns: int, rows: int) -> list[Rectangle]:
        xs, ys = _starts(width, part_wh[0], columns), _starts(height, part_wh[1], rows)
        return [(x, y, x + part_wh[0], y + part_wh[1]) for y, x in itertools.product(ys, xs)]

    rectangles = [(0, 0, width, height)]
    if min(np.subtract(plan.content_wh(frame_wh), frame_wh)) >= 0 and not shapes:
        return rectangles
    # A tile keeps its resolution if it has a size to which the cascade scales frames.
    if shapes:
        choices = [(min(w, size), min(h, size)) for w, h in shapes]
    elif contract.fixed:
        choices = [plan.input_wh(frame_wh)]
    else:
        wide, tall = (size, shortest(height)), (shortest(width), size)
        fitting = [wide] * (width >= min(size, height)) + [tall] * (height >= min(size, width))
        choices = [plan.content_wh(shape) for shape in fitting]
    tile_wh = min(choices, key=lambda wh: math.prod((*counts(wh), *wh)))
    columns, rows = counts(tile_wh)
    if columns * rows > MAX_TILES:
        raise InputError(
            f"a {width}x{height} frame is {columns * rows} tiles at size {size};"
            f" the limit is {MAX_TILES}. Raise --size"
        )
    if max(frame_wh) >= _QUARTERS_FROM * size:
        rectangles += grid((math.ceil(width * _QUARTER), math.ceil(height * _QUARTER)), 2, 2)
    rectangles += grid((min(tile_wh[0], width), min(tile_wh[1], height)), columns, rows)
    return list(dict.fromkeys(rectangles))


def _starts(length: int, side: int, count: int) -> list[int]:
    """Evenly spread from end to end, and on a chroma sample where there is a choice."""
    room = length - side
    return [room * index // (count - 1) // 2 * 2 for index in range(count - 1)] + [room]


def _cut(picture: Picture, part: Rectangle, correction: Correction, plan: Plan) -> Picture:
    """A part of the picture, corrected as it is within the whole."""
    (x1, y1, x2, y2), (width, height) = part, picture.size_wh

    def span(start: int, end: int, length: int, samples: int) -> slice:
        return slice(start * samples // length, math.ceil(end * samples / length))

    planes = tuple(
        plane[span(y1, y2, height, plane.shape[0]), span(x1, x2, width, plane.shape[1])]
        for plane in picture.planes
    )
    cut = replace(picture, planes=planes, size_wh=(x2 - x1, y2 - y1))
    if not correction.stages:
        return cut
    image = plan.scaled(cut)
    seen_wh, corrected = (image.shape[1], image.shape[0]), np.empty(image.shape, np.uint8)
    cells_wh = math.ceil(seen_wh[0] / _TONE_CELL_PX), math.ceil(seen_wh[1] / _TONE_CELL_PX)

    def crop(grid: Floats) -> Floats:
        per_px = np.array(grid.shape[1::-1]) / picture.size_wh
        step = per_px * cut.size_wh / cells_wh
        matrix = np.column_stack([np.diag(step), per_px * (x1, y1) + step / 2 - 0.5])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped = cv2.warpAffine(
            grid, matrix, cells_wh, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        return cast(Floats, warped)

    tone = Tone(crop(correction.tone.gain), crop(correction.tone.offset))
    ByteTone(tone, seen_wh).write(image, corrected)
    return Picture((corrected,), cut.size_wh)
