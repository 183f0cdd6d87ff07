"""The `flight` enhancers' ceiling and flicker: `python -m hazehawk_bench.tone_limits`."""

from __future__ import annotations

import json
from itertools import islice
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np

from hazehawk import Frame, Picture, Pipeline
from hazehawk.commands import PATH
from hazehawk.picture import Pixels, fit
from hazehawk.plan import DEFAULT_SIZE
from hazehawk.sources import Files
from hazehawk.tone import IDENTITY, Smoother, Tone
from hazehawk_data.ablation import evenly
from hazehawk_data.degrade import LEARNT, degrade
from hazehawk_data.readers import open_dataset
from hazehawk_data.scoring import psnr

_ROWS, _COLUMNS = IDENTITY.gain.shape[:2]


def best_tone(image: Pixels, reference: Pixels) -> Tone:
    """The maps that take `image` nearest to `reference`, by least squares."""
    down, across = (
        cv2.resize(np.eye(knots), (knots, length)).T
        for knots, length in zip((_ROWS, _COLUMNS), image.shape[:2], strict=True)
    )
    both_down, both_across = ((w[:, None] * w).reshape(-1, w.shape[1]) for w in (down, across))

    def gram(weights: Any) -> Any:
        sums = (both_down @ weights @ both_across.T).reshape(_ROWS, _ROWS, _COLUMNS, _COLUMNS)
        return sums.transpose(0, 2, 1, 3).reshape(_ROWS * _COLUMNS, -1)

    maps = []
    for channel in range(3):
        x, y = (pixels[..., channel].astype(float) for pixels in (image, reference))
        matrix = np.block([[gram(x * x), gram(x)], [gram(x), gram(np.ones_like(x))]])
        wanted = np.concatenate([(down @ part @ across.T).ravel() for part in (x * y, y)])
        solution = np.linalg.solve(matrix + 1e-6 * np.eye(len(matrix)), wanted)
        maps.append(solution.reshape(2, _ROWS, _COLUMNS))
    return Tone(*np.stack(maps, axis=-1).astype(np.float32))


def ceiling(pipeline: Pipeline, dataset: Path, images: int) -> dict[str, Any]:
    """Mean PSNR with the stages' maps, and with maps fitted to the clear image."""
    scores: dict[str, list[list[float]]] = {condition: [] for condition in LEARNT}
    for sample in evenly(open_dataset(dataset, evaluating=True).samples, images):
        clear = sample.read()
        size_wh = fit(clear.size_wh, DEFAULT_SIZE)
        reference = clear.bgr(size_wh)
        for condition in LEARNT:
            raw = Picture.from_array(degrade(clear.bgr(), condition, 0, sample.name)).bgr(size_wh)
            restored = pipeline.enhance(raw), best_tone(raw, reference).apply(raw)
            scores[condition].append([psnr(image, reference) for image in restored])
    return {
        condition: dict(zip(("psnr", "best_psnr"), np.mean(rows, 0).round(2).tolist(), strict=True))
        for condition, rows in scores.items()
    }


def flicker(pipeline: Pipeline, video: Path, frames: int) -> dict[str, Any]:
    """How far the mean level steps from frame to frame, beyond the clear video's own step."""
    smoothers = {condition: Smoother() for condition in LEARNT}
    errors: dict[str, list[float]] = {condition: [] for condition in LEARNT}
    for frame in islice(Files(video).frames(), frames):
        picture = frame.read()
        clear = picture.bgr(fit(picture.size_wh, DEFAULT_SIZE))
        for condition, smoother in smoothers.items():
            raw = Picture.from_array(degrade(clear, condition, 0, video.stem, frame.index))
            result = pipeline.process(Frame(raw, time_s=frame.time_s, smoother=smoother))
            errors[condition].append(float(result.image().mean() - clear.mean()))
    steps = {condition: abs(np.diff(levels)) for condition, levels in errors.items()}
    return {
        condition: {"mean_levels": round(step.mean(), 3), "greatest_levels": round(step.max(), 3)}
        for condition, step in steps.items()
    }


@click.command()
@click.argument("dataset", type=PATH)
@click.argument("video", type=PATH)
@click.option("--model", default="flight")
@click.option("--images", type=click.IntRange(1), default=20)
@click.option("--frames", type=click.IntRange(2), default=60)
def main(dataset: Path, video: Path, model: str, images: int, frames: int) -> None:
    with Pipeline(model, mode="latency") as pipeline:
        figures = {
            "ceiling": {"images": images} | ceiling(pipeline, dataset, images),
            "flicker": {"video": video.name, "frames": frames} | flicker(pipeline, video, frames),
        }
    click.echo(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
