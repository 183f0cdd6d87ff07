"""The `hazehawk` command, noting each training step in `steps.json`."""

import json
from pathlib import Path

from hazehawk.cli import main
from hazehawk_train.stepper import Stepper
from hazehawk_train.tone_task import ToneTask

steps, batches = [], []
draw, step = ToneTask.draw, Stepper.step


def watched_draw(task):
    batches.append(draw(task))
    return batches[-1]


def watched_step(stepper, rate, blend):
    losses = step(stepper, rate, blend)
    weights = sum(p.detach().double().abs().sum().item() for p in stepper.model.parameters())
    batch = batches.pop().tolist()
    if rate:  # restoring takes a step that changes nothing
        steps.append({"rate": rate, "weights": weights, "batch": batch})
        Path("steps.json").write_text(json.dumps(steps))
    return losses


if __name__ == "__main__":
    ToneTask.draw, Stepper.step = watched_draw, watched_step
    main()
