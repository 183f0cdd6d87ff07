"""VisDrone's detection format: `images/NAME.*` beside `annotations/NAME.txt`."""

from __future__ import annotations

import csv
from collections.abc import Mapping
from pathlib import Path

from hazehawk_data.dataset import IGNORED, OTHER, Dataset
from hazehawk_data.labels import (
    Box,
    Labelled,
    assemble,
    from_corner,
    numbers,
    parse_lines,
    require_files,
)

CLASSES = (
    "pedestrian", "people", "bicycle", "car", "van",
    "truck", "tricycle", "awning-tricycle", "bus", "motor",
)  # fmt: skip
_LABELS = (IGNORED, *range(len(CLASSES)), OTHER)  # by category


def read_visdrone(labels: Mapping[Path, Path]) -> Dataset:
    """From each image's label file."""
    require_files(labels)
    return assemble(CLASSES, (Labelled(i, parse_lines(path, _box)) for i, path in labels.items()))


def _box(line: str) -> Box:
    try:
        delimiter = next((mark for mark in ";\t" if mark in line), ",")
        fields = next(csv.reader([line], delimiter=delimiter))
    except csv.Error:
        fields = []
    row = numbers(fields, "x,y,w,h,score,category,truncation,occlusion", (6, 8))
    counted, category = row[4:6]
    if category not in range(len(_LABELS)):
        raise ValueError(f"category {category:g} is not one of 0 to {len(_LABELS) - 1}")
    return Box(from_corner(*row[:4]), _LABELS[int(category)], bool(counted))
