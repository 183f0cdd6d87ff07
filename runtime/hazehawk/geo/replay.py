"""Locating after the flight, from logged telemetry."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable

from hazehawk.frames import Result
from hazehawk.geo.lens import Lens
from hazehawk.geo.locator import Locator
from hazehawk.geo.settings import GeoSettings
from hazehawk.geo.telemetry import Telemetry
from hazehawk.packets import Message

log = logging.getLogger("hazehawk")

_LINK_DELAY_S = 2.0  # read this far past a frame, for the messages that were then on their way


class Replay:
    """Feeds messages, as (arrival in nanoseconds, message or packet), in step with the results.

    Frames count from `start_ns` on the arrivals' clock; without it they use their `capture_ns`.
    """

    def __init__(
        self,
        settings: GeoSettings,
        messages: Iterable[tuple[int, Message | bytes]],
        *,
        system_id: int = 1,
        autopilot_id: int = 1,
        start_ns: int | None = None,
        lens: Lens | None = None,
    ) -> None:
        self._telemetry = Telemetry(system_id, autopilot_id)
        self._locator = Locator(settings, self._telemetry, lens)
        self._messages, self._start_ns = iter(messages), start_ns
        self._ahead_ns = round((settings.stale_s + _LINK_DELAY_S - settings.delay_s) * 1e9)
        self._next = next(self._messages, None)
        self._statuses: Counter[str] = Counter()

    def locate(self, result: Result) -> Result:
        capture_ns = result.capture_ns
        if self._start_ns is not None:
            capture_ns = self._start_ns + round(result.time_s * 1e9)
        while self._next and capture_ns is not None and self._next[0] < capture_ns + self._ahead_ns:
            self._telemetry.feed(self._next[1], self._next[0])
            self._next = next(self._messages, None)
        result = self._locator.locate(result, capture_ns)
        self._statuses.update([result.geo.status] if result.geo else [])
        return result

    def log_summary(self) -> None:
        missed = ", ".join(f"{n} {why}" for why, n in self._statuses.most_common() if why != "ok")
        if total := self._statuses.total():
            others = f"; the others: {missed}" if missed else ""
            log.info("Located %d of %d frames%s.", self._statuses["ok"], total, others)
