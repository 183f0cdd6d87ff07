"""Writes docs/benchmarks.md from the raw results: `python -m hazehawk_bench.document`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hazehawk.files import write_atomic
from hazehawk_bench import columns
from hazehawk_bench.suite import METHOD

RESULTS, PAGE = Path("benchmarks/results"), Path("docs/benchmarks.md")
_TARGETS = {"RTX 4090": "rtx-4090", "Jetson": "jetson"}
_CHECKS = {
    "parity": "Against FP32 on the CPU",
    "no_mix_up": "Distinct frames, overlapped against one at a time",
    "gpu_frames": "Frames already on the GPU",
    "sanitizer": "compute-sanitizer",
}


def page(results: Path) -> str:
    reports = {path.stem: json.loads(path.read_bytes()) for path in sorted(results.glob("*.json"))}
    lines = [
        "# Benchmarks",
        f"Generated from `{RESULTS}` by `python -m hazehawk_bench.document`."
        " [Benchmarking](benchmarking.md) explains the command and how to set peers up.",
        METHOD,
        "Compare ratios within one table: speeds differ from run to run on a shared machine.",
        "## Target hardware",
        _table(["Hardware", "Result", "Command"], list(_target_rows(reports))),
    ]
    for name, report in reports.items():
        lines += [f"## {name}", f"{columns.hardware(report)}; {report['date']}."]
        lines.append(f"```\n{report['command']}\n```")
        lines += _bench(report) if "results" in report else _gpu_check(report)
    return "\n\n".join(lines) + "\n"


def _target_rows(reports: dict[str, Any]) -> Iterator[list[object]]:
    for target, slug in _TARGETS.items():
        found = [f"[{name}](#{name})" for name in reports if slug in name]
        command = (
            f"hazehawk build flight && hazehawk bench --enhance on --out {RESULTS}/{slug}.json"
        )
        yield [target, ", ".join(found) or "not measured", f"`{command}`"]


def _bench(report: dict[str, Any]) -> Iterator[str]:
    if report["accuracy_on"]:
        yield f"AP50 is on `{report['accuracy_on']}`."
    for workload, rows in columns.by_workload(report).items():
        yield f"### {workload}"
        yield _table(*columns.table(rows))
        for row in rows:
            if "stage_ms" in row:
                yield f"Stages of `{row['name']}`, ms per frame: {columns.stages(row)}."


def _gpu_check(report: dict[str, Any]) -> Iterator[str]:
    cases = {name: case for name, case in report["timing"].items() if isinstance(case, dict)}
    yield (
        f"Backend `{report['backend']}`, size 640, both stages on, from a rendered hazy 1080p frame"
        " on the host to boxes on the host. FPS is in throughput mode; latency is with one frame in"
        " flight; stages are timed with CUDA events."
    )
    rows = [
        [
            name.replace("_", " "),
            c["fps"],
            c["latency_ms"]["p50"],
            c["latency_ms"]["p99"],
            columns.stages(c),
        ]
        for name, c in cases.items()
    ]
    yield _table(["Input", "FPS", "p50 ms", "p99 ms", "Stages, ms"], rows)
    yield _table(
        ["Check", "Result"], [[title, _outcome(report.get(k))] for k, title in _CHECKS.items()]
    )


def _outcome(check: dict[str, Any] | None) -> str:
    if not check or check["passed"] is None:
        return "not completed"
    details = ", ".join(
        f"{key}: {value}" for key, value in check.items() if key != "passed" and value != []
    )
    return f"{'passed' if check['passed'] else 'FAILED'} ({details})"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return (
            "| " + " | ".join("" if c is None else str(c).replace("|", "\\|") for c in cells) + " |"
        )

    return "\n".join([line(header), line(["---"] * len(header)), *map(line, rows)])


if __name__ == "__main__":
    write_atomic(PAGE, page(RESULTS).encode())
