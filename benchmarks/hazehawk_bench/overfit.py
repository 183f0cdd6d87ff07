"""Can a detector learn eight real images by heart? One that cannot has a fault somewhere.

python -m hazehawk_bench.overfit MODEL DATASET
"""

from __future__ import annotations

import json
import sys
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from hazehawk.boxes import Selection
from hazehawk.commands import PATH
from hazehawk.picture import Picture, fit
from hazehawk_data.dataset import IGNORED, Dataset, Sample
from hazehawk_data.evaluate import AP_CONF
from hazehawk_data.readers import open_dataset
from hazehawk_data.scoring import score_detections
from hazehawk_train.detect_task import CropTask, detect
from hazehawk_train.detector import BoxDetector
from hazehawk_train.flight import Detector
from hazehawk_train.models import PRESETS
from hazehawk_train.stepper import Stepper

IMAGES, SIZE, TARGET_AP50 = 8, 640, 80
_OBJECTS = range(5, 41)
_MIN_SIDE_PX = 4
_SCORE_EVERY, _WARM_UP = 50, 20


def chosen_images(dataset: Dataset) -> Dataset:
    """At SIZE, the first images of different flights with 5 to 40 objects, none under 4 pixels."""
    chosen: dict[str, Sample] = {}
    for sample in dataset.samples:
        objects = sample.class_ids != IGNORED
        if len(chosen) == IMAGES or sample.flight in chosen or objects.sum() not in _OBJECTS:
            continue
        picture = sample.read(SIZE)
        size_wh = fit(picture.size_wh, SIZE)
        boxes = (sample.boxes_xyxy / (picture.size_wh * 2) * (size_wh * 2)).astype(np.float32)
        if (boxes[objects, 2:] - boxes[objects, :2]).min() >= _MIN_SIDE_PX:
            image = Picture.from_array(picture.bgr(size_wh))
            chosen[sample.flight] = replace(sample, image=image, boxes_xyxy=boxes)
    if len(chosen) < IMAGES:
        raise click.UsageError(f"only {len(chosen)} of the images will do, not {IMAGES}")
    return replace(dataset, samples=tuple(chosen.values()))


@click.command()
@click.argument("model", type=click.Choice([n for n, p in PRESETS.items() if p.stage == "detect"]))
@click.argument("data", type=PATH)
@click.option("--steps", type=click.IntRange(_SCORE_EVERY), default=1500, help="The most to take.")
def main(model: str, data: Path, steps: int) -> None:
    """Train a new MODEL on plain crops, and score the whole images. Exits 1 below 80."""
    dataset, preset = chosen_images(open_dataset(data)), PRESETS[model]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    task = preset.task(dataset, dataset, device)
    assert isinstance(task, CropTask)
    task.sampler = task.sampler.plain(SIZE)
    stepper = Stepper(preset.network(replace(preset.config, classes=dataset.classes)), task, device)
    average, selection = stepper.average, Selection.of(dataset.classes, AP_CONF, 500)
    assert isinstance(average, Detector | BoxDetector)
    for step in range(1, steps + 1):
        stepper.step(task.recipe.rate * min(step / _WARM_UP, 1), max(1 / step, 0.05))
        if step % _SCORE_EVERY == 0:
            found = [(detect(average, s, selection, SIZE), s) for s in dataset.samples]
            scores = score_detections(found, dataset.classes, 0.5, selection.max_det)
            click.echo(
                json.dumps({"step": step} | {k: scores[k] for k in ("ap50", "ap", "objects")})
            )
            if scores["ap50"] >= TARGET_AP50:
                return
    sys.exit(1)


if __name__ == "__main__":
    main()
