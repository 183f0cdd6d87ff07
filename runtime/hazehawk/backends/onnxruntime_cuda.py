"""ONNX Runtime's CUDA provider, bound to the cascade's buffers and streams."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hazehawk.backends.onnxruntime import open_session, ort
from hazehawk.bundle import Stage
from hazehawk.cuda.device import HalfTensor, Handle, Work
from hazehawk.errors import SetupError
from hazehawk.picture import Size

PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeCudaBackend:
    input_sizes: Sequence[Size] = ()

    def __init__(self) -> None:
        if PROVIDER not in ort.get_available_providers():
            raise SetupError(
                "onnxruntime-cuda needs onnxruntime-gpu in place of onnxruntime; see docs/rtx.md"
            )

    def bind(self, stage: Stage, image: HalfTensor, output: HalfTensor, stream: Handle) -> Work:
        settings = {"user_compute_stream": str(int(stream)), "prefer_nhwc": "1"}
        session = open_session(stage.graph("fp16").read(), 1, (PROVIDER, settings))
        if PROVIDER not in session.get_providers():  # it falls back to the CPU with only a warning
            raise SetupError(
                "ONNX Runtime could not start CUDA; check its CUDA and cuDNN libraries"
            )
        binding = session.io_binding()
        for bind, (value,), tensor in (
            (binding.bind_input, session.get_inputs(), image),
            (binding.bind_output, session.get_outputs(), output),
        ):
            bind(value.name, "cuda", 0, np.float16, tensor.shape, tensor.memory.pointer)
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def work(_: object = (image, output)) -> None:
            session.run_with_iobinding(binding, options)

        return work

    def capture(self, stream: Handle, work: Work) -> Work:
        """Not captured: ONNX Runtime's arena may hand out other addresses next time."""
        return work
