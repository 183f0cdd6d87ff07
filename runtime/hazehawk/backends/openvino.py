"""OpenVINO, on x86 CPUs."""

from __future__ import annotations

import sys
from functools import cache

import numpy as np

from hazehawk.backends import first_line
from hazehawk.errors import SetupError
from hazehawk.picture import Floats, Pixels, Size

# Importing OpenVINO's model converter sends a usage event, and `import openvino` does so unless
# that import fails. Inference needs no converter.
_CONVERTER = "openvino.tools.ovc"
sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
try:
    import openvino as ov
finally:
    if sys.modules[_CONVERTER] is None:
        del sys.modules[_CONVERTER]

_core = cache(ov.Core)


class OpenVinoRunner:
    def __init__(self, graph: bytes, size_wh: Size, threads: int) -> None:
        config = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # pinned, every runner would take the same core
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 on some CPUs
        }
        try:
            model = _core().read_model(graph)
            model.reshape({0: [1, size_wh[1], size_wh[0], 3]})
            self._request = _core().compile_model(model, "CPU", config).create_infer_request()
        except RuntimeError as error:
            raise _cannot_run(size_wh, error) from None
        image, *self._floor = (tensor.data for tensor in self._request.input_tensors)
        self._input = image[0]

    def __call__(self, image: Pixels | Floats, min_logit: float = -np.inf) -> Floats:
        np.copyto(self._input, image)
        for floor in self._floor:
            floor[0] = min_logit
        try:
            self._request.infer(share_outputs=True)
        except RuntimeError as error:
            raise _cannot_run((image.shape[1], image.shape[0]), error) from None
        return np.asarray(self._request.get_output_tensor().data[0], np.float32)


def _cannot_run(size_wh: Size, error: Exception) -> SetupError:
    return SetupError(
        f"openvino cannot run the graph at {size_wh[0]}x{size_wh[1]};"
        f" try --backend onnxruntime, or a larger --size. {first_line(error, last=True)}"
    )
