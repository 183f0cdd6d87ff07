"""`build` and `verify`."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import click
from click.core import ParameterSource

from hazehawk.cascades import default_backend
from hazehawk.commands import PATH, frame_size, pipeline_options
from hazehawk.errors import InputError, SetupError
from hazehawk.options import CPU_BACKENDS, Options
from hazehawk.picture import Size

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
@click.argument("model", required=False, metavar="NAME|BUNDLE")
@click.option("--config", type=PATH, metavar="CONFIG.toml", help="Build what this daemon needs.")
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
    config: Path | None,
    target: Literal["rtx4090", "this"],
    frames: tuple[tuple[int, int], ...],
    calibrate: Path | None,
    out: Path | None,
    force: bool,
    reference: Path | None,
    **options: Any,
) -> None:
    """Build TensorRT engines for all three stages, and print their paths."""
    if config:
        wanted = _needed_by(config, out, options)
    elif options["model"]:
        wanted = {Options(engines=out, **options): list(frames)}
    else:
        raise InputError("name a model, such as flight, or give --config")
    if calibrate and any(chosen.precision != "int8" for chosen in wanted):
        raise InputError("--calibrate is for --precision int8")
    from hazehawk_engines.build import build_engines

    paths = [
        path
        for chosen, sizes in wanted.items()
        for path in build_engines(
            chosen, target, sizes, calibrate, reference=reference, force=force
        )
    ]
    click.echo("\n".join(map(str, dict.fromkeys(paths))))


def _needed_by(config: Path, out: Path | None, flags: dict[str, Any]) -> dict[Options, list[Size]]:
    """The file's pipelines. A flag may fill in what the file leaves open, but not contradict it."""
    from hazehawk.daemon.config_file import load_config
    from hazehawk.daemon.pipelines import frames_by_options

    source = click.get_current_context().get_parameter_source
    given = {name for name in (*flags, "frames") if source(name) is not ParameterSource.DEFAULT}
    needed = {}
    for options, sizes in frames_by_options(load_config(config)).items():
        precision = flags["precision"] if options.precision == "auto" else options.precision
        if precision == "fp32":
            raise InputError(f"{config} asks for fp32; engines are fp16 or int8")
        options = replace(options, precision=precision, engines=out or options.engines)
        if clash := [name for name in given if getattr(options, name, None) != flags.get(name, ())]:
            raise InputError(f"with --config, the {clash[0]} must come from {config}")
        needed[options] = sizes
    return needed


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
