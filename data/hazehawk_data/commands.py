"""`degrade`, `demo`, `eval` and `pack`."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any, get_args

import click

from hazehawk.commands import PATH, pipeline_options
from hazehawk.errors import InputError
from hazehawk.files import write_atomic
from hazehawk.progress import progress_bar, track
from hazehawk.sinks import PngFolder
from hazehawk.sources import Files
from hazehawk.tables import print_table
from hazehawk_data import degrade as synthesis
from hazehawk_data import shards
from hazehawk_data.ablation_command import (
    Request,
    ablate_dataset,
    ablate_pairs,
    ablation_options,
    show,
)
from hazehawk_data.demo import run_demo
from hazehawk_data.evaluate import Protocol, evaluate_detection, evaluate_pairs
from hazehawk_data.readers import open_dataset, open_pairs

log = logging.getLogger("hazehawk")

_CONDITION = click.Choice(get_args(synthesis.Condition))
seed_option = click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N")


@click.command()
@click.argument("source", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="The folder for the PNGs.")
@click.option("--condition", type=_CONDITION, required=True)
@seed_option
def degrade(source: Path, out: Path, condition: synthesis.Condition, seed: int) -> None:
    """Add synthetic haze, darkness, both or smog. A video keeps one weather throughout."""
    files = Files(source)
    folder = PngFolder(out, files)
    for frame in track(files.frames(), "Frames", files.frame_count()):
        try:
            image = frame.read().bgr()
        except InputError as fault:
            files.note(fault)
            continue
        index = frame.index if frame.smoother else None
        degraded = synthesis.degrade(image, condition, seed, Path(frame.source).stem, index or 0)
        folder.write(degraded, frame.source, index)
    files.raise_faults()


@click.command()
@click.option("--out", type=PATH, default="hazehawk-demo", metavar="DIR")
@click.option("--seconds", type=click.FloatRange(1, 600), default=10.0, help="The flight's length.")
@seed_option
def demo(out: Path, seconds: float, seed: int) -> None:
    """Fly a synthetic scene through haze and dusk, and detect in it."""
    summary = run_demo(out, seconds, seed)
    write_atomic(out / "summary.json", json.dumps(summary, indent=2).encode())
    click.echo("The scene is synthetic: these figures say nothing of accuracy on real flights.")
    print_table(
        ["Weather", "Recall %", "Precision %", "Recall, unenhanced", "Precision, unenhanced"],
        [
            [phase, *(modes[m][f] for m in ("auto", "off") for f in ("recall", "precision"))]
            for phase, modes in summary["phases"].items()
        ],
    )
    click.echo(f"Watch {out / 'demo.mp4'}; the records are in {out / 'detections.jsonl'}.")


@click.command("eval")
@click.argument("dataset", type=PATH)
@click.option("--degrade", "condition", type=_CONDITION, help="Degrade each image first.")
@seed_option
@click.option(
    "--protocol",
    type=click.Choice(get_args(Protocol)),
    default="coco",
    help="COCO's rules, or those of VisDrone's toolkit.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@ablation_options
@pipeline_options()
def evaluate(
    dataset: Path,
    condition: synthesis.Condition | None,
    seed: int,
    protocol: Protocol,
    as_json: bool,
    **options: Any,
) -> None:
    """Score detection on labelled images, or enhancement on image pairs.

    Of several splits it takes val, or else test; DATASET:SPLIT names another.
    """
    ablation, pairs = Request.pop(options), open_pairs(dataset)
    if pairs and condition:
        raise InputError(f"{dataset} holds pairs, which are degraded already; drop --degrade")
    if pairs and protocol != "coco":
        raise InputError(f"{dataset} holds pairs, which have no boxes; drop --protocol")
    if ablation:
        if pairs:
            report = ablate_pairs(ablation, pairs, options)
        else:
            report = ablate_dataset(ablation, dataset, condition, seed, protocol, options)
        show({"dataset": str(dataset)} | report, as_json)
        return
    if pairs:
        report = evaluate_pairs(pairs, **options)
    else:
        opened = open_dataset(dataset, evaluating=True)
        report = evaluate_detection(opened, condition, seed, protocol, **options)
    if as_json:
        click.echo(json.dumps({"dataset": str(dataset)} | report, indent=2))
        return
    per_class, by_height = report.pop("per_class", {}), report.pop("by_height", [])
    rows = [[k, ", ".join(v) or None if isinstance(v, list) else v] for k, v in report.items()]
    print_table(["Figure", "Value"], rows)
    if per_class:
        print_table(
            ["Class", "AP50", "AP"], [[k, v["ap50"], v["ap"]] for k, v in per_class.items()]
        )
    if by_height:
        print_table(["Height from, px", "Objects", "Recall"], [[*r.values()] for r in by_height])


@click.command()
@click.argument("dataset", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A new folder for the shards.")
@click.option("--max-mib", type=click.FloatRange(0.01, 4096), default=32.0, help="Per shard.")
@click.option("--shards", "count", type=click.IntRange(1, 10_000), default=1, help="How many.")
def pack(dataset: Path, out: Path, max_mib: float, count: int) -> None:
    """Pack a dataset into size-limited shards that `train --data` reads.

    Of several splits it takes train; DATASET:SPLIT names another.
    """
    opened = open_dataset(dataset)
    with progress_bar("Packing", len(opened.samples)) as bar:
        quality = shards.pack(opened, out, int(max_mib * 2**20), count, bar.advance)
    how = f"as WebP of quality {quality}" if quality else "unchanged"
    log.info("Packed %d images into %s, %s.", len(opened.samples), out, how)
