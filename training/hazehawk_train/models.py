"""The table of trainable models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from hazehawk.bundle import StageName
from hazehawk.errors import InputError
from hazehawk_data.dataset import Dataset
from hazehawk_train.detect_task import DetectTask
from hazehawk_train.flight import Detector, DetectorConfig, ToneConfig, ToneNet
from hazehawk_train.task import Task
from hazehawk_train.tone_task import ToneTask, dehaze_lesson, illumination_lesson


@dataclass(frozen=True, slots=True)
class Preset:
    stage: StageName
    network: Callable[[Any], nn.Module]  # from a config, which it keeps as `.config`
    config: DetectorConfig | ToneConfig
    task: Callable[[Dataset, Dataset, torch.device], Task]


PRESETS = {
    "flight": Preset("detect", Detector, DetectorConfig(), DetectTask),
    "flight-dehaze": Preset(
        "dehaze", ToneNet, ToneConfig(pivot=0.7), partial(ToneTask, dehaze_lesson)
    ),
    "flight-illumination": Preset(
        "illumination", ToneNet, ToneConfig(pivot=0.0), partial(ToneTask, illumination_lesson)
    ),
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
