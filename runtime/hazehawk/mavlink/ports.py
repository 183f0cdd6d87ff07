"""A serial port or a UDP socket that never blocks. What cannot be sent now is dropped."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from typing import Any, Protocol

from hazehawk.mavlink.settings import Address

MAX_PEERS = 8
_PEER_SILENCE_S = 10.0
_READ_BYTES = 1 << 16


class Port(Protocol):
    """Opening, reading and writing raise OSError when the port is gone."""

    def fileno(self) -> int: ...
    def read(self) -> bytes: ...
    def write(self, packet: bytes) -> None: ...
    def close(self) -> None: ...


def open_port(address: Address) -> Port:
    return _Serial(address) if address.kind == "serial" else _Udp(address)


class _Udp:
    """A listener writes to those it has lately heard, or else to the last of them."""

    def __init__(self, address: Address) -> None:
        found = socket.getaddrinfo(address.place, address.number, type=socket.SOCK_DGRAM)
        family, kind, _, _, where = min(found, key=lambda each: each[0])  # IPv4 before IPv6
        self._listens = address.kind == "udpin"
        self._heard_s: dict[Any, float] = {} if self._listens else {where: 0.0}
        self._socket = socket.socket(family, kind)
        try:
            self._socket.setblocking(False)
            (self._socket.bind if self._listens else self._socket.connect)(where)
        except OSError:
            self._socket.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> bytes:
        try:
            data, peer = self._socket.recvfrom(_READ_BYTES)
        except (BlockingIOError, ConnectionRefusedError):  # no one is listening yet
            return b""
        if self._listens:
            now_s = time.monotonic()
            self._heard_s.pop(peer, None)
            recent = [(p, s) for p, s in self._heard_s.items() if now_s - s < _PEER_SILENCE_S]
            self._heard_s = dict([*recent, (peer, now_s)][-MAX_PEERS:])
        return data

    def write(self, packet: bytes) -> None:
        if self._listens:
            for peer in self._heard_s:
                with suppress(OSError):  # one peer's lost route must not cost the others
                    self._socket.sendto(packet, peer)
        else:
            with suppress(BlockingIOError, ConnectionRefusedError):
                self._socket.send(packet)

    def close(self) -> None:
        self._socket.close()


class _Serial:
    """pyserial sets the line up; its own `write` would spin on a full buffer."""

    def __init__(self, address: Address) -> None:
        import serial

        try:
            self._line = serial.Serial(address.place, address.number, timeout=0, exclusive=True)
        except ValueError as error:  # the device refuses this rate
            raise OSError(str(error)) from None

    def fileno(self) -> int:
        return int(self._line.fileno())

    def read(self) -> bytes:
        return bytes(self._line.read(_READ_BYTES))

    def write(self, packet: bytes) -> None:
        with suppress(BlockingIOError):
            os.write(self.fileno(), packet)

    def close(self) -> None:
        with suppress(Exception):  # closing would wait for a stalled line to drain
            self._line.reset_output_buffer()
        self._line.close()
