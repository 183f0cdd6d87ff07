"""The records socket: JSON lines to everyone who connects."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from hazehawk.daemon.listener import has_hung_up, peer_name
from hazehawk.wire import STALE_S

log = logging.getLogger("hazehawk")


@dataclass(slots=True, eq=False)
class _Outbox:
    name: str
    waiting: deque[tuple[float, str, bytes]] = field(default_factory=deque)
    warned: bool = False


class Subscribers:
    """Publishing never waits for a subscriber, and a slow one is never sent a backlog."""

    def __init__(self) -> None:
        self.dropped = 0
        self._outboxes: list[_Outbox] = []
        self._changed, self._closed = threading.Condition(), False

    def __len__(self) -> int:
        return len(self._outboxes)

    def publish(self, camera: str, line: bytes) -> None:
        now_s = time.monotonic()
        with self._changed:
            for outbox in self._outboxes:
                waiting = outbox.waiting
                if waiting and now_s - waiting[0][0] > STALE_S:
                    outbox.waiting = deque(item for item in waiting if item[1] != camera)
                    self.dropped += len(waiting) - len(outbox.waiting)
                    if not outbox.warned:
                        log.warning("The subscriber in %s is slow; it skips records.", outbox.name)
                        outbox.warned = True
                outbox.waiting.append((now_s, camera, line))
            self._changed.notify_all()

    def serve(self, client: socket.socket) -> None:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)  # the least: a few records
        outbox = _Outbox(peer_name(client))
        with self._changed:
            self._outboxes.append(outbox)
        try:
            while line := self._next(outbox, client):
                with suppress(BlockingIOError):
                    if client.recv(1, socket.MSG_DONTWAIT):
                        log.warning("Hung up on %s: it wrote to the records socket.", outbox.name)
                        return
                client.sendall(line)
        finally:
            with self._changed:
                self._outboxes.remove(outbox)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next(self, outbox: _Outbox, client: socket.socket) -> bytes | None:
        with self._changed:
            while not outbox.waiting:
                if self._closed or (not self._changed.wait(1) and has_hung_up(client)):
                    return None
            return outbox.waiting.popleft()[2]
