"""The two sizes of YOLO-GML."""

from __future__ import annotations

from functools import partial

from hazehawk_train.gml.network import GmlConfig, YoloGml
from hazehawk_train.gml.task import PaperTask, QuickTask
from hazehawk_train.task import Preset

_UNTAUGHT = partial(QuickTask, taught=False)

PRESETS = {
    "yolo-gml-n": Preset(
        "detect",
        YoloGml,
        GmlConfig(width=16),
        QuickTask,
        {"untaught": _UNTAUGHT, "paper": PaperTask},
    ),
    "yolo-gml-s": Preset("detect", YoloGml, GmlConfig(), _UNTAUGHT, {"paper": PaperTask}),
}
