"""`make gpu-check`: prove the CUDA pipeline on this GPU, time it, and write the result.

It needs no network and no installation, only the packages that a GPU backend itself needs.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from hazehawk import Options, Picture, Pipeline, Result
from hazehawk.cascades import default_backend, open_gpu
from hazehawk.errors import HazehawkError
from hazehawk.files import write_atomic
from hazehawk.options import CPU_BACKENDS, TENSORRT_BACKENDS
from hazehawk.picture import Pixels
from hazehawk_bench import machine
from hazehawk_bench.gpu_timing import nv12, time_gpu
from hazehawk_data.degrade import degrade
from hazehawk_data.render import Flight
from hazehawk_engines.build import build_engines
from hazehawk_engines.verify import Verdict, reference_pictures

DISTINCT_FRAMES = 10_000
_SANITIZER_S = 180
_FRAMES_WH = ((1920, 1080),)
Outcome = dict[str, Any]


def parity(backend: str) -> Outcome:
    """Boxes and corrections against FP32 on the CPU, from BGR and from NV12."""
    verdict = Verdict()
    with (
        Pipeline(backend=backend, conf=0.3) as gpu,
        Pipeline(backend="onnxruntime", precision="fp32", conf=0.3) as cpu,
    ):
        verdict.pipeline = str(gpu)
        for picture in reference_pictures(_FRAMES_WH):
            for form in (picture, nv12(picture.bgr((1920, 1080)))):
                verdict.add(gpu.process(form), cpu.process(form))
    return {"passed": not verdict.faults, "summary": str(verdict), "faults": verdict.faults}


def no_mix_up(backend: str) -> Outcome:
    """Overlapped results must equal, bit for bit, those of the same frames run one at a time."""
    ground = degrade(Flight(2, (740, 460)).frame(0).read().bgr(), "haze")

    def windows() -> Iterator[Pixels]:
        for index in range(DISTINCT_FRAMES):
            top, left = divmod(index, 100)
            yield ground[top : top + 360, left : left + 640]

    with Pipeline(backend=backend, enhance="on") as pipeline:
        overlapped = [_digest(result) for result in pipeline.stream(windows())]
        alone = [_digest(pipeline.process(window)) for window in windows()]
    wrong = sum(a != b for a, b in zip(overlapped, alone, strict=True))
    distinct = len(set(alone))
    return {
        "passed": not wrong and distinct == DISTINCT_FRAMES,
        "distinct": distinct,
        "wrong": wrong,
    }


def gpu_frames(backend: str) -> Outcome:
    """Frames that PyTorch and CuPy are still writing, on streams of their own."""
    image = Flight(4).frame(0).read().bgr()
    same = {}
    with Pipeline(backend=backend) as pipeline:
        expected = _digest(pipeline.process(image))
        if (
            importlib.util.find_spec("torch")
            and importlib.import_module("torch").cuda.is_available()
        ):
            import torch

            with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
                source = torch.tensor(image).permute(2, 0, 1).contiguous().cuda()
                late = torch.zeros_like(source)
                torch.cuda._sleep(200_000_000)  # type: ignore[no-untyped-call]
                late.copy_(source)
                same["torch"] = (
                    _digest(pipeline.process(Picture.from_array(late.permute(1, 2, 0)))) == expected
                )
        if importlib.util.find_spec("cupy"):
            cupy = importlib.import_module("cupy")
            with cupy.cuda.Stream(non_blocking=True):
                same["cupy"] = _digest(pipeline.process(cupy.asarray(image))) == expected
    return {"passed": all(same.values()) if same else None, **same}


def sanitizer(backend: str) -> Outcome:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not program:
        return {"passed": None, "skipped": "compute-sanitizer is not installed"}
    tools = ("memcheck", "racecheck")
    command = ["--error-exitcode", "1", sys.executable, "-m", "hazehawk_bench.sanitize"]
    runs = [
        subprocess.Popen(
            [program, "--tool", tool, *command, tool],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for tool in tools
    ]
    outcome: Outcome = {"passed": True}
    deadline_s = time.monotonic() + _SANITIZER_S
    for tool, run in zip(tools, runs, strict=True):
        try:
            log = run.communicate(timeout=max(1, deadline_s - time.monotonic()))[0].strip()
            outcome[tool] = log[:1500] if run.returncode else log.splitlines()[-1]
        except subprocess.TimeoutExpired:
            run.terminate()
            outcome[tool] = f"did not finish in {_SANITIZER_S} s"
        outcome["passed"] &= run.returncode == 0
    return outcome


def _digest(result: Result) -> bytes:
    found, tone = result.detections, result.correction.tone
    parts = found.boxes_xyxy, found.scores, found.class_ids, tone.gain, tone.offset
    return hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in parts)).digest()


@click.command()
@click.option(
    "--out", type=click.Path(path_type=Path), default="benchmarks/results", help="A folder."
)
@click.option("--backend", default="auto")
def main(out: Path, backend: str) -> None:
    try:
        gpu = open_gpu()
        backend = default_backend() if backend == "auto" else backend
        if backend in CPU_BACKENDS:
            raise HazehawkError("no library here can use the GPU; run hazehawk doctor")
        if backend in TENSORRT_BACKENDS:
            build_engines(Options(precision="fp16"), "this", _FRAMES_WH)
    except HazehawkError as error:
        raise click.ClickException(str(error)) from None
    checks: dict[str, Callable[[str], Outcome]] = {
        "parity": parity, "timing": time_gpu, "no_mix_up": no_mix_up,
        "gpu_frames": gpu_frames, "sanitizer": sanitizer,
    }  # fmt: skip
    report: dict[str, Any] = machine.describe() | {"command": "make gpu-check", "backend": backend}
    for name, check in checks.items():
        start_s = time.monotonic()
        try:
            report[name] = check(backend)
        except Exception as error:  # the other checks still have something to say
            traceback.print_exc()
            report[name] = {"passed": False, "error": repr(error)}
        click.echo(f"{name} ({time.monotonic() - start_s:.0f} s): {json.dumps(report[name])}")
        path = out / f"gpu-check-{machine.slug(gpu.name)}-{backend}.json"
        write_atomic(path, json.dumps(report, indent=1).encode() + b"\n")
    click.echo(f"Wrote {path}")
    sys.exit(any(report[name].get("passed") is False for name in checks))


if __name__ == "__main__":
    main()
