"""`export`."""

from __future__ import annotations

import logging
from pathlib import Path

import click

from hazehawk.commands import PATH

log = logging.getLogger("hazehawk")


@click.command()
@click.argument("checkpoints", nargs=-1, required=True, metavar="NAME|CHECKPOINT...")
@click.option("--out", type=PATH, required=True, metavar="BUNDLE", help="A new folder.")
@click.option("--calibrate", type=PATH, metavar="FOLDER", help="Training images, for INT8.")
def export(checkpoints: tuple[str, ...], out: Path, calibrate: Path | None) -> None:
    """Turn checkpoints into a bundle of ONNX graphs. Stages not given are flight's."""
    import torch  # noqa: F401  # first, so that the extra named if it is missing is the whole one

    from hazehawk_export.bundles import export_bundle

    export_bundle(checkpoints, out, calibrate)
    log.info("Wrote %s. Next: hazehawk run SOURCE --model %s", out, out)
