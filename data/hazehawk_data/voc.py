"""Pascal VOC: an XML file per image."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from hazehawk.errors import InputError
from hazehawk_data.dataset import Dataset, class_key
from hazehawk_data.labels import Box, Labelled, assemble, enclosing, is_set, numbers, read_bytes

log = logging.getLogger("hazehawk")

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_Object = tuple[str, tuple[float, ...], bool]  # name, corners, whether it counts


def read_voc(labels: Mapping[Path, Path]) -> Dataset:
    """From each image's label file. The classes are the names found, in alphabetical order."""
    files = {image: _read(path) for image, path in labels.items() if path.exists()}
    if unlabelled := [image for image in labels if image not in files]:
        log.warning(
            "Left out %d images with no XML file, such as %s.", len(unlabelled), unlabelled[0]
        )
    counts = Counter(name for _, objects in files.values() for name, _, _ in objects)
    names = sorted(counts, key=lambda name: (class_key(name), -counts[name], name))
    index = {name: at for at, name in enumerate(names)}
    return assemble(
        names,
        (
            Labelled(image, [Box(xyxy, index[n], c) for n, xyxy, c in objects], size, labels[image])
            for image, (size, objects) in files.items()
        ),
    )


def _read(path: Path) -> tuple[tuple[float, float] | None, list[_Object]]:
    lines = _parse(path)
    if not lines:
        return None, []
    at = root = next(iter(lines))
    try:
        if root.tag != "annotation":
            raise ValueError(f"expected Pascal VOC's <annotation>, not <{root.tag}>")
        size, objects = None, []
        for at in root.iterfind("size"):
            sides = [_text(at, side) or 0 for side in ("width", "height")]
            width, height = numbers(sides, "a <width> and <height> in pixels")
            size = width, height
        for at in root.iterfind(".//object"):
            if not (name := " ".join(_text(at, "name").split())):
                raise ValueError("this <object> has no <name>")
            corners = [_text(at, f"bndbox/{corner}") for corner in _CORNERS]
            xyxy = enclosing(numbers(corners, f"a <bndbox> with numbers for {', '.join(_CORNERS)}"))
            objects.append((name, xyxy, not is_set(_text(at, "difficult"), "<difficult>")))
    except ValueError as error:
        raise InputError(f"{path}, line {lines[at]}: {error}") from None
    return size, objects


def _parse(path: Path) -> dict[Element, int]:
    """Each element's line, the root first, with plain lower-case tags. Nothing if it is empty."""
    content = read_bytes(path)
    lines: dict[Element, int] = {}
    if not content.removeprefix(b"\xef\xbb\xbf").strip():
        return lines
    parser: Any = XMLPullParser(["start"])
    number = 1
    try:
        for number, line in enumerate(content.splitlines(keepends=True), 1):
            parser.feed(line)
            lines |= {element: number for _, element in parser.read_events()}
        parser.close()
        lines |= {element: number for _, element in parser.read_events()}
    except (ParseError, ValueError, LookupError) as error:
        line_number = error.position[0] if isinstance(error, ParseError) else number
        cause = str(error).partition(": line")[0]
        raise InputError(f"{path}, line {line_number}: not readable as XML ({cause})") from None
    for element in lines:
        element.tag = element.tag.rpartition("}")[2].lower()
    return lines


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
