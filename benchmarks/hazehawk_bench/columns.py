"""The columns that the terminal, the HTML report and the docs all show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
_COLUMNS: dict[str, Callable[[Row], object]] = {
    "Set-up": lambda row: label(row),
    "FPS": lambda row: row["fps"],
    "x best peer": lambda row: row.get("fps_over_peer"),
    "AP50": lambda row: row["ap50"],
    "p50 / p95 / p99 / max ms": lambda row: " / ".join(
        f"{v:.3g}" for v in row["latency_ms"].values()
    ),
    "Dropped": lambda row: row.get("dropped"),
    "CPU ms/frame": lambda row: row["cpu_ms_per_frame"],
    "x floor": lambda row: row.get("cpu_over_floor"),
    "CPU %": lambda row: row["cpu_percent"],
    "Start s": lambda row: row["startup_s"],
    "Peak MB": lambda row: row["peak_memory_mb"],
    "W": lambda row: row["power_w"],
    "°C": lambda row: row["temperature_c"],
}


def label(row: Row) -> str:
    return (
        f"{row['name']} ({row['backend']} {row['precision']})"
        if "backend" in row
        else str(row["name"])
    )


def by_workload(report: dict[str, Any]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in report["results"]:
        groups.setdefault(row["workload"], []).append(row)
    return groups


def table(rows: list[Row]) -> tuple[list[str], list[list[object]]]:
    """The header and cells, without columns that are empty."""
    shown = {name: get for name, get in _COLUMNS.items() if any(get(r) is not None for r in rows)}
    return list(shown), [[get(row) for get in shown.values()] for row in rows]


def stages(row: Row) -> str:
    return ", ".join(f"{stage} {ms:.2f}" for stage, ms in row["stage_ms"].items())


def hardware(report: dict[str, Any]) -> str:
    about = report["hardware"]
    return ", ".join(
        filter(None, (about["board"], about["gpu"], f"{about['cores']} cores of {about['cpu']}"))
    )
