"""`train`."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import click

from hazehawk.commands import PATH
from hazehawk.errors import InputError
from hazehawk_data.commands import seed_option

log = logging.getLogger("hazehawk")

_AMOUNT = click.FloatRange(0, 1e6, min_open=True)


@click.command()
@click.argument("model")
@click.option(
    "--data", type=PATH, required=True, metavar="DATASET", help="A dataset or its shards."
)
@click.option("--out", type=PATH, required=True, metavar="DIR", help="The run's folder.")
@click.option(
    "--minutes",
    type=_AMOUNT,
    metavar="N",
    help="The budget; by default 40 minutes, or a paper's epochs.",
)
@click.option("--epochs", type=_AMOUNT, metavar="N", help="The budget, in epochs.")
@click.option("--resume", is_flag=True, help="Go on with the run in --out.")
@click.option("--init", metavar="NAME|CHECKPOINT", help="Fine-tune these weights.")
@click.option(
    "--rate",
    type=_AMOUNT,
    metavar="X",
    help="The peak learning rate: by default the recipe's, or a quarter of quick's with --init.",
)
@click.option("--recipe", metavar="NAME", help="quick by default; paper is a paper's own.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a field of the model's config, as to switch a module off. Repeatable.",
)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--licence", default="that of its training data", help="Stored with the weights.")
@seed_option
def train(
    model: str,
    data: Path,
    out: Path,
    minutes: float | None,
    epochs: float | None,
    resume: bool,
    init: str | None,
    rate: float | None,
    recipe: str | None,
    settings: tuple[str, ...],
    device: str,
    licence: str,
    seed: int,
) -> None:
    """Train MODEL.

    The detectors are flight, gdeim-sf-n, gdeim-sf-s, yolo-gml-n and yolo-gml-s; the enhancers are
    flight-dehaze, flight-illumination, cidnet, cidnet-full, lhd and hazegen.
    """
    if minutes and epochs:
        raise InputError("give --minutes or --epochs, not both")
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        log.setLevel(logging.WARNING)  # the leader speaks for all
    from hazehawk_train.checkpoint import MODEL_FILE
    from hazehawk_train.loop import Budget
    from hazehawk_train.start import train_model

    budget = Budget(minutes, epochs) if minutes or epochs else None
    figures = train_model(
        model,
        data,
        out,
        budget,
        resume=resume,
        init=init,
        device=device,
        seed=seed,
        rate=rate,
        licence=licence,
        settings=settings,
        recipe=recipe,
    )
    for name, value in figures.items():
        log.info("On the flights set aside, %s is %.3f.", name, value)
    use = f"train lhd --set hazegen={out}" if model == "hazegen" else f"export {out} --out BUNDLE"
    log.info("Wrote %s. Next: hazehawk %s", out / MODEL_FILE, use)
