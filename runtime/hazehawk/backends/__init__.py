"""Inference libraries, one module each, behind one small interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hazehawk.bundle import Stage
from hazehawk.picture import Floats, Pixels, Size


class Runner(Protocol):
    """One graph at one input size, for one thread at a time."""

    def __call__(self, image: Pixels | Floats) -> Floats:
        """The output for a (height, width, 3) image, valid until the next call. No batch axis."""


class SparseRunner(Protocol):
    def __call__(self, image: Pixels, min_logit: float) -> Floats:
        """A sparse graph's boxes are right in the rows where a logit reaches `min_logit`."""


def torch_runs(detector: Stage) -> bool:
    """The torch backend maps only the few operators of `flight`."""
    return detector.contract.decoder == "grid"


def first_line(error: Exception, *, last: bool = False) -> str:
    """Of a library's long message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-last][:300]


OpenRunner = Callable[[bytes, Size, int], Runner]  # from a graph, its input size and a thread count
