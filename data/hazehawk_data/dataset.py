"""Labelled images, whatever format they came from."""

from __future__ import annotations

import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hazehawk.images import read_image
from hazehawk.picture import Floats, Picture

IGNORED = -1  # the class of a region whose content counts neither for nor against a detector


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    name: str
    image: Path | zipfile.Path | Picture
    boxes_xyxy: Floats
    class_ids: NDArray[np.intp]

    @property
    def flight(self) -> str:
        """Images whose names agree up to the first underscore show the same place."""
        return self.name.partition("_")[0]

    def read(self, long_side: int | None = None) -> Picture:
        return self.image if isinstance(self.image, Picture) else read_image(self.image, long_side)


@dataclass(frozen=True, slots=True)
class Dataset:
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]

    def split(self, share: float) -> tuple[Dataset, Dataset]:
        """The rest, and whole flights that add up to at most `share` of the images."""
        sizes = Counter(sample.flight for sample in self.samples)
        room = budget = share * len(self.samples)
        aside = set()
        for flight in sorted(sizes, key=lambda name: zlib.crc32(name.encode(errors="replace"))):
            if sizes[flight] <= min(room, max(1, budget / 4)):  # no one flight may dominate
                aside.add(flight)
                room -= sizes[flight]
        return (
            replace(self, samples=tuple(s for s in self.samples if s.flight not in aside)),
            replace(self, samples=tuple(s for s in self.samples if s.flight in aside)),
        )
