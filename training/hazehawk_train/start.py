"""Setting a training run up: data, device, and the weights to start from."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from dataclasses import replace
from pathlib import Path

import torch

from hazehawk.errors import InputError, SetupError
from hazehawk.files import require_unused
from hazehawk_data.dataset import Dataset
from hazehawk_data.readers import open_dataset
from hazehawk_train.checkpoint import Checkpoint, load_checkpoint
from hazehawk_train.flight import DetectorConfig
from hazehawk_train.loop import STATE_FILE, Budget, Run, read_run, train
from hazehawk_train.models import preset
from hazehawk_train.stepper import Stepper

log = logging.getLogger("hazehawk.train")

DEFAULT_BUDGET = Budget(minutes=40)
SET_ASIDE = 0.05


def train_model(
    name: str,
    data: Path,
    out: Path,
    budget: Budget | None = None,
    *,
    resume: bool = False,
    init: str | None = None,
    device: str = "auto",
    seed: int = 0,
    rate: float | None = None,
    licence: str = "that of its training data",
) -> dict[str, float]:
    """Train preset `name` into the folder `out`. Resuming keeps the run's budget by default."""
    kind = preset(name)
    target = _device(device)
    dataset = open_dataset(data)
    names = [sample.name for sample in dataset.samples]
    digest = hashlib.sha256(repr((dataset.classes, names)).encode()).hexdigest()
    training, aside = dataset.split(SET_ASIDE)
    saved = None
    if resume and (out / STATE_FILE).exists():
        run, saved = read_run(out)
        if (run.model, run.data) != (name, digest):
            raise InputError(f"{out} holds a run of {run.model} on other data or of another model")
        run.budget = budget or run.budget
        start = load_checkpoint(str(out))
        start = replace(start, origin=start.origin.rpartition("; ")[0])
    else:
        if not resume:
            require_unused(out, "add --resume to go on with that run, or choose another --out")
        run = Run(name, digest, budget or DEFAULT_BUDGET, seed, rate)
        torch.manual_seed(seed)
        start = _first_weights(name, training, init, licence)
    out.mkdir(parents=True, exist_ok=True)
    log.info(
        "Training %s on %s from step %d: %d images, %d more set aside.",
        name, target, run.steps, len(training.samples), len(aside.samples),
    )  # fmt: skip
    torch.backends.cudnn.benchmark = True
    # A CUDA graph cannot be captured on the default stream.
    side_stream = torch.cuda.Stream() if target.type == "cuda" else None  # type: ignore[no-untyped-call]
    with torch.cuda.stream(side_stream) if side_stream else contextlib.nullcontext():
        task = kind.task(training, aside, target)
        stepper = Stepper(start.model, task, target)
        if saved:
            stepper.restore(saved)
        return train(start, task, stepper, run, out)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise SetupError("PyTorch sees no CUDA device; use --device cpu or install a CUDA build")
    return torch.device(name)


def _first_weights(name: str, training: Dataset, init: str | None, licence: str) -> Checkpoint:
    """Random weights, or those of `init` wherever they still mean the same."""
    kind = preset(name)
    parent = load_checkpoint(init) if init else None
    if parent and parent.name != name:
        raise InputError(f"{init} is a checkpoint of {parent.name}, not of {name}")
    config = inherited = parent.model.config if parent else kind.config
    if isinstance(config, DetectorConfig):
        config = replace(config, classes=training.classes)
    model = kind.network(config)
    origin = f"trained on {len(training.samples)} images"
    if parent:
        stale = ("calibration",) if config == inherited else ("calibration", "head.")
        weights = {k: v for k, v in parent.model.state_dict().items() if not k.startswith(stale)}
        model.load_state_dict(weights, strict=False)
        origin = f"{parent.origin}; then {origin}"
        if licence != parent.licence:
            licence = f"{parent.licence}, and {licence}"
    return Checkpoint(name, model, origin, licence)
