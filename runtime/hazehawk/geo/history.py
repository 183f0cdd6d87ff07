"""Another computer's clock on ours, and the recent values of one quantity."""

from __future__ import annotations

import bisect
import math
from typing import Generic, TypeVar

T = TypeVar("T")

KEPT_S, MAX_SAMPLES = 30.0, 8192
UNSYNCED_ERROR_S = 0.1  # the link's least delay, which arrival times cannot show
_DRIFT = 2e-4  # the most that two crystals differ by
_REORDER_S = 1.0
_MAX_ROUND_TRIP_S = 0.5


class Clock:
    """A sender's time since boot. The message that came quickest gives the offset to our clock.

    So a backlog on the link cannot pass for fresh. A TIMESYNC reply removes the link's delay too.
    """

    def __init__(self) -> None:
        self._offset_s = math.inf
        self._boot_s = self._arrived_s = -math.inf
        self._synced_offset_s, self._synced_error_s = 0.0, math.inf

    @property
    def error_s(self) -> float:
        return min(self._synced_error_s, UNSYNCED_ERROR_S)

    def has_restarted(self, boot_s: float, arrived_s: float) -> bool:
        if math.isinf(self._offset_s):
            return False
        late_s, silence_s = arrived_s - boot_s - self._offset_s, arrived_s - self._arrived_s
        booted_unheard = late_s > 2 * _REORDER_S and boot_s < silence_s + _REORDER_S
        return boot_s < self._boot_s - _REORDER_S or booted_unheard or late_s > KEPT_S

    def observe(self, boot_s: float, arrived_s: float) -> None:
        drift_s = _DRIFT * max(arrived_s - self._arrived_s, 0)
        self._offset_s = min(self._offset_s + drift_s, arrived_s - boot_s)
        self._synced_error_s += drift_s
        self._boot_s, self._arrived_s = boot_s, arrived_s

    def sync(self, sent_s: float, boot_s: float, arrived_s: float) -> None:
        """A reply to another's request, or in another epoch, fails these checks."""
        error_s, offset_s = (arrived_s - sent_s) / 2, (arrived_s + sent_s) / 2 - boot_s
        quick = 0 <= error_s <= min(_MAX_ROUND_TRIP_S / 2, self._synced_error_s)
        if quick and abs(offset_s - self._offset_s) < _REORDER_S:
            self._synced_offset_s, self._synced_error_s = offset_s, error_s

    def ours(self, boot_s: float) -> float:
        if self._synced_error_s < _MAX_ROUND_TRIP_S / 2:
            return boot_s + min(self._synced_offset_s, self._offset_s)
        return boot_s + self._offset_s


class Series(Generic[T]):
    def __init__(self) -> None:
        self._times_s: list[float] = []
        self._values: list[T] = []

    def __len__(self) -> int:
        return len(self._times_s)

    def add(self, time_s: float, value: T) -> None:
        """Samples that claim a later time were stamped by a worse estimate of the clock, and go."""
        times_s, values = self._times_s, self._values
        later = bisect.bisect_left(times_s, time_s)
        times_s[later:], values[later:] = [time_s], [value]
        old = max(bisect.bisect_left(times_s, time_s - KEPT_S), len(times_s) - MAX_SAMPLES)
        del times_s[:old], values[:old]

    def last(self, time_s: float, fresh_s: float) -> tuple[float, T] | None:
        """The newest sample up to `time_s`, if it is fresh."""
        index = bisect.bisect_right(self._times_s, time_s) - 1
        if index < 0 or time_s - self._times_s[index] > fresh_s:
            return None
        return self._times_s[index], self._values[index]

    def around(self, time_s: float, gap_s: float) -> list[tuple[float, T]]:
        """Two samples at most `gap_s` apart: those on either side, or else the last two before.

        Without one after it, the last may be half of `gap_s` old. It may then come alone.
        """
        times_s = self._times_s
        after = bisect.bisect_right(times_s, time_s)
        if not after:
            return []
        if after < len(times_s) and times_s[after] - times_s[after - 1] <= gap_s:
            chosen = [after - 1, after]
        elif time_s - times_s[after - 1] > gap_s / 2:
            return []
        elif after > 1 and times_s[after - 1] - times_s[after - 2] <= gap_s:
            chosen = [after - 2, after - 1]
        else:
            chosen = [after - 1]
        return [(times_s[index], self._values[index]) for index in chosen]
