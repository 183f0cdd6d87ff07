"""Opening the pipelines that a configuration needs, on the processor that it means."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields, replace

import numpy as np

from hazehawk import machine
from hazehawk.cascades import default_cpu_backend
from hazehawk.daemon.config import Config
from hazehawk.errors import HazehawkError, SetupError
from hazehawk.options import CPU_BACKENDS, Options
from hazehawk.picture import Size
from hazehawk.pipeline import Pipeline

log = logging.getLogger("hazehawk")


def frames_by_options(config: Config) -> dict[Options, list[Size]]:
    """Each pipeline's options, and the sizes of its cameras' frames."""
    frames: dict[Options, list[Size]] = {}
    for camera in config.camera:
        frames.setdefault(config.shared_options(camera), []).append(camera.frame_wh)
    return frames


def open_pipelines(config: Config, stack: ExitStack) -> dict[Options, Pipeline]:
    """They are warmed up, and close with `stack`. No engine is ever built here."""
    pipelines = {}
    for options, frames in frames_by_options(config).items():
        try:
            pipelines[options] = _warm(options, frames, stack)
        except HazehawkError as error:
            if not config.detector.cpu_fallback or options.backend in CPU_BACKENDS:
                raise
            log.warning("Falling back to the CPU: %s.", error)
            on_cpu = replace(options, backend=default_cpu_backend(), precision="auto")
            pipelines[options] = _warm(on_cpu, frames, stack)
    return pipelines


def _require_the_gpu(pipeline: Pipeline) -> None:
    settled_for_cpu = pipeline.options.backend == "auto" and pipeline.backend in CPU_BACKENDS
    if settled_for_cpu and machine.has_nvidia_gpu():
        pipeline.close()
        raise SetupError(
            "this computer has an NVIDIA GPU that hazehawk cannot use; hazehawk doctor says why."
            " To fly on the CPU, name its backend or set cpu_fallback = true under [detector]"
        )


def _warm(options: Options, frames: Iterable[Size], stack: ExitStack) -> Pipeline:
    keywords = {key.name: getattr(options, key.name) for key in fields(options)}
    pipeline = stack.enter_context(Pipeline(**keywords))
    _require_the_gpu(pipeline)
    for width, height in set(frames):
        pipeline.process(np.full((height, width, 3), 128, np.uint8))
    log.info("Running %s.", pipeline)
    return pipeline
