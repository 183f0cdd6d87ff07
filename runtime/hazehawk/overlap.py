"""What overlapping work on threads needs: reading ahead, and taking turns with buffers."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import cv2

from hazehawk.errors import InputError, attempt
from hazehawk.frames import Frame, Result

K = TypeVar("K")
T = TypeVar("T")
_MAX_THREADS = 8  # one decoder feeds no more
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


def in_turns(
    jobs: Iterator[Callable[[], T]], pool: Executor, depth: int
) -> Generator[T, None, None]:
    """The jobs' results in order. The pool's threads take turns to fetch one, and then run it.

    So `jobs` is advanced on any of them, one at a time, at most `depth` ahead of the consumer.
    """
    fetched: queue.SimpleQueue[Future[T | _End]] = queue.SimpleQueue()
    turn = threading.Lock()

    def work() -> None:
        outcome: Future[T | _End] = Future()
        try:
            with turn:
                fetched.put(outcome)
                job = next(jobs, None)
            outcome.set_result(job() if job else _End(None))
        except BaseException as error:
            outcome.set_exception(error)

    for _ in range(depth):
        pool.submit(work)
    while not isinstance(result := fetched.get().result(), _End):
        yield result
        pool.submit(work)


@contextmanager
def opencv_unthreaded() -> Iterator[None]:
    """While frames fill the cores, OpenCV's own threads only spin. The setting is the process's."""
    before = cv2.getNumThreads()
    with ExitStack() as stack:
        if before > 1:  # of blocks that overlap, only the first has anything to put back
            cv2.setNumThreads(1)
            stack.callback(cv2.setNumThreads, before)
        yield


def one_by_one(
    process: Callable[[Frame], Result], frames: Iterable[Frame], *, ahead: bool
) -> Generator[Result | InputError, None, None]:
    """A cascade's `stream` in which at most the decoding runs `ahead`."""
    loaded = (attempt(frame.loaded) for frame in frames)
    if ahead:
        loaded = read_ahead(loaded, 2)
    with closing(loaded):
        for frame in loaded:
            yield attempt(partial(process, frame)) if isinstance(frame, Frame) else frame


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


class Shelf(Generic[K, T]):
    """Idle, reusable things by kind. Past `capacity`, the longest idle is dropped."""

    def __init__(self, capacity: int) -> None:
        self._idle: list[tuple[K, T]] = []
        self._capacity, self._lock = capacity, threading.Lock()

    def take(self, kind: K) -> T | None:
        with self._lock:
            for index, (held, thing) in enumerate(self._idle):
                if held == kind:
                    del self._idle[index]
                    return thing
        return None

    def put(self, kind: K, thing: T) -> None:
        with self._lock:
            self._idle.append((kind, thing))
            del self._idle[: -self._capacity]

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
