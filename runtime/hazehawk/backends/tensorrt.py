"""TensorRT 10.3 to 11 and TensorRT-RTX, which share these calls."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from hazehawk.bundle import Precision, Stage
from hazehawk.cuda.device import Device, DeviceTensor, Handle, Work
from hazehawk.engines import EngineStore, Platform, build_command
from hazehawk.errors import SetupError
from hazehawk.picture import Size
from hazehawk.plan import Plan

log = logging.getLogger("hazehawk.tensorrt")

OLDEST = (10, 3)


def load_library(name: str) -> Any:
    """`tensorrt` or `tensorrt-rtx`."""
    try:
        trt = importlib.import_module(name.replace("-", "_"))
    except ImportError as error:
        raise SetupError(
            f"{name} does not load ({error}). In hazehawk's checkout, run: pip install '.[{name}]'"
        ) from None
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        raise SetupError(
            f"this is TensorRT {trt.__version__}; hazehawk needs 10.3 (JetPack 6.1) or later"
        )
    return trt


def platform(name: str, capability: int, gpu_name: str) -> Platform:
    """TensorRT tunes an engine to one model of GPU; TensorRT-RTX only to its architecture."""
    gpu = f"sm_{capability}" if name == "tensorrt-rtx" else f"sm_{capability} {gpu_name}"
    return Platform(name, load_library(name).__version__, gpu)


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given. `listeners` also get every message."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.listeners: list[Callable[[bool, str], None]] = []

        def log(self, severity: Any, message: str) -> None:
            log.debug("%s", message)
            for listen in self.listeners:
                listen(int(severity) <= int(trt.ILogger.ERROR), message)

    return Logger()


class TensorRtBackend:
    def __init__(self, plan: Plan, device: Device, here: Platform, precision: Precision) -> None:
        self._trt, self._device = load_library(here.library), device
        store, options = EngineStore(plan.options.engines), plan.options
        self._remedy = build_command(options, precision)
        found = {
            s.name: store.find(s, s.engine_precision(precision), here, plan.size, self._remedy)
            for s in plan.stages
        }
        self.input_sizes: Sequence[Size] = [engine.input_wh for engine in found["detect"]]
        self._runtime = self._trt.Runtime(logger(self._trt))
        self._engines = {}
        with device.current():
            for engine in (engine for engines in found.values() for engine in engines):
                loaded = self._runtime.deserialize_cuda_engine(store.read(engine, self._remedy))
                if loaded is None:
                    raise SetupError(
                        f"{here} cannot load {engine.name}.plan. Run: {self._remedy} --force"
                    )
                self._engines[engine.stage, engine.input_wh] = loaded

    def output_shape(self, stage: Stage, input_wh: Size) -> tuple[int, ...]:
        engine = self._engines[stage.name, input_wh]
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        name = next(n for n in names if engine.get_tensor_mode(n) != self._trt.TensorIOMode.INPUT)
        shape = tuple(engine.get_tensor_shape(name))
        if min(shape) < 1:
            raise SetupError(f"the {stage.name} engine's output has no fixed shape: {shape}")
        return shape

    def bind(self, stage: Stage, image: DeviceTensor, output: DeviceTensor, stream: Handle) -> Work:
        engine = self._engines[stage.name, (image.shape[2], image.shape[1])]
        context = engine.create_execution_context()  # one per captured graph, as TensorRT asks
        if context is None:
            raise SetupError(
                f"there is no GPU memory for the {stage.name} engine; try --mode latency"
            )
        for index in range(engine.num_io_tensors):
            name = engine.get_tensor_name(index)
            tensor = (
                image if engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT else output
            )
            shape, kind = tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)
            if (shape, kind) != (tensor.shape, getattr(self._trt, tensor.dtype.name)):
                raise SetupError(
                    f"the {stage.name} engine's {name} is {kind} {shape},"
                    f" not {tensor.dtype} {tensor.shape}. Run: {self._remedy} --force"
                )
            context.set_tensor_address(name, tensor.memory.pointer)

        def work(_: object = (self, image, output)) -> None:
            if not context.execute_async_v3(int(stream)):
                raise SetupError(f"TensorRT failed to run the {stage.name} engine")

        return work

    def capture(self, stream: Handle, work: Work) -> Work:
        return self._device.capture(stream, work)
