"""YOLO's text files, and the `data.yaml` or `classes.txt` that names their classes."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from hazehawk.errors import InputError
from hazehawk_data.dataset import Dataset, class_key
from hazehawk_data.labels import (
    Box,
    Labelled,
    assemble,
    enclosing,
    files_in,
    numbers,
    parse_lines,
    read_bytes,
    read_text,
)
from hazehawk_data.splits import Splits, role, subfolders

log = logging.getLogger("hazehawk")

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels", "labels.txt")
_FRACTIONS = (-1, 2)  # a box may hang over the edge; further out, the numbers must be pixels
_NOTHING = ("", "~", "null", "None")


class Config:
    """A `data.yaml`."""

    def __init__(self, path: Path) -> None:
        import yaml

        self.path = path
        try:  # as text throughout, or a class named `no` would be false
            content = yaml.load(read_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise InputError(
                f"{path}, line {mark.line + 1 if mark else 1}: not YAML ({cause})"
            ) from None
        self._content: dict[str, Any] = content if isinstance(content, dict) else {}
        self.has_keypoints = "kpt_shape" in self._content

    @classmethod
    def find(cls, folder: Path) -> Config | None:
        paths = [p for p in files_in(folder, YAML_SUFFIXES) if _mentions_names(p)]
        usual = [path for path in paths if path.stem == "data"] or paths
        if len(usual) > 1:
            raise InputError(f"{folder} has both {usual[0].name} and {usual[1].name}; name one")
        return cls(usual[0]) if usual else None

    def names(self) -> dict[int, str]:
        given = self._content.get("names")
        given = {str(at): n for at, n in enumerate(given)} if isinstance(given, list) else given
        if not (
            isinstance(given, dict)
            and all(k.isdecimal() and isinstance(n, str) and n.strip() for k, n in given.items())
        ):
            raise InputError(f"{self.path} needs `names`: a list, or a mapping from 0, 1, ...")
        return dict(sorted((int(key), name.strip()) for key, name in given.items()))

    def splits(self) -> Splits:
        entries = {
            key: value if isinstance(value, list) else [value]
            for key, value in self._content.items()
            if role(key) and key.isalpha() and value and value not in _NOTHING
        }
        if len(entries) > 1 and len(set(map(repr, entries.values()))) == 1:
            log.warning(
                "%s gives the same images for every split. To evaluate on images not trained on,"
                " add :train and :val to its path.",
                self.path,
            )
            entries = {"": entries.popitem()[1]}
        return {name: partial(self._read, places) for name, places in entries.items()}

    def _read(self, places: list[Any]) -> Dataset:
        home = self.path.absolute().parent
        roots = [home / str(self._content.get("path") or "").replace("\\", "/"), home]
        images: list[Path] = []
        for place in (_resolve(str(entry), roots, self.path) for entry in places):
            if place.is_dir():
                images += files_in(subfolders(place).get("images", place), deep=True)
            else:
                lines = parse_lines(place, str)
                images += [_resolve(line, [place.parent, *roots], place) for line in lines]
        return read_yolo({image: _label_file(image) for image in images}, self)


def read_yolo(labels: Mapping[Path, Path], config: Config | None = None) -> Dataset:
    """From each image's label file. As YOLO has it, an image without one shows nothing."""
    present = [path for path in labels.values() if path.exists()]
    if labels and not present:
        example = next(iter(labels.values()))
        raise InputError(f"none of the {len(labels)} images has a label file, such as {example}")
    if len(present) < len(labels):
        log.info("%d images have no label file, and so show nothing.", len(labels) - len(present))
    names: dict[str, int] = {}
    parsers = {}
    for folder in dict.fromkeys(path.parent for path in present):
        own, with_keypoints = _class_names(folder, config)
        ids = {number: names.setdefault(name, len(names)) for number, name in own.items()}
        parsers[folder] = partial(_box, ids=ids, with_keypoints=with_keypoints)
    boxes = {path: parse_lines(path, parsers[path.parent]) for path in present}
    items = (Labelled(image, boxes.get(path, []), fractions=True) for image, path in labels.items())
    return assemble(list(names), items)


def _box(line: str, ids: Mapping[int, int], with_keypoints: bool) -> Box:
    fields = [field.strip(',"') for field in re.split(r"[\s;]+", line)]
    fields = line.split(",") if len(fields) == 1 else [f.replace(",", ".") for f in fields if f]
    expected = "class, centre x and y, width and height, or a class and a polygon"
    number, *values = numbers([field.strip('"') for field in fields], expected)
    if with_keypoints or len(values) == 5:  # the fifth is a score or a track
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected {expected}")
    if number not in ids:
        raise ValueError(f"class {number:g} is not among the {len(ids)} that are named")
    if not _FRACTIONS[0] <= min(values) <= max(values) <= _FRACTIONS[1]:
        raise ValueError("expected fractions of the image's width and height, not pixels")
    if len(values) > 4:
        return Box(enclosing(values), ids[int(number)])
    x, y, width, height = values
    return Box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), ids[int(number)])


def _class_names(labels: Path, config: Config | None) -> tuple[dict[int, str], bool]:
    """A folder's classes, from the nearest list at or above it, and whether it has keypoints."""
    places = [labels.absolute(), *labels.absolute().parents[:3]]
    if config:
        names = config.names()
        listed = _name_file(labels)
        for number, name in enumerate(_read_names(listed) if listed else []):
            if class_key(names.get(number, name)) != class_key(name):
                raise InputError(
                    f"class {number} is {name!r} in {listed} but {names[number]!r} in"
                    f" {config.path}; mend or remove one"
                )
        return names, config.has_keypoints
    for place in places:
        if config := Config.find(place):
            return _class_names(labels, config)
        if listed := _name_file(place):
            return dict(enumerate(_read_names(listed))), False
    raise InputError(f"nothing names the classes of {labels}; add a classes.txt or a data.yaml")


def _name_file(folder: Path) -> Path | None:
    return next((folder / name for name in NAME_FILES if (folder / name).is_file()), None)


def _read_names(path: Path) -> list[str]:
    return parse_lines(path, lambda line: line.strip('"'))


def _mentions_names(path: Path) -> bool:
    return bool(re.search(rb"(^|[{,\r\n])\W*names\W*:", read_bytes(path).replace(b"\0", b"")))


def _resolve(written: str, roots: Sequence[Path], source: Path) -> Path:
    """A path as written or, if it is another machine's, its longest tail that exists here."""
    parts = [part for part in PureWindowsPath(written).parts if part.strip("\\")]
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    # Roboflow writes `../train/images` for a folder beside the file, so inside comes first.
    inside = [tail for tail in tails if ".." not in tail.parts][:1]
    exact = [Path(written)] if Path(written).is_absolute() else [*inside, *tails[:1]]
    for place in (root / tail for tail in (*exact, *tails) or [Path()] for root in roots):
        if os.path.exists(place):
            return place
    raise InputError(f"{source} names {written!r:.200}, which is not in {roots[-1]}")


def _label_file(image: Path) -> Path:
    """Where the last `images` of its path is `labels`, or else beside it."""
    parts, beside = list(image.with_suffix(".txt").parts), image.with_suffix(".txt")
    marks = [at for at, part in enumerate(parts[:-1]) if part.lower() in ("images", "jpegimages")]
    if not marks or beside.exists():
        return beside
    parts[marks[-1]] = "labels"
    return Path(*parts)
