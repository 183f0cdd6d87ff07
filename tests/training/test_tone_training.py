from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hazehawk import InputError
from hazehawk.picture import resize
from hazehawk.tone import thumbnail_panels
from hazehawk_data.degrade import Dusk
from hazehawk_data.render import rendered_dataset
from hazehawk_train import augment, panels
from hazehawk_train.bank import Bank, TorchDice
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.raw_task import RawTask
from hazehawk_train.tone_detect_task import ToneDetectTask
from hazehawk_train.tone_lessons import dehaze_lesson, illumination_lesson
from hazehawk_train.tone_nets import ExtremesNet, ToneConfig

CPU = torch.device("cpu")
DICE = TorchDice(CPU)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def dataset():
    return rendered_dataset(2, 5)


@pytest.mark.parametrize("level", [0.0, 0.1, 0.3, 0.8])
def test_binned_dusk_equals_dusk_on_a_larger_sensor_scaled_down(level):
    dusk = Dusk(*torch.tensor([0.08, 5e-3, 6e-3]).view(3, 1, 1, 1, 1))
    slow = F.avg_pool2d(dusk.apply(torch.full((1, 3, 256, 256), level), DICE), 4)
    quick = augment.binned_dusk(DICE, torch.full((1, 3, 64, 64), level), dusk, torch.tensor(4.0))
    assert float(quick.mean()) == pytest.approx(float(slow.mean()), abs=1.5e-3)
    assert float(quick.std()) == pytest.approx(float(slow.std()), rel=0.06)


def batch_of(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


def test_training_makes_the_panels_that_the_runtime_does(image):
    ours, theirs = panels.thumbnail_panels(batch_of(image)), np.vstack(thumbnail_panels(image))
    mean, darkest, brightest = ((ours - batch_of(theirs)) * 255).chunk(3, dim=2)
    assert F.avg_pool2d(mean, 4).abs().mean() < 1.5
    assert darkest.abs().mean() < 0.2 and brightest.abs().mean() < 0.2


def test_dusk_on_a_digest_is_the_digest_of_the_frame_at_dusk(image):
    dusk = Dusk(*torch.tensor([0.08, 5e-3, 6e-3]).view(3, 1, 1, 1, 1))
    clear, network = batch_of(resize(image, (384, 256))), ExtremesNet(ToneConfig(0.0))

    def digest(images):
        return torch.stack(network.digest(panels.thumbnail_panels(images)))

    slow = digest(augment.binned_dusk(DICE, clear, dusk, torch.tensor(2.0)))
    quick = panels.at_dusk(DICE, digest(clear), dusk, torch.tensor(2.0))
    noiseless = digest(clear) * dusk.gain
    error, effect = ((x - slow).mean(dim=(1, 2, 3, 4)).abs() for x in (quick, noiseless))
    assert error[0] < 0.002 and (error[1:] < 0.3 * effect[1:]).all()


def test_a_gpus_views_equal_a_cpus(dataset):
    bank, index = Bank(dataset.samples, 300, CPU), torch.tensor([0, 1, 1])
    where = index, torch.rand(3, 2) * 200, torch.eye(2) + torch.rand(3, 2, 2) - 0.5, 96, 128
    (warped, inside), (gathered, also_inside) = bank._warped(*where), bank._gathered(*where)
    assert (warped - gathered).abs().mean() < 0.4
    assert (inside != also_inside).float().mean() < 1e-3 < 0.2 < inside.float().mean() < 0.99


def test_compression_keeps_levels_and_loses_faint_detail():
    images = 0.5 + 0.002 * torch.randn(8, 3, 16, 16)
    compressed = augment.compress(DICE, images)
    assert (compressed - 0.5).abs().max() < 0.02
    assert compressed.diff().std() < 0.5 * images.diff().std()


def test_street_haze_is_thin_nearby_and_thick_at_the_top():
    left = augment.street_haze(DICE, torch.zeros(64, 3, 16, 24)).transmission
    assert left.min() > 0 and left.max() <= 1
    assert left[:, :, -1].mean() > 0.7 > 0.3 > left[:, :, 0].mean()


@pytest.mark.parametrize(
    ("name", "lesson"),
    [("flight-dehaze", dehaze_lesson), ("flight-illumination", illumination_lesson)],
)
def test_the_detectors_loss_reaches_the_enhancer_and_falls(dataset, name, lesson):
    task, model = ToneDetectTask(lesson, dataset, dataset, CPU), load_checkpoint(name).model
    task.recipe = replace(task.recipe, batch=8)
    batch = task.draw()
    before = task.losses(model, batch)["detect"]
    before.backward()
    with torch.no_grad():
        weight = model.by_cell.weight
        weight -= 1e-3 * weight.grad / weight.grad.norm()
        assert task.losses(model, batch)["detect"] < before
    assert all(p.grad is None for p in task._detector.parameters())


def test_the_detectors_loss_needs_the_detectors_classes(dataset):
    other = replace(dataset, classes=dataset.classes[::-1])
    with pytest.raises(InputError, match="needs data of the classes pedestrian"):
        ToneDetectTask(dehaze_lesson, other, other, CPU)


def test_the_baseline_detector_sees_weather_that_nothing_has_corrected(dataset):
    sampler, grey = RawTask(dataset, dataset, CPU).sampler, torch.full((200, 3, 8, 8), 0.4)
    levels = sampler._weather(grey, torch.zeros(200, dtype=torch.bool)).mean(dim=(1, 2, 3))
    assert 0.15 < ((levels - 0.4).abs() < 0.01).float().mean() < 0.4
    assert (levels > 0.5).any() and (levels < 0.2).any()
    assert sampler().images.shape == (32, 3, 192, 192)
