"""`bench`."""

from __future__ import annotations

import itertools
import json
import logging
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from hazehawk.cascades import find_gpu
from hazehawk.commands import PATH, frame_size, pipeline_options
from hazehawk.engines import cache_folder
from hazehawk.errors import InputError
from hazehawk.files import OutputGuard, write_atomic
from hazehawk.options import Options
from hazehawk.sources import Files
from hazehawk.tables import print_table
from hazehawk_bench import columns
from hazehawk_bench.baseline import read_report, regressions
from hazehawk_bench.peers import CPU_FORMATS, GPU_FORMATS, Peers
from hazehawk_bench.suite import Suite
from hazehawk_bench.workloads import INTERFACES

log = logging.getLogger("hazehawk")

_SWEPT = ("model", "size", "precision", "backend", "enhance", "dehaze", "illumination", "mode")


@click.command()
@click.argument("source", type=PATH, required=False)
@click.option(
    "--interface",
    "interfaces",
    type=click.Choice(INTERFACES),
    multiple=True,
    help="Feed the frames as these.",
)
@click.option(
    "--frame",
    "frames_wh",
    type=frame_size,
    multiple=True,
    metavar="WxH",
    help="Scale the frames to these.",
)
@click.option("--frames", type=click.IntRange(1, 10**6), default=200, help="The most per round.")
@click.option("--rounds", type=click.IntRange(1, 1000), default=3)
@click.option("--fps", type=click.FloatRange(0.1, 10_000), help="Pace the frames like a camera.")
@click.option(
    "--sweep", multiple=True, metavar="OPTION=A,B", help=f"Try each value of: {', '.join(_SWEPT)}."
)
@click.option(
    "--floor", is_flag=True, help="Also time decoding alone, and the detector's graph alone."
)
@click.option(
    "--peer",
    "peer_weights",
    multiple=True,
    metavar="FILE.pt|NAME.yaml",
    help="An Ultralytics model.",
)
@click.option(
    "--peer-python", default="python3", metavar="PYTHON", help="A Python that has Ultralytics."
)
@click.option(
    "--peer-format",
    "peer_formats",
    type=click.Choice(CPU_FORMATS + GPU_FORMATS),
    multiple=True,
    help="All by default.",
)
@click.option(
    "--accuracy", type=PATH, metavar="DATASET", help="Report AP50 on this beside each speed."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("--out", type=PATH, metavar="FILE.json", help="Also write the JSON here.")
@click.option("--html", type=PATH, metavar="FILE.html", help="Write a report with plots.")
@click.option("--baseline", type=PATH, metavar="FILE.json", help="Exit 1 if this run is worse.")
@click.option(
    "--tolerance", type=click.FloatRange(0, 1), default=0.15, help="How much worse may pass."
)
@pipeline_options()
def bench(**given: Any) -> None:
    """Measure speed, latency, start-up and memory; on rendered frames if there is no SOURCE."""
    source, out, html, baseline = (given[name] for name in ("source", "out", "html", "baseline"))
    inputs = [*(Files(source).files if source else []), *map(Path, given["peer_weights"])]
    guard = OutputGuard(inputs + ([baseline] if baseline else []))
    for flag, path in (("--out", out), ("--html", html)):
        if path:
            guard.claim(path, flag)
    if html:
        from hazehawk_bench.html_report import render
    earlier = read_report(baseline) if baseline else None

    report = _suite(given).run()
    report["command"] = shlex.join(["hazehawk", *sys.argv[1:]])
    text = json.dumps(report)
    if out:
        write_atomic(out, text.encode() + b"\n")
    if html:
        write_atomic(html, render(report).encode(errors="replace"))
    if given["as_json"]:
        click.echo(text)
    else:
        _print(report)
    worse = regressions(report, earlier, given["tolerance"]) if earlier else []
    for line in worse:
        log.error("Regression: %s", line)
    sys.exit(1 if worse else 0)


def _suite(given: dict[str, Any]) -> Suite:
    peers = None
    if given["peer_weights"]:
        if given["fps"]:
            raise InputError("peers run flat out; give --peer or --fps, not both")
        formats = given["peer_formats"] or CPU_FORMATS + (GPU_FORMATS if find_gpu() else ())
        peers = Peers(
            given["peer_python"], given["peer_weights"], formats, cache_folder() / "peers"
        )
    base = Options(**{name: given[name] for name in Options.__dataclass_fields__})
    return Suite(
        given["source"], _sweep(base, given["sweep"]), given["interfaces"] or [None],
        given["frames_wh"] or [None], given["frames"], given["rounds"], given["fps"], peers,
        given["floor"], given["accuracy"],
    )  # fmt: skip


def _sweep(base: Options, sweeps: tuple[str, ...]) -> list[Options]:
    axes: dict[str, list[Any]] = {}
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        if name not in _SWEPT or not values:
            raise InputError(
                f"--sweep takes OPTION=A,B with one of {', '.join(_SWEPT)}, not {sweep!r}"
            )
        axes[name] = [int(v) if name == "size" and v.isdecimal() else v for v in values.split(",")]
    return [
        replace(base, **dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]


def _print(report: dict[str, Any]) -> None:
    click.echo(
        f"{columns.hardware(report)}\n{', '.join(map(' '.join, report['versions'].items()))}"
    )
    for workload, rows in columns.by_workload(report).items():
        click.echo(f"\n{workload}")
        print_table(*columns.table(rows))
        for row in rows:
            if "stage_ms" in row:
                click.echo(f"{row['name']}, ms per frame: {columns.stages(row)}")
    click.echo(f"\n{report['method']}")
