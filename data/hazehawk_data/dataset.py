"""Labelled images, whatever format they came from."""

from __future__ import annotations

import re
import unicodedata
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
OTHER = -2  # in `ignored_as`: an object of no listed class; VisDrone's toolkit excuses none
_RUNS = 15  # `hold_out` takes every fifth


def class_key(name: str) -> str:
    """Equal for two spellings of one class: `Storage_Tank` and `storage-tank`."""
    return re.sub(r"[\s_'\u2019-]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    name: str
    image: Path | zipfile.Path | Picture
    boxes_xyxy: Floats
    class_ids: NDArray[np.intp]
    # Per box, the class that an IGNORED one holds: a crowd's, or a difficult object's.
    ignored_as: NDArray[np.intp] | None = None

    @property
    def held_ids(self) -> NDArray[np.intp]:
        """Each box's class, counted or not. It is negative for a region of no one class."""
        return self.class_ids if self.ignored_as is None else self.ignored_as

    def only(self, rows: NDArray[np.bool_]) -> Sample:
        boxes, class_ids = self.boxes_xyxy[rows], self.class_ids[rows]
        return Sample(self.name, self.image, boxes, class_ids, self.held_ids[rows])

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
    part: str = ""  # the name of the split that this is, if it was chosen from several

    def is_greyscale(self) -> bool:
        """Judged by 16 images spread over it, of which none may show colour."""
        probes = (s.read(64).bgr((64, 64)) for s in self.samples[:: len(self.samples) // 16 + 1])
        return all(np.ptp(image, axis=2).mean() < 1 for image in probes)

    def hold_out(self) -> tuple[Dataset, Dataset]:
        """Four fifths to train on and one to evaluate on, decided by the names alone.

        The fifth is three runs of consecutive names, since neighbouring frames look alike, and of
        whole flights if there are enough.
        """
        by_flight = len({sample.flight for sample in self.samples}) >= _RUNS
        keys = [sample.flight if by_flight else sample.name for sample in self.samples]
        ordered = sorted(
            set(keys), key=lambda key: (re.sub(r"\d+", lambda n: n[0].zfill(20), key), key)
        )
        count = len(ordered)
        runs = [key for at, key in enumerate(ordered) if at * _RUNS // count % 5 == 2]
        if count < _RUNS:  # some runs are then empty, and the rest may hold nothing or half
            runs = (runs or ordered[(count + 1) // 2 :])[: -(-count // 5)]
        held = set(runs)
        pairs = list(zip(keys, self.samples, strict=True))
        return (
            Dataset(self.classes, tuple(s for key, s in pairs if key not in held), "train"),
            Dataset(self.classes, tuple(s for key, s in pairs if key in held), "val"),
        )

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
