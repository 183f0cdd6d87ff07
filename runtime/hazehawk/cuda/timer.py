"""Timing a slot's stages with CUDA events, on the host's clock."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache

from hazehawk.cuda.device import Device, Handle
from hazehawk.frames import Span


class Timer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._events: list[Handle] = []
        self._used = 0

    def begin(self, *, wanted: bool) -> Callable[[Handle], None]:
        """What to call on a stream before and after each of this frame's stages."""
        if not wanted:
            return _skip
        _epoch(self._device)
        self._used = 0
        return self._mark

    def spans(self, stages: list[str]) -> list[Span]:
        """Call it once the frame is done."""
        epoch, epoch_ns = _epoch(self._device)
        # Milliseconds come as float32, so only the first event is measured from the far epoch.
        first_ns = epoch_ns + 1e6 * self._device.elapsed_ms(epoch, self._events[0])
        times = [
            int(first_ns + 1e6 * self._device.elapsed_ms(self._events[0], e)) for e in self._events
        ]
        return [
            Span(name, f"GPU {name}", *times[2 * i : 2 * i + 2]) for i, name in enumerate(stages)
        ]

    def _mark(self, stream: Handle) -> None:
        if self._used == len(self._events):
            self._events.append(self._device.event(timed=True))
        self._device.record(self._events[self._used], stream)
        self._used += 1


def _skip(stream: Handle) -> None:
    pass


@cache
def _epoch(device: Device) -> tuple[Handle, int]:
    event = device.event(timed=True)
    device.record(event, device.stream())
    device.finish(event)
    return event, time.monotonic_ns()
