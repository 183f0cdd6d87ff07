"""The papers' detectors, which ship without a bundle: their sizes, and bundles to time.

python -m hazehawk_bench.papers
"""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

import cv2
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hazehawk.tables import print_table
from hazehawk_data import visdrone
from hazehawk_data.render import rendered_dataset
from hazehawk_export.bundles import export_bundle
from hazehawk_train.checkpoint import SHIPPED, Checkpoint, load_checkpoint
from hazehawk_train.detect_task import letterbox
from hazehawk_train.detector import BoxDetector
from hazehawk_train.models import PRESETS

log = logging.getLogger("hazehawk")


def export_for_timing(name: str, out: Path, *, int8: bool) -> bool:
    """Returns whether the model has trained weights. INT8 is calibrated on rendered frames."""
    trained = (SHIPPED / f"{name}.safetensors").exists()
    log.info("Exporting %s%s.", name, "" if trained else ", untrained")
    frames = out.with_name(f"{out.name}-frames") if int8 else None
    if frames:
        frames.mkdir()
        for sample in rendered_dataset(4).samples:
            cv2.imwrite(str(frames / f"{sample.name}.jpg"), sample.read().bgr())
    export_bundle([load_checkpoint(name) if trained else untrained(name)], out, frames)
    return trained


@torch.no_grad()
def untrained(name: str) -> Checkpoint:
    """Random weights, normalised on a frame so that the activations do not fade to nothing."""
    torch.manual_seed(0)
    model = _network(name)
    assert isinstance(model, BoxDetector)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    images = [letterbox(s.read(), 320, model.STRIDE)[0] for s in rendered_dataset(2).samples]
    model.boxes(torch.cat(images))
    return Checkpoint(name, model.eval(), "untrained: random weights, for timing only", "none")


def size(model: nn.Module) -> tuple[int, float]:
    """Parameters, and GFLOPs: twice the multiply-adds of convolutions and products at 640x640."""
    run = model.eval().boxes if isinstance(model, BoxDetector) else model.eval()
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run(torch.zeros(1, 3, 640, 640))
    return sum(p.numel() for p in model.parameters()), counter.get_total_flops() / 1e9


def _network(name: str) -> nn.Module:
    preset = PRESETS[name]
    return preset.network(replace(preset.config, classes=visdrone.CLASSES)).eval()


if __name__ == "__main__":
    sizes = {name: size(_network(name)) for name, p in PRESETS.items() if p.stage == "detect"}
    rows = [[name, f"{count:,}", f"{gflops:.2f}"] for name, (count, gflops) in sizes.items()]
    print_table(["Model", "Parameters", "GFLOPs"], rows)
