"""What every format's reader shares: its text, and the way from its boxes to a dataset."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Exif

from hazehawk.errors import InputError
from hazehawk.images import IMAGE_SUFFIXES, PILLOW_FORMATS, read_image
from hazehawk.picture import Floats, Size
from hazehawk_data.dataset import IGNORED, Dataset, Sample, class_key

T = TypeVar("T")
MAX_LABEL_BYTES = 2**30
_REGIONS = {"dontcare", "donotcare", "ignore", "ignored", "ignoredregion", "ignoredregions"}
_SET, _UNSET = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no", "", "none", "unspecified")
# By EXIF orientation: whether the stored x and y run backwards once they have swapped.
_MIRRORED_XY = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class Box(NamedTuple):
    xyxy: tuple[float, ...]
    label: int  # an index into the reader's names, or IGNORED or OTHER
    counted: bool = True


@dataclass(frozen=True, slots=True)
class Labelled:
    image: Path
    boxes: Sequence[Box]
    stated_wh: tuple[float, float] | None = None  # the image's size according to `source`
    source: Path | None = None
    fractions: bool = False  # of the image's sides, and not pixels


def assemble(names: Sequence[str], items: Iterable[Labelled]) -> Dataset:
    """Spellings of one name are one class. Boxes are clipped, and those with no area dropped."""
    classes: dict[str, str] = {}
    for name in names:
        if class_key(name) not in _REGIONS:
            classes.setdefault(class_key(name), name)
    index = {key: at for at, key in enumerate(classes)}
    ids = [index.get(class_key(name), IGNORED) for name in names]
    items = sorted(items, key=lambda item: item.image)
    samples = []
    for name, item in zip(_names([item.image for item in items]), items, strict=True):
        held = np.array([ids[b.label] if b.label >= 0 else b.label for b in item.boxes], np.intp)
        counted = np.array([box.counted for box in item.boxes], bool) & (held >= 0)
        boxes = _as_displayed(item)
        sample = Sample(name, item.image, boxes, np.where(counted, held, IGNORED), held)
        samples.append(sample.only((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0))
    return Dataset(tuple(classes.values()), tuple(samples))


def files_in(
    folder: Path, suffixes: Iterable[str] = IMAGE_SUFFIXES, deep: bool = False
) -> list[Path]:
    """In order of name, without hidden files and folders."""
    found, wanted = [], tuple(suffixes)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if not entry.is_dir():
            found += [Path(entry)] * entry.name.lower().endswith(wanted)
        elif deep and not folder.resolve().is_relative_to(Path(entry).resolve()):
            found += files_in(Path(entry), wanted, deep)
    return found


def require_files(labels: Mapping[Path, Path]) -> None:
    """Each image's label file, in a format that gives a missing one no meaning."""
    for image, path in labels.items():
        if not path.exists():
            raise InputError(f"{image} has no {path}; an image of nothing needs an empty file")


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file() or path.stat().st_size > MAX_LABEL_BYTES:
            raise InputError(f"{path} is not a file of at most {MAX_LABEL_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def read_text(path: Path) -> str:
    content = read_bytes(path)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text; save it as that") from None


def parse_lines(path: Path, parse: Callable[[str], T]) -> list[T]:
    """`parse` of each line that is not blank, less its trailing separators."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.strip().rstrip(",; \t")
        try:
            rows += [parse(line)] if line else []
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}; found {line[:60]!r}") from None
    return rows


class JsonFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg})"
            ) from None
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be labels") from None

    def parse(self, key: str, parse: Callable[[Any], T]) -> list[T]:
        """`parse` of each entry of the list at `key`."""
        entries = self._content.get(key) if isinstance(self._content, dict) else None
        if not isinstance(entries, list):
            raise InputError(f'{self.path} has no list named "{key}"')
        rows = []
        for index, entry in enumerate(entries):
            try:
                if not isinstance(entry, dict):
                    raise ValueError("expected an object")
                rows.append(parse(entry))
            except (KeyError, ValueError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                where = f"line {self._line(key, index)}, {key}[{index}]"
                raise InputError(f"{self.path}, {where}: {cause}") from None
        return rows

    def _line(self, key: str, index: int) -> int:
        text, gap = read_text(self.path), re.compile(r"[\s,]*")
        start = re.search(rf'"{key}"\s*:\s*\[\s*', text)
        at, decoder = start.end() if start else 0, json.JSONDecoder()
        try:
            for _ in range(index):
                at = gap.match(text, decoder.raw_decode(text, at)[1]).end()  # type: ignore[union-attr]
        except ValueError:  # a nested list has the same name
            return 1
        return text.count("\n", 0, at) + 1


def numbers(values: Any, what: str, counts: Iterable[int] | None = None) -> tuple[float, ...]:
    """Finite numbers from a list of numbers or their text. Otherwise, `what` was expected."""
    try:
        parsed = tuple(map(float, values)) if isinstance(values, list) else ()
    except (ValueError, TypeError, OverflowError):
        parsed = ()
    if not (
        parsed and all(map(math.isfinite, parsed)) and len(parsed) in (counts or [len(parsed)])
    ):
        raise ValueError(f"expected {what}")
    return parsed


def is_set(flag: Any, what: str) -> bool:
    word = str(flag).strip().lower()
    if word not in _SET + _UNSET:
        raise ValueError(f"{what} must be 0 or 1, not {flag!r:.40}")
    return word in _SET


def from_corner(x: float, y: float, width: float, height: float) -> tuple[float, ...]:
    return x, y, x + width, y + height


def enclosing(points: Sequence[float]) -> tuple[float, ...]:
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _names(images: list[Path]) -> list[str]:
    """Stems. A subfolder's name goes before them, and so marks a flight."""
    folders = {image.parent for image in images}
    if len(folders) < 2:
        return [image.stem for image in images]
    root = os.path.commonpath([folder.absolute() for folder in folders])
    return ["_".join(i.absolute().relative_to(root).with_suffix("").parts) for i in images]


def _as_displayed(item: Labelled) -> Floats:
    boxes = np.array([box.xyxy for box in item.boxes]).reshape(-1, 4)
    size_wh, orientation = _header(item.image)
    stated = item.stated_wh if item.stated_wh and min(item.stated_wh) > 0 else size_wh
    if item.fractions:
        boxes *= size_wh * 2
    elif stated != size_wh and stated == size_wh[::-1] and orientation in _MIRRORED_XY:
        boxes = boxes[:, [1, 0, 3, 2]]
        for axis in np.flatnonzero(_MIRRORED_XY[orientation]):
            boxes[:, [axis, axis + 2]] = size_wh[axis] - boxes[:, [axis + 2, axis]]
    elif stated != size_wh:
        raise InputError(
            f"{item.source} says that {item.image} is {stated[0]:g}x{stated[1]:g}, but it is"
            f" {size_wh[0]}x{size_wh[1]}; if it was resized or turned, its boxes must be too"
        )
    return boxes.clip(0, size_wh * 2).astype(np.float32)


def _header(path: Path) -> tuple[Size, int]:
    """The size as displayed and the EXIF orientation, without decoding."""
    try:
        with Image.open(path, formats=PILLOW_FORMATS) as image:
            # The base class's method, since a PNG's own decodes it.
            orientation = Image.Image.getexif(image).get(Exif.Orientation, 1)
            turned = orientation in _MIRRORED_XY and image.format != "TIFF"
            return (image.height, image.width) if turned else image.size, orientation
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return read_image(path).size_wh, 1  # which says what is wrong
