"""The two sizes of GDEIM-SF."""

from __future__ import annotations

from functools import partial

from hazehawk_train.gdeim.config import GdeimConfig
from hazehawk_train.gdeim.network import Gdeim
from hazehawk_train.gdeim.task import large_crops, paper, small_crops
from hazehawk_train.task import Preset

_NANO = GdeimConfig(
    mids=(16, 32, 48, 64),
    widths=(32, 96, 160, 256),
    blocks=(1, 1, 1, 1),
    light=(False, False, False, False),
    affine=False,
    neck=48,
    repeats=(1, 1, 1),
    width=64,
    heads=4,
    layers=2,
    queries=500,
    anchor_px=12,
    relative=True,
)

PRESETS = {
    "gdeim-sf-n": Preset(
        "detect",
        Gdeim,
        _NANO,
        small_crops,
        {"untaught": partial(small_crops, taught=False), "paper": paper},
    ),
    "gdeim-sf-s": Preset("detect", Gdeim, GdeimConfig(), large_crops, {"paper": paper}),
}
