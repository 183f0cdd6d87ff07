"""Tracking's accuracy and speed: python -m hazehawk_bench.tracking --help."""

from __future__ import annotations

import json
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk import Detections, Picture, Pipeline
from hazehawk.commands import PATH, frame_size
from hazehawk.geometry import ious
from hazehawk.picture import Size
from hazehawk.tracking import Tracker, thumbnail
from hazehawk_bench import machine
from hazehawk_data.render import Flight

Array = NDArray[Any]
UAVDT_WH, UAVDT_FPS = (1024, 540), 30
_JITTER, _MISSES, _FALSE, _WRONG_CLASS = 0.05, 0.1, 0.05, 0.05
_CLASSES = ("car", "truck", "bus")


@dataclass(frozen=True, slots=True)
class Sequence:
    """Detections of many frames, a row each; `frames` indexes `times_s`."""

    times_s: Array
    frames: Array
    boxes: Array
    scores: Array
    class_ids: Array

    def __iter__(self) -> Iterator[tuple[float, Detections]]:
        every = Detections(self.boxes, self.scores, self.class_ids, _CLASSES)
        return ((t, every[self.frames == n]) for n, t in enumerate(self.times_s.tolist()))


def spoiled(labels: Array, seed: int, dropped: float) -> tuple[Sequence, list[Array]]:
    """From UAVDT's rows to what a detector might give, and each frame's true (id, box) rows."""
    rng = np.random.default_rng(seed)
    numbers = np.arange(labels[:, 0].min(), labels[:, 0].max() + 1)
    numbers = numbers[rng.random(len(numbers)) >= dropped]
    rows, truths = [], []
    for index, number in enumerate(numbers):
        here = labels[labels[:, 0] == number]
        truths.append(np.column_stack([here[:, 1], here[:, 2:4], here[:, 2:4] + here[:, 4:6]]))
        false = labels[rng.integers(len(labels), size=rng.poisson(_FALSE * len(here)))]
        false[:, 2:4] = rng.random((len(false), 2)) * (UAVDT_WH - false[:, 4:6])
        real = here[rng.random(len(here)) >= _MISSES]
        both = np.vstack([real, false])
        boxes = np.hstack([both[:, 2:4], both[:, 2:4] + both[:, 4:6]])
        boxes += rng.normal(0, _JITTER, boxes.shape) * np.tile(both[:, 4:6], 2)
        scores = np.r_[rng.uniform(0.6, 1, len(real)), rng.uniform(0.5, 0.8, len(false))]
        class_ids = (both[:, 8] - 1 + (rng.random(len(both)) < _WRONG_CLASS)) % len(_CLASSES)
        table = np.column_stack([np.full(len(both), index), boxes, scores, class_ids])
        rows.append(table[np.argsort(-scores)].astype(np.float32))
    table = np.vstack(rows)
    frames, class_ids = table[:, 0].astype(int), table[:, 6].astype(int)
    return Sequence(numbers / UAVDT_FPS, frames, table[:, 1:5], table[:, 5], class_ids), truths


def ours(sequence: Sequence) -> Array:
    tracker = Tracker()
    updates = (tracker.update(found, time_s, UAVDT_WH) for time_s, found in sequence)
    return np.concatenate([np.asarray(found.track_ids) for found in updates])


def peers(sequence: Sequence, python: Path | None) -> dict[str, Any]:
    if python is None:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        given, taken = Path(folder, "detections.npz"), Path(folder, "ids.npz")
        np.savez(given, **{name: getattr(sequence, name) for name in Sequence.__slots__})
        script = Path(__file__).with_name("tracking_peer.py")
        subprocess.run([python, "-I", script, given, taken], check=True)
        return dict(np.load(taken))


def idf1(sequence: Sequence, ids: Array, truths: list[Array]) -> float:
    """By py-motmetrics, at an IoU of 0.5. A box without an identity is not reported."""
    import motmetrics

    events = motmetrics.MOTAccumulator(auto_id=True)
    for index, truth in enumerate(truths):
        rows = (sequence.frames == index) & (ids > 0)
        iou = ious(truth[:, 1:], sequence.boxes[rows])
        events.update(truth[:, 0], ids[rows], np.where(iou >= 0.5, 1 - iou, np.nan))
    return round(100 * float(motmetrics.metrics.create().compute(events, ["idf1"]).iloc[0, 0]), 1)


def _print(report: dict[str, Any]) -> None:
    click.echo(json.dumps(machine.describe() | report, indent=1))


