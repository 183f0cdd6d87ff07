"""Inference libraries, one module each, behind one small interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hazehawk.picture import Floats, Pixels, Size


class Runner(Protocol):
    """One graph at one input size, for one thread at a time."""

    def __call__(self, image: Pixels) -> Floats:
        """The output for a (height, width, 3) image, valid until the next call. No batch axis."""


OpenRunner = Callable[[bytes, Size, int], Runner]  # from a graph, its input size and a thread count
