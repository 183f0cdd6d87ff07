"""ONNX Runtime, on any CPU."""

from __future__ import annotations

import os

import numpy as np

from hazehawk.picture import Floats, Pixels, Size

# Official builds report usage to Microsoft unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

__all__ = ["OnnxRuntimeRunner", "open_session", "ort"]

_TYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(float)": np.float32}
_ERRORS_ONLY = 3


def open_session(
    graph: bytes, threads: int = 0, provider: object = "CPUExecutionProvider"
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(graph, options, [provider])


class OnnxRuntimeRunner:
    def __init__(self, graph: bytes, size_wh: Size, threads: int) -> None:
        self._session = open_session(graph, threads)
        (self._input,) = self._session.get_inputs()

    def __call__(self, image: Pixels) -> Floats:
        batch = np.ascontiguousarray(image[None], _TYPES[self._input.type])
        return np.asarray(self._session.run(None, {self._input.name: batch})[0][0], np.float32)