@click.group()
def main() -> None:
    """Each command prints JSON."""


peer_option = click.option("--peer-python", type=PATH, help="A Python that has `trackers`.")


@main.command()
@click.argument("folder", type=PATH)
@click.option("--seed", default=0)
@click.option("--dropped", default=0.5, help="The share of frames dropped at random.")
@peer_option
def score(folder: Path, seed: int, dropped: float, peer_python: Path | None) -> None:
    """IDF1 on a folder of UAVDT's track files, with jitter, misses and false boxes."""
    flights, version = {}, None
    for file in sorted(folder.glob("*.txt")):
        sequence, truths = spoiled(np.loadtxt(file, delimiter=","), seed, dropped)
        theirs = peers(sequence, peer_python)
        version = str(theirs["version"]) if theirs else None
        ids = {"hazehawk": ours(sequence)}
        ids |= {key[4:]: value for key, value in theirs.items() if key.startswith("ids/")}
        flights[file.stem] = {name: idf1(sequence, each, truths) for name, each in ids.items()}
    _print({"trackers": version, "seed": seed, "dropped": dropped, "idf1": flights})


@main.command()
@click.argument("video", type=PATH)
@click.argument("labels", type=PATH)
@click.option("--labelled-at", type=frame_size, default="1024x540", metavar="WxH")
def target(video: Path, labels: Path, labelled_at: Size) -> None:
    """How long one target, labelled x,y,w,h on each frame, keeps one identity."""
    truth = np.loadtxt(labels, delimiter=",")
    truth[:, 2:] += truth[:, :2]
    ids: Counter[int] = Counter()
    with Pipeline(track=True) as pipeline:
        for result, box in zip(pipeline.stream(video), truth, strict=True):
            found = result.detections
            scaled = box / (labelled_at * 2) * ((result.width, result.height) * 2)
            iou = ious(scaled[None], found.boxes_xyxy)[0]
            if found.track_ids is not None and iou.max(initial=0) >= 0.5:
                ids[int(found.track_ids[iou.argmax()])] += 1
    kept = max((count for number, count in ids.items() if number), default=0)
    _print({"frames": len(truth), "detected": ids.total(), "with_one_identity": kept})


@main.command()
@click.option("--objects", default=100)
@click.option("--frames", default=300)
@peer_option
def speed(objects: int, frames: int, peer_python: Path | None) -> None:
    """Milliseconds a frame on one core, with a 720p picture and from the boxes alone."""
    cv2.setNumThreads(1)
    rng, size_wh = np.random.default_rng(0), (1280, 720)
    start, velocity = rng.random((objects, 2)) * size_wh, rng.normal(0, 30, (objects, 2))
    times_s = np.arange(frames) / 30
    # Objects that leave come back at the other side, as new ones.
    at = (start + velocity * times_s[:, None, None]) % size_wh
    halves = rng.uniform(6, 22, (objects, 2))
    boxes = np.concatenate([at - halves, at + halves], 2).reshape(-1, 4)
    boxes = (boxes + rng.normal(0, 1, boxes.shape)).astype(np.float32)
    sequence = Sequence(
        times_s, np.arange(frames).repeat(objects), boxes,
        np.full(len(boxes), 0.9, np.float32), np.zeros(len(boxes), np.intp),
    )  # fmt: skip
    flight = Flight(0, size_wh)
    trackers = {name: Tracker() for name in ("yuv", "bgr", "boxes")}
    spent_ms: dict[str, list[float]] = {name: [] for name in trackers}
    for time_s, found in sequence:
        bgr = flight.frame(time_s / 10).read()
        y, u, v = cv2.split(cv2.cvtColor(bgr.bgr(), cv2.COLOR_BGR2YUV))
        for name, picture in (("yuv", Picture((y, u, v), size_wh)), ("bgr", bgr), ("boxes", None)):
            start_s = time.perf_counter()
            trackers[name].update(found, time_s, size_wh, thumbnail(picture) if picture else None)
            spent_ms[name].append(1e3 * (time.perf_counter() - start_s))
    theirs = peers(sequence, peer_python)
    ours_ms = {k: np.percentile(v, (50, 99)).round(3).tolist() for k, v in spent_ms.items()}
    _print({
        "objects": objects,
        "ms_p50_p99": ours_ms,
        "peer_ms_p50": {k[3:]: round(float(v), 2) for k, v in theirs.items() if k[:3] == "ms/"},
    })  # fmt: skip


if __name__ == "__main__":
    main()
