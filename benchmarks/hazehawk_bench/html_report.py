"""One self-contained HTML page for a benchmark run. It has no script and loads nothing."""

from __future__ import annotations

import io
from html import escape
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hazehawk_bench import columns
from hazehawk_bench.columns import Row

_COLOURS = {"hazehawk": "#1f6feb", "peer": "#d1731f", "floor": "#8b949e"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2rem auto; padding: 0 1rem;
       color: #1f2328; background: #fff }
div { overflow-x: auto } svg { max-width: 100%; height: auto } small { color: #59636e }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #d1d9e0; text-align: right }
td + td { white-space: nowrap }
th:first-child, td:first-child { text-align: left } tr.hazehawk { font-weight: 600 }
"""


def render(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    parts = [
        f"<!doctype html><html lang=en><meta charset=utf-8><title>hazehawk bench</title>"
        f'<meta name=viewport content="width=device-width"><style>{_STYLE}</style>',
        "<h1>hazehawk bench</h1>",
        f"<p>{escape(columns.hardware(report))}, {escape(report['date'])}</p>",
        f"<p><small>{escape(report['method'])}<br>{escape(versions)}</small></p>",
    ]
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
        for workload, rows in columns.by_workload(report).items():
            parts += [f"<h2>{escape(workload)}</h2>", _table(rows), _latency(rows)]
            parts.append(_accuracy(rows, report["accuracy_on"]))
            parts += [_timeline(row) for row in rows if "timeline" in row]
    return "\n".join(parts) + "</html>\n"


def _table(rows: list[Row]) -> str:
    header, cells = columns.table(rows)
    lines = ["<tr>" + "".join(f"<th>{escape(name)}" for name in header)]
    for row, values in zip(rows, cells, strict=True):
        texts = (escape("" if value is None else str(value)) for value in values)
        lines.append(f"<tr class={row['role']}>" + "".join(f"<td>{text}" for text in texts))
    return f"<div><table>{''.join(lines)}</table></div>"


def _latency(rows: list[Row]) -> str:
    axes = _axes(
        0.9 + 0.3 * len(rows), "Latency: the bar ends at p50; marks at p95, p99 and the maximum"
    )
    for place, row in enumerate(rows):
        median, *tail = row["latency_ms"].values()
        axes.barh(place, median, 0.6, color=_COLOURS[row["role"]])
        axes.plot([median, *tail], [place] * 4, "|-", color="#1f2328", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [columns.label(row) for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("ms")
    return _svg(axes)


def _accuracy(rows: list[Row], dataset: str | None) -> str:
    scored = [row for row in rows if row["ap50"] is not None]
    if not scored:
        return "<p><small>Accuracy was not measured; add --accuracy DATASET.</small></p>"
    axes = _axes(3.4, f"Accuracy on {dataset} against speed")
    for row, marker in zip(scored, "osD^vP*X" * len(scored), strict=False):
        axes.scatter(
            row["fps"],
            row["ap50"],
            50,
            _COLOURS[row["role"]],
            marker=marker,
            label=columns.label(row),
        )
    axes.margins(0.15)
    axes.set(xlabel="frames a second", ylabel="AP50", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return _svg(axes)


def _timeline(row: Row) -> str:
    lanes = list(dict.fromkeys(span[2] for span in row["timeline"]))
    colours = {stage: f"C{index}" for index, stage in enumerate(row["stage_ms"])}
    axes = _axes(
        1.5 + 0.4 * len(lanes),
        f"{columns.label(row)}: stages by thread or stream, numbered by frame",
    )
    span_ms = max(span[4] for span in row["timeline"])
    for frame, stage, lane, start_ms, end_ms in row["timeline"]:
        axes.barh(lanes.index(lane), end_ms - start_ms, 0.7, start_ms, color=colours[stage])
        if end_ms - start_ms > span_ms / 70:
            axes.text(
                (start_ms + end_ms) / 2,
                lanes.index(lane),
                str(frame),
                ha="center",
                va="center",
                color="white",
            )
    for stage, mean_ms in row["stage_ms"].items():
        axes.plot([], [], "s", color=colours[stage], label=f"{stage} {mean_ms:.2f} ms")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.invert_yaxis()
    axes.set_xlabel("ms")
    return _svg(axes)


def _axes(height: float, title: str) -> Axes:
    axes = Figure(figsize=(11, height), layout="constrained").add_subplot()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
