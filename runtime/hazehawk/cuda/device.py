"""What the cascade needs from a GPU and from an inference library on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from hazehawk.bundle import Stage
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
class HalfTensor:
    """A contiguous FP16 tensor in device memory."""

    memory: Memory
    shape: tuple[int, ...]

    @classmethod
    def on(cls, device: Device, shape: tuple[int, ...]) -> HalfTensor:
        return cls(device.allocate(2 * math.prod(shape)), shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.memory.pointer, False
        return {"version": 3, "shape": self.shape, "typestr": "<f2", "data": data, "strides": None}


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

    def bind(self, stage: Stage, image: HalfTensor, output: HalfTensor, stream: Handle) -> Work:
        """The stage's graph between these tensors, with working memory of its own."""

    def capture(self, stream: Handle, work: Work) -> Work:
        """The fastest way to repeat `work`, which has run once and includes bound graphs."""
