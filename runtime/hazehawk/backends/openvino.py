"""OpenVINO, on x86 CPUs."""

from __future__ import annotations

import sys
from functools import cache

import numpy as np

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
        model = _core().read_model(graph)
        model.reshape([1, size_wh[1], size_wh[0], 3])
        config = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # pinned, every runner would take the same core
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 on some CPUs
        }
        self._request = _core().compile_model(model, "CPU", config).create_infer_request()
        self._input = self._request.get_input_tensor().data[0]

    def __call__(self, image: Pixels) -> Floats:
        np.copyto(self._input, image)
        self._request.infer(share_outputs=True)
        return np.asarray(self._request.get_output_tensor().data[0], np.float32)
