"""What goes into a pipeline and what comes out."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hazehawk.detections import Detections
from hazehawk.errors import InputError
from hazehawk.picture import Picture, Pixels
from hazehawk.tone import Correction, Smoother

RECORD_VERSION = 1
SIGHTED = ("ok", "late", "max_det")  # the statuses of a frame that showed the scene


class Span(NamedTuple):
    stage: str
    lane: str  # the thread or CUDA stream
    start_ns: int
    end_ns: int


@dataclass(frozen=True, slots=True)
class Frame:
    """A picture, or a function that loads one on a worker thread, and where it came from.

    The frames of one video or camera share a `smoother`; a still has none.
    """

    picture: Picture | Callable[[], Picture]
    source: str = ""
    index: int = 0
    time_s: float = 0.0
    smoother: Smoother | None = None
    arrived_ns: int = field(default_factory=time.monotonic_ns)
    spans: list[Span] | None = None  # given a list, the cascade notes each stage's time in it
    capture_ns: int | None = None  # a live frame's, on CLOCK_MONOTONIC

    def note(self, stage: str, start_ns: int) -> int:
        """Note a stage that this thread has just finished. Returns the time."""
        now_ns = time.monotonic_ns()
        if self.spans is not None:
            self.spans.append(Span(stage, threading.current_thread().name, start_ns, now_ns))
        return now_ns

    def read(self) -> Picture:
        return self.picture if isinstance(self.picture, Picture) else self.picture()

    def loaded(self) -> Frame:
        """The frame with its picture in memory. Latency counts from when it was."""
        if isinstance(self.picture, Picture):
            return self
        start_ns, picture = time.monotonic_ns(), self.read()
        return replace(self, picture=picture, arrived_ns=self.note("decode", start_ns))


@dataclass(frozen=True, slots=True)
class Geo:
    """How a frame's detections were placed on the ground, or why they were not."""

    status: str  # "ok", or the reason
    height_source: str | None = None
    height_m: float | None = None  # the camera's, above the ground
    height_error_m: float | None = None

    def reason(self, range_m: float) -> str:
        """Why a detection at this range has no position."""
        if self.status != "ok":
            return self.status
        return "near_horizon" if math.isinf(range_m) else "outside_calibration"

    def record(self) -> dict[str, Any]:
        if self.height_m is None:
            return {"status": self.status}
        height = {"height_source": self.height_source, "height_m": round(self.height_m, 2)}
        return {"status": self.status, **height}


@dataclass(frozen=True, slots=True)
class Result:
    frame: int
    source: str
    time_s: float
    width: int
    height: int
    latency_ms: float
    detections: Detections
    correction: Correction
    is_still: bool
    picture: Picture | None = None  # kept only on request: a list of results stays small
    status: str = "ok"  # "non_finite" if a network gave NaN; a live camera has more
    capture_ns: int | None = None
    geo: Geo | None = None

    @classmethod
    def of(
        cls,
        frame: Frame,
        picture: Picture,
        found: Detections,
        correction: Correction,
        *,
        finite: bool,
    ) -> Result:
        latency_ms = (time.monotonic_ns() - frame.arrived_ns) / 1e6
        return cls(
            frame.index, frame.source, frame.time_s, *picture.size_wh, latency_ms,
            found if finite else Detections.empty(found.classes), correction,
            frame.smoother is None, picture, "ok" if finite else "non_finite", frame.capture_ns,
        )  # fmt: skip

    @property
    def is_blind(self) -> bool:
        """Whether the detections say nothing of the scene."""
        return self.status not in SIGHTED

    @property
    def enhanced(self) -> tuple[str, ...]:
        """The stages that changed this frame."""
        return self.correction.stages

    def image(self, size_wh: tuple[int, int] | None = None) -> Pixels:
        """The enhanced frame as BGR, at its own size by default."""
        if self.picture is None:
            raise InputError("this result holds no picture; call stream(..., pictures=True)")
        return self.correction.apply(self.picture.bgr(size_wh))

    def record(self) -> dict[str, Any]:
        """The frame's JSON record."""
        return {
            "version": RECORD_VERSION,
            "frame": self.frame,
            "source": self.source,
            "status": self.status,
            "time_s": round(self.time_s, 6),
            **({} if self.capture_ns is None else {"capture_ns": self.capture_ns}),
            "width": self.width,
            "height": self.height,
            "latency_ms": round(self.latency_ms, 2),
            "enhanced": list(self.enhanced),
            **({"geo": self.geo.record()} if self.geo else {}),
            "detections": self._detection_records(),
        }

    def _detection_records(self) -> list[dict[str, Any]]:
        found = self.detections
        boxes = found.boxes_xyxy.astype(float).round(1).tolist()
        scores = found.scores.astype(float).round(4).tolist()
        records = [
            {"box": box, "score": score, "label": label}
            for box, score, label in zip(boxes, scores, found.labels, strict=True)
        ]
        if found.track_ids is not None:
            for record, number in zip(records, found.track_ids.tolist(), strict=True):
                record["track"] = number or None
        if self.geo and found.positions is not None:
            for record, position in zip(records, found.positions.tolist(), strict=True):
                lat, lon, alt_msl_m, radius_m, range_m = position
                if math.isnan(lat):
                    record.update(position=None, no_position=self.geo.reason(range_m))
                else:
                    record["position"] = {
                        "lat": round(lat, 7),
                        "lon": round(lon, 7),
                        "alt_msl_m": round(alt_msl_m, 1),
                        "radius_m": round(radius_m, 1),
                    }
        return records
