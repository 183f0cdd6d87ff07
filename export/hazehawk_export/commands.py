"""`export`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import click

from hazehawk.bundle import load_bundle
from hazehawk.commands import PATH
from hazehawk.errors import InputError

log = logging.getLogger("hazehawk")


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, text.split(",")))
    if len(numbers) not in (1, 3):
        raise ValueError(f"{text!r} must be one number, or three")
    return numbers


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="NAME|CHECKPOINT...|FILE.onnx")
@click.option("--out", type=PATH, required=True, metavar="BUNDLE", help="A new folder.")
@click.option("--calibrate", type=PATH, metavar="FOLDER", help="Training images, for INT8.")
@click.option("--alone", is_flag=True, help="Enhancers only, for --dehaze or --illumination.")
@click.option("--names", metavar="A,B|FILE", help="An ONNX file's classes, in order.")
@click.option(
    "--family", type=click.Choice(["yolo", "rt-detr", "detr"]), help="If an ONNX file does not say."
)
@click.option(
    "--mean", type=_numbers, metavar="R,G,B", help="Of pixels from 0 to 1, if not the family's."
)
@click.option("--std", type=_numbers, metavar="R,G,B", help="Their deviation, likewise.")
def export(
    sources: tuple[str, ...], out: Path, calibrate: Path | None, alone: bool, **about: Any
) -> None:
    """Turn checkpoints, or another library's ONNX detector, into a bundle.

    Stages not given are flight's.
    """
    importing = any(source.lower().endswith(".onnx") for source in sources)
    if alone and (importing or calibrate):
        raise InputError("--alone is for enhancers' checkpoints, without --calibrate")
    if importing:
        if len(sources) > 1:
            raise InputError("import one ONNX file alone; run takes --dehaze and --illumination")
        from hazehawk_export.importing.importer import import_onnx
        from hazehawk_export.importing.notes import given_names

        about["names"] = () if about["names"] is None else given_names(about["names"])
        import_onnx(Path(sources[0]), out, calibrate, **about)
    else:
        if flag := next((name for name, value in about.items() if value is not None), None):
            raise InputError(f"--{flag} is for importing an ONNX file")
        if pickle := next((s for s in sources if s.lower().endswith((".pt", ".pth"))), None):
            raise InputError(
                f"{pickle} is not a hazehawk checkpoint; export it to ONNX, and give that file"
            )
        import torch  # noqa: F401  # first, so that the extra named if it is missing is the whole one

        from hazehawk_export.bundles import export_bundle

        export_bundle(sources, out, calibrate, alone=alone)
    flags = [f"--{name} {out}" for name in load_bundle(out)] if alone else [f"--model {out}"]
    log.info("Wrote %s. Next: hazehawk run SOURCE %s", out, " ".join(flags))
