"""Bundles: a folder of ONNX graphs and the manifest that says how to run them."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from hazehawk.errors import InputError
from hazehawk.files import atomic, require_unused
from hazehawk.options import SIZE_RANGE
from hazehawk.tone import PANELS_WH, THUMBNAIL_WH

VERSION = 1
SHIPPED = Path(__file__).parent / "bundles"

StageName = Literal["dehaze", "illumination", "detect"]
Precision = Literal["fp32", "fp16", "int8"]
ENHANCERS: tuple[StageName, ...] = ("dehaze", "illumination")
STAGES: tuple[StageName, ...] = (*ENHANCERS, "detect")

SPARSE = "-sparse"  # a CPU graph that skips the boxes whose scores do not pass
NEVER_PADDED = ("stretch", "unpadded")
RESIZES = ("letterbox", "centred", *NEVER_PADDED)
FILTERS = ("area", "linear", "antialiased", "torchvision")
_IMAGE_DECODERS = {"image": ("tiles", 8), "diffusion": ("stretch", 32)}
_CHECKPOINTS_ONLY = ("gdeim-sf-n", "yolo-gml-n")
PAPER_DETECTORS = (*_CHECKPOINTS_ONLY, "gdeim-sf-s", "yolo-gml-s")
_UNTRAINED = (*PAPER_DETECTORS[2:], "cidnet-full")


@dataclass(frozen=True, slots=True)
class Contract:
    """What a stage's graph takes and gives. docs/formats.md defines each field."""

    kind: str
    resize: str
    normalisation: str
    stride: int
    decoder: str
    # The rest are for `boxes` and `image` stages, and are stored only where they differ from these.
    nms_iou: float | None = None  # None: the best scores, with no suppression
    best_class: bool = False  # a row may give only its best class
    filter: str = "area"
    native_wh: tuple[int, int] | None = None  # the input that the model was made for
    fixed: bool = False  # and the only one that its graph takes
    guided: bool = False  # an `image` stage that starts from `flight`'s correction


def boxes_contract(stride: int, nms_iou: float | None, **rest: Any) -> Contract:
    """For a detector that outputs boxes and logits, as `hazehawk.boxes` describes."""
    return replace(GRID, stride=stride, decoder="boxes", nms_iou=nms_iou, **rest)


def image_contract(decoder: str, native_wh: tuple[int, int], *, guided: bool) -> Contract:
    """For an enhancer that outputs an image, as `hazehawk.restoring.stages` describes."""
    resize, stride = _IMAGE_DECODERS[decoder]
    how: dict[str, Any] = {"native_wh": native_wh, "fixed": True, "guided": guided}
    return Contract("image", resize, "nhwc-bgr-0-1", stride, decoder, **how)


MAPS = Contract("maps", "thumbnail", "nhwc-bgr-0-255", 8, "tone")
PANEL_MAPS = replace(MAPS, resize="panels")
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
    graphs: Mapping[str, Graph] = field(default_factory=dict)  # by precision, perhaps + SPARSE

    @property
    def is_image(self) -> bool:
        return self.contract.kind == "image"

    @property
    def enhancer_wh(self) -> tuple[int, int]:
        """The one input of an enhancer's graph. A denoiser's is three images and a row."""
        own = PANELS_WH if self.contract == PANEL_MAPS else THUMBNAIL_WH
        width, height = self.contract.native_wh or own
        return width, 3 * height + 1 if self.contract.decoder == "diffusion" else height

    @property
    def quantises(self) -> bool:
        """INT8 would put steps into an image, and blur the levels that extremes are read from."""
        return not (self.is_image or self.contract == PANEL_MAPS)

    def engine_precision(self, asked: Precision) -> Precision:
        return asked if self.quantises else "fp16"

    def graph(self, precision: Precision) -> Graph:
        if precision not in self.graphs:
            calibrate = "run hazehawk export with --calibrate FOLDER, or " * (precision == "int8")
            raise InputError(
                f"{self.graphs['fp32'].path.parent} has no {precision} {self.name} graph;"
                f" {calibrate}choose another --precision"
            )
        return self.graphs[precision]


