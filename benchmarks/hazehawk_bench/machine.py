"""The hardware and versions that a result was measured on."""

from __future__ import annotations

import datetime
import platform
import re
from typing import Any

import hazehawk
from hazehawk import machine
from hazehawk.cascades import find_gpu, installed_version
from hazehawk.overlap import usable_cores

_PACKAGES = (
    "av", "numpy", "opencv-python-headless", "pillow", "openvino", "onnxruntime",
    "onnxruntime-gpu", "tensorrt", "tensorrt-rtx", "cuda-bindings", "torch",
)  # fmt: skip


def describe() -> dict[str, Any]:
    gpu = find_gpu()
    versions = {name: version for name in _PACKAGES if (version := installed_version(name))}
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": {
            "cpu": machine.processor(),
            "cores": usable_cores(),
            "board": machine.board(),
            "gpu": gpu.name if gpu else None,
        },
        "versions": {"hazehawk": hazehawk.__version__, "python": platform.python_version()}
        | versions,
    }


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
