"""Ultralytics as a benchmark's subject, through its own `predict`.

This is a script for the peer's own Python environment. Ultralytics is AGPL: hazehawk never
imports it, installs it or copies from it.
"""

from __future__ import annotations

import itertools
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ultralytics

if TYPE_CHECKING:
    from hazehawk_bench import subject
else:
    import subject

_EXPORTS: dict[str, dict[str, Any]] = {
    "onnx": {"format": "onnx"},
    "openvino": {"format": "openvino"},
    "openvino-int8": {"format": "openvino", "quantize": 8},
}


def export(job: subject.Job) -> str:
    """The model in the job's format and shape, exported into the job's folder once."""
    folder = Path(job["folder"])
    done = folder / "exported.txt"
    if not done.exists():
        weights, local = job["weights"], folder / "model.pt"
        folder.mkdir(parents=True, exist_ok=True)
        if weights.endswith(".yaml"):  # an architecture alone, with as many classes as ours
            model = ultralytics.YOLO(weights)
            model.model = type(model.model)(weights, nc=job["classes"], verbose=False)
            model.save(local)
        else:
            shutil.copyfile(weights, local)
        path = str(local)
        if settings := _EXPORTS.get(job["format"]):
            if settings.get("quantize"):
                data = {
                    "train": job["calibration"],
                    "val": job["calibration"],
                    "nc": job["classes"],
                }
                (folder / "data.yaml").write_text(json.dumps(data))
                settings = settings | {"data": str(folder / "data.yaml")}
            path = str(ultralytics.YOLO(local).export(imgsz=job["shape_hw"], **settings))
        done.write_text(path)
    return done.read_text()


def open_runner(job: subject.Job) -> tuple[subject.Runner, dict[str, Any]]:
    model = ultralytics.YOLO(export(job), task="detect")
    on_gpu = job["format"] == "cuda-fp16"
    settings = {"imgsz": job["shape_hw"], "verbose": False, "max_det": job["max_det"]}
    settings |= {"device": 0, "quantize": 16} if on_gpu else {"device": "cpu"}
    stills = subject.arrays(job) if job["interface"] == "array" else []

    def run(limit: int, trace: bool) -> Iterator[subject.Timing]:
        if stills:
            results = (model.predict(image, **settings)[0] for image in itertools.cycle(stills))
        else:
            results = model.predict(job["source"], stream=True, **settings)
        start_s = time.perf_counter()
        for result in itertools.islice(results, limit):
            result.boxes.data.cpu()
            yield {"latency_ms": 1e3 * (time.perf_counter() - start_s)}
            start_s = time.perf_counter()
        results.close()

    return run, {"version": ultralytics.__version__}


def detect(job: subject.Job) -> None:
    """Write every image's boxes, far down the scores, for hazehawk to score."""
    model = ultralytics.YOLO(export(job), task="detect")
    settings = {
        "imgsz": job["shape_hw"],
        "conf": job["conf"],
        "max_det": job["max_det"],
        "verbose": False,
    }
    rows = [
        model.predict(path, **settings)[0].boxes.data.tolist()
        for path in Path(job["images"]).read_text().splitlines()
    ]
    Path(job["out"]).write_text(json.dumps({"names": list(model.names.values()), "boxes": rows}))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        {"export": export, "detect": detect}[sys.argv[2]](json.loads(sys.argv[1]))
    else:
        subject.serve(open_runner)
