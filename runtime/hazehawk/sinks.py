"""Where results go: JSON lines, an annotated video, a folder of PNGs."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import cv2

from hazehawk.draw import annotated
from hazehawk.errors import InputError
from hazehawk.files import OutputGuard, atomic
from hazehawk.frames import Result
from hazehawk.images import write_png
from hazehawk.picture import Pixels, Size, fit, fit_within
from hazehawk.sources import Files, is_still

if TYPE_CHECKING:
    import av
    from av.container import OutputContainer
    from av.video.stream import VideoStream

VIDEO_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
MAX_VIDEO_SIDE = 3840
_MIN_STILL_SIDE = 640  # a thumbnail that comes first must not shrink a whole folder
_TICKS_PER_S = 90_000
_STILL_S = 0.5  # how long a video shows a still


@contextmanager
def record_sink(path: Path | None) -> Iterator[Callable[[Result], None]]:
    """JSON lines, to standard output without a path. Nothing is touched before the first.

    A new file grows by whole lines, so it can be followed and survives a power cut. An existing
    file is replaced only at the end.
    """
    with ExitStack() as stack:
        file: BinaryIO | None = None if path else sys.stdout.buffer

        def write(result: Result) -> None:
            nonlocal file
            if file is None:
                assert path is not None
                path.parent.mkdir(parents=True, exist_ok=True)
                target = stack.enter_context(atomic(path)) if path.exists() else path
                file = stack.enter_context(target.open("wb"))
            file.write(json.dumps(result.record()).encode() + b"\n")
            file.flush()

        yield write


class VideoWriter(ExitStack):
    """H.264 at the first image's size, with the given timestamps. It appears when closed."""

    def __init__(self, path: Path, quality: int = 21) -> None:
        super().__init__()
        if path.suffix.lower() not in VIDEO_FORMATS:
            raise InputError(f"{path}: a video's name must end in {', '.join(VIDEO_FORMATS)}")
        self._path, self._quality = path, quality
        self._output: tuple[OutputContainer, VideoStream] | None = None
        self._size_wh: Size | None = None
        self._source = ""
        self._start_s = self._last_s = self._shown_s = 0.0
        self._pts, self._step = -1, _TICKS_PER_S // 30

    def write_result(self, result: Result) -> None:
        """Several sources follow one another, each fitted into the first one's size."""
        if result.status == "no_video":
            return
        if result.source != self._source:
            self._source, self._start_s = (
                result.source,
                self._last_s + self._shown_s - result.time_s,
            )
        self._last_s = self._start_s + result.time_s
        self._shown_s = _STILL_S if result.is_still else self._step / _TICKS_PER_S
        frame_wh = result.width, result.height
        long_side = max(*frame_wh, _MIN_STILL_SIDE if result.is_still else 0)
        room = self._size_wh = self._size_wh or fit(frame_wh, min(MAX_VIDEO_SIDE, long_side))
        shown = fit_within(fit(frame_wh, max(room)), room)
        self.write(annotated(result, shown), self._last_s)

    def write(self, image_bgr: Pixels, time_s: float) -> None:
        import av

        container, stream = self._output = self._output or self._open(*image_bgr.shape[1::-1])
        codec = stream.codec_context
        below, right = codec.height - image_bgr.shape[0], codec.width - image_bgr.shape[1]
        padded = cv2.copyMakeBorder(image_bgr, 0, below, 0, right, cv2.BORDER_CONSTANT)
        frame = av.VideoFrame.from_ndarray(cv2.cvtColor(padded, cv2.COLOR_BGR2YUV_I420), "yuv420p")  # type: ignore[arg-type]
        pts = round(time_s * _TICKS_PER_S)
        if pts <= self._pts:  # the source's clock went back
            pts = self._pts + self._step
        elif self._pts >= 0:
            self._step = pts - self._pts
        frame.pts = self._pts = pts
        frame.time_base = Fraction(1, _TICKS_PER_S)
        self._mux(container, stream.encode(frame))

    def _mux(self, container: OutputContainer, packets: list[av.Packet[VideoStream]]) -> None:
        for packet in packets:
            packet.duration = self._step  # without one, players drop the last frame
            container.mux(packet)

    def _open(self, width: int, height: int) -> tuple[OutputContainer, VideoStream]:
        import av

        draft = self.enter_context(atomic(self._path))
        file = self.enter_context(draft.open("wb"))
        container = self.enter_context(av.open(file, "w", VIDEO_FORMATS[self._path.suffix.lower()]))
        options = {"preset": "superfast", "crf": str(self._quality), "bf": "0"}
        stream = container.add_stream("libx264", 30, options)
        codec = stream.codec_context
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.thread_type = "yuv420p", "FRAME"
        stream.time_base = codec.time_base = Fraction(1, _TICKS_PER_S)
        codec.colorspace, codec.color_range = 6, 1  # BT.601, limited
        self.callback(lambda: self._mux(container, stream.encode()))
        return container, stream


class PngFolder:
    """A still is named by its stem, and a video's frame by its stem and index."""

    def __init__(self, folder: Path, files: Files) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file; --out needs a folder")
        self._folder, self._guard = folder, OutputGuard(files.files)
        for file in files.files:
            self._guard.claim(self._path(file.name, None if is_still(file) else 0), file.name)

    def write(self, image_bgr: Pixels, source: str, index: int | None) -> None:
        path = self._path(source, index)
        if index:
            self._guard.claim(path, source)
        write_png(path, image_bgr)

    def _path(self, source: str, index: int | None) -> Path:
        return self._folder / f"{Path(source).stem}{'' if index is None else f'_{index:06d}'}.png"