def load_bundle(name_or_path: str | os.PathLike[str]) -> dict[StageName, Stage]:
    """The stages of a shipped bundle, by name, or of a bundle's folder."""
    folder = _folder(name_or_path)
    path = folder / "manifest.json"
    if not path.is_file():
        raise InputError(_not_a_bundle(os.fspath(name_or_path)))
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


def write_bundle(folder: Path, stages: Sequence[tuple[Stage, Mapping[Any, bytes]]]) -> None:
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
                _stored(stage.contract) | about | {"ranges": stage.ranges}
            )
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def _folder(name_or_path: str | os.PathLike[str]) -> Path:
    return SHIPPED / name_or_path if name_or_path in os.listdir(SHIPPED) else Path(name_or_path)


def _not_a_bundle(name: str) -> str:
    if name in _CHECKPOINTS_ONLY:
        return (
            f"{name} ships as a checkpoint. Make its bundle, which needs hazehawk[train], with:"
            f" hazehawk export {name} --out {name}"
        )
    if name in _UNTRAINED:
        return (
            f"{name} has no weights. Train it with: hazehawk train {name} --data DATASET"
            f" --out runs/{name}, then: hazehawk export runs/{name} --out {name}"
        )
    if name.lower().endswith((".onnx", ".safetensors")) and os.path.isfile(name):
        return f"{name} is not a bundle. Run: hazehawk export {shlex.quote(name)} --out BUNDLE"
    return (
        f"{name} is neither a bundle's folder nor one of: {', '.join(sorted(os.listdir(SHIPPED)))}."
        " hazehawk export makes a bundle from a checkpoint or an ONNX detector"
    )


def _stored(contract: Contract) -> dict[str, Any]:
    values = asdict(contract)
    return {f.name: values[f.name] for f in fields(Contract) if values[f.name] != f.default}


def _contract(name: StageName, entry: dict[str, Any]) -> Contract:
    given = {
        f.name: entry[f.name] for f in fields(Contract) if f.default is MISSING or f.name in entry
    }
    if given.get("native_wh") is not None:
        given["native_wh"] = tuple(given["native_wh"])
    contract = Contract(**given)
    plain, is_other = ([GRID], _is_boxes) if name == "detect" else ([MAPS, PANEL_MAPS], _is_image)
    if not (contract in plain or is_other(contract)):
        raise ValueError(f"this release cannot run a {name} stage with {given}")
    return contract


def _is_image(c: Contract) -> bool:
    return (
        c.decoder in _IMAGE_DECODERS
        and c.native_wh is not None
        and c == image_contract(c.decoder, c.native_wh, guided=c.guided is True)
        and [isinstance(n, int) and 64 <= n <= SIZE_RANGE[1] for n in c.native_wh] == [True, True]
        and not any(n % c.stride for n in c.native_wh)
    )


def _is_boxes(c: Contract) -> bool:
    sides = c.native_wh or ()
    return (
        (c.kind, c.normalisation, c.decoder) == (GRID.kind, GRID.normalisation, "boxes")
        and c.resize in RESIZES
        and c.filter in FILTERS
        and (c.nms_iou is None or 0 <= c.nms_iou <= 1)
        and all(isinstance(n, int) and 1 <= n <= SIZE_RANGE[1] for n in (c.stride, *sides))
        and all(isinstance(flag, bool) for flag in (c.best_class, c.fixed))
        and len(sides) in ((2,) if c.fixed else (0, 2))
    )


def _stage(name: StageName, entry: dict[str, Any], classes: tuple[str, ...], folder: Path) -> Stage:
    contract = _contract(name, entry)
    graphs = {}
    for precision in dict.fromkeys(["fp32", *entry["graphs"]]):
        graph = entry["graphs"][precision]
        if Path(graph["file"]).name != graph["file"]:
            raise ValueError(f"the graph {graph['file']!r} lies outside the bundle")
        graphs[precision] = Graph(folder / graph["file"], graph["sha256"])
    ranges = {key: (float(low), float(high)) for key, (low, high) in entry["ranges"].items()}
    classes = classes if name == "detect" else ()
    return Stage(name, contract, entry["origin"], entry["licence"], classes, ranges, graphs)
