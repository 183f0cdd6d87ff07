"""`build` and `verify`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Literal

import click

from hazehawk.cascades import default_backend
from hazehawk.commands import PATH, frame_size, pipeline_options
from hazehawk.errors import InputError, SetupError
from hazehawk.options import CPU_BACKENDS, Options

_frames_option = click.option(
    "--frame",
    "frames",
    type=frame_size,
    multiple=True,
    default=["1920x1080", "1440x1080"],
    metavar="WxH",
    help="A camera's frame size; repeat it for several.",
)
_REFERENCE_HELP = "Images to compare on, for a model that finds nothing in rendered streets."
_reference_option = click.option("--reference", type=PATH, metavar="FOLDER", help=_REFERENCE_HELP)


@click.command()
@click.argument("model", metavar="NAME|BUNDLE")
@click.option("--precision", type=click.Choice(["fp16", "int8"]), default="fp16")
@click.option(
    "--target", type=click.Choice(["rtx4090", "this"]), default="this", help="rtx4090 needs no GPU."
)
@_frames_option
@click.option("--calibrate", type=PATH, metavar="FOLDER", help="Your images, for INT8's ranges.")
@click.option(
    "--out", type=PATH, metavar="DIR", help="If not $HAZEHAWK_ENGINES or the user's cache."
)
@click.option("--force", is_flag=True, help="Build even what is cached.")
@_reference_option
@pipeline_options("size", "dehaze", "illumination")
def build(
    target: Literal["rtx4090", "this"],
    frames: tuple[tuple[int, int], ...],
    calibrate: Path | None,
    out: Path | None,
    force: bool,
    reference: Path | None,
    **options: Any,
) -> None:
    """Build TensorRT engines for all three stages, and print their paths."""
    if calibrate and options["precision"] != "int8":
        raise InputError("--calibrate is for --precision int8")
    from hazehawk_engines.build import build_engines

    chosen = Options(engines=out, **options)
    for path in build_engines(chosen, target, frames, calibrate, reference=reference, force=force):
        click.echo(path)


@click.command()
@click.argument("model", metavar="NAME|BUNDLE")
@_frames_option
@_reference_option
@pipeline_options("size", "dehaze", "illumination", "backend", "precision", "engines")
def verify(frames: tuple[tuple[int, int], ...], reference: Path | None, **options: Any) -> None:
    """Compare the engines, or any backend, with FP32 in ONNX Runtime. Exits 1 if they differ."""
    from hazehawk_engines.verify import verify as compare

    if options["backend"] == "auto" and default_backend() in CPU_BACKENDS:
        raise SetupError(
            "there is no GPU to run engines on; --backend onnxruntime checks the CPU's graphs"
        )
    verdict = compare(Options(**options), frames, reference)
    click.echo("\n".join([str(verdict), *(f"FAILED: {fault}" for fault in verdict.faults)]))
    sys.exit(1 if verdict.faults else 0)
