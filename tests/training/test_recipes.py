"""Recipes, settings, mosaics, and training under `torchrun`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hazehawk import InputError, Picture
from hazehawk_data.dataset import IGNORED, Sample
from hazehawk_train import augment
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.gdeim.config import GdeimConfig
from hazehawk_train.loop import STATE_FILE, Budget, read_run
from hazehawk_train.models import PRESETS
from hazehawk_train.mosaic import Mixing, MosaicSampler
from hazehawk_train.settings import with_settings
from hazehawk_train.start import _first_weights, train_model
from hazehawk_train.stepper import Stepper
from hazehawk_train.task import Recipe
from support import refused

CPU = torch.device("cpu")


def test_settings_take_the_type_of_what_they_replace():
    settings = ["capr=off", "saf = False", "anchor-px=16", "points=4, 4,4", "light=1,0,on,0"]
    assert with_settings(GdeimConfig(), settings) == GdeimConfig(
        capr=False, saf=False, anchor_px=16, points=(4, 4, 4), light=(True, False, True, False)
    )


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("capr", "KEY=VALUE"),
        ("cpar=off", "the keys are capr"),
        ("classes=a", "the keys are"),
        ("relative=on", "the keys are"),
        ("capr=maybe", "on or off"),
        ("queries=-1", "whole number"),
        ("queries=0", "may be 0"),
        ("points=3,3", "3 values"),
        ("heads=7", "multiple of heads"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(setting, cause):
    with pytest.raises(InputError, match=cause):
        with_settings(GdeimConfig(), [setting])


def test_an_unknown_recipe_is_refused_before_the_data_is_read(tmp_path):
    words = ["--data", tmp_path / "absent", "--out", tmp_path / "run", "--recipe", "paper"]
    assert "it has quick" in refused("train", "flight", *words)


def test_a_run_keeps_its_settings_and_recipe_and_names_its_teacher(folder, tmp_path):
    train_model("gdeim-sf-n", folder, tmp_path, Budget(epochs=1), settings=["saf=off"], licence="X")
    for change in ({"settings": ["saf=on"]}, {"recipe": "paper"}):
        with pytest.raises(InputError, match="holds a run"):
            train_model("gdeim-sf-n", folder, tmp_path, resume=True, **change)
    train_model("gdeim-sf-n", folder, tmp_path, Budget(epochs=2), resume=True)
    trained = load_checkpoint(str(tmp_path))
    assert read_run(tmp_path)[0].steps == 2 and not trained.model.config.saf
    assert trained.origin.count("distilling from flight") == 1
    assert trained.licence == f"{load_checkpoint('flight').licence}, and X"


def test_other_classes_are_not_taught_by_flight(dataset):
    other = replace(dataset, classes=tuple("abcdefghij"))
    assert not PRESETS["gdeim-sf-n"].task(other, other, CPU).teacher
    assert not PRESETS["gdeim-sf-n"].task_for("untaught")(dataset, dataset, CPU).teacher


@pytest.mark.parametrize("classes", [("boat",), tuple("abcdefghij")])
def test_fine_tuning_on_other_classes_renews_only_what_names_a_class(dataset, tmp_path, classes):
    parent = _first_weights("gdeim-sf-n", dataset, None, "", [])
    for tensor in parent.model.state_dict().values():
        tensor.fill_(2)
    parent.save(tmp_path / "model.safetensors")
    child = _first_weights("gdeim-sf-n", replace(dataset, classes=classes), str(tmp_path), "", [])
    for key, tensor in child.model.state_dict().items():
        renewed = any(word in key for word in ("classify", "labels", "calibration"))
        assert bool((tensor == 2).all()) != renewed, key


def test_the_papers_recipe_takes_a_step_on_mosaics(dataset, monkeypatch):
    monkeypatch.setattr("hazehawk_train.gdeim.task._FRAME_PX", 128)
    preset = PRESETS["gdeim-sf-s"]
    task = preset.task_for("paper")(dataset, dataset, CPU)
    config = replace(PRESETS["gdeim-sf-n"].config, classes=dataset.classes, relative=False)
    stepper = Stepper(preset.network(replace(config, queries=30, denoising=10)), task, CPU)
    task.recipe.advance(0.2)
    losses = stepper.step(task.recipe.rate, 1)
    assert set(losses) == {"mal", "l1", "giou", "fgl", "ddf", "denoising"}
    assert all(loss.isfinite() for loss in losses.values())


def test_schedules():
    cosine = Recipe(1, 100, fall="cosine", warmup_epochs=3)
    shares = [cosine.rate_share(*at) for at in ((0.01, 150), (1 / 3, 5000), (1, 16000))]
    assert shares == pytest.approx([0.5, 0.75, 0.01])
    shares = [Recipe(1, 100).rate_share(done, 0) for done in (0.01, 0.3, 0.65)]
    assert shares == pytest.approx([0.5, 1, 0.5])


class Line:
    """A task whose batches are given."""

    def __init__(self, recipe, batches):
        self.recipe, self.draw = recipe, iter(batches).__next__

    def losses(self, model, batch):
        return {"error": (model(batch) - 1).square().mean()}


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
def test_accumulated_steps_equal_pytorchs_on_the_joined_batches(optimiser):
    torch.manual_seed(0)
    model, twin, batches = nn.Linear(16, 16), nn.Linear(16, 16), torch.randn(6, 4, 16)
    twin.load_state_dict(model.state_dict())
    recipe = Recipe(4, 1, decay=0.1, optimiser=optimiser, betas=(0.8, 0.9), clip=0.1, accumulate=2)
    stepper = Stepper(model, Line(recipe, batches), CPU)
    groups = [
        {"params": twin.weight, "weight_decay": 0.1},
        {"params": twin.bias, "weight_decay": 0},
    ]
    reference = (
        torch.optim.AdamW(groups, 0.05, (0.8, 0.9))
        if optimiser == "adamw"
        else torch.optim.SGD(groups, 0.05, 0.8, nesterov=True)
    )
    for batch in batches.view(3, 8, 16):
        reference.zero_grad()
        (loss := (twin(batch) - 1).square().mean()).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        reference.step()
        torch.testing.assert_close(stepper.step(0.05, 1)["error"], loss)
    torch.testing.assert_close(stepper.average.state_dict(), twin.state_dict())


def test_mosaics_and_mixup_multiply_the_objects_and_keep_boxes_on_them(monkeypatch):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[80:120, 120:180] = 255
    box = np.array([[120, 80, 180, 120]], np.float32)
    bank = Bank([Sample("a", Picture.from_array(pixels), box, np.array([0]))], 300, CPU)
    monkeypatch.setattr(augment, "recolour", lambda _, images: images)
    torch.manual_seed(0)

    def objects_per_image(mixing, done=0.1):
        sampler = MosaicSampler(bank, TorchDice(CPU), 16, 128, mixing)
        sampler.advance(done)
        crops = sampler()
        labelled = (crops.class_ids != IGNORED).nonzero().tolist()
        for image, row in labelled:
            x1, y1, x2, y2 = crops.boxes_xyxy[image, row].round().int().tolist()
            assert (crops.images[image, 0, y1:y2, x1:x2] > 0.44).float().mean() > 0.7
        return len(labelled) / 16

    assert objects_per_image(Mixing(mosaic=1, turn_deg=5)) > 2.5
    assert objects_per_image(Mixing(mosaic=0, mixup=1)) == 2
    assert objects_per_image(Mixing(mosaic=1, mixup=1, during=(0, 0.5)), done=0.6) == 1


def torchrun(*words, machines):
    """Two processes on loopback: under one `torchrun`, or one in each of two working folders."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={port}", f"--nnodes={len(machines)}"]
    launch += [f"--nproc-per-node={2 // len(machines)}"]
    return [
        subprocess.Popen(
            [*launch, f"--node-rank={rank}", *map(str, words)],
            cwd=home,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, home in enumerate(machines)
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
def test_two_machines_stay_in_step_stop_together_and_resume(folder, tmp_path):
    homes = [tmp_path / "leader", tmp_path / "follower"]
    for home in homes:
        home.mkdir()
    words = ["train", "flight-dehaze", "--data", folder, "--out", "run", "--device", "cpu"]
    spy = Path(__file__).with_name("watched_training.py")

    def finished(processes):
        try:
            errors = [process.communicate(timeout=300)[1] for process in processes]
        finally:
            for process in processes:
                process.terminate()
        first, second = (json.loads((home / "steps.json").read_text()) for home in homes)
        for ours, theirs in zip(first, second, strict=True):
            assert (ours["rate"], ours["weights"]) == (theirs["rate"], theirs["weights"])
            assert ours["batch"] != theirs["batch"]
        assert first[0]["weights"] != first[-1]["weights"]
        assert not (homes[1] / "run").exists() and "Training" not in errors[1]
        return errors[0], len(first)

    processes = torchrun(spy, *words, "--minutes", 5, machines=homes)
    while not (homes[0] / "run" / STATE_FILE).exists() and processes[0].poll() is None:
        time.sleep(0.1)
    time.sleep(1)
    processes[1].send_signal(signal.SIGTERM)  # only the follower is told to stop
    said, steps = finished(processes)
    stopped = read_run(homes[0] / "run")[0]
    assert "add --resume" in said and (stopped.steps, stopped.samples) == (steps, 2 * 96 * steps)

    minutes = (stopped.seconds + 1) / 60
    processes = torchrun(spy, *words, "--resume", "--minutes", minutes, machines=homes)
    said, _ = finished(processes)
    assert [process.returncode for process in processes] == [0, 0], said
    assert f"2 x cpu from step {steps}:" in said and read_run(homes[0] / "run")[0].steps > steps


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
def test_torchrun_trains_a_detector_in_two_processes(folder, tmp_path):
    words = ["-m", "hazehawk", "train", "gdeim-sf-n", "--data", folder, "--out", "run"]
    (process,) = torchrun(*words, "--device", "cpu", "--epochs", 4, machines=[tmp_path])
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and said.count("Wrote run/model.safetensors") == 1, said
    run = read_run(tmp_path / "run")[0]
    assert (run.steps, run.samples) == (2, 32)
    train_model("gdeim-sf-n", folder, tmp_path / "run", Budget(epochs=5), resume=True)  # alone
    assert read_run(tmp_path / "run")[0].samples == 40
