"""ONNX Runtime's CUDA provider, bound to the cascade's buffers and streams."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from hazehawk.backends import first_line
from hazehawk.backends.onnxruntime import ORT_ERRORS, open_session, ort
from hazehawk.bundle import Stage
from hazehawk.cuda.device import DeviceTensor, Handle, Work
from hazehawk.errors import SetupError
from hazehawk.picture import Size

log = logging.getLogger("hazehawk")

PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeCudaBackend:
    input_sizes: Sequence[Size] = ()

    def __init__(self) -> None:
        if PROVIDER not in ort.get_available_providers():
            raise SetupError(
                "onnxruntime-cuda needs onnxruntime-gpu in place of onnxruntime; see docs/rtx.md"
            )
        self._shapes: dict[tuple[str, Size], tuple[int, ...]] = {}
        self._placed: set[str] = set()

    def output_shape(self, stage: Stage, input_wh: Size) -> tuple[int, ...]:
        if (stage.name, input_wh) not in self._shapes:
            session = _open(stage, {})
            blank = np.zeros((1, input_wh[1], input_wh[0], 3), np.float16)
            try:
                (output,) = session.run(None, {session.get_inputs()[0].name: blank})
            except ORT_ERRORS as error:
                raise SetupError(
                    f"ONNX Runtime cannot run the detector: {first_line(error)}"
                ) from None
            self._shapes[stage.name, input_wh] = output.shape
        return self._shapes[stage.name, input_wh]

    def bind(self, stage: Stage, image: DeviceTensor, output: DeviceTensor, stream: Handle) -> Work:
        session = _open(stage, {"user_compute_stream": str(int(stream))})
        if stage.name not in self._placed:
            self._placed.add(stage.name)
            _warn_of_cpu_nodes(stage, session.get_inputs()[0].shape, image.shape)
        binding = session.io_binding()
        for bind, (value,), tensor in (
            (binding.bind_input, session.get_inputs(), image),
            (binding.bind_output, session.get_outputs(), output),
        ):
            bind(value.name, "cuda", 0, tensor.dtype.type, tensor.shape, tensor.memory.pointer)
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def work(_: object = (image, output)) -> None:
            session.run_with_iobinding(binding, options)

        return work

    def capture(self, stream: Handle, work: Work) -> Work:
        """Not captured: ONNX Runtime's arena may hand out other addresses next time."""
        return work


def _open(
    stage: Stage, settings: dict[str, str], options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    remedy = "ONNX Runtime could not start CUDA; check its CUDA and cuDNN libraries"
    provider = PROVIDER, settings | {"prefer_nhwc": "1"}
    try:
        session = open_session(stage.graph("fp16").read(), 1, provider, options)
    except ORT_ERRORS as error:
        raise SetupError(f"{remedy}. {first_line(error)}") from None
    if PROVIDER not in session.get_providers():  # without its libraries it is left out, unraised
        raise SetupError(remedy)
    return session


def _warn_of_cpu_nodes(stage: Stage, declared: list[int | str], shape: tuple[int, ...]) -> None:
    """ONNX Runtime gives the CPU each operator that its CUDA provider lacks, and says nothing."""
    strict = ort.SessionOptions()
    strict.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, length in zip(declared, shape, strict=True):
        if isinstance(name, str):  # arithmetic on shapes belongs on the CPU, and now folds away
            strict.add_free_dimension_override_by_name(name, length)
    try:
        _open(stage, {}, strict)
    except SetupError:
        log.warning(
            "ONNX Runtime runs part of the %s graph on the CPU; TensorRT would not.", stage.name
        )
