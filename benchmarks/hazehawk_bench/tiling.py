"""Tiling on 4K mosaics of a dataset, and its time against a frame's area.

python -m hazehawk_bench.tiling accuracy|time DATASET [--out FILE.json]
"""

from __future__ import annotations

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from hazehawk import Options, Picture, Pipeline
from hazehawk.commands import PATH
from hazehawk.files import write_atomic
from hazehawk.options import MAX_DET_RANGE
from hazehawk.picture import Size
from hazehawk.plan import Plan
from hazehawk.tiling import lay_out
from hazehawk.tone import PAD_LEVEL
from hazehawk_bench.machine import describe
from hazehawk_data.dataset import Dataset, Sample
from hazehawk_data.evaluate import AP_CONF, in_classes
from hazehawk_data.readers import open_dataset
from hazehawk_data.scoring import score_detections

UHD = (3840, 2160)
TIMED = ((1280, 720), (1920, 1080), UHD, (7680, 4320))


def mosaic(samples: Sequence[Sample], frame_wh: Size) -> Sample:
    """Images of one size, unscaled, row by row on a grey frame."""
    canvas = np.full((frame_wh[1], frame_wh[0], 3), PAD_LEVEL, np.uint8)
    boxes = []
    for index, sample in enumerate(samples):
        image = sample.read().bgr()
        height, width = image.shape[:2]
        row, column = divmod(index, frame_wh[0] // width)
        x, y = column * width, row * height
        canvas[y : y + height, x : x + width] = image
        boxes.append(sample.boxes_xyxy + np.array([x, y, x, y], np.float32))
    class_ids = np.concatenate([sample.class_ids for sample in samples])
    held_ids = np.concatenate([sample.held_ids for sample in samples])
    picture = Picture.from_array(canvas)
    return Sample(samples[0].name, picture, np.vstack(boxes), class_ids, held_ids)


def accuracy(dataset: Dataset) -> dict[str, Any]:
    """AP50 on 4K mosaics, and on their images singly at a `size` of each one's long side."""
    by_size: dict[Size, list[Sample]] = defaultdict(list)
    for sample in dataset.samples:
        by_size[sample.read(64).size_wh].append(sample)
    by_size = {wh: group for wh, group in by_size.items() if wh[0] <= UHD[0] and wh[1] <= UHD[1]}

    def mosaics() -> Iterator[Sample]:
        for (width, height), group in by_size.items():
            room = (UHD[0] // width) * (UHD[1] // height)
            yield from (mosaic(group[at : at + room], UHD) for at in range(0, len(group), room))

    singly = []
    for size_wh, group in by_size.items():
        with Pipeline(size=max(size_wh), conf=AP_CONF) as pipeline:
            for result in pipeline.stream(sample.read() for sample in group):
                pair = result.detections, group[result.frame]
                singly.append(in_classes(*pair, dataset.classes, dataset.classes))
    with Pipeline(tile=True, conf=AP_CONF, max_det=MAX_DET_RANGE[1]) as pipeline:
        tiled = [
            in_classes(pipeline.detect(one.read()), one, dataset.classes, dataset.classes)
            for one in mosaics()
        ]
    capped = [(found[: Options().max_det], truth) for found, truth in tiled]
    ap50 = {
        name: score_detections(outcomes, dataset.classes, 0.5, MAX_DET_RANGE[1])["ap50"]
        for name, outcomes in (("singly", singly), ("mosaics", tiled), ("mosaics_capped", capped))
    }
    return {"images": len(singly), "mosaics": len(tiled), "ap50": ap50}


def timing(dataset: Dataset, rounds: int) -> dict[str, Any]:
    """The median time of `detect` on frames in memory, each filled with one image repeated."""
    image, rows = dataset.samples[0].read().bgr(), []
    with Pipeline(tile=True) as pipeline:
        plan = Plan.of(pipeline.options)
        for width, height in TIMED:
            repeats = -(-height // image.shape[0]), -(-width // image.shape[1]), 1
            frame = np.tile(image, repeats)[:height, :width].copy()
            times_ms = []
            for _ in range(rounds + 1):
                start_s = time.perf_counter()
                pipeline.detect(frame)
                times_ms.append(1e3 * (time.perf_counter() - start_s))
            ms = statistics.median(times_ms[1:])
            rows.append(
                {
                    "frame": f"{width}x{height}",
                    "views": len(lay_out((width, height), plan)),
                    "ms": round(ms, 1),
                    "ms_per_megapixel": round(ms / (width * height / 1e6), 1),
                }
            )
    return {"pipeline": str(pipeline), "rounds": rounds, "frames": rows}


@click.command()
@click.argument("what", type=click.Choice(["accuracy", "time"]))
@click.argument("dataset", type=PATH)
@click.option("--rounds", type=click.IntRange(1, 1000), default=15)
@click.option("--out", type=PATH, metavar="FILE.json")
def main(what: str, dataset: Path, rounds: int, out: Path | None) -> None:
    opened = open_dataset(dataset, evaluating=True)
    report = describe() | (accuracy(opened) if what == "accuracy" else timing(opened, rounds))
    text = json.dumps(report, indent=1) + "\n"
    if out:
        write_atomic(out, text.encode())
    click.echo(text, nl=False)


if __name__ == "__main__":
    main()
