"""When a stream's frames were captured, on our clock."""

from __future__ import annotations

import math

_RESET_S = 0.5  # frames are reordered by less than this; a longer step back is a reset
_WINDOW_S, _WINDOW_PACKETS = 2.0, 10


class StreamClock:
    """Maps timestamps to CLOCK_MONOTONIC by the quickest arrival: any later one is lag.

    The camera's own constant delay cannot be seen from here. Its clock may also run slow, so the
    mapping is renewed after every window in which the reader mostly waited for data. Such a reader
    has no backlog; a starved one never earns a renewal, and its frames show their age.
    """

    def __init__(self) -> None:
        self._offset_s = self._best_s = math.inf
        self._stamp_s = self._read_s = self._backlog_s = self._since_s = self._waited_s = 0.0
        self._packets = 0

    def lag_s(self, stamp_s: float, now_s: float, waited_s: float) -> float:
        """The age of a packet that has just been read, after waiting `waited_s` for it."""
        offset_s = now_s - stamp_s
        if stamp_s < self._stamp_s - _RESET_S:
            self._offset_s, self._packets = offset_s - max(0, self._backlog_s - waited_s), 0
        if not self._packets:
            self._since_s, self._waited_s, self._best_s = now_s, -waited_s, math.inf
        self._packets += 1
        self._waited_s += waited_s
        self._best_s = min(self._best_s, offset_s)
        if self._packets >= _WINDOW_PACKETS and (span_s := now_s - self._since_s) >= _WINDOW_S:
            self._packets = 0
            if self._waited_s > span_s / 2:
                self._offset_s = self._best_s
        self._offset_s = min(self._offset_s, offset_s)
        lag_s = offset_s - self._offset_s
        # Only the lag that grew while the reader was busy outlasts a reset. The rest is that of
        # a dead sender's last frames, of which MPEG-TS holds two back until its successor starts.
        busy_s = now_s - self._read_s - waited_s
        self._backlog_s = max(0, min(lag_s, self._backlog_s + busy_s) - waited_s)
        self._stamp_s, self._read_s = stamp_s, now_s
        return lag_s

    def capture_s(self, stamp_s: float) -> float:
        return stamp_s + self._offset_s
