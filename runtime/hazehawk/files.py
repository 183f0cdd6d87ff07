"""Writing files without ever losing one."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hazehawk.errors import InputError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to fill; it takes `path`'s place if the block succeeds.

    The draft may be made a file or, when `path` is absent or an empty folder, a folder.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path  # a pipe or a device such as /dev/null must not be replaced
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


class OutputGuard:
    """Refuses an output that is an input, another output, or cannot be written."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._owners = {_identity(path): f"the input {path}" for path in inputs}

    def claim(self, path: Path, purpose: str) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder; {purpose} needs a file name")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
            raise InputError(f"{path}, for {purpose}, cannot be written")
        identity = _identity(path)
        if identity in self._owners:
            raise InputError(f"{path}, for {purpose}, would overwrite {self._owners[identity]}")
        self._owners[identity] = f"the output for {purpose}"


def require_unused(folder: Path, remedy: str = "choose another --out") -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; {remedy}")


def _identity(path: Path) -> object:
    """Equal for two names of one file, through symbolic and hard links."""
    if path.exists():
        status = path.stat()
        return status.st_dev, status.st_ino
    return path.resolve()
