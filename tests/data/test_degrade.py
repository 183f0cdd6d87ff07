import cv2
import numpy as np
import pytest
import torch

from hazehawk_data.degrade import Dusk, Haze, NumpyDice, degrade, draw_dusk, draw_haze
from hazehawk_train.bank import TorchDice
from support import cli

DICE = [NumpyDice(0), TorchDice(torch.device("cpu"))]


def test_haze_is_the_scattering_model():
    assert Haze(0.25, 0.8).apply(0.4) == pytest.approx(0.4 * 0.25 + 0.8 * 0.75)


def test_dusk_has_the_stated_mean_and_variance_in_linear_light():
    linear = Dusk(0.25, 1e-3, 5e-3).apply(np.full((1, 3, 300, 300), 0.8), NumpyDice(0)) ** 2.2
    assert linear.mean() == pytest.approx(0.8**2.2 / 4, rel=0.01)
    assert linear.var() == pytest.approx(1e-3 * 0.8**2.2 / 4 + 5e-3**2, rel=0.02)


@pytest.mark.parametrize("dice", DICE, ids=["numpy", "torch"])
def test_conditions_stay_within_their_ranges_in_both_libraries(dice):
    torch.manual_seed(0)
    haze, dusk = draw_haze(dice, 200, 18, 32), draw_dusk(dice, 200, 18, 32)
    depth = -np.log(np.asarray(haze.transmission))
    beta = depth.max(axis=(1, 2, 3))
    assert 0.599 < beta.min() < 0.7 and 2.9 < beta.max() < 3.001
    assert depth.min(axis=(1, 2, 3)) / beta == pytest.approx(0.3, abs=1e-3)
    assert depth[:, :, 0].mean() > 2 * depth[:, :, -1].mean()
    assert haze.airlight.min() >= 0.675 and haze.airlight.max() <= 1
    assert dusk.light.max() <= 0.5 and dusk.light.min() >= 0.15 / 16


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 900, 3), (700, 500, 3)])
def test_seed_and_name_alone_decide_the_result(shape):
    image = np.full(shape, 180, np.uint8)
    first = degrade(image, "both", 1, "a")
    assert np.array_equal(first, degrade(image, "both", 1, "a"))
    assert not np.array_equal(first, degrade(image, "both", 2, "a"))
    assert not np.array_equal(first, degrade(image, "both", 1, "b"))


def test_the_command_degrades_as_evaluation_does(tmp_path, image):
    cv2.imwrite(str(tmp_path / "a.png"), image)
    (tmp_path / "0.png").write_text("bad")
    cli("degrade", tmp_path, "--out", tmp_path / "out", "--condition", "dark", "--seed", 5, code=2)
    assert np.array_equal(cv2.imread(str(tmp_path / "out/a.png")), degrade(image, "dark", 5, "a"))
