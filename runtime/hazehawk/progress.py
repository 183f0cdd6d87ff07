"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("hazehawk")

T = TypeVar("T")
_LOG_EVERY_S = 10.0


class Bar:
    def __init__(self, title: str, total: float | None, display: Progress | None) -> None:
        self._title, self._total, self._display = title, total, display
        self._task = display.add_task(title, total=total, note="") if display else None
        self._logged_s = time.monotonic()
        self._done = 0.0

    def advance(self, note: str = "") -> None:
        self.update(self._done + 1, note)

    def update(self, done: float, note: str = "") -> None:
        self._done = done
        if self._display and self._task is not None:
            self._display.update(self._task, completed=done, note=note)
        elif time.monotonic() - self._logged_s >= _LOG_EVERY_S:
            self._logged_s = time.monotonic()
            amount = f"{min(done / self._total, 1):.0%}" if self._total else f"{done:.0f}"
            log.info("%s: %s %s", self._title, amount, note)


@contextmanager
def progress_bar(title: str, total: float | None, *, live: bool = True) -> Iterator[Bar]:
    """`live=False` keeps to log lines, for when results scroll by on the same terminal."""
    if not (live and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield Bar(title, total, None)
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}", markup=False))
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        yield Bar(title, total, display)


def track(items: Iterable[T], title: str, total: float | None, *, live: bool = True) -> Iterator[T]:
    with progress_bar(title, total, live=live) as bar:
        for item in items:
            yield item
            bar.advance()
