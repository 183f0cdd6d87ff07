"""Comparing a run with an earlier one on the same hardware."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from hazehawk import InputError
from hazehawk_bench.suite import VERSION

_AP50_SLACK = 0.5


def read_report(path: Path) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads(path.read_bytes())
        if report["version"] != VERSION:
            raise ValueError(f"its format version is {report['version']}")
        _figures(report), report["hardware"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the JSON of hazehawk bench: {error!r}") from None
    return report


def regressions(report: dict[str, Any], baseline: dict[str, Any], tolerance: float) -> list[str]:
    """What got worse by more than the share `tolerance`, in set-ups that both runs measured."""
    if report["hardware"] != baseline["hardware"]:
        raise InputError(
            f"the baseline is of other hardware, {baseline['hardware']}; make one here"
        )
    now, then = _figures(report), _figures(baseline)
    if not now.keys() & then.keys():
        raise InputError("the baseline has none of this run's set-ups and workloads")
    found = []
    for key in sorted(now.keys() & then.keys()):
        for figure, new in now[key].items():
            old = then[key][figure]
            if new is None or old is None:
                continue
            limits = {"fps": new < old * (1 - tolerance), "ap50": new < old - _AP50_SLACK}
            if limits.get(figure, new > old * (1 + tolerance)):
                found.append(f"{key}: {figure} went from {old} to {new}")
    return found


def _figures(report: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    return {
        f"{row['name']} on {row['workload']}": {
            "fps": float(row["fps"]),
            "p50 latency": float(row["latency_ms"]["p50"]),
            "peak memory": float(row["peak_memory_mb"]),
            "ap50": row["ap50"],
        }
        for row in report["results"]
        if row["role"] == "hazehawk"
    }
