"""Imported detectors against their own libraries, on the same images.

python -m hazehawk_bench.imported yolo WEIGHTS.pt DATASET --peer-python PYTHON
python -m hazehawk_bench.imported detr IMAGES --peer-python PYTHON
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np

from hazehawk import Detections, Pipeline, SetupError
from hazehawk.commands import PATH
from hazehawk.files import write_atomic
from hazehawk.images import read_image
from hazehawk.progress import track
from hazehawk.sources import Files
from hazehawk_bench import machine
from hazehawk_bench.peers import ap50_on, detections_in, run_peer
from hazehawk_data.evaluate import AP_CONF
from hazehawk_data.readers import open_dataset
from hazehawk_export.importing.importer import import_onnx

F = TypeVar("F", bound=Callable[..., None])
_SCRIPT = Path(__file__).with_name("imported_peer.py")
_MAX_DET = 300  # Ultralytics' default
_SURE, _POSSIBLE = 0.5, 0.3  # what one side is sure of is looked for among the other's possibles
_AP50_LIMIT, _PIXEL_LIMIT = 0.3, 1.0


@click.group()
def main() -> None:
    """Each prints JSON, and exits 1 if the two libraries disagree."""


def _shared(command: F) -> F:
    python = click.option("--peer-python", required=True, help="A Python with the other library.")
    return python(click.option("--out", type=PATH, metavar="FILE.json")(command))


@main.command()
@click.argument("weights", type=PATH)
@click.argument("data", type=PATH)
@click.option("--calibrate", type=PATH, metavar="FOLDER", help="Also score INT8.")
@_shared
def yolo(
    weights: Path, data: Path, calibrate: Path | None, peer_python: str, out: Path | None
) -> None:
    """AP50 of Ultralytics' predict on WEIGHTS, and of its dynamic ONNX export in hazehawk."""
    dataset = open_dataset(data, evaluating=True)
    images = [Path(str(sample.image)) for sample in dataset.samples]
    job = {"library": "ultralytics", "model": str(weights.absolute()), "conf": AP_CONF}
    with tempfile.TemporaryDirectory() as scratch:
        theirs, version = _peer(peer_python, job | {"max_det": _MAX_DET}, images, Path(scratch))
        bundle = Path(scratch, "bundle")
        import_onnx(Path(scratch, "model.onnx"), bundle, calibrate)
        found = {"ultralytics": theirs}
        for precision in ("fp32", "int8") if calibrate else ("fp32",):
            found[precision] = _ours(
                bundle, images, precision=precision, conf=AP_CONF, max_det=_MAX_DET
            )
    ap50: dict[str, Any] = {name: ap50_on(dataset, each, _MAX_DET) for name, each in found.items()}
    report = {"model": weights.name, "data": "/".join(data.absolute().parts[-2:]), "peer": version}
    figures = {"ap50": ap50} | _gaps(found["fp32"], theirs)
    _finish(report | figures, abs(ap50["fp32"] - ap50["ultralytics"]) <= _AP50_LIMIT, out)


@main.command()
@click.argument("source", type=PATH)
@click.option("--model", default="facebook/detr-resnet-50", help="On the hub, or a folder.")
@click.option("--images", "count", type=click.IntRange(1), default=8, help="An even sample.")
@_shared
def detr(source: Path, model: str, count: int, peer_python: str, out: Path | None) -> None:
    """How far the boxes of transformers are from those of its dynamic ONNX export in hazehawk."""
    files = Files(source).files
    images = files[:: max(1, len(files) // count)][:count]
    job = {"library": "transformers", "model": model, "conf": _POSSIBLE}
    with tempfile.TemporaryDirectory() as scratch:
        theirs, version = _peer(peer_python, job, images, Path(scratch))
        import_onnx(Path(scratch, "model.onnx"), Path(scratch, "bundle"))
        gaps = _gaps(_ours(Path(scratch, "bundle"), images, conf=_POSSIBLE), theirs)
    report = {"model": model, "data": "/".join(source.absolute().parts[-3:]), "peer": version}
    _finish(report | gaps, gaps["boxes"] > 0 and gaps["max_px"] <= _PIXEL_LIMIT, out)


def _peer(
    python: str, job: dict[str, Any], images: Sequence[Path], folder: Path
) -> tuple[list[Detections], str]:
    """The other library's boxes and version. It leaves model.onnx in the folder."""
    job = job | {"images": [str(path.absolute()) for path in images]}
    (folder / "job.json").write_text(json.dumps(job))
    try:
        run_peer([python, str(_SCRIPT), str(folder)], folder, job["library"])
    except SetupError as error:
        raise click.ClickException(str(error)) from None
    answer = json.loads((folder / "answer.json").read_text())
    return detections_in(answer), answer["version"]


def _ours(bundle: Path, images: Sequence[Path], **options: Any) -> list[Detections]:
    with Pipeline(bundle, enhance="off", **{"precision": "fp32"} | options) as pipeline:
        pictures = map(read_image, images)
        return [r.detections for r in track(pipeline.stream(pictures), "Detecting", len(images))]


def _gaps(ours: Sequence[Detections], theirs: Sequence[Detections]) -> dict[str, Any]:
    """From each sure box of either side to the nearest like it on the other, by worst edge."""
    pixels, scores = [], []
    for one, other in (*zip(ours, theirs, strict=True), *zip(theirs, ours, strict=True)):
        sure = one[one.scores >= _SURE]
        for box, score, class_id in zip(sure.boxes_xyxy, sure.scores, sure.class_ids, strict=True):
            alike = other[other.class_ids == class_id]
            apart = np.abs(alike.boxes_xyxy - box).max(axis=1)
            pixels.append(float(apart.min(initial=1e4)))
            scores.append(float(abs(alike.scores[apart.argmin()] - score)) if len(alike) else 1.0)
    return {
        "images": len(ours),
        "boxes": sum(int((found.scores >= _SURE).sum()) for found in theirs),
        "median_px": round(float(np.median(pixels or [0])), 4),
        "max_px": round(max(pixels, default=0), 4),
        "max_score_gap": round(max(scores, default=0), 4),
    }


def _finish(report: dict[str, Any], agreed: bool, out: Path | None) -> None:
    text = json.dumps(report | {"agreed": bool(agreed)} | machine.describe())
    if out:
        write_atomic(out, text.encode() + b"\n")
    click.echo(text)
    raise SystemExit(not agreed)


if __name__ == "__main__":
    main()
