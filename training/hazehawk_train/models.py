"""The table of trainable models."""

from __future__ import annotations

from functools import partial

from hazehawk.bundle import StageName
from hazehawk.errors import InputError
from hazehawk_train.cidnet.task import PRESETS as CIDNET_PRESETS
from hazehawk_train.detect_task import DetectTask
from hazehawk_train.flight import Detector, DetectorConfig
from hazehawk_train.gdeim.presets import PRESETS as GDEIM_PRESETS
from hazehawk_train.gml.presets import PRESETS as GML_PRESETS
from hazehawk_train.lhd.task import PRESETS as LHD_PRESETS
from hazehawk_train.raw_task import RawTask
from hazehawk_train.task import Preset
from hazehawk_train.tone_detect_task import ToneDetectTask
from hazehawk_train.tone_lessons import Lesson, dehaze_lesson, illumination_lesson
from hazehawk_train.tone_nets import ToneConfig, tone_net
from hazehawk_train.tone_task import ToneTask


def _tone(stage: StageName, pivot: float, lesson: Lesson) -> Preset:
    recipes = {"detector": partial(ToneDetectTask, lesson)}
    config = ToneConfig(pivot, width=32, extremes=True)
    return Preset(stage, tone_net, config, partial(ToneTask, lesson), recipes)


PRESETS = {
    "flight": Preset("detect", Detector, DetectorConfig(), DetectTask, {"degraded": RawTask}),
    "flight-dehaze": _tone("dehaze", 0.7, dehaze_lesson),
    "flight-illumination": _tone("illumination", 0.0, illumination_lesson),
    **CIDNET_PRESETS,
    **LHD_PRESETS,
    **GDEIM_PRESETS,
    **GML_PRESETS,
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
