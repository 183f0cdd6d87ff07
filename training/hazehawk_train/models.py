"""The table of trainable models."""

from __future__ import annotations

from functools import partial

from hazehawk.errors import InputError
from hazehawk_train.cidnet.task import PRESETS as CIDNET_PRESETS
from hazehawk_train.detect_task import DetectTask
from hazehawk_train.flight import Detector, DetectorConfig, ToneConfig, ToneNet
from hazehawk_train.gdeim.presets import PRESETS as GDEIM_PRESETS
from hazehawk_train.gml.presets import PRESETS as GML_PRESETS
from hazehawk_train.lhd.task import PRESETS as LHD_PRESETS
from hazehawk_train.task import Preset
from hazehawk_train.tone_task import ToneTask, dehaze_lesson, illumination_lesson

PRESETS = {
    "flight": Preset("detect", Detector, DetectorConfig(), DetectTask),
    "flight-dehaze": Preset(
        "dehaze", ToneNet, ToneConfig(pivot=0.7), partial(ToneTask, dehaze_lesson)
    ),
    "flight-illumination": Preset(
        "illumination", ToneNet, ToneConfig(pivot=0.0), partial(ToneTask, illumination_lesson)
    ),
    **CIDNET_PRESETS,
    **LHD_PRESETS,
    **GDEIM_PRESETS,
    **GML_PRESETS,
}


def preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
