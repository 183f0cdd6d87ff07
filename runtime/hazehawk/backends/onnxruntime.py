"""ONNX Runtime, on any CPU."""

from __future__ import annotations

import os

import numpy as np

from hazehawk.backends import first_line
from hazehawk.errors import SetupError
from hazehawk.picture import Floats, Pixels, Size

# Official builds report usage to Microsoft unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _state

__all__ = ["ORT_ERRORS", "OnnxRuntimeRunner", "open_session", "ort"]

# They share no base but Exception.
ORT_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(c for c in vars(_state).values() if isinstance(c, type) and issubclass(c, Exception)),
)

_TYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(float)": np.float32}
_FATAL_ONLY = 4  # errors are raised as well as logged


def open_session(
    graph: bytes,
    threads: int = 0,
    provider: object = "CPUExecutionProvider",
    options: ort.SessionOptions | None = None,
) -> ort.InferenceSession:
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # By default a provider that fails is replaced with the CPU's, with a note on standard output.
    return ort.InferenceSession(graph, options, [provider], enable_fallback=False)


class OnnxRuntimeRunner:
    def __init__(self, graph: bytes, size_wh: Size, threads: int) -> None:
        try:
            self._session = open_session(graph, threads)
        except ORT_ERRORS as error:
            raise SetupError(f"onnxruntime cannot load the graph: {first_line(error)}") from None
        self._input, *self._floor = self._session.get_inputs()

    def __call__(self, image: Pixels | Floats, min_logit: float = -np.inf) -> Floats:
        feed = {self._input.name: np.ascontiguousarray(image[None], _TYPES[self._input.type])}
        feed |= {floor.name: np.full(1, min_logit, np.float32) for floor in self._floor}
        try:
            output = self._session.run(None, feed)[0]
        except ORT_ERRORS as error:
            raise SetupError(
                f"onnxruntime cannot run the graph at {image.shape[1]}x{image.shape[0]};"
                f" try a larger --size. {first_line(error)}"
            ) from None
        return np.asarray(output[0], np.float32)
