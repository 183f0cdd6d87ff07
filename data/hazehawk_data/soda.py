"""SODA-A: a JSON file of oriented boxes per image, read as the boxes that enclose them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hazehawk_data.dataset import Dataset
from hazehawk_data.labels import (
    Box,
    JsonFile,
    Labelled,
    assemble,
    enclosing,
    numbers,
    read_text,
    require_files,
)

NAMES = (
    "airplane", "helicopter", "small-vehicle", "large-vehicle", "ship",
    "container", "storage-tank", "swimming-pool", "windmill", "ignore",
)  # fmt: skip


def read_soda(labels: Mapping[Path, Path]) -> Dataset:
    """From each image's label file."""
    require_files(labels)
    items = []
    for image, path in labels.items():
        boxes = JsonFile(path).parse("annotations", _box) if read_text(path).strip() else []
        items.append(Labelled(image, [box for box in boxes if box]))
    return assemble(NAMES, items)


def _box(entry: dict[str, Any]) -> Box | None:
    """None for an object with more than four corners, which SODA's own code skips."""
    key = "cat_id" if "cat_id" in entry else "category_id"  # the former is in its 800-pixel patches
    (category,) = numbers([entry[key]], f"a number for {key}")
    if category not in range(len(NAMES)):
        raise ValueError(f"{key} {category:g} is not one of 0 to {len(NAMES) - 1}")
    points = numbers(entry["poly"], "a poly of x, y pairs")
    if len(points) < 6 or len(points) % 2:
        raise ValueError(f"expected a poly of x, y pairs, not {len(points)} numbers")
    is_region = category == len(NAMES) - 1
    return Box(enclosing(points), int(category)) if len(points) <= 8 or is_region else None
