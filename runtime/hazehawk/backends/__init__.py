"""Inference libraries, one module each, behind one small interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hazehawk.picture import Floats, Pixels, Size


class Runner(Protocol):
    """One graph at one input size, for one thread at a time."""

    def __call__(self, image: Pixels) -> Floats:
        """The output for a (height, width, 3) image, valid until the next call. No batch axis."""


def first_line(error: Exception, *, last: bool = False) -> str:
    """Of a library's long message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-last][:300]


OpenRunner = Callable[[bytes, Size, int], Runner]  # from a graph, its input size and a thread count
