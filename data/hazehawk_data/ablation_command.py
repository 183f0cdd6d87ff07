"""`eval --ablation`: which images it takes, and what it prints and writes."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from hazehawk.commands import PATH
from hazehawk.errors import InputError
from hazehawk.files import OutputGuard
from hazehawk.tables import print_table
from hazehawk_data import contact_sheet
from hazehawk_data.ablation import Row, evenly, open_ablation
from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import Condition
from hazehawk_data.evaluate import Protocol, scored_classes
from hazehawk_data.readers import open_dataset, split_path

log = logging.getLogger("hazehawk")

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_SHEET = Path("hazehawk-ablation.jpg")
_CONDITIONS = ("clear", *get_args(Condition), "night")
_COLUMNS = {
    "condition": "Images",
    "method": "Method",
    "precision": "Precision %",
    "recall": "Recall %",
    "ap50": "AP50",
    "ap": "AP",
    "psnr": "PSNR dB",
    "ssim": "SSIM",
    "enhanced_images": "Changed",
    "ms": "ms",
}
_OPTIONS = (
    click.option("--ablation", is_flag=True, help="Compare each enhancement stage and baselines."),
    click.option(
        "--only", type=click.Choice(_CONDITIONS), multiple=True, help="Ablate these. Repeatable."
    ),
    click.option(
        "--night",
        type=PATH,
        metavar="DATASET",
        help="Real night; by default night/ beside DATASET.",
    ),
    click.option("--against", metavar="BUNDLE", help="Another detector, to run with no enhancer."),
    click.option(
        "--images", type=click.IntRange(1), metavar="N", help="Ablate an even subset this large."
    ),
    click.option(
        "--sheet", type=PATH, metavar="FILE", help=f"The contact sheet; by default {DEFAULT_SHEET}."
    ),
)


@dataclass(frozen=True, slots=True)
class Request:
    only: tuple[str, ...]
    night: Path | None
    against: str | None
    images: int | None
    sheet: Path | None

    @classmethod
    def pop(cls, options: dict[str, Any]) -> Request | None:
        """Take `ablation_options` out of a command's options."""
        given = {field.name: options.pop(field.name) for field in fields(cls)}
        if options.pop("ablation"):
            return cls(**given)
        for name in filter(given.get, given):
            raise InputError(f"--{name} is for --ablation")
        return None


def ablation_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def ablate_pairs(
    request: Request, pairs: list[tuple[Path, Path]], options: dict[str, Any]
) -> dict[str, Any]:
    for name in ("only", "night", "against"):
        if getattr(request, name):
            raise InputError(f"pairs are degraded already and have no boxes; drop --{name}")
    sheet = _claimed(request, (file for pair in pairs for file in pair))
    with open_ablation(**options) as ablation:
        rows = ablation.pairs(evenly(pairs, request.images))
    _write(ablation.sheet, sheet)
    return {"protocol": "pairs"} | ablation.about() | {"rows": rows}


def ablate_dataset(
    request: Request,
    path: Path,
    condition: Condition | None,
    seed: int,
    protocol: Protocol,
    options: dict[str, Any],
) -> dict[str, Any]:
    only = {*request.only, *filter(None, [condition])}
    day = open_dataset(path, evaluating=True)
    sets = {title: day for title in _CONDITIONS[:-1] if title in only or not only}
    if ("night" in only or not only) and (night := _night(request, path, needed=bool(only))):
        sets["night"] = night
    elif request.night:
        raise InputError("--night would go unused; add --only night")
    files = (sample.image for dataset in (day, *sets.values()) for sample in dataset.samples)
    sheet = _claimed(request, (file for file in files if isinstance(file, Path)))
    rows = []
    with open_ablation(request.against, **options) as ablation:
        scored = {name for each in sets.values() for name in scored_classes(ablation.plan, each)[1]}
        unscored = [name for name in day.classes if name not in scored]
        if unscored and options["classes"] is None:
            log.warning("Not scored, since the model has no such class: %s.", ", ".join(unscored))
        for title, dataset in sets.items():
            subset = replace(dataset, samples=evenly(dataset.samples, request.images))
            weather: Any = title if title in get_args(Condition) else None
            rows += ablation.detection(title, subset, weather, seed, protocol)
    _write(ablation.sheet, sheet)
    about = {"split": day.part or None, "protocol": protocol, "seed": seed} | ablation.about()
    return about | {"against": request.against, "unscored_classes": unscored, "rows": rows}


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    rows: list[Row] = report["rows"]
    keys = [key for key in _COLUMNS if key in rows[0]]

    def cell(row: Row, key: str) -> object:
        if key == "enhanced_images":
            return f"{row[key]}/{row['images']}"
        digits = 3 if key == "ssim" else 1
        return f"{row[key]:.{digits}f}" if isinstance(row[key], float) else row[key]

    print_table([_COLUMNS[key] for key in keys], [[cell(row, key) for key in keys] for row in rows])


def _night(request: Request, path: Path, *, needed: bool) -> Dataset | None:
    if request.night:
        return open_dataset(request.night, evaluating=True)
    root = split_path(path)[0].resolve()
    for folder in (root / "night", root.parent / "night"):
        if folder.is_dir():
            try:
                dataset = open_dataset(folder, evaluating=True)
            except InputError as fault:
                log.warning("Not taken for night images: %s.", fault)
                continue
            log.info("The night images are those of %s.", folder)
            return dataset
    if needed:
        raise InputError("--only night needs labelled night images; give --night DATASET")
    log.info("For rows on real night images, give --night DATASET.")
    return None


def _claimed(request: Request, inputs: Iterable[Path]) -> Path:
    sheet = request.sheet or DEFAULT_SHEET
    if sheet.suffix.lower() not in contact_sheet.SUFFIXES:
        raise InputError(f"--sheet takes a .jpg or .png file, not {sheet}")
    OutputGuard(inputs).claim(sheet, "--sheet")
    return sheet


def _write(sheet: contact_sheet.ContactSheet, path: Path) -> None:
    sheet.write(path)
    log.info("Wrote the contact sheet %s.", path)
