"""Timing several set-ups fairly: each in a process of its own, taking turns on the same frames."""

from __future__ import annotations

import json
import statistics
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hazehawk import SetupError
from hazehawk.progress import track
from hazehawk_bench.figures import percentiles, stage_means
from hazehawk_bench.sensors import Sensors

WARM_UP_FRAMES = 20
_TRACED_FRAMES, _TIMELINE_FRAMES = 60, 12
_SETTLE_S = 0.25  # the last subject's thread pools spin on for a moment


@dataclass(frozen=True, slots=True)
class Entrant:
    about: dict[str, Any]
    command: list[str]
    job: dict[str, Any]
    environment: dict[str, str] | None = None


class _Subject(ExitStack):
    def __init__(self, entrant: Entrant) -> None:
        super().__init__()
        self.entrant, self.sensors = entrant, Sensors()
        self.rounds: list[dict[str, Any]] = []

    def start(self) -> None:
        entrant, started_s = self.entrant, time.perf_counter()
        self._process = self.enter_context(
            subprocess.Popen(
                [*entrant.command, json.dumps(entrant.job)], env=entrant.environment, text=True,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            )
        )  # fmt: skip
        self.callback(self._process.kill)
        self.about = entrant.about | self._answer()
        self.startup_s = time.perf_counter() - started_s

    def run(self, frames: int, *, trace: bool = False) -> dict[str, Any]:
        time.sleep(_SETTLE_S)
        print(json.dumps({"frames": frames, "trace": trace}), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        answer: dict[str, Any] = json.loads(
            self._process.stdout.readline() or '{"error": "it ended"}'
        )
        if "error" in answer:
            raise SetupError(f"{self.entrant.about['name']}: {answer['error']}")
        return answer


def race(entrants: Sequence[Entrant], frames: int, rounds: int, title: str) -> list[dict[str, Any]]:
    """Each entrant's figures. Start-up and warm-up are apart from the timed rounds."""
    with ExitStack() as stack:
        subjects = [stack.enter_context(_Subject(entrant)) for entrant in entrants]
        for subject in subjects:
            subject.start()
            subject.run(WARM_UP_FRAMES)
        for subject in track(subjects * rounds, title, len(subjects) * rounds):
            with subject.sensors:
                subject.rounds.append(subject.run(frames))
        return [_figures(subject, frames) for subject in subjects]


def _figures(subject: _Subject, asked: int) -> dict[str, Any]:
    rounds = subject.rounds
    latencies = [frame["latency_ms"] for each in rounds for frame in each["frames"]]
    rates = [round(len(each["frames"]) / each["wall_s"], 1) for each in rounds]
    cpu_s = sum(each["cpu_s"] for each in rounds)
    figures = subject.about | {
        "fps": round(statistics.median(rates), 1),
        "fps_rounds": rates,
        "frames": len(latencies),
        "latency_ms": percentiles(latencies),
        "cpu_ms_per_frame": round(
            1e3 * statistics.median(r["cpu_s"] / len(r["frames"]) for r in rounds), 2
        ),
        "cpu_percent": round(100 * cpu_s / sum(each["wall_s"] for each in rounds), 1),
        "startup_s": round(subject.startup_s, 2),
        "peak_memory_mb": round(rounds[-1]["peak_mb"]),
        **subject.sensors.figures(),
    }
    if subject.entrant.job.get("fps"):
        figures["dropped"] = sum(each["frames"][-1]["dropped"] for each in rounds)
    if figures["role"] == "hazehawk":
        traces = [
            frame["spans"]
            for frame in subject.run(min(asked, _TRACED_FRAMES), trace=True)["frames"]
        ]
        shown = traces[len(traces) // 2 :][:_TIMELINE_FRAMES]
        origin_ns = min(span[2] for spans in shown for span in spans)
        figures["stage_ms"] = stage_means(traces)
        figures["timeline"] = [
            [
                index,
                stage,
                lane,
                round((start - origin_ns) / 1e6, 3),
                round((end - origin_ns) / 1e6, 3),
            ]
            for index, spans in enumerate(shown)
            for stage, lane, start, end in spans
        ]
    return figures
