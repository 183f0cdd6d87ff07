"""Talking to `hazehawk serve` from another process."""

from __future__ import annotations

import json
import math
import mmap
import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from hazehawk import memfd, wire
from hazehawk.checks import check_range
from hazehawk.errors import InputError
from hazehawk.picture import Picture, Pixels, carve, plane_shapes

Record = dict[str, Any]
_RECORDS_KEPT = 64


def subscribe(path: str | os.PathLike[str], timeout_s: float = 5.0) -> Iterator[Record]:
    """Every camera's records, until the daemon stops. Silence raises `TimeoutError`."""
    with _connect(path, timeout_s) as connection, connection.makefile("rb") as lines:
        yield from (json.loads(line) for line in lines if line.endswith(b"\n"))


class Client:
    """Pushes one camera's frames through shared memory, and receives their records.

    For one thread at a time. A wait that runs out raises `TimeoutError`, and the client stays
    usable; after a `ConnectionError`, or an `InputError` from the daemon, make a new one.
    """

    def __init__(
        self, path: str | os.PathLike[str], camera: str, timeout_s: float = 5.0, slots: int = 3
    ) -> None:
        check_range("slots", slots, 1, wire.MAX_SLOTS, whole=True)
        self.dropped = 0  # frames whose record never comes: a newer one overtook them
        self._timeout_s, self._next_id = timeout_s, 0
        self._blocks = [np.zeros(0, np.uint8)] * slots
        self._free = list(range(slots))
        self._lent: tuple[Picture, str] | None = None  # it lies in the first free slot
        self._records: deque[Record] = deque(maxlen=_RECORDS_KEPT)
        self._inbox = bytearray()
        self._socket = _connect(path, timeout_s)
        try:
            self._send(wire.message(wire.Kind.HELLO, camera.encode()))
            self._read(time.monotonic() + timeout_s)
        except BaseException:
            self._socket.close()
            raise

    def acquire(self, width: int, height: int, layout: str = "bgr", **colour: Any) -> Picture:
        """A picture in shared memory, to fill in place and then `push` with no copy.

        `colour` is as for `Picture.from_planes`. It waits if the daemon holds every slot.
        """
        shapes = plane_shapes(layout, width, height)
        size, deadline_s = sum(map(math.prod, shapes)), time.monotonic() + self._timeout_s
        while not self._free:
            self._read(deadline_s)
        if len(self._blocks[self._free[0]]) < size:
            self._blocks[self._free[0]] = self._share(self._free[0], size)
        picture = Picture.from_planes(*carve(self._blocks[self._free[0]], shapes), **colour)
        self._lent = picture, layout
        return picture

    def push(
        self, image: Pixels | Picture, frame_id: int | None = None, capture_ns: int | None = None
    ) -> int:
        """Send a BGR array or a picture, captured now or at `capture_ns` on CLOCK_MONOTONIC.

        Returns the frame's id, which by default counts up.
        """
        capture_ns = time.monotonic_ns() if capture_ns is None else capture_ns
        frame_id = self._next_id if frame_id is None else frame_id
        check_range("frame_id", frame_id, 0, 2**64 - 1, whole=True)
        check_range("capture_ns", capture_ns, 0, 2**62, whole=True)
        if not (self._lent and self._lent[0] is image):
            given = image if isinstance(image, Picture) else Picture.from_array(image)
            layout = wire.LAYOUTS[len(given.planes) - 1]
            shared = self.acquire(
                *given.size_wh, layout, matrix=given.matrix, full_range=given.full_range
            )
            for target, source in zip(shared.planes, given.planes, strict=True):
                if target.shape != source.shape:
                    raise InputError(f"a plane of {layout} is {source.shape}, not {target.shape}")
                np.copyto(target, source)
        assert self._lent
        (picture, layout), self._lent, slot = self._lent, None, self._free.pop(0)
        planes = (*picture.planes, *picture.planes[:1] * 2)[:3]
        body = wire.FRAME.pack(
            frame_id, capture_ns, slot, *picture.size_wh, wire.LAYOUTS.index(layout),
            wire.MATRICES.index(picture.matrix), picture.full_range,
            *(plane.ctypes.data - self._blocks[slot].ctypes.data for plane in planes),
            *(plane.strides[0] for plane in planes),
        )  # fmt: skip
        self._send(wire.message(wire.Kind.FRAME, body))
        self._next_id = frame_id + 1
        return frame_id

    def receive(self, timeout_s: float | None = None) -> Record:
        """The next record. One that has waited for 0.25 s gives way to a newer one."""
        deadline_s = time.monotonic() + (self._timeout_s if timeout_s is None else timeout_s)
        while not self._records:
            self._read(deadline_s)
        with suppress(TimeoutError, ConnectionError):
            while len(self._free) < len(self._blocks) and _is_stale(self._records[-1]):
                self._read(0)
        while len(self._records) > 1 and _is_stale(self._records[0]):
            self._records.popleft()
            self.dropped += 1
        return self._records.popleft()

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _share(self, slot: int, size: int) -> Pixels:
        with open(memfd.create("hazehawk"), "rb") as file:
            os.ftruncate(file.fileno(), size)
            memfd.seal_size(file.fileno())
            self._send(wire.message(wire.Kind.SLOT, wire.SLOT.pack(slot)), file.fileno())
            return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)

    def _send(self, message: bytes, *descriptors: int) -> None:
        self._socket.settimeout(self._timeout_s)
        with suppress(BrokenPipeError, ConnectionResetError):
            socket.send_fds(self._socket, [message], descriptors)
            return
        while True:  # to the daemon's last words, which say why it hung up
            self._read(time.monotonic() + self._timeout_s)

    def _read(self, deadline_s: float) -> None:
        """Take in one message."""
        start = wire.HEADER.size
        self._fill(start, deadline_s)
        kind, length = wire.read_header(self._inbox, wire.MAX_REPLY)
        self._fill(start + length, deadline_s)
        body = bytes(self._inbox[start : start + length])
        del self._inbox[: start + length]
        if kind == wire.Kind.ERROR:
            raise InputError(f"the daemon hung up: {body.decode(errors='replace')}")
        if kind == wire.Kind.DONE:
            _, slot, dropped = wire.DONE.unpack_from(body)
            self._free.append(slot)
            self.dropped += dropped
            if not dropped:
                self.dropped += len(self._records) == _RECORDS_KEPT
                self._records.append(json.loads(body[wire.DONE.size :]))

    def _fill(self, size: int, deadline_s: float) -> None:
        while len(self._inbox) < size:
            self._socket.settimeout(max(deadline_s - time.monotonic(), 1e-6))
            if not (chunk := self._socket.recv(1 << 16)):
                raise ConnectionError("the daemon closed the connection")
            self._inbox += chunk


def _is_stale(record: Record) -> bool:
    made_s = record["capture_ns"] / 1e9 + record["latency_ms"] / 1e3
    return bool(time.monotonic() - made_s > wire.STALE_S)


def _connect(path: str | os.PathLike[str], timeout_s: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout_s)
    try:
        connection.connect(os.fspath(path))
    except OSError as error:
        connection.close()
        raise ConnectionError(f"no daemon answers at {path}: {error.strerror or error}") from None
    return connection
