"""`doctor`: what is installed, what is wrong with it, and what mends that."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click
import numpy as np

from hazehawk import machine
from hazehawk.cascades import default_backend, installed_version, open_gpu
from hazehawk.commands import PATH, pipeline_options
from hazehawk.cuda.device import BrokenGpuError
from hazehawk.engines import EngineStore
from hazehawk.errors import HazehawkError, InputError
from hazehawk.options import CPU_BACKENDS, TENSORRT_BACKENDS, Options
from hazehawk.overlap import usable_cores
from hazehawk.pipeline import Pipeline

if TYPE_CHECKING:
    from hazehawk.cuda.driver import CudaDevice

Level = Literal["ok", "note", "problem"]

_OLDEST_JETSON = (36, 4)
_RIVALS = (
    ("onnxruntime", "onnxruntime-gpu"),
    ("opencv-python", "opencv-python-headless"),
    ("opencv-contrib-python", "opencv-python-headless"),
)


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    topic: str
    text: str


def check_board(
    release: tuple[int, int] | None, version: Callable[[str], str | None]
) -> Iterator[Finding]:
    computer = f"{machine.board() or machine.processor()}, {usable_cores()} cores in use"
    yield Finding("ok", "board", f"{computer}, Python {platform.python_version()}")
    if release is None:
        return
    text = f"Jetson Linux {release[0]}.{release[1]}"
    if release < _OLDEST_JETSON:
        yield Finding("problem", "JetPack", f"{text} has TensorRT 8. Flash JetPack 6.1 or later")
    else:
        yield Finding("ok", "JetPack", text)
    for name in ("tensorrt-cu12", "tensorrt-cu13"):
        if version(name):
            yield Finding(
                "problem",
                "packages",
                f"{name} hides JetPack's TensorRT. Run: pip uninstall tensorrt {name}",
            )
    if not version("cuda-bindings"):
        extra = "jetpack6" if release[0] == _OLDEST_JETSON[0] else "cuda"
        yield Finding("problem", "packages", f"the GPU is unused. Run: pip install '.[{extra}]'")


def check_conflicts(version: Callable[[str], str | None]) -> Iterator[Finding]:
    clashes = [(drop, keep) for drop, keep in _RIVALS if version(drop) and version(keep)]
    for drop, keep in clashes:
        remedy = f"pip uninstall -y {drop} {keep} && pip install {keep}"
        yield Finding(
            "problem", "packages", f"{drop} and {keep} overwrite each other. Run: {remedy}"
        )
    if not clashes:
        yield Finding("ok", "packages", "no conflicts")


def check_gpu(device: CudaDevice) -> Iterator[Finding]:
    from hazehawk.cuda.driver import compile_kernels

    major, minor = divmod(device.driver_version // 10, 100)
    yield Finding("ok", "driver", f"{device.name}, sm_{device.capability}, CUDA {major}.{minor}")
    if int((installed_version("cuda-bindings") or "0").split(".")[0]) > major:
        yield Finding(
            "problem",
            "driver",
            f"cuda-bindings is newer than the driver. Run: pip install 'cuda-bindings=={major}.*'",
        )
    try:
        compile_kernels(device.capability)
        yield Finding("ok", "NVRTC", "compiles the kernels")
    except HazehawkError as error:
        yield Finding(
            "problem", "NVRTC", f"{error}. Run: pip install 'cuda-toolkit[nvrtc]=={major}.*'"
        )
    if default_backend() in CPU_BACKENDS:
        yield Finding(
            "problem", "backend", "no library can use the GPU. Run: pip install '.[tensorrt]'"
        )


def check_tensorrt(store: EngineStore) -> Iterator[Finding]:
    from hazehawk.backends.tensorrt import load_library

    versions = {}
    for name in TENSORRT_BACKENDS:
        try:
            versions[name] = load_library(name).__version__
            yield Finding("ok", "TensorRT", f"{name} {versions[name]}")
        except HazehawkError as error:
            yield Finding("note", "TensorRT", str(error))
    engines = store.all()
    if not engines:
        yield Finding(
            "note", "engines", f"none in {store.folder}. For TensorRT, run: hazehawk build flight"
        )
    for engine in engines:
        fits = versions.get(engine.platform.library) == engine.platform.library_version
        state = "verified" if engine.verified else "not run when built. Run: hazehawk verify flight"
        state = state if fits else "that version is not installed. Run: hazehawk build flight"
        level: Level = "ok" if fits and engine.verified else "note"
        yield Finding(level, "engines", f"{engine.name}, {engine.platform}: {state}")


def examine(options: dict[str, Any], config: Path | None) -> Iterator[Finding]:
    yield from check_board(machine.jetson_release(), installed_version)
    yield from check_conflicts(installed_version)
    try:
        device = open_gpu()
    except HazehawkError as error:
        # A configuration says for itself whether the CPU will do, and its rehearsal checks that.
        wanted = not config and options["backend"] not in CPU_BACKENDS
        level: Level = "problem" if wanted and isinstance(error, BrokenGpuError) else "note"
        yield Finding(level, "driver", f"only the CPU is in use: {error}")
    else:
        yield from check_gpu(device)
    if config:
        from hazehawk.daemon.config_file import file_stamp, load_config
        from hazehawk.daemon.preflight import preflight

        settings = load_config(config)
        yield from check_tensorrt(EngineStore(settings.detector.engines))
        yield from preflight(settings, file_stamp(config))
        return
    yield from check_tensorrt(EngineStore(options["engines"]))
    try:
        with Pipeline(**options) as pipeline:
            pipeline.detect(np.full((720, 1280, 3), 128, np.uint8))
        yield Finding("ok", "pipeline", f"{pipeline} runs")
    except HazehawkError as error:
        yield Finding("problem", "pipeline", str(error))


@click.command()
@click.argument("config", type=PATH, required=False, metavar="[CONFIG.toml]")
@pipeline_options("model", "size", "backend", "precision", "engines")
def doctor(config: Path | None, **options: Any) -> None:
    """Check the board, driver, TensorRT, engines and packages. Exits 1 if there is a problem.

    With the daemon's CONFIG.toml, also try its cameras, speed and disk: the go/no-go for a flight.
    """
    if config and Options(**options) != Options():
        raise InputError(f"the model's options come from {config}; give no others")
    findings = list(examine(options, config))
    for finding in findings:
        click.echo(f"{finding.level:8}{finding.topic:10}{finding.text}")
    problem = any(finding.level == "problem" for finding in findings)
    if config:
        click.echo("NO-GO" if problem else "GO")
    sys.exit(problem)
