"""The frames that every subject of a benchmark is given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2

from hazehawk import InputError
from hazehawk.files import atomic
from hazehawk.picture import Pixels, Size
from hazehawk.progress import track
from hazehawk.sinks import VideoWriter
from hazehawk.sources import Files, is_still
from hazehawk_data.render import Flight

INTERFACES = ("video", "folder", "array")
_FPS = 30
_STILLS = {"folder": 60, "array": 8}


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    interface: str  # a video file, a folder of images, or arrays through `detect`
    source: Path
    size_wh: Size

    def job(self) -> dict[str, Any]:
        return {"interface": self.interface, "source": str(self.source.absolute())}


def make_workload(
    source: Path | None, interface: str | None, size_wh: Size | None, frames: int, scratch: Path
) -> Workload:
    """The source as it is, where it suits; else its frames, or rendered ones, in the form asked."""
    name, native = "rendered", "video"
    if source:
        files = Files(source)
        name, native = source.absolute().name, "folder" if is_still(files.files[0]) else "video"
        first = next(files.frames(), None)
        files.raise_faults()
        assert first is not None
        native_wh = first.read().size_wh
        size_wh = size_wh or native_wh
        if (interface or native, size_wh) == (native, native_wh):
            return Workload(f"{name} {_label(size_wh)} {native}", native, source, size_wh)
    interface, size_wh = interface or native, size_wh or (1280, 720)
    count = min(frames, _STILLS.get(interface, frames))
    images = track(itertools.islice(_images(source, size_wh), count), "Making frames", count)
    path = scratch / f"{interface}-{_label(size_wh)}"
    if interface == "video":
        with VideoWriter(path := path.with_suffix(".mp4"), quality=23) as video:
            for index, image in enumerate(images):
                video.write(image, index / _FPS)
    else:
        _write_jpegs(path, images)
    return Workload(f"{name} {_label(size_wh)} {interface}", interface, path, size_wh)


def calibration_images(cache: Path) -> Path:
    """Rendered frames for a peer's INT8 calibration, unless the user has put images there."""
    folder = cache / "calibration" / "images"
    if not folder.exists():
        with atomic(folder) as draft:
            flight = Flight(7)
            _write_jpegs(draft, (flight.frame(3.0 * i).read().bgr() for i in range(32)))
    return folder


def rendered_frames(size_wh: Size) -> Iterator[Pixels]:
    """An endless flight."""
    flight = Flight(1, size_wh, view_m=110)
    return (flight.frame(index / _FPS).read().bgr() for index in itertools.count())


def _images(source: Path | None, size_wh: Size) -> Iterator[Pixels]:
    if source:
        return (frame.read().bgr(size_wh) for frame in Files(source).frames())
    return rendered_frames(size_wh)


def _write_jpegs(folder: Path, images: Iterator[Pixels]) -> None:
    folder.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        if not cv2.imwrite(str(folder / f"{index:06d}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 92]):
            raise InputError(f"{folder} cannot be written")


def _label(size_wh: Size) -> str:
    return f"{size_wh[0]}x{size_wh[1]}"
