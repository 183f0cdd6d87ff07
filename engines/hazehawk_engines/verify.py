"""Comparing a pipeline with the FP32 graphs in ONNX Runtime, from pixels to boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import cv2

from hazehawk import Detections, Options, Picture, Pipeline, Result
from hazehawk.picture import MAX_SIDE, Size, fit
from hazehawk.plan import Plan
from hazehawk_data.dataset import Sample
from hazehawk_data.degrade import LEARNT, degrade
from hazehawk_data.matching import hits
from hazehawk_data.render import Flight
from hazehawk_engines.calibrate import sample_pictures

_SURE, _POSSIBLE = 0.6, 0.3  # what one side is sure of, the other must at least hold possible
_MAX_DISAGREEMENT = 0.03
_MAX_LEVELS = 8.0  # mean difference between the two corrected frames, of 255
_MIN_OBJECTS = 10


@dataclass(slots=True)
class Verdict:
    pipeline: str = ""
    frames: int = 0
    non_finite: int = 0
    objects: int = 0
    lost: int = 0
    invented: int = 0
    levels: float = 0.0

    def add(self, result: Result, reference: Result) -> None:
        self.frames += 1
        self.non_finite += result.status == "non_finite"
        self.objects += int((reference.detections.scores >= _SURE).sum())
        self.lost += _unconfirmed(reference.detections, result.detections)
        self.invented += _unconfirmed(result.detections, reference.detections)
        assert reference.picture is not None
        raw = reference.picture.bgr(fit(reference.picture.size_wh, 192))
        apart = cv2.absdiff(result.correction.apply(raw), reference.correction.apply(raw))
        self.levels = max(self.levels, float(apart.mean()))

    @property
    def faults(self) -> list[str]:
        allowed = _MAX_DISAGREEMENT * self.objects
        checks = {
            f"{self.non_finite} frames gave NaN or infinity": self.non_finite,
            f"{self.lost} of {self.objects} objects were lost": self.lost > allowed,
            f"{self.invented} objects were invented": self.invented > max(allowed, 1),
            f"a corrected frame is {self.levels:.0f} levels off": self.levels > _MAX_LEVELS,
            "the model finds too little in the reference frames; give --reference FOLDER": (
                self.objects < _MIN_OBJECTS
            ),
        }
        return [fault for fault, failed in checks.items() if failed]

    def __str__(self) -> str:
        return (
            f"{self.pipeline}: of {self.objects} objects in {self.frames} frames, {self.lost} lost"
            f" and {self.invented} invented; corrections within {self.levels:.1f} levels."
        )


def verify(options: Options, frames_wh: Sequence[Size], reference: Path | None = None) -> Verdict:
    """On the user's pictures, or on rendered frames of these shapes: clear, hazy and dark."""
    options = replace(options, conf=_POSSIBLE, mode="latency")
    plan = Plan.of(options)
    exact = replace(options, backend="onnxruntime", precision="fp32")
    with Pipeline(**asdict(options)) as pipeline, Pipeline(**asdict(exact)) as truth:
        verdict = Verdict(str(pipeline))
        pictures = (
            sample_pictures(reference, plan.decode_side or MAX_SIDE)
            if reference
            else reference_pictures(frames_wh)
        )
        for picture in pictures:
            verdict.add(pipeline.process(picture), truth.process(picture))
    return verdict


def reference_pictures(frames_wh: Sequence[Size]) -> Iterator[Picture]:
    for seed, frame_wh in enumerate(frames_wh):
        flight = Flight(seed, fit(frame_wh, 1280))
        for index, condition in enumerate([None, *LEARNT] * 2):
            image = flight.frame(5.0 * index).read().bgr()
            yield Picture.from_array(degrade(image, condition, index) if condition else image)


def _unconfirmed(claims: Detections, other: Detections) -> int:
    sure = claims[claims.scores >= _SURE]
    return int((~hits(sure, Sample("", Path(), other.boxes_xyxy, other.class_ids))).sum())
