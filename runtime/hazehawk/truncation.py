"""Telling that a video ends early. Demuxers meet an early end in silence."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.video.stream import VideoStream

_TS_PACKET_BYTES = (188, 192, 204)
_AVI_UNKNOWN_FRAMES = 1 << 30  # what FFmpeg writes when it cannot seek back
_SEGMENT = b"\x18\x53\x80\x67\x01"  # Matroska's Segment, with a seven-byte length to follow
_UNKNOWN_LENGTH = 2**56 - 1


@dataclass(slots=True)
class Extent:
    """How far the demuxer came."""

    video_packets: int = 0
    end_s: float = 0.0
    end_byte: int = 0

    def add(self, packet: Any, *, is_video: bool) -> None:
        self.video_packets += is_video
        self.end_byte = max(self.end_byte, (packet.pos or 0) + packet.size)
        if packet.pts is not None:
            self.end_s = max(
                self.end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base)
            )


def missing_end(
    path: Path, container: InputContainer, stream: VideoStream, read: Extent, period_s: float
) -> str | None:
    """The promise of its own format that the file breaks, if any."""
    name, file_bytes = container.format.name.split(",")[0], path.stat().st_size
    with path.open("rb") as file:
        head = file.read(128)
        file.seek(max(0, file_bytes - _TS_PACKET_BYTES[0]))
        zeroed = not any(file.read())  # a power loss leaves blocks allocated but unwritten
    if name == "mov" and read.video_packets < len(stream.index_entries):
        return f"its index lists {len(stream.index_entries)} frames"
    # AVI counts skipped frames too, but a whole file ends in an index of 16 bytes a frame.
    unindexed = zeroed or file_bytes - read.end_byte < 16 * read.video_packets
    if name == "avi" and unindexed and read.video_packets < stream.frames < _AVI_UNKNOWN_FRAMES:
        return f"its header promises {stream.frames} frames"
    if name == "mpegts" and (zeroed or all(file_bytes % size for size in _TS_PACKET_BYTES)):
        return "its last packet is incomplete"
    if name == "matroska":
        before, found, after = head.partition(_SEGMENT)
        length = int.from_bytes(after[:7], "big") if found else _UNKNOWN_LENGTH
        if length != _UNKNOWN_LENGTH and (zeroed or file_bytes < len(before + found) + 7 + length):
            return "its last part is missing"
        duration_s = (container.duration or 0) / av.time_base
        if read.end_s + 2 * period_s < duration_s:
            return f"its header promises {duration_s:.2f} s"
        if not duration_s and file_bytes - read.end_byte > 64:
            return "it ends inside a frame"
    return None
