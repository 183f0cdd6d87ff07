"""From FP32 graphs to a bundle, without PyTorch.

`export_bundle` and `import_onnx` each make their stages' graphs and then call `assemble`:
filling in, calibration and the precisions are written here only.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from hazehawk.backends import first_line
from hazehawk.bundle import SPARSE, STAGES, Stage, load_bundle, write_bundle
from hazehawk.files import require_unused
from hazehawk.options import Options
from hazehawk.plan import Plan
from hazehawk_data.readers import split_path
from hazehawk_engines.calibrate import calibrate
from hazehawk_engines.half import load_graph, to_half
from hazehawk_engines.quantise import quantise_for_cpu

log = logging.getLogger("hazehawk")


def check_paths(out: Path, calibration: Path | None) -> None:
    """What can be refused before any slow work."""
    require_unused(out)
    if calibration:
        split_path(calibration)


def assemble(
    given: Sequence[tuple[Stage, bytes]],
    out: Path,
    calibration: Path | None,
    sparse: bytes | None = None,
    fill: bool = True,
) -> None:
    """Write a bundle of these stages with their FP32 graphs, and `flight`'s for those not given.

    `sparse` is the detector's sparse graph, if it has one. Without `fill`, no stage is added.
    """
    stages = {stage.name: (stage, graph) for stage, graph in given}
    if not fill and "detect" in stages:
        log.info("The detector learnt from greyscale images, so flight's enhancers are left out.")
    for name in set(STAGES) - stages.keys() if fill else ():
        shipped = load_bundle("flight")[name]
        stages[name] = shipped, shipped.graphs["fp32"].read()
    ordered = [stages[name] for name in STAGES if name in stages]

    if calibration:
        with tempfile.TemporaryDirectory() as scratch:
            write_bundle(Path(scratch), [(stage, {"fp32": graph}) for stage, graph in ordered])
            ranges = calibrate(Plan.of(Options(scratch)), calibration)
        ordered = [(replace(stage, ranges=ranges[stage.name]), graph) for stage, graph in ordered]
    finished = [(stage, _precisions(stage, graph)) for stage, graph in ordered]
    detector, graphs = finished[-1]
    if sparse:
        graphs |= {name + SPARSE: graph for name, graph in _for_cpu(detector, sparse).items()}
    write_bundle(out, finished)
    if detector.name == "detect" and not detector.ranges:
        log.info("Without --calibrate the bundle has no INT8 graph, which is faster on a CPU.")


def _precisions(stage: Stage, graph: bytes) -> dict[str, bytes]:
    graphs = _for_cpu(stage, graph)
    try:
        graphs["fp16"] = to_half(load_graph(graph)).SerializeToString()
    except (ValidationError, InferenceError) as error:
        log.warning("The bundle has no FP16 graph, and runs on a CPU only: %s", first_line(error))
    return graphs


def _for_cpu(stage: Stage, graph: bytes) -> dict[str, bytes]:
    graphs = {"fp32": graph}
    if stage.name == "detect" and stage.ranges:
        graphs["int8"] = quantise_for_cpu(load_graph(graph), stage.ranges).SerializeToString()
    return graphs
