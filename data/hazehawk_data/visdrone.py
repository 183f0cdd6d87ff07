"""VisDrone's detection format: `images/NAME.*` beside `annotations/NAME.txt`."""

from __future__ import annotations

import csv
import math
from pathlib import Path

import numpy as np

from hazehawk.errors import InputError
from hazehawk.sources import images_by_stem
from hazehawk_data.dataset import IGNORED, Dataset, Sample

CLASSES = (
    "pedestrian", "people", "bicycle", "car", "van",
    "truck", "tricycle", "awning-tricycle", "bus", "motor",
)  # fmt: skip
_FILLER = ",; \t"
_OTHERS = len(CLASSES) + 1


def read_visdrone(folder: Path) -> Dataset:
    samples = []
    for stem, image in images_by_stem(folder / "images").items():
        labels = folder / "annotations" / f"{stem}.txt"
        if not labels.is_file():
            raise InputError(f"{image} has no {labels}; an image of nothing needs an empty file")
        lines = labels.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        rows = [
            _parse(line, f"{labels}, line {number}")
            for number, line in enumerate(lines, 1)
            if line.strip(_FILLER)
        ]
        table = np.array(rows, np.float32).reshape(-1, 5)
        table = table[(table[:, 2:4] > table[:, :2]).all(axis=1)]
        samples.append(Sample(stem, image, table[:, :4], table[:, 4].astype(np.intp)))
    return Dataset(CLASSES, tuple(samples))


def _parse(line: str, where: str) -> tuple[float, ...]:
    """x1, y1, x2, y2 and the class id. Ignored regions and `others` are both IGNORED."""
    try:
        delimiter = next((mark for mark in ";\t" if mark in line.strip()), ",")
        fields = list(map(float, next(csv.reader([line.rstrip(_FILLER)], delimiter=delimiter))))
    except (ValueError, csv.Error):
        fields = []
    if len(fields) not in (6, 8) or not all(map(math.isfinite, fields)):
        raise InputError(
            f"{where}: expected x,y,w,h,score,category,truncation,occlusion but found {line[:60]!r}"
        )
    x, y, width, height, counted, category = fields[:6]
    if category not in range(_OTHERS + 1):
        raise InputError(f"{where}: category {category:g} is not one of 0 to {_OTHERS}")
    class_id = category - 1 if counted and 0 < category < _OTHERS else IGNORED
    return x, y, x + width, y + height, class_id
