"""Bundles: a folder of ONNX graphs and the manifest that says how to run them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from hazehawk.errors import InputError
from hazehawk.files import atomic, require_unused

VERSION = 1
SHIPPED = Path(__file__).parent / "bundles"

StageName = Literal["dehaze", "illumination", "detect"]
Precision = Literal["fp32", "fp16", "int8"]
ENHANCERS: tuple[StageName, ...] = ("dehaze", "illumination")
STAGES: tuple[StageName, ...] = (*ENHANCERS, "detect")


@dataclass(frozen=True, slots=True)
class Contract:
    """What a stage's graph takes and gives."""

    kind: str
    resize: str
    normalisation: str
    stride: int
    decoder: str


MAPS = Contract("maps", "thumbnail", "nhwc-bgr-0-255", 8, "tone")
GRID = Contract("detector", "letterbox", "nhwc-bgr-0-255", 32, "grid")


@dataclass(frozen=True, slots=True)
class Graph:
    path: Path
    sha256: str

    def read(self) -> bytes:
        if not self.path.is_file():
            raise InputError(f"{self.path} is missing; export or copy the bundle again")
        content = self.path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise InputError(f"{self.path} fails its checksum; export or copy the bundle again")
        return content


@dataclass(frozen=True, slots=True)
class Stage:
    name: StageName
    contract: Contract
    origin: str
    licence: str
    classes: tuple[str, ...] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # calibrated, by tensor
    graphs: Mapping[Precision, Graph] = field(default_factory=dict)

    def graph(self, precision: Precision) -> Graph:
        if precision not in self.graphs:
            raise InputError(
                f"{self.graphs['fp32'].path.parent} has no {precision} {self.name} graph;"
                " run hazehawk export with --calibrate FOLDER, or choose another --precision"
            )
        return self.graphs[precision]


def load_bundle(name_or_path: str | os.PathLike[str]) -> dict[StageName, Stage]:
    """The stages of a shipped bundle, by name, or of a bundle's folder."""
    folder = _folder(name_or_path)
    path = folder / "manifest.json"
    if not path.is_file():
        raise InputError(
            f"{name_or_path} is neither a bundle's folder nor one of:"
            f" {', '.join(os.listdir(SHIPPED))}. hazehawk export makes a bundle from a checkpoint"
        )
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["version"] != VERSION:
            raise ValueError(f"its format version is {manifest['version']!r}; upgrade hazehawk")
        classes = manifest["classes"]
        if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
            raise ValueError("classes must be a list of names")
        return {
            name: _stage(name, manifest["stages"][name], tuple(classes), folder)
            for name in STAGES
            if name in manifest["stages"]
        }
    except KeyError as error:
        raise InputError(f"{path} is not a usable manifest: {error} is missing") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a usable manifest: {error}") from None


def bundle_files(name_or_path: str | None) -> list[Path]:
    """The files that a bundle option names, if it names any."""
    folder = _folder(name_or_path or "")
    return list(folder.iterdir()) if name_or_path and (folder / "manifest.json").is_file() else []


def write_bundle(folder: Path, stages: list[tuple[Stage, dict[Precision, bytes]]]) -> None:
    """Write each stage with its serialised graphs into a new folder."""
    require_unused(folder)
    manifest: dict[str, Any] = {"version": VERSION, "classes": [], "stages": {}}
    with atomic(folder) as draft:
        draft.mkdir()
        for stage, graphs in stages:
            manifest["classes"] += stage.classes
            files = {}
            for precision, content in graphs.items():
                file = f"{stage.name}.{precision}.onnx"
                (draft / file).write_bytes(content)
                files[precision] = {"file": file, "sha256": hashlib.sha256(content).hexdigest()}
            about = {"origin": stage.origin, "licence": stage.licence, "graphs": files}
            manifest["stages"][stage.name] = (
                asdict(stage.contract) | about | {"ranges": stage.ranges}
            )
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def _folder(name_or_path: str | os.PathLike[str]) -> Path:
    return SHIPPED / name_or_path if name_or_path in os.listdir(SHIPPED) else Path(name_or_path)


def _stage(name: StageName, entry: dict[str, Any], classes: tuple[str, ...], folder: Path) -> Stage:
    contract = Contract(**{key: entry[key] for key in Contract.__dataclass_fields__})
    if contract != (GRID if name == "detect" else MAPS):
        raise ValueError(f"this release cannot run a {name} stage with {asdict(contract)}")
    graphs: dict[Any, Graph] = {}
    for precision in dict.fromkeys(["fp32", *entry["graphs"]]):
        graph = entry["graphs"][precision]
        if Path(graph["file"]).name != graph["file"]:
            raise ValueError(f"the graph {graph['file']!r} lies outside the bundle")
        graphs[precision] = Graph(folder / graph["file"], graph["sha256"])
    ranges = {key: (float(low), float(high)) for key, (low, high) in entry["ranges"].items()}
    classes = classes if name == "detect" else ()
    return Stage(name, contract, entry["origin"], entry["licence"], classes, ranges, graphs)
