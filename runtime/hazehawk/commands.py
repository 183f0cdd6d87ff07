"""`run` and `enhance`, and the options that other commands share with them."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

import click

from hazehawk.bundle import bundle_files
from hazehawk.errors import InputError
from hazehawk.files import OutputGuard
from hazehawk.frames import Result
from hazehawk.geo.flags import flag, geo_options, pop_geo_options
from hazehawk.geo.geojson import geojson_sink
from hazehawk.images import IMAGE_SUFFIXES
from hazehawk.inputs import Input, open_input
from hazehawk.options import CHOICES, Options
from hazehawk.picture import Size, parse_size
from hazehawk.progress import track
from hazehawk.sinks import PngFolder, VideoWriter, record_sink
from hazehawk.sources import VIDEO_SUFFIXES, Files
from hazehawk.stopping import deferred_interrupt

log = logging.getLogger("hazehawk")

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)
_HELP = {
    "model": ("NAME|BUNDLE", "The detector, and the default enhancers."),
    "size": ("PIXELS", "The input's long side: 640, or an imported model's own."),
    "enhance": (None, "auto corrects only the frames that need it."),
    "dehaze": ("NAME|BUNDLE|off", "The dehazer, if not the model's own."),
    "illumination": ("NAME|BUNDLE|off", "The illumination stage, if not the model's own."),
    "conf": ("0..1", "The lowest score to report."),
    "classes": ("A,B", "Report only these classes. person joins pedestrian and people."),
    "max_det": ("N", "The most detections per frame."),
    "backend": (None, "The inference library."),
    "precision": (None, "auto is INT8 on a CPU and FP16 on a GPU."),
    "mode": (None, "One frame at a time, or several overlapped."),
    "engines": ("DIR", "TensorRT engines, if not $HAZEHAWK_ENGINES or the user's cache."),
    "tile": (None, "Also detect in overlapping tiles at the frame's own resolution."),
    "track": (None, "Give each object in a video an identity that lasts from frame to frame."),
}


def frame_size(text: str) -> Size:
    """The type of a WxH option."""
    try:
        return parse_size(text)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def pipeline_options(*names: str) -> Callable[[F], F]:
    """Add these fields of `Options`, or all of them, to a command."""

    def decorate(command: F) -> F:
        for name in reversed(names or tuple(_HELP)):
            metavar, text = _HELP[name]
            kind = click.Choice(CHOICES[name]) if name in CHOICES else {"size": int}.get(name)
            default = getattr(Options(), name)
            how: dict[str, Any] = {"is_flag": True} if default is False else {"type": kind}
            how["default"] = default
            if name == "classes":  # repeated, it adds to the list
                how = {"multiple": True, "callback": lambda _, __, v: ",".join(v) if v else None}
            command = click.option(flag(name), metavar=metavar, help=text, **how)(command)
        return command

    return decorate


@click.command()
@click.argument("source")
@click.option("--out", type=PATH, metavar="FILE.jsonl", help="Records; standard output by default.")
@click.option("--video", type=PATH, metavar="FILE.mp4", help="The enhanced frames, with boxes.")
@pipeline_options()
@click.option("--geojson", type=PATH, metavar="FILE", help="A point and a crop for each track.")
@click.option("--telemetry", type=PATH, metavar="FILE.tlog", help="Locate detections by this log.")
@click.option("--start-time", metavar="TIME", help="The first frame's, as 2026-07-05T08:30:00Z.")
@click.option("--system-id", type=click.IntRange(1, 255), default=1, help="The log's vehicle.")
@geo_options
@click.option("--camera", "camera_name", metavar="NAME", help="Only this camera of a recording.")
@click.option("--as-recorded", is_flag=True, help="Replay a recording's results, not its frames.")
def run(
    source: str, out: Path | None, video: Path | None, geojson: Path | None, **options: Any
) -> None:
    """Detect in an image, a video, a folder, a camera or a recording: a JSON record a frame."""
    camera = pop_geo_options(options)
    names = "telemetry", "start_time", "system_id", "as_recorded", "camera_name"
    feed = open_input(source, camera, **{name: options.pop(name) for name in names})
    if not feed.detects and (video or Options(**options) != Options()):
        raise InputError(
            "--video and the model's options need frames, and only results are being replayed"
        )
    if video and len(feed.cameras) > 1:
        raise InputError(f"--video shows one camera: add --camera, of {', '.join(feed.cameras)}")
    out = None if out == Path("-") else out
    models = (options[name] for name in ("model", "dehaze", "illumination"))
    guard = OutputGuard([*feed.paths, *(file for model in models for file in bundle_files(model))])
    if out:
        guard.claim(out, "--out")
        if out.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            raise InputError(f"--out takes JSON lines, not {out.name}; for a video use --video")
    sinks = ExitStack()
    writers = [sinks.enter_context(record_sink(out))]
    if video:
        guard.claim(video, "--video")
        writers.append(sinks.enter_context(VideoWriter(video)).write_result)
    if geojson:
        if not feed.replays:
            raise InputError(
                "--geojson needs positions: give --telemetry, or a recording with them"
            )
        guard.claim(geojson, "--geojson")
        writers.append(sinks.enter_context(geojson_sink(geojson)))
        options["track"] = True
    live = bool(out) or not sys.stdout.isatty()
    _drain(feed, options, writers, sinks, pictures=bool(video or geojson), live=live)


@click.command()
@click.argument("source", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="The folder for the PNGs.")
@pipeline_options("model", "enhance", "dehaze", "illumination", "backend", "precision")
def enhance(source: Path, out: Path, **options: Any) -> None:
    """Write every frame dehazed and brightened, as a full-size PNG."""
    files = Files(source)
    folder = PngFolder(out, files)

    def write(result: Result) -> None:
        folder.write(result.image(), result.source, None if result.is_still else result.frame)

    _drain(Input.of_files(files), options, [write], ExitStack(), pictures=True, live=True)


def _drain(
    feed: Input,
    options: dict[str, Any],
    writers: list[Callable[[Result], None]],
    sinks: ExitStack,
    *,
    pictures: bool,
    live: bool,
) -> None:
    """Hand every result to the writers. Their `sinks` close whole after bad input or Ctrl-C too."""
    count, started_s, fault = 0, 0.0, None
    with deferred_interrupt() as stop, sinks:
        with closing(feed.results(options, pictures)) as results:
            try:
                for result in track(results, "Frames", feed.total, live=live):
                    started_s = started_s or time.monotonic()
                    if replay := feed.replays.get(result.source):
                        result = replay.locate(result)
                    for write in writers:
                        write(result)
                    count += 1
                    if stop.is_set():
                        break
            except InputError as error:
                fault = error
        if count > 1:
            elapsed_s = time.monotonic() - started_s
            log.info(
                "%d frames in %.1f s, %.0f a second.", count, elapsed_s, (count - 1) / elapsed_s
            )
        for replay in feed.replays.values():
            replay.log_summary()
    if fault:
        raise fault
