import subprocess
import time

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hazehawk import InputError, Picture
from hazehawk.boxes import Selection, decode_grid
from hazehawk_data.dataset import IGNORED, Sample
from hazehawk_train import augment
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.crops import Crops, CropSampler
from hazehawk_train.grid_loss import grid_loss
from hazehawk_train.loop import STATE_FILE, Budget, read_run
from hazehawk_train.models import PRESETS
from hazehawk_train.start import train_model
from hazehawk_train.stepper import Stepper
from support import COMMAND, cli, iou, refused

CPU = torch.device("cpu")


def test_boxes_stay_on_their_objects_through_cropping(monkeypatch):
    pixels = np.full((400, 700, 3), 70, np.uint8)
    pixels[150:170, 300:330] = 255
    sample = Sample(
        "a", Picture.from_array(pixels), np.array([[300, 150, 330, 170]], np.float32), np.array([0])
    )
    monkeypatch.setattr(augment, "recolour", lambda _, images: images)
    monkeypatch.setattr(CropSampler, "_weather", lambda _, images, night: images)
    torch.manual_seed(0)
    crops = CropSampler(Bank([sample], 700, CPU), TorchDice(CPU), 32, 192)()
    labelled = (crops.class_ids != IGNORED).nonzero().tolist()
    assert len(labelled) > 10
    filled = []
    for image, row in labelled:
        x1, y1, x2, y2 = crops.boxes_xyxy[image, row].round().int().tolist()
        filled.append(float((crops.images[image, 0, y1:y2, x1:x2] > 0.5).float().mean()))
    assert np.median(filled) > 0.9


def test_minimising_the_loss_gives_a_grid_that_the_runtime_decodes_to_the_truth():
    boxes = torch.tensor([[[5.0, 9, 10, 20], [30, 12, 60, 30], [11, 9, 16, 20]]])
    crops = Crops(None, boxes, torch.tensor([[0, 1, 0]]), torch.zeros(1, 1, 4))
    grid = torch.zeros(1, 4, 8, 24, requires_grad=True)
    optimiser = torch.optim.Adam([grid], 0.05)
    for _ in range(250):
        optimiser.zero_grad()
        sum(grid_loss(grid, crops).values()).backward()
        optimiser.step()
    found = decode_grid(
        grid[0].detach().numpy(), Selection.of(("a", "b"), 0.6, 9), (64, 32), (64, 32)
    )
    overlaps = iou(boxes[0], found.boxes_xyxy)
    assert len(found) == 3 and overlaps.max(axis=1).min() > 0.85
    assert found.class_ids[overlaps.argmax(axis=1)].tolist() == [0, 1, 0]


def test_an_ignored_region_costs_nothing():
    grid = torch.full((1, 4, 4, 20), -20.0)
    grid[0, 1, 2, :4] = 5
    nothing = torch.zeros(1, 1, 4), torch.tensor([[IGNORED]])
    assert (
        grid_loss(grid, Crops(None, *nothing, torch.tensor([[[16.0, 8, 24, 16]]])))["class"] < 1e-3
    )
    assert grid_loss(grid, Crops(None, *nothing, torch.tensor([[[8.0, 16, 16, 24]]])))["class"] > 19


@pytest.mark.parametrize("name", ["flight", "flight-dehaze", "flight-illumination"])
def test_a_step_that_a_cuda_graph_replays_reads_nothing_back(monkeypatch, dataset, name):
    monkeypatch.setattr(Bank, "_warped", Bank._gathered)  # as on a GPU
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            called.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    task, model = PRESETS[name].task(dataset, dataset, CPU), load_checkpoint(name).model
    with Watch():
        sum(task.losses(model, task.draw()).values()).backward()
    assert "convolution_backward" in called
    read_back = called & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}
    assert task.recipe.replayable and not read_back


def test_steps_lower_the_loss_and_a_restored_stepper_takes_the_same_next_step(dataset):
    preset = PRESETS["flight-dehaze"]
    task = preset.task(dataset, dataset, CPU)
    batch = task.draw()
    task.draw = lambda: batch
    first, second = (Stepper(preset.network(preset.config), task, CPU) for _ in range(2))
    losses = [float(first.step(3e-3, 0.5)["image"]) for _ in range(25)]
    assert losses[-1] < 0.8 * losses[0]
    second.restore(first.state())
    for stepper in (first, second):
        torch.manual_seed(0)
        stepper.step(3e-3, 0.5)
    torch.testing.assert_close(first.state(), second.state())


def test_a_killed_run_resumes_and_a_finished_one_is_not_overwritten(folder, tmp_path):
    words = ["train", "flight", "--data", folder, "--out", tmp_path / "run"]
    with subprocess.Popen([*COMMAND, *words, "--minutes", "5"]) as process:
        while not (tmp_path / "run" / STATE_FILE).exists() and process.poll() is None:
            time.sleep(0.1)
        process.kill()
    killed = read_run(tmp_path / "run")[0]
    assert (
        f"from step {killed.steps}:"
        in cli(*words, "--resume", "--epochs", killed.samples / 8 + 2).stderr
    )
    resumed = read_run(tmp_path / "run")[0]
    assert resumed.steps > killed.steps and resumed.history[0] == killed.history[0]
    assert (tmp_path / "run/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "--resume" in refused(*words)


def test_fine_tuning_starts_from_the_shipped_weights_and_keeps_their_licence(folder, tmp_path):
    train_model("flight", folder, tmp_path, Budget(epochs=1), init="flight", licence="MIT")
    tuned, shipped = load_checkpoint(str(tmp_path)), load_checkpoint("flight")
    torch.testing.assert_close(
        tuned.model.head.weight, shipped.model.head.weight, atol=0.01, rtol=0
    )
    assert "non-commercial" in tuned.licence and "MIT" in tuned.licence
    with pytest.raises(InputError, match="other data or of another model"):
        train_model("flight-dehaze", folder, tmp_path, resume=True)


@pytest.mark.parametrize(("rate", "expected"), [(None, 0.0015), (0.006, 0.006)])
def test_a_fine_tune_is_gentle_unless_told_otherwise(folder, tmp_path, rate, expected):
    train_model("flight", folder, tmp_path, Budget(epochs=1), init="flight", rate=rate)
    assert read_run(tmp_path)[0].rate == expected


def test_resuming_takes_a_new_rate_and_never_starts_afresh_over_a_model(folder, tmp_path):
    train_model("flight", folder, tmp_path, Budget(epochs=1), rate=1e-3)
    for rate, expected in ((None, 1e-3), (2e-4, 2e-4)):
        train_model("flight", folder, tmp_path, resume=True, rate=rate)
        assert read_run(tmp_path)[0].rate == expected
    (tmp_path / STATE_FILE).unlink()
    weights = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="--init"):
        train_model("flight", folder, tmp_path, Budget(epochs=1), resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == weights
