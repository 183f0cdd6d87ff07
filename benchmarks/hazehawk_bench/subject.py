"""The timed side of a benchmark: a process that runs one set-up, a round at a time, on request.

Peers import this file from another Python environment, so it needs only NumPy and OpenCV.
"""

from __future__ import annotations

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2

Job = dict[str, Any]
Timing = dict[str, Any]  # one frame's "latency_ms" and, optionally, "spans"
Runner = Callable[[int, bool], Iterable[Timing]]  # from a limit on frames, and whether to trace
_ARRAYS = 8


def serve(open_runner: Callable[[Job], tuple[Runner, dict[str, Any]]]) -> None:
    """Answer each request line with one line of JSON. The first answer follows the first result."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    job = json.loads(sys.argv[1])

    def answer(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=answers, flush=True)

    try:
        run, about = open_runner(job)
        for _ in run(1, False):
            answer(about)
        for line in sys.stdin:
            request = json.loads(line)
            wall_s, cpu_s = time.perf_counter(), time.process_time()
            frames = list(run(request["frames"], request["trace"]))
            wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
            answer({"frames": frames, "wall_s": wall_s, "cpu_s": cpu_s, "peak_mb": _peak_mb()})
    except Exception as error:
        answer({"error": str(error) or repr(error)})


def arrays(job: Job) -> list[Any]:
    """The frames of an `array` workload, in memory."""
    return [cv2.imread(str(path)) for path in sorted(Path(job["source"]).iterdir())[:_ARRAYS]]


def _peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, ru_maxrss starts at the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
