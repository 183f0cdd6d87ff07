"""What a detector found in one frame."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hazehawk.picture import Floats

# A place on the ground. `radius_m` bounds its error, and `range_m` is from the camera.
POSITION = np.dtype([(name, np.float64) for name in "lat lon alt_msl_m radius_m range_m".split()])


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """Parallel arrays, best score first. Boxes are in the frame's pixels, clipped to it."""

    boxes_xyxy: Floats  # (n, 4)
    scores: Floats  # (n,)
    class_ids: NDArray[np.intp]  # (n,), indices into `classes`
    classes: tuple[str, ...]
    track_ids: NDArray[np.int64] | None = None  # (n,) when tracked; 0 until a track is confirmed
    positions: NDArray[Any] | None = None  # (n,) of POSITION when located; NaN where there is none

    @classmethod
    def empty(cls, classes: tuple[str, ...]) -> Detections:
        boxes, scores = np.zeros((0, 4), np.float32), np.zeros(0, np.float32)
        return cls(boxes, scores, np.zeros(0, np.intp), classes)

    @property
    def labels(self) -> list[str]:
        return [self.classes[index] for index in self.class_ids.tolist()]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: int | slice | NDArray[Any] | list[int]) -> Detections:
        rows = np.atleast_1d(np.arange(len(self))[which])
        extras = (None if each is None else each[rows] for each in (self.track_ids, self.positions))
        return Detections(
            self.boxes_xyxy[rows], self.scores[rows], self.class_ids[rows], self.classes, *extras
        )
