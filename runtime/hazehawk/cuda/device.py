"""What the cascade needs from a GPU and from an inference library on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from hazehawk.bundle import Stage
from hazehawk.errors import SetupError
from hazehawk.picture import Pixels, Size

Handle = Any  # a stream or an event
Work = Callable[[], None]  # enqueues something, and returns without waiting


@dataclass(frozen=True, slots=True, eq=False)
class Memory:
    """An allocation that is freed with its `owner`. `host` views it if it is pinned."""

    pointer: int
    size: int
    owner: object
    host: Pixels | None = None


@dataclass(frozen=True, slots=True, eq=False)
class DeviceTensor:
    """A contiguous tensor in device memory."""

    memory: Memory
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def on(cls, device: Device, shape: tuple[int, ...], dtype: str = "float16") -> DeviceTensor:
        kind = np.dtype(dtype)
        return cls(device.allocate(kind.itemsize * math.prod(shape)), shape, kind)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data, kind = (self.memory.pointer, False), self.dtype.str
        return {"version": 3, "shape": self.shape, "typestr": kind, "data": data, "strides": None}


class BrokenGpuError(SetupError):
    """There is a GPU, or a driver for one, but it cannot be used."""


class Device(Protocol):
    integrated: bool  # shares the host's memory, as Jetson does

    def __hash__(self) -> int: ...

    def current(self) -> AbstractContextManager[None]:
        """Every other method is called inside this."""

    def allocate(self, size: int) -> Memory:
        """Zeroed device memory."""

    def pin(self, size: int) -> Memory:
        """Page-locked host memory that kernels can read too."""

    def sweep(self) -> None:
        """Free what is no longer referred to. It may wait for the GPU."""

    def check_pointer(self, pointer: int) -> None:
        """Raise unless kernels may read this foreign pointer."""

    def stream(self) -> Handle: ...
    def event(self, *, timed: bool = False) -> Handle: ...
    def elapsed_ms(self, start: Handle, end: Handle) -> float: ...
    def record(self, event: Handle, stream: Handle) -> None: ...
    def wait(self, stream: Handle, event: Handle) -> None: ...
    def is_done(self, event: Handle) -> bool: ...
    def finish(self, event: Handle) -> None: ...
    def copy(self, target: int, source: int, size: int, stream: Handle) -> None: ...
    def launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        arguments: Sequence[Memory | None],
        stream: Handle,
    ) -> None: ...
    def capture(self, stream: Handle, work: Work) -> Work:
        """A replay of `work` as one CUDA graph."""


class GpuBackend(Protocol):
    input_sizes: Sequence[Size]  # the detector's fixed shapes; empty if it takes any

    def bind(self, stage: Stage, image: DeviceTensor, output: DeviceTensor, stream: Handle) -> Work:
        """The stage's graph between these tensors, with working memory of its own."""

    def capture(self, stream: Handle, work: Work) -> Work:
        """The fastest way to repeat `work`, which has run once and includes bound graphs."""


@runtime_checkable
class BoxesBackend(GpuBackend, Protocol):
    """One that also runs detectors that output boxes."""

    def output_shape(self, stage: Stage, input_wh: Size) -> tuple[int, ...]: ...
