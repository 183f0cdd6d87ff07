"""Putting a bundle together."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hazehawk.bundle import (
    GRID,
    MAPS,
    STAGES,
    Precision,
    Stage,
    StageName,
    load_bundle,
    write_bundle,
)
from hazehawk.errors import InputError
from hazehawk.files import require_unused
from hazehawk.options import Options
from hazehawk.plan import Plan
from hazehawk_engines.calibrate import calibrate
from hazehawk_engines.half import load_graph, to_half
from hazehawk_engines.quantise import quantise_for_cpu
from hazehawk_export.graphs import export_graph
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.flight import Detector
from hazehawk_train.models import PRESETS

log = logging.getLogger("hazehawk")


def export_bundle(checkpoints: Sequence[str], out: Path, calibration: Path | None = None) -> None:
    """A bundle of these checkpoints' stages, and `flight`'s for the stages not given."""
    require_unused(out)
    if calibration and not calibration.exists():
        raise InputError(f"{calibration} does not exist")
    stages: dict[StageName, tuple[Stage, bytes]] = {}
    for source in checkpoints:
        checkpoint = load_checkpoint(source)
        name, model = PRESETS[checkpoint.name].stage, checkpoint.model
        if name in stages:
            raise InputError(f"{source} is a second {name} stage; a bundle holds one")
        contract, classes = (
            (GRID, model.config.classes) if isinstance(model, Detector) else (MAPS, ())
        )
        stage = Stage(name, contract, checkpoint.origin, checkpoint.licence, classes)
        if source in PRESETS:  # its ranges were measured when the shipped bundle was made
            stage = replace(stage, ranges=load_bundle("flight")[name].ranges)
        stages[name] = stage, export_graph(model)
    for name in set(STAGES) - stages.keys():
        shipped = load_bundle("flight")[name]
        stages[name] = shipped, shipped.graphs["fp32"].read()
    ordered = [stages[name] for name in STAGES]

    if calibration:
        with tempfile.TemporaryDirectory() as scratch:
            write_bundle(Path(scratch), [(stage, {"fp32": graph}) for stage, graph in ordered])
            ranges = calibrate(Plan.of(Options(scratch)), calibration)
        ordered = [(replace(stage, ranges=ranges[stage.name]), graph) for stage, graph in ordered]
    write_bundle(out, [(stage, _precisions(stage, graph)) for stage, graph in ordered])
    if not ordered[-1][0].ranges:
        log.info("Without --calibrate the bundle has no INT8 graph, which is faster on a CPU.")


def _precisions(stage: Stage, graph: bytes) -> dict[Precision, bytes]:
    model = load_graph(graph)
    graphs: dict[Precision, bytes] = {"fp32": graph, "fp16": to_half(model).SerializeToString()}
    if stage.contract == GRID and stage.ranges:
        graphs["int8"] = quantise_for_cpu(model, stage.ranges).SerializeToString()
    return graphs
