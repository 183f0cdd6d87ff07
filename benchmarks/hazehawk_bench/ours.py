"""hazehawk as a benchmark's subject, and the two floors under it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from hazehawk import Frame, Options, Picture, Pipeline, Result
from hazehawk.cascades import cpu_choice, cpu_runner
from hazehawk.frames import Span
from hazehawk.plan import Plan
from hazehawk.sources import Files
from hazehawk_bench.subject import Job, Runner, Timing, arrays, serve


class Camera:
    """Gives frames at a fixed rate. A frame that is not taken before the next is due is dropped."""

    def __init__(self, fps: float) -> None:
        self.dropped, self._period_ns = 0, 1e9 / fps

    def film(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        start_ns, waiting = 0, None
        for index, frame in enumerate(map(Frame.loaded, frames)):
            self.dropped += waiting is not None
            start_ns = start_ns or time.monotonic_ns()
            waiting = replace(frame, arrived_ns=start_ns + int(index * self._period_ns))
            early_ns = waiting.arrived_ns - time.monotonic_ns()
            if early_ns > -self._period_ns:
                time.sleep(max(early_ns, 0) / 1e9)
                yield waiting
                waiting = None
        if waiting:  # nothing overtakes the last frame
            yield waiting


class _Excerpt(Files):
    """Files whose frames pass through `edit`, so that they take the path that `run` takes."""

    def __init__(self, path: str, edit: Callable[[Iterator[Frame]], Iterator[Frame]]) -> None:
        super().__init__(path)
        self._edit = edit

    def frames(self, long_side: int | None = None) -> Iterator[Frame]:
        return self._edit(super().frames(long_side))


def open_runner(job: Job) -> tuple[Runner, dict[str, Any]]:
    plan = Plan.of(Options(**job["options"]))
    stills = arrays(job) if job["interface"] == "array" else []

    def frames() -> Iterator[Frame]:
        if stills:
            return (Frame(Picture.from_array(array)) for array in itertools.cycle(stills))
        return Files(job["source"]).frames(None if plan.options.tile else plan.decode_side)

    if job["subject"] == "decode":
        return lambda limit, _: _timed(itertools.islice(frames(), limit), Frame.read), {}
    if job["subject"] == "graph":
        return _graph_floor(plan, next(frames()).read())
    pipeline = Pipeline(**job["options"])

    def run(limit: int, trace: bool) -> Iterator[Timing]:
        traces: list[list[Span]] = []
        camera = Camera(job["fps"]) if job["fps"] else None

        def taken(source: Iterator[Frame]) -> Iterator[Frame]:
            source = itertools.islice(source, limit)
            return _traced(source, traces) if trace else source

        if camera:
            results: Iterable[Result] = pipeline.stream(camera.film(taken(frames())))
        elif stills:
            results = map(pipeline.process, taken(frames()))
        else:
            results = pipeline.stream(_Excerpt(job["source"], taken))
        for result in results:
            result.record()  # a caller would want it
            spans = traces[result.frame] if trace else None
            dropped = camera.dropped if camera else 0
            yield {"latency_ms": result.latency_ms, "dropped": dropped, "spans": spans}

    return run, {"backend": pipeline.backend, "precision": pipeline.precision}


def _traced(frames: Iterable[Frame], traces: list[list[Span]]) -> Iterator[Frame]:
    start_ns = time.monotonic_ns()
    for frame in frames:
        traces.append([])
        traced = replace(frame, index=len(traces) - 1, spans=traces[-1])
        if frame.smoother:  # a video's frame was decoded as it was fetched
            traced.note("decode", start_ns)
        yield traced
        start_ns = time.monotonic_ns()


def _graph_floor(plan: Plan, picture: Picture) -> tuple[Runner, dict[str, Any]]:
    """The detector's graph alone, on one CPU thread."""
    backend, precision = cpu_choice(plan)
    input_wh = plan.input_wh(plan.content_wh(picture.size_wh))
    runner = cpu_runner(backend)(plan.detector.graph(precision).read(), input_wh, 1)
    image = picture.bgr(input_wh)
    about = {"backend": backend, "precision": precision}
    return lambda limit, _: _timed(itertools.repeat(image, limit), runner), about


def _timed(items: Iterable[Any], work: Callable[[Any], object]) -> Iterator[Timing]:
    start_s = time.perf_counter()
    for item in items:
        work(item)
        yield {"latency_ms": 1e3 * (time.perf_counter() - start_s)}
        start_s = time.perf_counter()


if __name__ == "__main__":
    serve(open_runner)
