"""One MCAP file of a recording, which is a whole file after every sync."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from pathlib import Path

from mcap.data_stream import RecordBuilder
from mcap.records import DataEnd, Footer
from mcap.writer import MCAP0_MAGIC, Writer

from hazehawk import memfd
from hazehawk.daemon import ros

VERSION = 1
METADATA = "hazehawk"
_MESSAGE_OVERHEAD = 64  # a message's record, and its entry in the chunk's index
_SYNC_OVERHEAD = 1024  # a chunk's record, and its entry in the summary
_FIXED_OVERHEAD = 8192  # each channel's schema, in the data and in the summary


def _ending() -> bytes:
    builder = RecordBuilder()
    DataEnd(0).write(builder)
    Footer(0, 0, 0).write(builder)
    return bytes(builder.end() + MCAP0_MAGIC)


_ENDING = _ending()  # of a file without a summary


class _Pending(io.BytesIO):
    """What the writer has made since the last sync. It reports its place in the whole file."""

    synced = 0

    def tell(self) -> int:
        return self.synced + super().tell()


class Segment:
    """Each sync ends the file properly, and the next writes over that ending.

    So a killed daemon leaves a file that any reader opens. After an `OSError` the segment is
    closed, and holds what was synced before. Without a `path`, it is a rehearsal in memory.
    """

    def __init__(self, path: Path | None, flight: str) -> None:
        self._path = path
        if path:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o640)
        else:
            self._file = memfd.create("hazehawk-rehearsal")
        self._pending, self._unsynced, self._reserved = _Pending(), 0, 0
        self._channels: dict[str, int] = {}
        self._writer = Writer(self._pending)
        self._writer.start("ros2")
        self._writer.add_metadata(METADATA, {"version": str(VERSION), "flight": flight})

    @property
    def written(self) -> int:
        return self._pending.synced

    def size_with(self, topic: str, content: bytes) -> int:
        """The most that the closed file can take if this message is added."""
        growth = most_bytes(content) - (_FIXED_OVERHEAD if topic in self._channels else 0)
        return self.written + self._unsynced + self._reserved + growth

    def add(self, topic: str, message_type: str, content: bytes, stamp_ns: int) -> None:
        if topic not in self._channels:
            writer, self._reserved = self._writer, self._reserved + _FIXED_OVERHEAD
            schema = writer.register_schema(message_type, "ros2msg", ros.definition(message_type))
            self._channels[topic] = writer.register_channel(topic, "cdr", schema)
        self._writer.add_message(self._channels[topic], stamp_ns, content, stamp_ns)
        self._unsynced += len(content) + _MESSAGE_OVERHEAD

    def sync(self) -> None:
        if self._unsynced:
            self._writer.flush()
            self._reserved += _SYNC_OVERHEAD // 4
            self._write(_ENDING)

    def close(self) -> None:
        self._writer.finish()
        self._write(b"")
        os.close(self._file)

    def _write(self, ending: bytes) -> None:
        content, start = self._pending.getvalue(), self.written
        try:
            rest, at = memoryview(content + ending), start
            while rest:
                count = os.pwrite(self._file, rest, at)
                rest, at = rest[count:], at + count
            os.fdatasync(self._file)
            if self._path and not start:
                sync_folder(self._path.parent)
        except OSError:
            with suppress(OSError):
                if self._path and not start:
                    self._path.unlink()
                os.ftruncate(self._file, start + len(_ENDING))
                os.pwrite(self._file, _ENDING, start)
            os.close(self._file)
            raise
        self._pending.synced, self._unsynced = start + len(content), 0
        self._pending.seek(0)
        self._pending.truncate()


def most_bytes(content: bytes) -> int:
    """The most that a segment of this one message can take."""
    return len(content) + _MESSAGE_OVERHEAD + _SYNC_OVERHEAD + _FIXED_OVERHEAD


def sync_folder(folder: Path) -> None:
    """Make a new name in it outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
