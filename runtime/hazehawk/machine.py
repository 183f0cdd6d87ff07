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


def has_nvidia_gpu() -> bool:
    """By the hardware, so that it holds when the driver has failed to load."""
    cards = (
        _read(device / "vendor").startswith("0x10de") and _read(device / "class").startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
    return bool(jetson_release()) or Path("/dev/nvidiactl").exists() or any(cards)


def power_mode() -> str | None:
    """A Jetson's nvpmodel mode, or else the CPU's frequency governor."""
    if mode := re.search(r"pmode:(\d+)", _read("/var/lib/nvpmodel/status")):
        name = re.search(rf"POWER_MODEL ID={int(mode[1])} NAME=(\w+)", _read("/etc/nvpmodel.conf"))
        return f"nvpmodel {name[1] if name else int(mode[1])}"
    governor = _read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor").strip()
    return f"CPU governor {governor}" if governor else None


def processor() -> str:
    info = _read("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info)
    flags = re.findall(r"\b(avx2|avx512_vnni|avx_vnni|amx_int8|asimddp)\b", info)
    described = name[1] if name else board() or platform.machine()
    return f"{described} ({', '.join(dict.fromkeys(flags))})" if flags else described


def _read(path: str | Path) -> str:
    return Path(path).read_text(errors="replace") if Path(path).is_file() else ""
