"""An `image` stage's graph on a GPU, called from the host as a CPU's runner is."""

from __future__ import annotations

import numpy as np

from hazehawk.bundle import Stage
from hazehawk.cuda.device import Device, DeviceTensor, GpuBackend
from hazehawk.picture import Floats, Pixels


class GpuRunner:
    """Its buffers are free again when a call returns."""

    def __init__(self, stage: Stage, device: Device, backend: GpuBackend) -> None:
        assert stage.contract.native_wh
        sizes = stage.enhancer_wh, stage.contract.native_wh
        self._device = device
        with device.current():
            self._stream, self._done = device.stream(), device.event()
            self._tensors = [DeviceTensor.on(device, (1, h, w, 3)) for w, h in sizes]
            self._pinned = [device.pin(tensor.memory.size) for tensor in self._tensors]
            self._work = backend.bind(stage, self._tensors[0], self._tensors[1], self._stream)
        self._input, self._output = (
            np.asarray(memory.host).view(tensor.dtype).reshape(tensor.shape[1:])
            for memory, tensor in zip(self._pinned, self._tensors, strict=True)
        )

    def __call__(self, image: Pixels | Floats) -> Floats:
        device, (given, taken) = self._device, self._pinned
        source, target = (tensor.memory for tensor in self._tensors)
        self._input[:] = image
        with device.current():
            device.copy(source.pointer, given.pointer, given.size, self._stream)
            self._work()
            device.copy(taken.pointer, target.pointer, taken.size, self._stream)
            device.record(self._done, self._stream)
            device.finish(self._done)
        return self._output.astype(np.float32)
