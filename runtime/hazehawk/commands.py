"""`run` and `enhance`, and the options that other commands share with them."""

from __future__ import annotations

import logging
import re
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
from hazehawk.images import IMAGE_SUFFIXES
from hazehawk.options import CHOICES, Options
from hazehawk.picture import Size, check_size
from hazehawk.pipeline import Pipeline
from hazehawk.progress import track
from hazehawk.sinks import PngFolder, VideoWriter, record_sink
from hazehawk.sources import VIDEO_SUFFIXES, Files
from hazehawk.stopping import deferred_interrupt

log = logging.getLogger("hazehawk")

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)
_HELP = {
    "model": ("NAME|BUNDLE", "The detector, and the default enhancers."),
    "size": ("PIXELS", "The long side of the network's input."),
    "enhance": (None, "auto corrects only the frames that need it."),
    "dehaze": ("NAME|BUNDLE|off", "The dehazer, if not the model's own."),
    "illumination": ("NAME|BUNDLE|off", "The illumination stage, if not the model's own."),
    "conf": ("0..1", "The lowest score to report."),
    "classes": ("A,B", "Report only these classes."),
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
    if not (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text.strip())):
        raise click.BadParameter(f"{text!r} is not a size such as 1920x1080")
    check_size(int(match[1]), int(match[2]), "a frame")
    return int(match[1]), int(match[2])


def pipeline_options(*names: str) -> Callable[[F], F]:
    """Add these fields of `Options`, or all of them, to a command."""

    def decorate(command: F) -> F:
        for name in reversed(names or tuple(_HELP)):
            metavar, text = _HELP[name]
            kind = click.Choice(CHOICES[name]) if name in CHOICES else None
            flag, default = f"--{name.replace('_', '-')}", getattr(Options(), name)
            how: dict[str, Any] = {"is_flag": True} if default is False else {"type": kind}
            command = click.option(flag, default=default, metavar=metavar, help=text, **how)(
                command
            )
        return command

    return decorate


@click.command()
@click.argument("source", type=PATH)
@click.option("--out", type=PATH, metavar="FILE.jsonl", help="Records; standard output by default.")
@click.option("--video", type=PATH, metavar="FILE.mp4", help="The enhanced frames, with boxes.")
@pipeline_options()
def run(source: Path, out: Path | None, video: Path | None, **options: Any) -> None:
    """Detect in an image, a video or a folder: one JSON record per frame."""
    files = Files(source)
    out = None if out == Path("-") else out
    models = (options[name] for name in ("model", "dehaze", "illumination"))
    guard = OutputGuard([*files.files, *(file for model in models for file in bundle_files(model))])
    if out:
        guard.claim(out, "--out")
        if out.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            raise InputError(f"--out takes JSON lines, not {out.name}; for a video use --video")
    sinks = ExitStack()
    writers = [sinks.enter_context(record_sink(out))]
    if video:
        guard.claim(video, "--video")
        writers.append(sinks.enter_context(VideoWriter(video)).write_result)
    live = bool(out) or not sys.stdout.isatty()
    _drain(files, options, writers, sinks, pictures=bool(video), live=live)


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

    _drain(files, options, [write], ExitStack(), pictures=True, live=True)


def _drain(
    files: Files,
    options: dict[str, Any],
    writers: list[Callable[[Result], None]],
    sinks: ExitStack,
    *,
    pictures: bool,
    live: bool,
) -> None:
    """Hand every result to the writers. Their `sinks` close whole after bad input or Ctrl-C too."""
    total, count, fault = files.frame_count(), 0, None
    with deferred_interrupt() as stop, sinks, Pipeline(**options) as pipeline:
        started_s = time.monotonic()
        with closing(pipeline.stream(files, pictures=pictures)) as results:
            try:
                for result in track(results, "Frames", total, live=live):
                    if not count:
                        log.info("Running %s.", pipeline)
                    for write in writers:
                        write(result)
                    count += 1
                    if stop.is_set():
                        break
            except InputError as error:
                fault = error
        if count > 1:
            elapsed_s = time.monotonic() - started_s
            log.info("%d frames in %.1f s, %.0f a second.", count, elapsed_s, count / elapsed_s)
    if fault:
        raise fault
