"""Telling a dataset's format from its layout."""

from __future__ import annotations

from pathlib import Path

from hazehawk.errors import InputError
from hazehawk.sources import images_by_stem
from hazehawk_data import shards
from hazehawk_data.dataset import Dataset
from hazehawk_data.visdrone import read_visdrone

_PAIR_FOLDERS = (("hazy", "clear"), ("low", "high"))


def open_dataset(path: Path) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if packed := [path] if path.is_file() else sorted(path.glob(f"[!.]*{shards.SUFFIX}")):
        return shards.read_shards(packed)
    if (path / "images").is_dir() and (path / "annotations").is_dir():
        return read_visdrone(path)
    raise InputError(
        f"{path} is not a dataset: expected images/ beside annotations/, {shards.SUFFIX} files"
        " or, for eval, pairs in hazy/ and clear/ or low/ and high/"
    )


def open_pairs(path: Path) -> list[tuple[Path, Path]]:
    """(degraded, reference) files of `hazy/` and `clear/`, or `low/` and `high/`; else nothing."""
    for degraded, reference in _PAIR_FOLDERS:
        if (path / degraded).is_dir() and (path / reference).is_dir():
            inputs, twins = images_by_stem(path / degraded), images_by_stem(path / reference)
            if lonely := sorted(inputs.keys() - twins.keys()):
                raise InputError(f"{inputs[lonely[0]]} has no twin in {path / reference}")
            return [(file, twins[stem]) for stem, file in inputs.items()]
    return []
