"""Built engines: plain `.plan` files, each with a `.json` that says what it is for."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from hazehawk.bundle import ENHANCERS, Contract, Precision, Stage
from hazehawk.errors import SetupError
from hazehawk.files import write_atomic
from hazehawk.options import Options
from hazehawk.picture import Size

VERSION = 1


@dataclass(frozen=True, slots=True)
class Platform:
    """What an engine is tied to."""

    library: str
    library_version: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.library} {self.library_version} on {self.gpu}"


@dataclass(frozen=True, slots=True)
class Engine:
    stage: str
    precision: str
    input_wh: Size
    graph_sha256: str  # of the stage's FP32 graph in its bundle
    platform: Platform
    compiled_sha256: str  # of the graph that was compiled: it changes with calibration too
    plan_sha256: str = ""
    verified: bool = False

    @property
    def name(self) -> str:
        key = hashlib.sha256(f"{self.graph_sha256} {self.platform}".encode()).hexdigest()[:12]
        return f"{self.stage}-{self.precision}-{self.input_wh[0]}x{self.input_wh[1]}-{key}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hazehawk")


class EngineStore:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(
            folder or os.environ.get("HAZEHAWK_ENGINES") or cache_folder() / "engines"
        )

    def all(self) -> list[Engine]:
        sides = (plan.with_suffix(".json") for plan in sorted(self.folder.glob("[!.]*.plan")))
        return [engine for side in sides if (engine := _read_side(side))]

    def find(
        self, stage: Stage, precision: Precision, here: Platform, size: int, remedy: str
    ) -> list[Engine]:
        """The stage's engines that run here, or an error that says how near the others come."""
        engines = [
            engine
            for engine in self.all()
            if (engine.stage, engine.precision) == (stage.name, precision)
            and (stage.name in ENHANCERS or _is_for_size(engine.input_wh, stage.contract, size))
        ]
        sha256 = stage.graphs["fp32"].sha256
        current = [engine for engine in engines if engine.graph_sha256 == sha256]
        if usable := [engine for engine in current if engine.platform == here]:
            return usable
        if current:
            cause = f"{current[0].name}.plan was built with {current[0].platform}; this is {here}"
        elif engines:
            built_from = engines[0].graph_sha256
            cause = f"{engines[0].name}.plan is of graph {built_from[:12]}; this is {sha256[:12]}"
        else:
            cause = f"{self.folder} has no {precision} {stage.name} engine for size {size}"
        raise SetupError(f"{cause}. Run: {remedy}")

    def read(self, engine: Engine, remedy: str) -> bytes:
        path = self.folder / f"{engine.name}.plan"
        plan = path.read_bytes()
        if hashlib.sha256(plan).hexdigest() != engine.plan_sha256:
            raise SetupError(f"{path} fails its checksum. Run: {remedy}")
        return plan

    def write(self, engine: Engine, plan: bytes) -> None:
        side = (
            {"version": VERSION}
            | asdict(engine)
            | {"plan_sha256": hashlib.sha256(plan).hexdigest()}
        )
        write_atomic(self.folder / f"{engine.name}.plan", plan)
        write_atomic(self.folder / f"{engine.name}.json", json.dumps(side, indent=1).encode())


def build_command(options: Options, precision: Precision) -> str:
    words = ["hazehawk", "build", options.model, "--precision", precision, "--size", options.size]
    for flag, value in (
        ("--dehaze", options.dehaze),
        ("--illumination", options.illumination),
        ("--out", options.engines),
    ):
        words += [flag, value] if value else []
    return shlex.join(map(str, words))


def _is_for_size(input_wh: Size, contract: Contract, size: int) -> bool:
    native = contract.native_wh
    if contract.fixed:
        return True
    sides = [n + -n % contract.stride for n in (size, *(native or ()))]
    if contract.resize == "unpadded" and native and size == native[0]:  # either limit may bind
        return max(input_wh) >= sides[0] - 1 or min(input_wh) == sides[2]
    return max(input_wh) == sides[0]


def _read_side(path: Path) -> Engine | None:
    """None for what this release cannot read: an engine can always be built again."""
    try:
        side = json.loads(path.read_bytes())
        if side.pop("version") != VERSION:
            return None
        return Engine(
            **side | {"input_wh": tuple(side["input_wh"]), "platform": Platform(**side["platform"])}
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
