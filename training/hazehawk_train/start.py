"""Setting a training run up: data, device, and the weights to start from."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hazehawk.errors import InputError
from hazehawk.files import require_unused
from hazehawk_data.dataset import Dataset
from hazehawk_data.readers import open_dataset
from hazehawk_train.checkpoint import MODEL_FILE, Checkpoint, load_checkpoint
from hazehawk_train.loop import STATE_FILE, Budget, Run, read_run, train
from hazehawk_train.models import preset
from hazehawk_train.new_classes import inherit_head
from hazehawk_train.settings import restored, with_settings
from hazehawk_train.stepper import Stepper
from hazehawk_train.task import DEFAULT_RECIPE, Preset
from hazehawk_train.team import joined

log = logging.getLogger("hazehawk.train")

DEFAULT_BUDGET = Budget(minutes=40)
SET_ASIDE = 0.05
_FINE_TUNING_SHARE = 0.25  # of the rate from scratch, which would wipe out what `init` knows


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
    settings: Sequence[str] = (),
    recipe: str | None = None,
) -> dict[str, float]:
    """Train preset `name` into the folder `out`. Resuming keeps the run's budget by default."""
    kind = preset(name)
    # A slip shows before the data is read.
    with_settings(kind.config, settings)
    kind.task_for(recipe or DEFAULT_RECIPE)
    with joined(device) as team:
        dataset = open_dataset(data)
        names = [sample.name for sample in dataset.samples]
        digest = hashlib.sha256(repr((dataset.classes, names)).encode()).hexdigest()
        training, aside = dataset.split(SET_ASIDE)
        start: Checkpoint | None = None
        saved: dict[str, Tensor] = {}

        def open_run() -> list[dict[str, Any]]:
            nonlocal start, saved
            run = Run(name, digest, Budget(), seed, rate, recipe=recipe or DEFAULT_RECIPE)
            if resume and (out / STATE_FILE).exists():
                run, saved = read_run(out)
                start = _resumed(out, run, name, digest, recipe, settings)
                run.rate = rate or run.rate
            else:
                if not resume:
                    require_unused(
                        out, "add --resume to go on with that run, or choose another --out"
                    )
                elif (out / MODEL_FILE).exists():
                    raise InputError(
                        f"{out} holds a model but no {STATE_FILE} to resume from; give it to"
                        " --init, with another --out"
                    )
                torch.manual_seed(seed)
                start = _first_weights(name, training, init, licence, settings)
            out.mkdir(parents=True, exist_ok=True)
            config: Any = start.model.config
            return [asdict(run), asdict(config)]

        progress, config = team.ask_leader(open_run)
        run = Run.of(progress)
        if team.greatest(run.data != digest)[0]:
            raise InputError(f"{data} does not hold the same images on every machine")
        start = start or Checkpoint(name, kind.network(restored(kind.config, config)), "", "")
        log.info(
            "Training %s on %s from step %d: %d images, %d more set aside.",
            name, team.device if team.size == 1 else f"{team.size} x {team.device.type}",
            run.steps, len(training.samples), len(aside.samples),
        )  # fmt: skip
        torch.backends.cudnn.benchmark = True
        # A CUDA graph cannot be captured on the default stream.
        side_stream = torch.cuda.Stream() if team.device.type == "cuda" else None  # type: ignore[no-untyped-call]
        with torch.cuda.stream(side_stream) if side_stream else contextlib.nullcontext():
            task = kind.task_for(run.recipe)(training, aside, team.device)
            stepper = Stepper(start.model, task, team.device, team)
            if run.steps:
                stepper.restore(saved)
            else:
                epochs = task.recipe.epochs
                run.budget = Budget(epochs=epochs) if epochs else DEFAULT_BUDGET
                if init and run.recipe == DEFAULT_RECIPE:
                    run.rate = run.rate or _FINE_TUNING_SHARE * task.recipe.rate
                if task.recipe.teacher:
                    start = _taught(start, load_checkpoint(task.recipe.teacher))
            run.budget = budget or run.budget
            return train(start, task, stepper, run, out)


def _resumed(
    out: Path, run: Run, name: str, digest: str, recipe: str | None, settings: Sequence[str]
) -> Checkpoint:
    if (run.model, run.data) != (name, digest):
        raise InputError(f"{out} holds a run of {run.model} on other data or of another model")
    if recipe not in (None, run.recipe):
        raise InputError(f"{out} holds a run of the recipe {run.recipe}; leave --recipe out")
    start = load_checkpoint(str(out))
    if with_settings(start.model.config, settings) != start.model.config:
        raise InputError(f"{out} holds a run with other settings; leave --set out")
    return replace(start, origin=start.origin.rpartition("; ")[0])


def _first_weights(
    name: str, training: Dataset, init: str | None, licence: str, settings: Sequence[str]
) -> Checkpoint:
    """Random weights, or those of `init` wherever they still mean the same."""
    kind = preset(name)
    parent = load_checkpoint(init) if init else None
    if parent and parent.name != name:
        raise InputError(f"{init} is a checkpoint of {parent.name}, not of {name}")
    config = with_settings(parent.model.config if parent else kind.config, settings)
    if hasattr(config, "classes"):
        config = replace(config, classes=training.classes)
    try:
        model = kind.network(config)
    except (ValueError, RuntimeError, ZeroDivisionError, IndexError) as error:
        raise InputError(f"{name} cannot be built with {' '.join(settings)}: {error}") from None
    origin = f"trained on {len(training.samples)} images"
    if parent:
        model.load_state_dict(_inherited(kind, parent.model, model), strict=False)
        inherit_head(parent.model, model, training)
        origin = f"{parent.origin}; then {origin}"
        if licence != parent.licence:
            licence = f"{parent.licence}, and {licence}"
    return Checkpoint(name, model, origin, licence, training.is_greyscale())


def _taught(start: Checkpoint, teacher: Checkpoint) -> Checkpoint:
    known = teacher.licence in start.licence
    licence = start.licence if known else f"{teacher.licence}, and {start.licence}"
    return replace(start, origin=f"{start.origin}, distilling from {teacher.name}", licence=licence)


def _inherited(kind: Preset, parent: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """A tensor speaks of the classes if one more class would change its shape."""
    old: Any = parent.config
    new: Any = model.config
    peers = [model.state_dict()]
    if getattr(old, "classes", None) != getattr(new, "classes", None):
        peers.append(kind.network(replace(new, classes=(*new.classes, ""))).state_dict())
    return {
        key: tensor
        for key, tensor in parent.state_dict().items()
        if key != "calibration" and all(key in p and p[key].shape == tensor.shape for p in peers)
    }
