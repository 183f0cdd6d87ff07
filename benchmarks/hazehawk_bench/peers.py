"""Setting up Ultralytics peers, which run in a Python environment of their own."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hazehawk import Detections, InputError, SetupError
from hazehawk.plan import Plan
from hazehawk_bench.processes import Entrant
from hazehawk_bench.workloads import Workload, calibration_images
from hazehawk_data.dataset import Dataset
from hazehawk_data.evaluate import AP_CONF, in_classes
from hazehawk_data.labels import files_in
from hazehawk_data.scoring import score_detections

log = logging.getLogger("hazehawk")

CPU_FORMATS = ("pytorch", "onnx", "openvino", "openvino-int8")
GPU_FORMATS = ("cuda-fp16",)
_SCRIPT = str(Path(__file__).with_name("peer.py"))


@dataclass(frozen=True, slots=True)
class Peers:
    python: str
    weights: tuple[str, ...]  # .pt files, or .yaml architectures to time untrained
    formats: tuple[str, ...]
    cache: Path

    def __post_init__(self) -> None:
        for weights in self.weights:
            if not weights.endswith(".yaml") and not Path(weights).is_file():
                raise InputError(f"the peer {weights} is neither a file nor a .yaml architecture")

    def entrants(self, workload: Workload, plan: Plan) -> Iterator[Entrant]:
        """Each at the rectangular shape that suits the workload, exported before any timing."""
        width, height = plan.input_wh(plan.content_wh(workload.size_wh))
        for weights in self.weights:
            for form in self.formats:
                job = self._job(weights, form, (height, width), plan) | workload.job()
                name = f"{Path(weights).stem} {form}"
                log.info("Preparing the peer %s.", name)
                self._call(job, "export")
                about = {"role": "peer", "name": name, "size": plan.options.size}
                yield Entrant(about, [self.python, _SCRIPT], job, _environment(self.cache))

    def ap50(self, entrant: Entrant, dataset: Dataset) -> float | None:
        """None for an untrained peer."""
        if entrant.job["weights"].endswith(".yaml"):
            return None
        if not all(isinstance(sample.image, Path) for sample in dataset.samples):
            raise InputError("a peer cannot read shards; give --accuracy a dataset's folder")
        with tempfile.TemporaryDirectory() as scratch:
            images, out = Path(scratch, "images.txt"), Path(scratch, "boxes.json")
            images.write_text("\n".join(str(sample.image) for sample in dataset.samples))
            self._call(
                entrant.job | {"images": str(images), "out": str(out), "conf": AP_CONF}, "detect"
            )
            answer = json.loads(out.read_text())
        return ap50_on(dataset, detections_in(answer), entrant.job["max_det"])

    def _job(
        self, weights: str, form: str, shape_hw: tuple[int, int], plan: Plan
    ) -> dict[str, Any]:
        untrained = weights.endswith(".yaml")
        content = weights.encode() if untrained else Path(weights).read_bytes()
        digest = hashlib.sha256(content + f"{self.python} {shape_hw}".encode())
        calibration = calibration_images(self.cache) if "int8" in form else None
        for image in files_in(calibration, deep=True) if calibration else ():
            digest.update(image.read_bytes())
        return {
            "weights": weights if untrained else str(Path(weights).absolute()),
            "format": form,
            "shape_hw": shape_hw,
            "classes": len(plan.selection.classes),
            "max_det": plan.options.max_det,
            "folder": str(self.cache / f"{form}-{digest.hexdigest()[:12]}"),
            "calibration": str(calibration) if calibration else None,
        }

    def _call(self, job: dict[str, Any], action: str) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        command = [self.python, _SCRIPT, json.dumps(job), action]
        run_peer(command, self.cache, f"{job['format']} {action}")


def run_peer(command: Sequence[str], home: Path, task: str) -> None:
    """`command` starts with the peer's Python. Its library keeps its settings in `home`."""
    done = subprocess.run(command, env=_environment(home), capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"the peer's {task} failed in {command[0]}: {cause}")


def detections_in(answer: dict[str, Any]) -> list[Detections]:
    """From a peer's class names and, per image, its rows of corners, score and class."""
    tables = (np.array(rows, np.float32).reshape(-1, 6) for rows in answer["boxes"])
    names = tuple(answer["names"])
    return [Detections(t[:, :4], t[:, 4], t[:, 5].astype(np.intp), names) for t in tables]


def ap50_on(dataset: Dataset, found: Sequence[Detections], max_det: int) -> float | None:
    classes, pairs = dataset.classes, zip(found, dataset.samples, strict=True)
    outcomes = [in_classes(*pair, classes, classes) for pair in pairs]
    ap50: float | None = score_detections(outcomes, classes, 0.5, max_det)["ap50"]
    return ap50


def _environment(home: Path) -> dict[str, str]:
    quiet = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
    # OpenVINO's tools send no usage events from what says that it is CI.
    return os.environ | quiet | {"CI": "true", "YOLO_CONFIG_DIR": str(home)}
