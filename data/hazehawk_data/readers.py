"""Opening a dataset: which of its splits is meant, and image pairs."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from hazehawk.errors import InputError, attempt
from hazehawk.sources import images_by_stem
from hazehawk_data.dataset import Dataset
from hazehawk_data.labels import files_in
from hazehawk_data.layouts import find_splits
from hazehawk_data.shards import SUFFIX
from hazehawk_data.splits import Splits, role
from hazehawk_data.yolo import YAML_SUFFIXES

log = logging.getLogger("hazehawk")

_PAIR_FOLDERS = (("hazy", "clear"), ("low", "high"))
_FOR_TRAINING, _FOR_EVALUATION = ("train", "trainval"), ("val", "test")


def open_dataset(path: Path, *, evaluating: bool = False) -> Dataset:
    """`PATH`, or `PATH:SPLIT`. Of several splits, the one for training unless `evaluating`.

    A dataset without splits gives a fifth of its images as `val` and the rest as `train`.
    """
    root, asked = split_path(path)
    splits = find_splits(root)
    if not splits:
        raise InputError(
            f"{root} is not a dataset: expected images with VisDrone, COCO, YOLO, Pascal VOC or"
            " SODA-A labels, .shard files or, for eval, pairs in hazy/ and clear/ or low/ and high/"
        )
    first = next(iter(splits))
    is_undivided = len(splits) == 1 and role(first) not in _FOR_EVALUATION
    if is_undivided and role(asked) in ("train", "val"):
        dataset = splits[first]().hold_out()[role(asked) == "val"]
    else:
        name = _meant(root, splits, asked, evaluating)
        dataset = replace(splits[name](), part=name)
        if role(name) in _FOR_TRAINING and role(asked) != "trainval":
            dataset = _without_evaluated(dataset, splits)
    if not dataset.samples:
        raise InputError(f"{path} has no labelled images")
    if not dataset.classes:
        raise InputError(f"{path} has no classes: its labels name no object")
    if dataset.part:
        log.info("Using the split %s of %s: %d images.", dataset.part, root, len(dataset.samples))
    return dataset


def split_path(path: Path) -> tuple[Path, str]:
    """The path that exists, and the split that follows its last colon, if any."""
    root, _, name = str(path).rpartition(":")
    if os.path.exists(path):
        return path, ""
    if not os.path.exists(root):
        raise InputError(f"{path} does not exist")
    return Path(root), name


def needs_reading(path: Path) -> bool:
    """Whether `path` is a dataset whose training images are not simply those of one folder."""
    root, asked = split_path(path)
    if asked or not root.is_dir():
        return bool(asked) or root.suffix.lower() in (".json", *YAML_SUFFIXES, SUFFIX)
    is_plain = any(files_in(folder) for folder in (root, root / "images") if folder.is_dir())
    return len(find_splits(root)) > is_plain


def open_pairs(path: Path) -> list[tuple[Path, Path]]:
    """(degraded, reference) files of `hazy/` and `clear/`, or `low/` and `high/`; else nothing."""
    for degraded, reference in _PAIR_FOLDERS:
        if (path / degraded).is_dir() and (path / reference).is_dir():
            inputs, twins = images_by_stem(path / degraded), images_by_stem(path / reference)
            if lonely := sorted(inputs.keys() - twins.keys()):
                raise InputError(f"{inputs[lonely[0]]} has no twin in {path / reference}")
            return [(file, twins[stem]) for stem, file in inputs.items()]
    return []


def _meant(root: Path, splits: Splits, asked: str, evaluating: bool) -> str:
    if asked in splits or (len(splits) == 1 and not asked):
        return asked or next(iter(splits))
    use = role(asked) if asked else "val" if evaluating else "train"
    roles = {"train": _FOR_TRAINING, "val": ("val",) if asked else _FOR_EVALUATION}
    if name := _choose(splits, roles.get(use, (use,))):
        return name
    problem = f"has no split {asked!r}" if asked else "has several splits"
    names = ", ".join(splits) or "train, val"
    raise InputError(f"{root} {problem}; give {root}:NAME with one of {names}")


def _choose(splits: Splits, roles: tuple[str, ...]) -> str | None:
    """The one outermost split of the first role that any has."""
    for wanted in filter(None, roles):
        names = [name for name in splits if role(name) == wanted]
        outermost = [n for n in names if n.count("/") == min(m.count("/") for m in names)]
        if names:
            return outermost[0] if len(outermost) == 1 else None
    return None


def _without_evaluated(training: Dataset, splits: Splits) -> Dataset:
    """Lists of images can overlap, as VOC's `trainval` and `val` do."""
    name = _choose(splits, _FOR_EVALUATION)
    held = attempt(splits[name]) if name else None
    if not isinstance(held, Dataset):
        return training
    files = {os.path.realpath(str(sample.image)) for sample in held.samples}
    kept = tuple(s for s in training.samples if os.path.realpath(str(s.image)) not in files)
    shared = len(training.samples) - len(kept)
    if shared and not kept:
        raise InputError(f"every image of the split {training.part} is in {name} too; part them")
    if shared:
        log.warning("Left out %d images of %s that are in %s too.", shared, training.part, name)
    return replace(training, samples=kept)
