"""One frame's buffers, CUDA graphs and events, and its way across the streams."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from hazehawk.boxes import check_rows, to_frame
from hazehawk.cuda import layout
from hazehawk.cuda.device import (
    BoxesBackend,
    Device,
    DeviceTensor,
    GpuBackend,
    Handle,
    Memory,
    Work,
)
from hazehawk.cuda.inputs import Inbox, PinnedBuffers
from hazehawk.cuda.timer import Timer
from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.picture import ColourMatrix, Picture, Size, yuv_to_bgr
from hazehawk.plan import Plan
from hazehawk.tone import THUMBNAIL_WH, Correction, Tone

_THREADS = 256


@dataclass(frozen=True, slots=True)
class Streams:
    """A video's history is touched only on `illumination`, which keeps its frames in order."""

    upload: Handle
    dehaze: Handle
    illumination: Handle
    detect: Handle
    download: Handle


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    stream: Handle
    replay: Work
    done: Handle


class Slot:
    """It belongs to one frame from `submit` until `collect` returns; nothing in it is shared."""

    def __init__(
        self,
        device: Device,
        backend: GpuBackend,
        plan: Plan,
        input_wh: Size,
        streams: Streams,
        pinned: PinnedBuffers,
    ) -> None:
        self._device, self._plan, self._upload = device, plan, streams.upload
        self._inbox, self._timer = Inbox(device, pinned), Timer(device)
        report = layout.report(plan.selection.max_det)
        self._job_host, self._job = device.pin(layout.JOB.size), device.allocate(layout.JOB.size)
        self._report_host, self._report = (
            device.pin(report.itemsize),
            device.allocate(report.itemsize),
        )
        self._job_bytes = memoryview(np.asarray(self._job_host.host))
        view = np.asarray(self._report_host.host).view(report)
        self._head = np.asarray(self._report_host.host)[:8].view(np.int32)
        self._correction = [view["correction"][name][0] for name in ("gain", "offset", "weights")]
        self._found = [view["found"][name][0] for name in ("box", "logit", "class_id")]
        self._uploaded = device.event()
        self._rules = self._constant(layout.rules(plan, input_wh))

        works = self._works(backend, input_wh, streams)
        # Libraries choose algorithms and allocate in a first run, which a capture cannot hold.
        self.steps = [Step(name, stream, work, device.event()) for name, stream, work in works]
        self.submit(Frame(Picture.from_array(np.zeros((2, 2, 3), np.uint8))), input_wh, None, 1)
        self.wait()
        self.steps = [
            Step(step.name, step.stream, backend.capture(step.stream, step.replay), step.done)
            for step in self.steps
        ]

    def submit(
        self, frame: Frame, content_wh: Size, history: Memory | None, follow_share: float
    ) -> None:
        device, picture = self._device, frame.read()
        self._content_wh = content_wh
        colours = _colours(picture.matrix if len(picture.planes) > 1 else None, picture.full_range)
        mark = self._timer.begin(wanted=frame.spans is not None)
        mark(self._upload)
        channels = self._inbox.receive(picture, self._upload)
        following = history.pointer if history else 0, follow_share
        layout.JOB.pack_into(self._job_bytes, 0, *channels, *colours, *content_wh, *following)
        device.copy(self._job.pointer, self._job_host.pointer, layout.JOB.size, self._upload)
        mark(self._upload)
        device.record(before := self._uploaded, self._upload)
        for step in self.steps:
            device.wait(step.stream, before)
            mark(step.stream)
            step.replay()
            mark(step.stream)
            device.record(before := step.done, step.stream)

    def is_done(self) -> bool:
        return self._device.is_done(self.steps[-1].done)

    def wait(self) -> None:
        self._device.finish(self.steps[-1].done)

    def collect(self, frame: Frame) -> Result:
        self.wait()
        plan, picture = self._plan, frame.read()
        if frame.spans is not None:
            frame.spans.extend(self._timer.spans(["upload", *(step.name for step in self.steps)]))
        count, non_finite = self._head.tolist()
        boxes, logits, class_ids = (column[:count] for column in self._found)
        found = to_frame(
            boxes, logits, class_ids, plan.selection.classes, self._content_wh, picture.size_wh
        )
        gain, offset, weights = self._correction
        named = {
            str(stage.name): w for stage, w in zip(plan.enhancers, weights.tolist(), strict=False)
        }
        correction = Correction(Tone(gain.copy(), offset.copy()), named)
        return Result.of(frame, picture, found, correction, finite=not non_finite)

    def _works(
        self, backend: GpuBackend, input_wh: Size, streams: Streams
    ) -> list[tuple[str, Handle, Work]]:
        device, plan = self._device, self._plan
        job, rules, report = self._job, self._rules, self._report
        queues: dict[str, list[Work]] = {
            name: [] for name in ("dehaze", "illumination", "detect", "download")
        }

        def kernel(
            on: str, name: str, blocks: int, threads: int, *arguments: Memory | None
        ) -> None:
            queues[on].append(
                partial(device.launch, name, blocks, threads, arguments, getattr(streams, on))
            )

        if plan.enhancers:
            seen = raw = DeviceTensor.on(device, layout.PANELS_SHAPE)
            pixels = THUMBNAIL_WH[0] * THUMBNAIL_WH[1]
            kernel(plan.enhancers[0].name, "thumbnail", pixels, 64, job, raw.memory)
            maps: list[Memory | None] = []
            for stage in plan.enhancers:
                if maps:
                    seen = DeviceTensor.on(device, layout.PANELS_SHAPE)
                    kernel(
                        stage.name,
                        "retouch",
                        math.prod(raw.shape) // _THREADS,
                        _THREADS,
                        rules,
                        raw.memory,
                        maps[0],
                        seen.memory,
                    )
                output = DeviceTensor.on(device, layout.MAPS_SHAPE)
                read = replace(seen, shape=(1, *stage.enhancer_wh[::-1], 3))  # maybe one panel
                queues[stage.name].append(
                    backend.bind(stage, read, output, getattr(streams, stage.name))
                )
                maps.append(output.memory)
            kernel(
                "illumination",
                "compose",
                1,
                1024,
                job,
                rules,
                raw.memory,
                *[*maps, None][:2],
                report,
            )

        image = DeviceTensor.on(device, (1, input_wh[1], input_wh[0], 3))
        if plan.detector.contract.decoder == "grid":
            output, how = DeviceTensor.on(device, layout.grid_shape(plan, input_wh)), []
            prepare, threshold, select = "prepare", "threshold", "select_boxes"
        else:
            output = DeviceTensor.on(device, _rows_shape(backend, plan, input_wh), "float32")
            how = [self._constant(layout.box_rules(plan, output.shape[1]))]
            prepare, threshold, select = "prepare_rows", "threshold_rows", "select_rows"
        values, blocks = math.prod(output.shape), math.ceil(math.prod(input_wh) / _THREADS)
        scratch = device.allocate(layout.scratch_bytes(values))
        kernel("detect", prepare, blocks, _THREADS, job, rules, report, image.memory, *how)
        queues["detect"].append(backend.bind(plan.detector, image, output, streams.detect))
        blocks = 1 + values // _THREADS
        kernel("download", threshold, blocks, _THREADS, rules, output.memory, scratch, *how)
        kernel("download", select, 1, 1024, job, rules, output.memory, scratch, report, *how)
        queues["download"].append(
            partial(
                device.copy,
                self._report_host.pointer,
                report.pointer,
                report.size,
                streams.download,
            )
        )
        return [
            (name, getattr(streams, name), partial(_in_turn, works))
            for name, works in queues.items()
            if works
        ]

    def _constant(self, content: bytes) -> Memory:
        device = self._device
        staging, memory = device.pin(len(content)), device.allocate(len(content))
        np.asarray(staging.host)[:] = np.frombuffer(content, np.uint8)
        device.copy(memory.pointer, staging.pointer, memory.size, self._upload)
        device.record(self._uploaded, self._upload)
        device.finish(self._uploaded)
        return memory


def _rows_shape(backend: GpuBackend, plan: Plan, input_wh: Size) -> tuple[int, ...]:
    if not isinstance(backend, BoxesBackend):
        raise InputError(f"this backend cannot run {plan.options.model}; choose another --backend")
    shape = backend.output_shape(plan.detector, input_wh)
    check_rows(shape[1:], len(plan.selection.classes))
    return shape


def _in_turn(works: list[Work]) -> None:
    for work in works:
        work()


@cache
def _colours(matrix: ColourMatrix | None, full_range: bool) -> list[float]:
    table = yuv_to_bgr(matrix, full_range) if matrix else np.eye(3, 4)
    return [float(value) for value in table.flat]
