"""Reading video files: every frame, upright, with its own timestamp."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from hazehawk.errors import InputError
from hazehawk.frames import Frame
from hazehawk.picture import MAX_PIXELS, ColourMatrix, Picture, Pixels, check_size
from hazehawk.tone import Smoother
from hazehawk.truncation import Extent, missing_end

# FFmpeg would also play a text file as a terminal, and follow a playlist onto the network.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,h264,hevc,mjpeg,m4v,yuv4mpegpipe"
_LIMITS = {"max_pixels": str(MAX_PIXELS)}
# Cameras write tags that are not UTF-8. PyAV 19 takes them, and no longer this keyword.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_MATRICES: dict[int, ColourMatrix] = {1: "bt709", 9: "bt2020", 10: "bt2020"}
_FULL_RANGE = 2
_PLANAR_YUV = re.compile(r"yuv[aj]?4[1-4][0-4]p(?:(\d+)le)?")
_THREADED_ABOVE_PIXELS = 2048 * 1152  # below this, one decoding thread keeps two cores fed


@dataclass(frozen=True, slots=True)
class _Turn:
    """What makes a stored frame upright."""

    transpose: bool = False
    step_x: int = 1
    step_y: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> _Turn:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        transpose = abs(b) > abs(a)
        x, y = (c, b) if transpose else (a, d)
        return cls(transpose, -1 if x < 0 else 1, -1 if y < 0 else 1)

    def __call__(self, plane: Pixels) -> Pixels:
        if self == _Turn():
            return plane
        plane = plane.swapaxes(0, 1) if self.transpose else plane
        return np.ascontiguousarray(plane[:: self.step_y, :: self.step_x])


def frame_count(path: Path) -> int | None:
    """What the header promises, if anything."""
    container, stream = _open(path)
    with container:
        return stream.frames or None


def read_video(path: Path) -> Iterator[Frame]:
    """Yields every frame that decodes; after the last, raises if any part was lost."""
    container, stream = _open(path)
    with container:
        pixels = stream.codec_context.width * stream.codec_context.height
        threaded = pixels > _THREADED_ABOVE_PIXELS or (os.cpu_count() or 1) > 4
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = 0 if threaded else 1
        period_s = 1 / float(stream.guessed_rate or 25)
        faults: list[str] = []
        read = Extent()
        smoother, turn, start_s, time_s, count = Smoother(), None, None, -period_s, 0
        for decoded in _decode(container, stream, read, faults):
            turn = turn or _Turn.of(decoded)
            if (stamp_s := decoded.time) is None:
                time_s += period_s
            else:
                start_s = stamp_s if start_s is None else start_s
                time_s = stamp_s - start_s
            yield Frame(to_picture(decoded, turn, str(path)), path.name, count, time_s, smoother)
            count += 1
        if cause := missing_end(path, container, stream, read, period_s):
            faults.insert(0, cause)
    if faults or not count:
        cause = faults[0] if faults else "it holds no frames"
        raise InputError(f"{path} is damaged or cut short: {cause}; {count} frames were read")


def open_container(
    source: str | BinaryIO,
    demuxer: str | None,
    options: dict[str, str],
    timeout: tuple[float, float] | None = None,
) -> InputContainer:
    """`timeout` is the seconds for opening, and for each read."""
    keywords: dict[str, Any] = {"timeout": timeout, **_LENIENT_TAGS}
    container: InputContainer = av.open(source, "r", demuxer, _LIMITS | options, **keywords)
    return container


def video_stream(container: InputContainer, name: str) -> VideoStream:
    # FFmpeg's best stream is none until a key frame has told it the size.
    stream = container.streams.best("video") or next(iter(container.streams.video), None)
    if not isinstance(stream, VideoStream) or stream.codec_context is None:
        raise InputError(f"{name} holds no video that can be decoded")
    check_size(stream.codec_context.width or 1, stream.codec_context.height or 1, name)
    stream.codec_context.options = dict(_LIMITS)
    return stream


def _open(path: Path) -> tuple[InputContainer, VideoStream]:
    try:
        # An absolute path cannot be taken for a protocol.
        container = open_container(str(path.absolute()), None, {"format_whitelist": _FORMATS})
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise InputError(f"{path} cannot be read: {error.strerror}") from None
        raise InputError(f"{path} is not an image or a video, or has lost its index") from None
    try:
        return container, video_stream(container, str(path))
    except InputError:
        container.close()
        raise


def _decode(
    container: InputContainer, stream: VideoStream, read: Extent, faults: list[str]
) -> Iterator[av.VideoFrame]:
    """Decode past damage, noting it in `faults`."""

    def frames(packet: Any) -> list[av.VideoFrame]:
        try:
            decoded = stream.decode(packet)
        except av.FFmpegError:
            faults.append("a frame does not decode")
            return []
        if any(frame.is_corrupt for frame in decoded) or (packet and packet.is_corrupt):
            faults.append("a frame is incomplete")
        for frame in decoded:
            frame.time_base = stream.time_base
        return decoded

    try:
        for packet in container.demux():
            if packet.size:
                read.add(packet, is_video=(is_video := packet.stream_index == stream.index))
                yield from frames(packet) if is_video else ()
    except av.FFmpegError as error:
        faults.append(error.strerror or "reading failed")
    yield from frames(None)


def to_picture(frame: av.VideoFrame, turn: _Turn | None = None, name: str = "a frame") -> Picture:
    """Planar YUV is borrowed as it is, to be scaled before its colours are converted."""
    check_size(frame.width, frame.height, name)
    planar = _PLANAR_YUV.fullmatch(frame.format.name)
    if planar:
        bits = int(planar[1] or 8)
        planes: list[Any] = []
        for plane in frame.planes[:3]:
            samples: Any = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)
            rows = samples.reshape(plane.height, -1)[:, : plane.width]
            planes.append(rows if bits == 8 else cv2.convertScaleAbs(rows, alpha=2 ** (8 - bits)))
    else:
        planes = [frame.to_ndarray(format="bgr24")]
    upright = tuple(map(turn, planes) if turn else planes)
    height, width = upright[0].shape[:2]
    full_range = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return Picture(upright, (width, height), _MATRICES.get(frame.colorspace, "bt601"), full_range)
