"""The cascade on a GPU: a ring of slots over shared streams.

While frame n is detected, frame n+1 is uploaded and enhanced and frame n-1's boxes come back.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from hazehawk.bundle import NEVER_PADDED
from hazehawk.cuda import layout
from hazehawk.cuda.device import Device, GpuBackend, Memory
from hazehawk.cuda.inputs import PinnedBuffers
from hazehawk.cuda.slot import Slot, Streams
from hazehawk.errors import InputError, attempt
from hazehawk.frames import Frame, Result
from hazehawk.overlap import Shelf, read_ahead, usable_cores
from hazehawk.picture import Picture, Pixels, Size, fit_within
from hazehawk.plan import Plan
from hazehawk.tone import Correction, Smoother, follow_share

RING = 6  # frames in flight in throughput mode
_DETECT_STREAMS = 2  # one small frame does not fill a large GPU
_SHAPES_KEPT = 4


@dataclass(slots=True)
class _History:
    memory: Memory
    time_s: float


@dataclass(frozen=True, slots=True)
class _InFlight:
    frame: Frame  # held, since the GPU may be reading its pixels
    slot: Slot
    input_wh: Size


class CudaCascade:
    def __init__(
        self, plan: Plan, device: Device, backend: GpuBackend, *, overlap: bool = True
    ) -> None:
        """Without `overlap` the same graphs run on one stream, to show what overlap buys."""
        self._plan, self._device, self._backend = plan, device, backend
        self._depth = RING if plan.options.mode == "throughput" else 1
        self._lock = threading.Lock()  # a capture must have its stream to itself
        self._shelf: Shelf[Size, Slot] = Shelf(_SHAPES_KEPT * RING)
        self._histories: weakref.WeakKeyDictionary[Smoother, _History] = weakref.WeakKeyDictionary()
        self._pinned = PinnedBuffers(device)
        with device.current():
            count = 4 + _DETECT_STREAMS
            streams = (
                [device.stream() for _ in range(count)] if overlap else [device.stream()] * count
            )
        upload, dehaze, illumination, download, *detect = streams
        self._lanes = itertools.cycle(
            [Streams(upload, dehaze, illumination, d, download) for d in detect]
        )

    def process(self, frame: Frame) -> Result:
        return self._collect(self._submit(frame.loaded(), 1))

    def stream(
        self, frames: Iterable[Frame], *, owned: bool
    ) -> Generator[Result | InputError, None, None]:
        flying: deque[_InFlight] = deque()

        def landed(keep: int) -> Iterator[Result]:
            while len(flying) > keep or (flying and self._is_done(flying[0])):
                yield self._collect(flying.popleft())

        try:
            with closing(_loaded(frames, ahead=owned and self._depth > 1)) as loaded:
                for frame in loaded:
                    if isinstance(frame, InputError):
                        yield from landed(0)
                        yield frame
                    else:
                        flying.append(self._submit(frame, self._depth - len(flying)))
                        yield from landed(self._depth - 1)
            yield from landed(0)
        except Exception:
            yield from landed(0)  # a source's failure costs none of the frames before it
            raise
        finally:
            deque(landed(0), maxlen=0)  # an abandoned frame's buffers are in use until it is done

    def correction(self, picture: Picture) -> Correction:
        return self.process(Frame(picture)).correction

    def buffer(self, size: int) -> Pixels:
        with self._lock, self._device.current():
            return self._pinned.allocate(size)

    def close(self) -> None:
        with self._lock, self._device.current():
            self._shelf.clear()
            self._device.sweep()

    def _submit(self, frame: Frame, wanted: int) -> _InFlight:
        """On meeting a shape, makes as many slots as `wanted`, so that later frames find theirs."""
        input_wh, content_wh = self._shapes(frame.read().size_wh)
        with self._lock, self._device.current():
            slot = self._shelf.take(input_wh)
            if slot is None:
                self._device.sweep()
                slot = self._new_slot(input_wh)
                for _ in range(wanted - 1):
                    self._shelf.put(input_wh, self._new_slot(input_wh))
            history, share = None, 1.0
            if frame.smoother and self._plan.enhancers:
                if history := self._histories.get(frame.smoother):
                    share = follow_share(frame.time_s - history.time_s)
                    history.time_s = frame.time_s
                else:
                    self._device.sweep()
                    history = _History(
                        self._device.allocate(layout.CORRECTION.itemsize), frame.time_s
                    )
                    self._histories[frame.smoother] = history
            slot.submit(frame, content_wh, history.memory if history else None, share)
        return _InFlight(frame, slot, input_wh)

    def _is_done(self, flight: _InFlight) -> bool:
        with self._device.current():
            return flight.slot.is_done()

    def _collect(self, flight: _InFlight) -> Result:
        with self._device.current():
            result = flight.slot.collect(flight.frame)
        self._shelf.put(flight.input_wh, flight.slot)
        return result

    def _new_slot(self, input_wh: Size) -> Slot:
        return Slot(
            self._device, self._backend, self._plan, input_wh, next(self._lanes), self._pinned
        )

    def _shapes(self, frame_wh: Size) -> tuple[Size, Size]:
        """Input and content sizes. Of fixed shapes, the smallest that shrinks the frame least.

        For a detector that has never seen padding, the one that stretches it least.
        """
        content_wh = self._plan.content_wh(frame_wh)
        if self._backend.input_sizes and self._plan.detector.contract.resize in NEVER_PADDED:
            aspect = content_wh[0] / content_wh[1]
            size = min(self._backend.input_sizes, key=lambda s: abs(math.log(s[0] / s[1] / aspect)))
            return size, size
        options = [(size, fit_within(content_wh, size)) for size in self._backend.input_sizes]
        best = max(options, key=lambda pair: (max(pair[1]), -pair[0][0] * pair[0][1]), default=None)
        return best or (self._plan.input_wh(content_wh), content_wh)


def _loaded(frames: Iterable[Frame], *, ahead: bool) -> Generator[Frame | InputError, None, None]:
    if not ahead:
        yield from (attempt(frame.loaded) for frame in frames)
        return
    with ThreadPoolExecutor(usable_cores(), "hazehawk-loader") as pool:
        loading = (pool.submit(attempt, frame.loaded) for frame in frames)
        with closing(read_ahead(loading, usable_cores() + 1)) as futures:
            yield from (future.result() for future in futures)
