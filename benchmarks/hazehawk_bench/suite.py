"""One benchmark run: every set-up on every workload, with the peers and the floors."""

from __future__ import annotations

import itertools
import logging
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hazehawk import Options
from hazehawk.bundle import PAPER_DETECTORS
from hazehawk.picture import Size
from hazehawk.plan import Plan
from hazehawk_bench import machine
from hazehawk_bench.peers import Peers
from hazehawk_bench.processes import WARM_UP_FRAMES, Entrant, race
from hazehawk_bench.workloads import Workload, make_workload
from hazehawk_data.evaluate import evaluate_detection
from hazehawk_data.readers import open_dataset

log = logging.getLogger("hazehawk")

VERSION = 1
METHOD = (
    "FPS is the median of interleaved rounds, each set-up in its own process, after"
    f" {WARM_UP_FRAMES} warm-up frames. It includes opening and decoding the source, enhancement,"
    " detection of every frame and making its record. Latency runs from a decoded frame, or its"
    " capture when paced, to its result, queueing included; a peer's is the time between its"
    " results. Start-up runs from launching the process to its first result. Stage times come"
    " from a separate round: wall time on a CPU, CUDA events on a GPU."
)
_OURS = [sys.executable, "-m", "hazehawk_bench.ours"]
_Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Suite:
    source: Path | None
    setups: Sequence[Options]
    interfaces: Sequence[str | None]
    frames_wh: Sequence[Size | None]
    frames: int
    rounds: int
    fps: float | None = None
    peers: Peers | None = None
    floor: bool = False
    accuracy: Path | None = None
    untrained: frozenset[str] = frozenset()  # the bundles that hold random weights

    def run(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            return self._exported(Path(scratch))._run()

    def _exported(self, scratch: Path) -> Suite:
        """With a bundle for each of the papers' models that is asked for by name."""
        bundles, untrained = {}, set()
        for name in PAPER_DETECTORS:
            precisions = {options.precision for options in self.setups if options.model == name}
            if precisions and not (Path(name) / "manifest.json").is_file():
                from hazehawk_bench.papers import export_for_timing

                bundles[name] = str(scratch / name)
                if not export_for_timing(name, scratch / name, int8="int8" in precisions):
                    untrained.add(bundles[name])
        setups = [replace(o, model=bundles.get(str(o.model), o.model)) for o in self.setups]
        return replace(self, setups=setups, untrained=frozenset(untrained))

    def _run(self) -> dict[str, Any]:
        plans = [Plan.of(options) for options in self.setups]
        dataset = open_dataset(self.accuracy, evaluating=True) if self.accuracy else None
        results: list[_Row] = []
        scores: dict[tuple[str, int], float | None] = {}
        for interface, size_wh in itertools.product(self.interfaces, self.frames_wh):
            with tempfile.TemporaryDirectory() as scratch:
                workload = make_workload(
                    self.source, interface, size_wh, self.frames, Path(scratch)
                )
                entrants = list(self._entrants(workload, plans))
                rows = race(entrants, self.frames, self.rounds, workload.name)
            for entrant, row in zip(entrants, rows, strict=True):
                key = row["name"], row["size"]
                scored = row["role"] != "floor" and not row.get("untrained")
                if dataset and scored and key not in scores:
                    log.info("Scoring %s.", row["name"])
                    if self.peers and row["role"] == "peer":
                        scores[key] = self.peers.ap50(entrant, dataset)
                    else:
                        scores[key] = evaluate_detection(dataset, **entrant.job["options"])["ap50"]
                row["ap50"] = scores.get(key)
            name = workload.name + (f" at {self.fps:g} fps" if self.fps else "")
            results += [{"workload": name} | row | _ratios(row, rows) for row in rows]
        about = {
            "method": METHOD,
            "accuracy_on": "/".join(self.accuracy.absolute().parts[-2:]) if self.accuracy else None,
        }
        return {"version": VERSION} | machine.describe() | about | {"results": results}

    def _entrants(self, workload: Workload, plans: list[Plan]) -> Iterator[Entrant]:
        def ours(role: str, name: str, subject: str, options: Options) -> Entrant:
            job = workload.job() | {"subject": subject, "options": asdict(options)}
            job["fps"] = self.fps if role == "hazehawk" else None
            about: _Row = {"role": role, "name": name, "size": options.size}
            if options.model in self.untrained and subject != "decode":
                about |= {"name": f"{name}, untrained", "untrained": True}
            return Entrant(about, _OURS, job)

        for plan in plans:
            yield ours("hazehawk", _name(plan.options), "pipeline", plan.options)
        if self.floor:
            yield ours("floor", "decoding alone", "decode", plans[0].options)
            yield ours("floor", "detector's graph alone, one thread", "graph", plans[0].options)
        if self.peers:
            for plan in {plan.options.size: plan for plan in plans}.values():
                yield from self.peers.entrants(workload, plan)


def _name(options: Options) -> str:
    """The model and whatever differs from the defaults."""
    defaults = asdict(Options())
    changed = [f"{k}={v}" for k, v in asdict(options).items() if v != defaults[k] and k != "model"]
    return " ".join([Path(options.model).name, *changed])


def _ratios(row: _Row, rows: list[_Row]) -> _Row:
    """Against the fastest peer of the same size and, for the first set-up, the floors."""
    ratios: _Row = {}
    peers = [other for other in rows if other["role"] == "peer" and other["size"] == row["size"]]
    if row["role"] == "hazehawk" and peers:
        best = max(peers, key=lambda other: other["fps"])
        ratios = {"best_peer": best["name"], "fps_over_peer": round(row["fps"] / best["fps"], 2)}
    floor_ms = sum(other["cpu_ms_per_frame"] for other in rows if other["role"] == "floor")
    if row is rows[0] and floor_ms:
        ratios["cpu_over_floor"] = round(row["cpu_ms_per_frame"] / floor_ms, 2)
    return ratios
