"""Building every engine that a pipeline needs, checking them, and only then installing them."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnx

from hazehawk.backends.tensorrt import platform
from hazehawk.bundle import Stage
from hazehawk.cascades import find_gpu
from hazehawk.engines import Engine, EngineStore, Platform
from hazehawk.errors import InputError, SetupError
from hazehawk.options import Options
from hazehawk.picture import Size
from hazehawk.plan import Plan
from hazehawk.progress import progress_bar
from hazehawk_engines.builder import compile_graph, with_input_size
from hazehawk_engines.calibrate import calibrate
from hazehawk_engines.half import load_graph, to_half
from hazehawk_engines.quantise import quantise_for_gpu
from hazehawk_engines.verify import verify

log = logging.getLogger("hazehawk")

Target = Literal["rtx4090", "this"]


def gpu_graph(stage: Stage, precision: str) -> onnx.ModelProto:
    """The graph that TensorRT is given, at any input size."""
    if "fp16" not in stage.graphs:
        raise InputError(f"the {stage.name} graph has no FP16 form, so it runs on a CPU only")
    model = load_graph(stage.graphs["fp32"].read())
    if precision == "fp16" or not stage.quantises:
        return to_half(model)
    if not stage.ranges:
        raise InputError(f"the {stage.name} stage has no INT8 ranges; add --calibrate FOLDER")
    return quantise_for_gpu(model, stage.ranges)


def build_engines(
    options: Options,
    target: Target,
    frames_wh: Sequence[Size],
    calibration: Path | None = None,
    *,
    reference: Path | None = None,
    force: bool = False,
) -> list[Path]:
    """The engines' files in `options.engines`. Those that are there already are not built again."""
    plan, store = Plan.of(options), EngineStore(options.engines)
    where, runs_here = _platform(target)
    stages = plan.stages
    if calibration:
        ranges = calibrate(plan, calibration)
        stages = tuple(replace(stage, ranges=ranges[stage.name]) for stage in stages)
    inputs = sorted({plan.input_wh(plan.content_wh(frame)) for frame in frames_wh})
    wanted = []
    for stage in stages:
        precision = stage.engine_precision("int8" if options.precision == "int8" else "fp16")
        model = gpu_graph(stage, precision)
        for size in inputs if stage.name == "detect" else [stage.enhancer_wh]:
            graph = with_input_size(model, size).SerializeToString()
            hashes = stage.graphs["fp32"].sha256, hashlib.sha256(graph).hexdigest()
            wanted.append((Engine(stage.name, precision, size, hashes[0], where, hashes[1]), graph))

    with _locked(store.folder):
        cached = {} if force else _intact(store, [engine for engine, _ in wanted])
        built = [
            cached.get(engine.name) or (engine, _compile(engine, graph, store))
            for engine, graph in wanted
        ]
        if runs_here and not all(engine.verified for engine, _ in built):
            _verify(
                built, replace(options, backend=where.library), frames_wh, reference or calibration
            )
            built = [(replace(engine, verified=True), content) for engine, content in built]
        for engine, content in built:
            if cached.get(engine.name) != (engine, content):
                store.write(engine, content)
    log.info(
        "%d engines for %s: %d built, %d cached.",
        len(built),
        where,
        len(built) - len(cached),
        len(cached),
    )
    if not runs_here:
        log.info("They have not been run. On the target, check them with hazehawk verify.")
    if where.library == "tensorrt-rtx":
        log.info(
            "TensorRT-RTX's licence excludes uses whose failure endangers life, such as avionics."
        )
    return [store.folder / f"{engine.name}.plan" for engine, _ in built]


def _platform(target: Target) -> tuple[Platform, bool]:
    """What to build for, and whether the result runs on this machine."""
    gpu = find_gpu()
    if target == "rtx4090":
        return platform("tensorrt-rtx", 89, ""), bool(gpu and gpu.capability == 89)
    if gpu is None:
        raise SetupError("no NVIDIA GPU was found; without one, build with --target rtx4090")
    only_rtx = importlib.util.find_spec("tensorrt_rtx") and not importlib.util.find_spec("tensorrt")
    return platform("tensorrt-rtx" if only_rtx else "tensorrt", gpu.capability, gpu.name), True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Builds into one folder take turns; the kernel drops the lock if one is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another build in %s.", folder)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _intact(store: EngineStore, wanted: list[Engine]) -> dict[str, tuple[Engine, bytes]]:
    found = {}
    for engine in store.all():
        if replace(engine, plan_sha256="", verified=False) in wanted:
            try:
                found[engine.name] = engine, store.read(engine, "")
            except SetupError:
                log.info("%s.plan is damaged; building it again.", engine.name)
    return found


def _compile(engine: Engine, graph: bytes, store: EngineStore) -> bytes:
    key = hashlib.sha256(str(engine.platform).encode()).hexdigest()[:12]
    log.info("Building %s.", engine.name)
    with progress_bar(f"Building {engine.stage}", None) as bar:
        cache = store.folder / f"timing-{key}.cache"
        return compile_graph(graph, engine.platform, cache, bar.advance).plan


def _verify(
    built: list[tuple[Engine, bytes]],
    options: Options,
    frames_wh: Sequence[Size],
    reference: Path | None,
) -> None:
    with tempfile.TemporaryDirectory() as staging:
        for engine, content in built:
            EngineStore(staging).write(engine, content)
        verdict = verify(replace(options, engines=staging), frames_wh, reference)
    if verdict.faults:
        raise SetupError(f"the engines were not installed: {'; '.join(verdict.faults)}")
    log.info("%s", verdict)
