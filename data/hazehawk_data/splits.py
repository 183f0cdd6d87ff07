"""A dataset's splits, and what their names say they are for."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from hazehawk_data.dataset import Dataset

Splits = dict[str, Callable[[], Dataset]]  # readers by name; a dataset without splits has only ""

_ROLES = {
    "trainval": "trainval",
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val", "eval": "val",
    "test": "test", "testing": "test", "testdev": "test", "testset": "test",
}  # fmt: skip


def role(name: str) -> str:
    """`train` for `VisDrone2019-DET-train` and `train2017`; or val, test, trainval or nothing."""
    roles = [_ROLES[word] for word in re.findall("[a-z]+", name.lower()) if word in _ROLES]
    return roles[-1] if roles else ""


def subfolders(folder: Path) -> dict[str, Path]:
    """The visible ones that can be listed, by their names in lower case."""
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        return {}
    return {
        entry.name.lower(): entry
        for entry in entries
        if not entry.name.startswith((".", "__")) and entry.is_dir()
    }
