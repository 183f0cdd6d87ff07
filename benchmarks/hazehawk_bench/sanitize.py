"""The kernels on awkward frames, for compute-sanitizer to watch.

Random numbers stand in for the networks: they reach every branch, and no library's own kernels
slow the run or cloud its report.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from hazehawk import Frame, Options, Picture, Smoother
from hazehawk.bundle import Stage
from hazehawk.cascades import open_gpu
from hazehawk.cuda.cascade import CudaCascade
from hazehawk.cuda.device import Device, DeviceTensor, Handle, Work
from hazehawk.picture import Size
from hazehawk.plan import Plan


class _Noise:
    input_sizes: Sequence[Size] = ((160, 96),)

    def __init__(self, device: Device) -> None:
        self._device = device

    def bind(self, stage: Stage, image: DeviceTensor, output: DeviceTensor, stream: Handle) -> Work:
        noise = self._device.pin(output.memory.size)
        values = np.asarray(noise.host).view(np.float16)
        values[:] = np.random.default_rng(0).normal(0, 1, values.size)
        return lambda: self._device.copy(output.memory.pointer, noise.pointer, noise.size, stream)

    def capture(self, stream: Handle, work: Work) -> Work:
        return work


def main(tool: str) -> None:
    """Watching shared memory is slow, so only memcheck gets every frame and a flood of boxes."""
    device, rng, smoother = open_gpu(), np.random.default_rng(0), Smoother()
    layouts: list[list[tuple[int, ...]]] = [[(97, 33), (49, 17), (49, 17)]]
    if tool == "memcheck":
        layouts += [[(1, 1, 3)], [(723, 1283), (362, 642, 2)], [(180, 320, 3)]]
    conf = 0.5 if tool == "memcheck" else 0.9
    plan = Plan.of(Options(size=160, conf=conf, max_det=20, mode="latency"))
    cascade = CudaCascade(plan, device, _Noise(device))
    for index, shapes in enumerate(layouts):
        picture = Picture.from_planes(*(rng.integers(0, 256, s, np.uint8) for s in shapes))
        print(len(cascade.process(Frame(picture, "", index, index / 30, smoother)).detections))


if __name__ == "__main__":
    main(sys.argv[1])
