"""From a path to frames: an image, a video, or a folder of both."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hazehawk.errors import InputError
from hazehawk.frames import Frame
from hazehawk.images import IMAGE_SUFFIXES, is_image, read_image

log = logging.getLogger("hazehawk")

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .flv .wmv .ogv .mxf .3gp"
    " .h264 .264 .h265 .265 .hevc .mjpeg .mjpg .y4m".split()
)
# Pictures, but not readable here: passing over them in silence would lose frames.
_UNSUPPORTED_SUFFIXES = frozenset({".heic", ".heif"})


class Files:
    """The media at a path, in order of name. Bad files are noted and the rest still read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.is_dir():
            self.files = _visible(
                self.path, IMAGE_SUFFIXES | VIDEO_SUFFIXES | _UNSUPPORTED_SUFFIXES
            )
        elif not self.path.exists():
            if re.match(r"\w+:/", str(path)):  # it may hold a password
                raise InputError("a camera's address works in run and serve; this needs files")
            raise InputError(f"{path} does not exist")
        elif not self.path.is_file():
            raise InputError(f"{path} is not a regular file or a folder")
        elif not self.path.stat().st_size:
            raise InputError(f"{path} is empty")
        else:
            self.files = [self.path]
        self._faults: list[InputError] = []

    def __len__(self) -> int:
        return len(self.files)

    def frame_count(self) -> int | None:
        """How many frames to expect, where that is quick to know."""
        if len(self.files) == 1 and not is_still(self.files[0]):
            from hazehawk.video import frame_count

            return frame_count(self.files[0])
        return len(self.files) if all(map(is_still, self.files)) else None

    def frames(self, long_side: int | None = None) -> Iterator[Frame]:
        """Stills come unloaded, and need decode no larger than `long_side`."""
        self._faults.clear()
        for index, file in enumerate(self.files):
            if is_still(file):
                yield Frame(partial(read_image, file, long_side), file.name, index)
                continue
            from hazehawk.video import read_video

            try:
                yield from read_video(file)
            except InputError as fault:
                self.note(fault)

    def note(self, fault: InputError) -> None:
        self._faults.append(fault)
        if len(self.files) > 1:
            log.warning("%s", fault)

    def raise_faults(self) -> None:
        if len(self.files) > 1 and self._faults:
            raise InputError(
                f"{len(self._faults)} of {len(self.files)} files were bad."
                f" First: {min(map(str, self._faults))}"
            )
        if self._faults:
            raise self._faults[0]


def is_still(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix in IMAGE_SUFFIXES | _UNSUPPORTED_SUFFIXES:
        return True
    return suffix not in VIDEO_SUFFIXES and is_image(file)


def images_by_stem(folder: Path) -> dict[str, Path]:
    images: dict[str, Path] = {}
    for file in _visible(folder, IMAGE_SUFFIXES):
        if images.setdefault(file.stem, file) != file:
            raise InputError(f"{images[file.stem]} and {file.name} have the same stem; rename one")
    return images


def _visible(folder: Path, suffixes: frozenset[str]) -> list[Path]:
    files = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in suffixes
        and not file.name.startswith(".")
        and (file.is_file() or not file.exists())  # a broken link is a bad file, to be named
    ]
    if not files:
        hint = f"; did you mean {folder / 'images'}?" if (folder / "images").is_dir() else ""
        raise InputError(f"{folder} holds no media files (subfolders are not searched){hint}")
    return files
