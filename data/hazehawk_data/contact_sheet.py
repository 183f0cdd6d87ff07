"""A grid of captioned pictures in one file."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from hazehawk.draw import caption
from hazehawk.files import write_atomic
from hazehawk.picture import Pixels, fit_within, resize

SUFFIXES = (".jpg", ".jpeg", ".png")
_CELL_WH = (480, 300)


class ContactSheet:
    def __init__(self) -> None:
        self._rows: dict[str, list[Pixels]] = defaultdict(list)

    def add(self, row: str, column: str, image: Pixels) -> None:
        """At the end of its row. Only a small copy is kept."""
        width, height = size_wh = fit_within((image.shape[1], image.shape[0]), _CELL_WH)
        cell = np.zeros((_CELL_WH[1] + 4, _CELL_WH[0] + 4, 3), np.uint8)
        cell[:height, :width] = resize(image, size_wh)
        caption(cell, f"{row}: {column}", (0, 18), 0.5)
        self._rows[row].append(cell)

    def write(self, path: Path) -> None:
        grid = np.vstack([np.hstack(cells) for cells in self._rows.values()])
        write_atomic(path, cv2.imencode(path.suffix.lower(), grid)[1].tobytes())
