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
from hazehawk.geo import Replay
from hazehawk.geo.geojson import geojson_sink
from hazehawk.geo.tlog import parse_time, read_tlog
from hazehawk.images import write_png
from hazehawk.picture import Pixels
from hazehawk.progress import track
from hazehawk.sinks import VideoWriter, record_sink
from hazehawk_data.dataset import Sample
from hazehawk_data.degrade import NumpyDice, Severity, draw_dusk, draw_haze, expose
from hazehawk_data.demo_map import CAMERA, START_TIME, Map, write_tlog
from hazehawk_data.render import Flight, Points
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
    flight, start_ns = Flight(seed, SIZE_WH), parse_time(START_TIME)
    truths = _film(out / "flight.mp4", flight, round(seconds * FPS), seed)
    write_tlog(out / "flight.tlog", flight, seconds, start_ns)
    replay = Replay(CAMERA, read_tlog(out / "flight.tlog", 1, start_ns), start_ns=start_ns)
    chart = Map(flight, seconds)
    tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
    with (
        Pipeline(track=True) as pipeline,
        Pipeline(enhance="off") as plain,
        VideoWriter(out / "demo.mp4") as video,
        record_sink(out / "detections.jsonl") as write_record,
        geojson_sink(out / "tracks.geojson") as write_tracks,
    ):
        log.info("Running %s.", pipeline)
        results = pipeline.stream(out / "flight.mp4", pictures=True)
        for result in track(results, "Detecting", len(truths)):
            result = replay.locate(result)
            assert result.picture is not None
            phase = PHASES[len(PHASES) * result.frame // len(truths)]
            truth, places_m = truths[result.frame]
            tallies[phase, "auto"] += Tally.of(result.detections, truth)
            tallies[phase, "off"] += Tally.of(plain.detect(result.picture), truth)
            write_record(result)
            write_tracks(result)
            both = _side_by_side(result.picture, result, phase, chart.draw(result, truth, places_m))
            video.write(both, result.time_s)
            if result.frame == len(truths) * 11 // 16:
                write_png(out / "demo.png", both)
    placed = chart.figures()
    if errors_m := placed["position_error_m"]:
        log.info(
            "%d tracks are in %s. With exact telemetry, half of the positions are within %.2f m"
            " of the truth, and 95%% within %.2f m.",
            placed["tracks"], out / "tracks.geojson", errors_m["median"], errors_m["p95"],
        )  # fmt: skip
    return {
        "scene": "synthetic",
        "pipeline": str(pipeline),
        "frames": len(truths),
        **placed,
        "phases": {
            p: {mode: tallies[p, mode].figures() for mode in ("auto", "off")} for p in PHASES
        },
    }


def _film(path: Path, flight: Flight, count: int, seed: int) -> list[tuple[Sample, Points]]:
    """Record what the camera saw, and return what was really there."""
    dice = NumpyDice(seed)
    width, height = SIZE_WH
    haze = draw_haze(dice, 1, height, width, _WEATHER)
    dusk = draw_dusk(dice, 1, height, width, _WEATHER)
    truths = []
    with VideoWriter(path, quality=18) as video:
        for index in track(range(count), "Rendering a synthetic flight", count):
            share = index / count
            thickness = float(np.interp(share, (0.25, 0.35, 0.75, 0.83), (0, 1, 1, 0)))
            darkness = float(np.interp(share, (0.5, 0.6), (0, 1)))
            sample, places_m = flight.frame_and_places(index / FPS)
            seen = expose(
                sample.read().bgr(),
                replace(haze, transmission=haze.transmission**thickness) if thickness else None,
                replace(dusk, light=dusk.light**darkness) if darkness else None,
                dice,
            )
            video.write(seen, index / FPS)
            truths.append((replace(sample, image=_NO_PIXELS), places_m))
    return truths


def _side_by_side(picture: Picture, result: Result, phase: str, chart: Pixels) -> Pixels:
    raw, enhanced = picture.bgr().copy(), annotated(result, SIZE_WH)
    raw[-8 - chart.shape[0] : -8, -8 - chart.shape[1] : -8] = chart
    caption(raw, f"Camera (synthetic scene): {phase}", (8, 34), 0.7)
    caption(enhanced, f"hazehawk: {' + '.join(result.enhanced) or 'no correction'}", (8, 34), 0.7)
    return np.hstack([raw, enhanced])
