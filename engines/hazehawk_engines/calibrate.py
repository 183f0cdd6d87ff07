"""Measuring activation ranges, through the very preprocessing that flies."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from hazehawk.backends.onnxruntime import open_session
from hazehawk.bundle import StageName
from hazehawk.cpu import CpuCascade
from hazehawk.frames import Frame
from hazehawk.picture import Floats, Picture, Pixels, Size, fit
from hazehawk.plan import Plan
from hazehawk.progress import track
from hazehawk.restoring.cascade import maps_of
from hazehawk.sources import Files
from hazehawk_data.degrade import LEARNT, degrade
from hazehawk_data.readers import needs_reading, open_dataset
from hazehawk_engines.half import load_graph
from hazehawk_engines.quantise import Ranges, activations

MAX_FILES = 128
_VIDEO_STEP, _VIDEO_FRAMES = 30, 32
_HEADROOM = 1.2  # the rare large activations are the objects, and must not clip
_TAIL = 2e-6  # the share of an image's activations that may be clipped


class _Recorder:
    """A runner that also notes how far each activation reaches."""

    def __init__(self, graph: bytes) -> None:
        model = load_graph(graph)
        self._names = activations(model)
        self._input = model.graph.input[0].name
        model.graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self._names
        )
        self._session = open_session(model.SerializeToString())
        self._extremes: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def __call__(self, image: Pixels | Floats) -> Floats:
        output, *tensors = self._session.run(None, {self._input: image[None].astype(np.float32)})
        for name, tensor in zip(self._names, tensors, strict=True):
            skip = int(tensor.size * _TAIL)
            ordered = np.partition(tensor.ravel(), (skip, -skip - 1))
            self._extremes[name].append((ordered[skip], ordered[-skip - 1]))
        return np.asarray(output[0])

    def ranges(self) -> Ranges:
        """What holds nine images in ten, with headroom, to four digits."""
        return {
            name: (
                float(f"{_HEADROOM * min(np.quantile([low for low, _ in seen], 0.1), 0):.4g}"),
                float(f"{_HEADROOM * np.quantile([high for _, high in seen], 0.9):.4g}"),
            )
            for name, seen in self._extremes.items()
        }


def calibrate(plan: Plan, source: Path) -> dict[StageName, Ranges]:
    """Every stage's ranges on images or videos, each frame also under haze or dusk.

    A stage that is never quantised gets none. An `image` stage's guide stands in for it.
    """
    dense = replace(plan.detector, graphs={"fp32": plan.detector.graphs["fp32"]})
    recorded = replace(plan, detector=dense, enhancers=tuple(map(maps_of, plan.enhancers)))
    recorders: dict[str, _Recorder] = {}  # by their graphs' checksums

    def open_runner(graph: bytes, size_wh: Size, threads: int) -> _Recorder:
        checksum = hashlib.sha256(graph).hexdigest()
        if checksum not in recorders:
            recorders[checksum] = _Recorder(graph)
        return recorders[checksum]

    cascade = CpuCascade(recorded, open_runner, "fp32")
    pictures = sample_pictures(source, 2 * plan.size)
    for index, picture in enumerate(track(pictures, "Calibrating", None)):
        cascade.process(Frame(picture))
        clear = picture.bgr(fit(picture.size_wh, min(max(picture.size_wh), 2 * plan.size)))
        degraded = degrade(clear, LEARNT[index % len(LEARNT)], seed=index)
        cascade.process(Frame(Picture.from_array(degraded)))
    return {
        stage.name: recorders[stage.graphs["fp32"].sha256].ranges() if stage.quantises else {}
        for stage in plan.stages
    }


def sample_pictures(source: Path, long_side: int) -> Iterator[Picture]:
    """An even sample of a file's, a folder's or a dataset's pictures."""
    if needs_reading(source):
        samples = open_dataset(source).samples
        yield from (sample.read(long_side) for sample in samples[:: -(-len(samples) // MAX_FILES)])
        return
    paths = Files(source / "images" if (source / "images").is_dir() else source).files
    for path in paths[:: -(-len(paths) // MAX_FILES)]:
        files = Files(path)
        for frame in islice(files.frames(long_side), 0, _VIDEO_STEP * _VIDEO_FRAMES, _VIDEO_STEP):
            yield frame.read()
        files.raise_faults()
