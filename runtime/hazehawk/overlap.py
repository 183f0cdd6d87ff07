"""Running a producer ahead of its consumer."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
_JOIN_S = 2.0  # a producer blocked on its own source is left behind after this


@dataclass(frozen=True, slots=True)
class _End:
    error: BaseException | None


def read_ahead(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """`items`, pulled on another thread and never more than `depth` ahead of the consumer.

    An item counts until the consumer asks for the next. The producer's error is raised in its turn.
    """
    ready: queue.SimpleQueue[T | _End] = queue.SimpleQueue()
    room = threading.Semaphore(depth - 1)
    stop = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put(item)
                room.acquire()
                if stop.is_set():
                    break
            ready.put(_End(None))
        except BaseException as error:
            ready.put(_End(error))

    thread = threading.Thread(target=produce, name="hazehawk-reader", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), _End):
            yield item
            room.release()
        if item.error:
            raise item.error
    finally:
        stop.set()
        room.release()
        if thread is not threading.current_thread():
            thread.join(_JOIN_S)
