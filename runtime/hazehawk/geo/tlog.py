"""A ground station's telemetry log: packets, each after its arrival in microseconds of UTC."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from hazehawk.errors import InputError
from hazehawk.geo.telemetry import MESSAGES
from hazehawk.packets import Message, scan

_STAMP_BYTES = 8
_MAX_STAMP_US = 4_102_444_800 * 10**6  # the year 2100
_MAX_EARLY_S = 900  # a video may start this long before its log; a wrong time zone is more
_TAIL_BYTES = 1 << 16


def parse_time(text: str) -> int:
    """Nanoseconds since 1970, from ISO 8601 with a zone or from Unix seconds."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,10}(\.[0-9]*)?", text):
        return round(float(text) * 1e6) * 1000
    spelt = re.sub(r"\s", "", re.sub(r"(?<=\d) (?=\d)", "T", text.upper())).replace("UTC", "Z")
    for layout in ("%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%dT%H:%M:%S.%f%z"):
        try:
            return round(datetime.strptime(spelt, layout).timestamp() * 1e6) * 1000
        except ValueError:
            continue
    raise InputError(
        f"{text!r} is not a time with its zone, such as 2026-07-05T10:30:00.5+02:00 or"
        " 2026-07-05T08:30:00Z, nor Unix seconds"
    )


def read_tlog(path: Path, system_id: int, start_ns: int) -> Iterator[tuple[int, Message]]:
    """What geolocation uses, past any damage. Checks first that it can serve such a video."""
    if not (path.is_file() and path.stat().st_size):
        raise InputError(f"{path} is not a telemetry log: it is missing, empty or not a file")
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    others = set()
    for first_ns, message in _records(data):  # noqa: B007
        if message.get_type().startswith("ATTITUDE"):
            if message.get_srcSystem() == system_id:
                break
            others.add(message.get_srcSystem())
    else:
        if others:
            known = ", ".join(map(str, sorted(others)))
            raise InputError(f"{path} holds vehicle {known}, not {system_id}; set --system-id")
        raise InputError(f"{path} is not a MAVLink .tlog, or holds no vehicle's attitude")
    last_ns, tail = 0, _TAIL_BYTES
    while not last_ns:
        last_ns = max((stamp for stamp, _ in _records(data[-tail:])), default=0)
        tail *= 4
    if not first_ns - _MAX_EARLY_S * 10**9 <= start_ns <= last_ns:
        raise InputError(
            f"the video starts at {_utc(start_ns)}, but {path} runs from {_utc(first_ns)}"
            f" to {_utc(last_ns)}"
        )
    return _records(data)


def _records(data: mmap.mmap | bytes) -> Iterator[tuple[int, Message]]:
    """A stamp has no checksum, so one that lies well past the next is dropped."""
    held: tuple[int, Message] | None = None
    for start, _, message in scan(data, set(MESSAGES.values())):
        stamp_us = int.from_bytes(data[max(start - _STAMP_BYTES, 0) : start], "big")
        if start >= _STAMP_BYTES and 0 < stamp_us < _MAX_STAMP_US:
            if held and held[0] < (stamp_us + 10**6) * 1000:
                yield held
            held = stamp_us * 1000, message
    if held:
        yield held


def _utc(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns / 1e9, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
