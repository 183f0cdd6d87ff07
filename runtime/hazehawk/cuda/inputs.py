"""Getting a picture to where kernels can read it, with as few copies as its memory allows."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import numpy as np

from hazehawk.cuda.device import Device, Handle, Memory
from hazehawk.picture import Picture, Pixels, carve

_LEGACY_STREAM = 1  # as `__cuda_array_interface__` and the driver both number it
_Plane = tuple[int, tuple[int, ...], tuple[int, ...]]  # pointer, shape, strides in bytes


class PinnedBuffers:
    """The pinned memory that producers write into. Each block lives as long as a view of it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: weakref.WeakValueDictionary[int, Pixels] = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> Pixels:
        block = self._device.pin(size).host
        assert block is not None
        self._blocks[id(block)] = block
        return block

    def holding(self, picture: Picture) -> Pixels | None:
        """The one block in which all the picture's planes lie, if there is one."""
        block = self._blocks.get(id(picture.planes[0].base))
        return block if all(plane.base is block for plane in picture.planes) else None


class Inbox:
    """One slot's way in. Its buffers are free again once the slot's frame is finished.

    They grow to the largest frame seen and are otherwise never allocated again.
    """

    def __init__(self, device: Device, pinned: PinnedBuffers) -> None:
        self._device, self._pinned = device, pinned
        self._staging: Memory | None = None
        self._resident: Memory | None = None
        self._produced = device.event()

    def receive(self, picture: Picture, stream: Handle) -> list[int]:
        """Enqueue the upload, if any. Returns the fields of a Job's three channels."""
        planes = self._borrow(picture, stream) if picture.on_gpu else self._upload(picture, stream)
        fields: list[int] = []
        for pointer, shape, strides in planes:
            for channel in range(shape[2] if len(shape) == 3 else 1):
                fields += (
                    pointer + channel * strides[-1],
                    strides[0],
                    strides[1],
                    shape[1],
                    shape[0],
                )
        return fields

    def _borrow(self, picture: Picture, stream: Handle) -> list[_Plane]:
        planes = []
        for plane in picture.planes:
            described = plane.__cuda_array_interface__
            pointer, shape = described["data"][0], tuple(described["shape"])
            self._device.check_pointer(pointer)
            self._device.record(self._produced, described.get("stream") or _unstated_stream(plane))
            self._device.wait(stream, self._produced)
            planes.append((pointer, shape, described.get("strides") or _packed_strides(shape)))
        return planes

    def _upload(self, picture: Picture, stream: Handle) -> list[_Plane]:
        device, block, views = self._device, self._pinned.holding(picture), picture.planes
        if block is None:
            size = sum(plane.size for plane in views)
            if self._staging is None or self._staging.size < size:
                self._staging = device.pin(size)
            assert self._staging.host is not None
            block = self._staging.host[:size]
            views = tuple(carve(block, [plane.shape for plane in views]))
            for view, plane in zip(views, picture.planes, strict=True):
                np.copyto(view, plane)
        shift = 0
        if not device.integrated:
            if self._resident is None or self._resident.size < block.size:
                self._resident = device.allocate(block.size)
            start = block.ctypes.data
            device.copy(self._resident.pointer, start, block.size, stream)
            shift = self._resident.pointer - start
        return [(view.ctypes.data + shift, view.shape, view.strides) for view in views]


def _packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[1] * shape[2], shape[2], 1) if len(shape) == 3 else (shape[1], 1)


def _unstated_stream(array: Any) -> int:
    """PyTorch names no stream in its interface, and works on its current one."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream().cuda_stream) or _LEGACY_STREAM
    return _LEGACY_STREAM
