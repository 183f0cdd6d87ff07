"""Linux's files in memory, and their seals.

Portable builds of Python, such as uv's, can lack `os.memfd_create` and `fcntl`'s names for seals,
so this asks the C library. The numbers are the same on every architecture.
"""

from __future__ import annotations

import ctypes
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW = 2, 4


def create(name: str) -> int:
    """The descriptor of an empty file, which child processes do not inherit."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def seal_size(descriptor: int) -> None:
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)


def cannot_shrink(descriptor: int) -> bool:
    """Raises `OSError` for a kind of file that takes no seals."""
    return bool(fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK)
