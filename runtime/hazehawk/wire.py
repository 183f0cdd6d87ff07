"""The frame socket's messages, as docs/protocol.md describes them. All are little-endian."""

from __future__ import annotations

import struct
from enum import IntEnum

from hazehawk.errors import InputError
from hazehawk.picture import ColourMatrix

MAGIC, VERSION = b"HZHK", 1
MAX_SLOTS = 16
MAX_SLOT_BYTES = 512 << 20
MAX_REQUEST, MAX_REPLY = 256, 16 << 20
STALE_S = 0.25  # a record that has waited this long gives way to its camera's next
LAYOUTS = ("bgr", "nv12", "i420")
MATRICES: tuple[ColourMatrix, ...] = ("bt601", "bt709", "bt2020")

HEADER = struct.Struct("<4sHHI")  # magic, version, kind, the body's length
SLOT = struct.Struct("<I")
# frame id, capture_ns, slot, width, height, layout, matrix, full range, offsets, pitches
FRAME = struct.Struct("<QqIIIBB?x3I3I")
DONE = struct.Struct("<QI?3x")  # frame id, slot, dropped; the record follows


class Kind(IntEnum):
    HELLO = 1
    WELCOME = 2
    SLOT = 3
    FRAME = 4
    DONE = 5
    ERROR = 6


def message(kind: Kind, body: bytes = b"") -> bytes:
    return HEADER.pack(MAGIC, VERSION, kind, len(body)) + body


def read_header(header: bytes | bytearray, limit: int) -> tuple[int, int]:
    """The kind, and the length of the body."""
    magic, version, kind, length = HEADER.unpack_from(header)
    if magic != MAGIC:
        raise InputError(f"a message starts with {magic!r}, not {MAGIC!r}")
    if version != VERSION:
        raise InputError(f"a message has protocol version {version}; this is {VERSION}")
    if length > limit:
        raise InputError(f"a message claims {length} bytes; the limit is {limit}")
    return kind, length
