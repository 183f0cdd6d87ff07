"""The training loop, for every model: budget, schedule, saving and resuming."""

from __future__ import annotations

import json
import logging
import math
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from hazehawk.errors import HazehawkError, InputError
from hazehawk.files import write_atomic
from hazehawk.progress import progress_bar
from hazehawk.stopping import deferred_interrupt
from hazehawk_train.checkpoint import MODEL_FILE, Checkpoint, read_tensors, write_tensors
from hazehawk_train.curves import plot_curves
from hazehawk_train.stepper import Stepper
from hazehawk_train.task import DEFAULT_RECIPE, Task

log = logging.getLogger("hazehawk.train")

STATE_FILE = "state.safetensors"
_SAVE_EVERY_S = 20.0
_POINTS = 200  # on the curves
_SEEDS_PER_RANK = 1_000_000_007  # the CPU generator keeps only 32 bits of a seed


@dataclass(frozen=True, slots=True)
class Budget:
    minutes: float | None = None
    epochs: float | None = None


@dataclass(slots=True)
class Run:
    """How far a run has come. It is saved with the optimiser's state."""

    model: str
    data: str  # a digest of the training images' names and the classes
    budget: Budget
    seed: int
    rate: float | None = None  # the peak learning rate, if not the recipe's
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    recipe: str = DEFAULT_RECIPE

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Run:
        """The inverse of `asdict`."""
        return replace(cls(**fields), budget=Budget(**fields["budget"]))

    def done(self, samples_per_epoch: int) -> float:
        if self.budget.epochs:
            return self.samples / samples_per_epoch / self.budget.epochs
        assert self.budget.minutes
        return self.seconds / 60 / self.budget.minutes


def read_run(folder: Path) -> tuple[Run, dict[str, torch.Tensor]]:
    tensors, about = read_tensors(folder / STATE_FILE)
    if "run" not in about:
        raise InputError(f"{folder / STATE_FILE} is not a training run's state")
    return Run.of(about["run"]), tensors


def train(start: Checkpoint, task: Task, stepper: Stepper, run: Run, out: Path) -> dict[str, float]:
    """Spend the rest of the run's budget. Returns the task's figures for the finished model."""
    recipe, team = task.recipe, stepper.team
    peak = run.rate or recipe.rate * (team.size if recipe.rate_per_process else 1)

    def save() -> None:
        origin = f"{start.origin}; {run.samples} samples in {run.seconds / 60:.1f} minutes"
        replace(start, model=stepper.average, origin=origin).save(out / MODEL_FILE)
        write_tensors(out / STATE_FILE, stepper.state(), {"run": asdict(run)})

    torch.manual_seed(run.seed + run.steps + team.rank * _SEEDS_PER_RANK)
    saved_s = run.seconds
    clock = time.monotonic() - run.seconds
    window: list[torch.Tensor] = []
    stopped = 0.0
    with progress_bar(f"Training {run.model}", total=1) as bar, deferred_interrupt() as stop:
        while (done := run.done(recipe.samples_per_epoch)) < 1 and not stopped:
            if recipe.advance:
                recipe.advance(done)
            blend = max(10 / (run.steps + 10) / 2, recipe.blend) if run.steps else 1.0
            losses = stepper.step(peak * recipe.rate_share(done, run.samples), blend)
            window.append(torch.stack(list(losses.values())))
            run.steps += 1
            run.samples += recipe.batch * recipe.accumulate * team.size
            # With one clock and one signal, the members agree on every rate and on the last step.
            run.seconds, stopped = team.greatest(time.monotonic() - clock, stop.is_set())
            due = run.seconds - saved_s > _SAVE_EVERY_S or run.steps == 1
            # Reading the losses also keeps the host's clock from running ahead of the GPU.
            if due or len(window) >= 100 or done * _POINTS >= len(run.history):
                means = dict(zip(losses, torch.stack(window).mean(0).tolist(), strict=True))
                window.clear()
                if not math.isfinite(sum(means.values())):
                    raise HazehawkError(f"the loss at step {run.steps} is not finite: {means}")
                run.history.append({"samples": run.samples, **means})
                note = " ".join(f"{name} {value:.3f}" for name, value in means.items())
                bar.update(done, f"{note}, {run.samples / run.seconds:.0f} samples/s")
            if due:
                if team.leads:
                    save()
                saved_s = run.seconds
        if stopped:
            stop.set()
        if not team.leads:
            return {}
        figures = {} if stop.is_set() else task.finish(stepper.average)
        save()
        plot_curves(run.history, out / "curves.png")
        if stop.is_set():
            log.info("Saved at %.0f%%; add --resume to go on.", 100 * done)
    summary = {"samples": run.samples, "seconds": round(run.seconds, 1), "set_aside": figures}
    write_atomic(out / "summary.json", json.dumps(summary, indent=2).encode())
    return figures
