"""The demo: a rendered flight through haze and dusk, run through the real pipeline."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hazehawk import Picture, Pipeline, Result
from hazehawk.draw import annotated, caption
from hazehawk.images import write_png
from hazehawk.picture import Pixels
from hazehawk.progress import track
from hazehawk.sinks import VideoWriter, record_sink
from hazehawk_data.dataset import Sample
from hazehawk_data.degrade import NumpyDice, Severity, draw_dusk, draw_haze, expose
from hazehawk_data.render import Flight
from hazehawk_data.scoring import Tally

log = logging.getLogger("hazehawk")

FPS = 15
SIZE_WH = (960, 540)
PHASES = ("clear", "haze", "haze and dusk", "dusk")
_WEATHER = Severity(
    beta=(2.2, 2.2), exposure_stops=(3.2, 3.2), shot_noise=(2e-4, 2e-4), read_noise=(1e-3, 1e-3)
)
_NO_PIXELS = Picture((), SIZE_WH)  # the truth is kept for every frame; the pixels are not


def run_demo(out: Path, seconds: float, seed: int) -> dict[str, Any]:
    """Write the videos, records and a picture into `out`, and return the summary."""
    truths = _film(out / "flight.mp4", round(seconds * FPS), seed)
    tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
    with (
        Pipeline() as pipeline,
        Pipeline(enhance="off") as plain,
        VideoWriter(out / "demo.mp4") as video,
        record_sink(out / "detections.jsonl") as write_record,
    ):
        log.info("Running %s.", pipeline)
        results = pipeline.stream(out / "flight.mp4", pictures=True)
        for result in track(results, "Detecting", len(truths)):
            assert result.picture is not None
            phase, truth = PHASES[len(PHASES) * result.frame // len(truths)], truths[result.frame]
            tallies[phase, "auto"] += Tally.of(result.detections, truth)
            tallies[phase, "off"] += Tally.of(plain.detect(result.picture), truth)
            write_record(result)
            both = _side_by_side(result.picture, result, phase)
            video.write(both, result.time_s)
            if result.frame == len(truths) * 11 // 16:
                write_png(out / "demo.png", both)
    return {
        "scene": "synthetic",
        "pipeline": str(pipeline),
        "frames": len(truths),
        "phases": {
            p: {mode: tallies[p, mode].figures() for mode in ("auto", "off")} for p in PHASES
        },
    }


def _film(path: Path, count: int, seed: int) -> list[Sample]:
    """Record what the camera saw, and return what was really there."""
    flight, dice = Flight(seed, SIZE_WH), NumpyDice(seed)
    width, height = SIZE_WH
    haze = draw_haze(dice, 1, height, width, _WEATHER)
    dusk = draw_dusk(dice, 1, height, width, _WEATHER)
    truths = []
    with VideoWriter(path, quality=18) as video:
        for index in track(range(count), "Rendering a synthetic flight", count):
            share = index / count
            thickness = float(np.interp(share, (0.25, 0.35, 0.75, 0.83), (0, 1, 1, 0)))
            darkness = float(np.interp(share, (0.5, 0.6), (0, 1)))
            sample = flight.frame(index / FPS)
            seen = expose(
                sample.read().bgr(),
                replace(haze, transmission=haze.transmission**thickness) if thickness else None,
                replace(dusk, light=dusk.light**darkness) if darkness else None,
                dice,
            )
            video.write(seen, index / FPS)
            truths.append(replace(sample, image=_NO_PIXELS))
    return truths


def _side_by_side(picture: Picture, result: Result, phase: str) -> Pixels:
    raw, enhanced = picture.bgr().copy(), annotated(result, SIZE_WH)
    caption(raw, f"Camera (synthetic scene): {phase}", (8, 34), 0.7)
    caption(enhanced, f"hazehawk: {' + '.join(result.enhanced) or 'no correction'}", (8, 34), 0.7)
    return np.hstack([raw, enhanced])
