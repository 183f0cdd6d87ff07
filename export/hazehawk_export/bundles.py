"""From checkpoints to a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hazehawk.bundle import GRID, MAPS, PANEL_MAPS, Stage, StageName, boxes_contract, load_bundle
from hazehawk.errors import InputError
from hazehawk_export.assemble import assemble, check_paths
from hazehawk_export.graphs import export_graph
from hazehawk_export.images import contract_of, export_image_graph
from hazehawk_train.checkpoint import Checkpoint, load_checkpoint
from hazehawk_train.cidnet.network import Cidnet
from hazehawk_train.detector import BoxDetector
from hazehawk_train.flight import Detector
from hazehawk_train.lhd.network import Denoiser
from hazehawk_train.models import PRESETS
from hazehawk_train.tone_nets import ToneNet


def export_bundle(
    checkpoints: Sequence[str | Checkpoint],
    out: Path,
    calibration: Path | None = None,
    *,
    alone: bool = False,
) -> None:
    """A bundle of these checkpoints' stages, and unless `alone` `flight`'s for the rest."""
    check_paths(out, calibration)
    stages: dict[StageName, tuple[Stage, Checkpoint]] = {}
    for source in checkpoints:
        checkpoint = load_checkpoint(source) if isinstance(source, str) else source
        stage = _stage(checkpoint)
        if stage.name in stages:
            raise InputError(f"{source} is a second {stage.name} stage; a bundle holds one")
        if source == checkpoint.name and stage.contract == GRID:
            # Ranges go by tensors' names, which change with PyTorch, so they keep their graph.
            stage = load_bundle("flight")[stage.name]
        stages[stage.name] = stage, checkpoint
    if alone and "detect" in stages:
        raise InputError("--alone is for enhancers; leave it out for a detector")
    # The enhancers take a thermal frame for haze or dusk, and cost it accuracy.
    is_grey = "detect" in stages and stages["detect"][1].greyscale
    graphs = [(stage, _graph(stage, checkpoint)) for stage, checkpoint in stages.values()]
    assemble(graphs, out, calibration, fill=not (is_grey or alone))


def _graph(stage: Stage, checkpoint: Checkpoint) -> bytes:
    if stage.graphs:
        return stage.graphs["fp32"].read()
    model = checkpoint.model
    return (
        export_image_graph(model) if isinstance(model, Cidnet | Denoiser) else export_graph(model)
    )


def _stage(checkpoint: Checkpoint) -> Stage:
    model = checkpoint.model
    stage = Stage(PRESETS[checkpoint.name].stage, MAPS, checkpoint.origin, checkpoint.licence)
    if isinstance(model, Cidnet | Denoiser):
        return replace(stage, contract=contract_of(model))
    if isinstance(model, BoxDetector):
        contract = boxes_contract(model.STRIDE, model.nms_iou)
        return replace(stage, contract=contract, classes=model.config.classes)
    if isinstance(model, Detector):
        return replace(stage, contract=GRID, classes=model.config.classes)
    assert isinstance(model, ToneNet)
    return replace(stage, contract=PANEL_MAPS if model.config.extremes else MAPS)
