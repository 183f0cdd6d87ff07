"""From FP32 graphs to a bundle, without PyTorch.

`export_bundle` and `import_onnx` each make their stages' graphs, and should then call `assemble`:
filling in, calibration and the precisions are written here only.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hazehawk.bundle import STAGES, Precision, Stage, load_bundle, write_bundle
from hazehawk.errors import InputError
from hazehawk.files import require_unused
from hazehawk.options import Options
from hazehawk.plan import Plan
from hazehawk_engines.calibrate import calibrate
from hazehawk_engines.half import load_graph, to_half
from hazehawk_engines.quantise import quantise_for_cpu

log = logging.getLogger("hazehawk")


def check_paths(out: Path, calibration: Path | None) -> None:
    """What can be refused before any slow work."""
    require_unused(out)
    if calibration and not calibration.exists():
        raise InputError(f"{calibration} does not exist")


def assemble(given: Sequence[tuple[Stage, bytes]], out: Path, calibration: Path | None) -> None:
    """Write a bundle of these stages with their FP32 graphs, and `flight`'s for those not given."""
    stages = {stage.name: (stage, graph) for stage, graph in given}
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
    if stage.name == "detect" and stage.ranges:
        graphs["int8"] = quantise_for_cpu(model, stage.ranges).SerializeToString()
    return graphs
