"""What this computer is."""

from __future__ import annotations

import platform
import re
from pathlib import Path


def board() -> str | None:
    """A single-board computer's own name for itself."""
    return _read("/proc/device-tree/model").strip("\0\n ") or None


def jetson_release() -> tuple[int, int] | None:
    """Jetson Linux's version: (36, 4) is JetPack 6.1 and 6.2."""
    match = re.search(r"R(\d+).*?REVISION: (\d+)", _read("/etc/nv_tegra_release"))
    return (int(match[1]), int(match[2])) if match else None


def processor() -> str:
    info = _read("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info)
    flags = re.findall(r"\b(avx2|avx512_vnni|avx_vnni|amx_int8|asimddp)\b", info)
    described = name[1] if name else board() or platform.machine()
    return f"{described} ({', '.join(dict.fromkeys(flags))})" if flags else described


def _read(path: str) -> str:
    return Path(path).read_text(errors="replace") if Path(path).is_file() else ""
