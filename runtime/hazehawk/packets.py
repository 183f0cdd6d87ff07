"""Finding whole MAVLink 1 and 2 packets among bytes."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from functools import cache
from typing import Any

Message = Any  # one of pymavlink's
MAX_PACKET = 280
_MARKER = re.compile(b"[\xfd\xfe]")


@cache
def dialect() -> Any:
    """pymavlink's generated code: the common messages, and ArduPilot's."""
    from pymavlink.dialects.v20 import ardupilotmega

    return ardupilotmega


def scan(data: Any, wanted: Container[int] | None = None) -> Iterator[tuple[int, int, Message]]:
    """The start, end and message of each packet with a known id and a right checksum.

    pymavlink's own parser trusts a damaged length, and so loses the good packets that follow it.
    """
    mavlink = dialect()
    decoder, known, at = mavlink.MAVLink(None), wanted or mavlink.mavlink_map, 0
    while (marker := _MARKER.search(data, at)) and (start := marker.start()) + 8 <= len(data):
        at, head = start + 1, data[start : start + 10]
        if head[0] == 0xFE:
            number, end = head[5], start + head[1] + 8
        else:
            signature = 13 * (head[2] & 1)
            number, end = int.from_bytes(head[7:], "little"), start + head[1] + 12 + signature
        if number in known and end <= len(data):
            try:
                message = decoder.decode(bytearray(data[start:end]))
            except mavlink.MAVError:
                continue
            yield start, (at := end), message


class Splitter:
    """Messages out of a stream of bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._rest = b""

    def __call__(self, chunk: bytes) -> list[Message]:
        data = self._rest + chunk
        found = list(scan(data))
        self._rest = data[found[-1][1] if found else 0 :][-MAX_PACKET:]
        return [message for _, _, message in found]
