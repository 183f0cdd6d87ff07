"""The frame socket: other processes lend frames in shared memory, and get their records."""

from __future__ import annotations

import logging
import math
import mmap
import os
import queue
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from hazehawk import memfd, wire
from hazehawk.daemon.listener import peer_name
from hazehawk.errors import InputError
from hazehawk.live.feed import Feed
from hazehawk.picture import Picture, plane_shapes

log = logging.getLogger("hazehawk")

_HELLO_S = 5.0
_HANDOVER_S = 0.5  # a restarted client may call before its predecessor's end has been noticed
_FUTURE_NS = 10**8


class Pushers:
    """One client at a time feeds each camera. A fault costs only that client's connection."""

    def __init__(self, feeds: Mapping[str, Feed]) -> None:
        self._feeds = feeds
        self._owners = {name: threading.Lock() for name in feeds}

    def serve(self, client: socket.socket) -> None:
        peer = peer_name(client)
        try:
            client.settimeout(_HELLO_S)
            if not (hello := _receive(client)):
                return
            name = hello[1].decode(errors="replace")
            if hello[0] != wire.Kind.HELLO:
                raise InputError("the first message must be HELLO")
            if name not in self._feeds:
                known = ", ".join(self._feeds) or "none"
                raise InputError(f"{name!r} is no pushed camera; there are: {known}")
            if not self._owners[name].acquire(timeout=_HANDOVER_S):
                raise InputError(f"another client is pushing to {name}")
            try:
                _Session(client, self._feeds[name]).run()
            finally:
                self._feeds[name].fault = "its client has gone"
                self._owners[name].release()
        except (InputError, TimeoutError) as error:
            cause = "it sent no HELLO" if isinstance(error, TimeoutError) else str(error)
            log.warning("Hung up on %s: %s.", peer, cause)
            client.send(wire.message(wire.Kind.ERROR, cause.encode()), socket.MSG_DONTWAIT)
        except ConnectionError:
            log.warning("Lost %s, which was pushing frames.", peer)


class _Session:
    """A slot is the daemon's from its FRAME until its DONE is sent."""

    def __init__(self, client: socket.socket, feed: Feed) -> None:
        self._client, self._feed = client, feed
        self._slots: dict[int, mmap.mmap] = {}  # unmapped when no picture refers to them
        self._held: set[int] = set()
        self._replies: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()

    def run(self) -> None:
        self._client.settimeout(None)
        self._client.sendall(wire.message(wire.Kind.WELCOME))
        self._feed.connections += 1
        writer = threading.Thread(target=self._reply, name="hazehawk-replies", daemon=True)
        writer.start()
        try:
            while request := _receive(self._client):
                kind, body, memory = request
                if kind == wire.Kind.SLOT and len(body) == wire.SLOT.size and memory:
                    self._slots[self._own(*wire.SLOT.unpack(body))] = memory
                elif kind == wire.Kind.FRAME and len(body) == wire.FRAME.size:
                    self._offer(body)
                else:
                    raise InputError(f"a message of kind {kind} has the wrong length or no place")
        finally:
            self._replies.put(None)
            writer.join(0.1)
            if writer.is_alive():  # on a client that does not read
                self._client.shutdown(socket.SHUT_RDWR)
                writer.join()

    def _own(self, slot: int) -> int:
        if slot >= wire.MAX_SLOTS or slot in self._held:
            raise InputError(f"slot {slot} is not yet released, or not below {wire.MAX_SLOTS}")
        return slot

    def _offer(self, body: bytes) -> None:
        frame_id, capture_ns, slot, width, height, layout, matrix, full_range, *places = (
            wire.FRAME.unpack(body)
        )
        if self._own(slot) not in self._slots:
            raise InputError(f"slot {slot} has no memory")
        if layout >= len(wire.LAYOUTS) or matrix >= len(wire.MATRICES):
            raise InputError(f"layout {layout} or matrix {matrix} is unknown")
        if not 0 <= capture_ns <= (now_ns := time.monotonic_ns()) + _FUTURE_NS:
            raise InputError(f"capture_ns {capture_ns} is not a past time on CLOCK_MONOTONIC")
        memory, planes = self._slots[slot], []
        shapes = plane_shapes(wire.LAYOUTS[layout], width, height)
        for shape, offset, pitch in zip(shapes, places[:3], places[3:], strict=False):
            row = math.prod(shape[1:])
            if pitch < row or offset + pitch * (shape[0] - 1) + row > len(memory):
                raise InputError(f"a plane's rows overlap, or end beyond the {len(memory)} bytes")
            strides = (pitch, *shape[2:], 1)
            planes.append(np.ndarray(shape, np.uint8, memory, offset, strides))

        def release(record: bytes | None) -> None:
            done = wire.DONE.pack(frame_id, slot, record is None) + (record or b"")
            self._replies.put((slot, wire.message(wire.Kind.DONE, done)))

        self._held.add(slot)
        picture = Picture(tuple(planes), (width, height), wire.MATRICES[matrix], full_range)
        self._feed.offer(picture, frame_id, min(capture_ns or now_ns, now_ns), release)

    def _reply(self) -> None:
        with suppress(OSError):
            for slot, message in iter(self._replies.get, None):
                self._held.discard(slot)
                self._client.sendall(message)


def _receive(client: socket.socket) -> tuple[int, bytes, mmap.mmap | None] | None:
    """A message's kind, body and memory; None if the client has left between two messages."""
    start, descriptors, _, _ = socket.recv_fds(client, wire.HEADER.size, 1)
    try:
        if not start:
            return None
        header = start + _exactly(client, wire.HEADER.size - len(start))
        kind, length = wire.read_header(header, wire.MAX_REQUEST)
        return kind, _exactly(client, length), _mapped(descriptors[0]) if descriptors else None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _exactly(client: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (chunk := client.recv(size - len(content))):
            raise InputError("it stopped in the middle of a message")
        content += chunk
    return content


def _mapped(descriptor: int) -> mmap.mmap:
    """Only sealed memory is safe: reading a file that has shrunk would kill the daemon."""
    with suppress(OSError):
        sealed = memfd.cannot_shrink(descriptor)
        if sealed and 0 < (size := os.fstat(descriptor).st_size) <= wire.MAX_SLOT_BYTES:
            return mmap.mmap(descriptor, size, prot=mmap.PROT_READ)
    raise InputError(
        f"a slot must be a memfd of 1 to {wire.MAX_SLOT_BYTES} bytes, sealed with F_SEAL_SHRINK"
    )
