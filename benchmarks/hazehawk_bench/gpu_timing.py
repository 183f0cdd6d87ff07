"""The GPU cascade's latency and throughput, from a 1080p frame on the host to boxes on the host."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from hazehawk import Frame, Options, Picture, Result
from hazehawk.cascades import gpu_backend, open_gpu
from hazehawk.cuda.cascade import CudaCascade
from hazehawk.picture import Pixels, carve
from hazehawk.plan import Plan
from hazehawk_bench.figures import percentiles, stage_means
from hazehawk_data.degrade import degrade
from hazehawk_data.render import Flight

_DISTINCT = 16  # frames, together larger than a GPU's L2 cache
_LATENCY_FRAMES, _THROUGHPUT_FRAMES, _WARM_UP = 1000, 3000, 50


def nv12(image_bgr: Pixels) -> Picture:
    height, width = image_bgr.shape[:2]
    packed = np.asarray(cv2.cvtColor(image_bgr, cv2.COLOR_BGR2YUV_I420), np.uint8).ravel()
    y, u, v = carve(packed, [(height, width), *[(height // 2, width // 2)] * 2])
    return Picture.from_planes(y, np.dstack([u, v]))


def time_gpu(backend: str) -> dict[str, Any]:
    """Both stages on, every frame detected. `one_stream` runs the same graphs without overlap."""
    plan, device = Plan.of(Options(enhance="on", backend=backend)), open_gpu()
    library, precision = gpu_backend(backend, plan, device)
    overlapped, serial = (CudaCascade(plan, device, library, overlap=o) for o in (True, False))
    flight = Flight(1, (1920, 1080), view_m=110)
    images = [degrade(flight.frame(i).read().bgr(), "haze", i) for i in range(_DISTINCT)]
    pageable = [nv12(image) for image in images]
    cases = {
        "nv12_pinned": (overlapped, [_pinned(overlapped, picture) for picture in pageable]),
        "nv12_pinned_one_stream": (serial, [_pinned(serial, picture) for picture in pageable]),
        "nv12_pageable": (overlapped, pageable),
        "bgr_pageable": (overlapped, [Picture.from_array(image) for image in images]),
    }
    return {"precision": precision} | {name: _time(*case) for name, case in cases.items()}


def _pinned(cascade: CudaCascade, picture: Picture) -> Picture:
    block = cascade.buffer(sum(plane.size for plane in picture.planes))
    planes = carve(block, [plane.shape for plane in picture.planes])
    for target, source in zip(planes, picture.planes, strict=True):
        target[:] = source
    return Picture.from_planes(*planes)


def _time(cascade: CudaCascade, pictures: Sequence[Picture]) -> dict[str, Any]:
    def frames(count: int) -> Any:
        return map(Frame, itertools.islice(itertools.cycle(pictures), count))

    list(cascade.stream(frames(_WARM_UP), owned=False))
    latencies = [cascade.process(frame).latency_ms for frame in frames(_LATENCY_FRAMES)]
    start_s = time.perf_counter()
    results = cascade.stream(frames(_THROUGHPUT_FRAMES), owned=False)
    objects = sum(len(result.detections) for result in results if isinstance(result, Result))
    fps = _THROUGHPUT_FRAMES / (time.perf_counter() - start_s)
    traced = [Frame(picture, spans=[]) for picture in [*pictures] * 4]
    for frame in traced:
        cascade.process(frame)
    return {
        "fps": round(fps),
        "latency_ms": percentiles(latencies),
        "stage_ms": stage_means([frame.spans or [] for frame in traced[len(pictures) :]]),
        "objects_per_frame": round(objects / _THROUGHPUT_FRAMES),
    }
