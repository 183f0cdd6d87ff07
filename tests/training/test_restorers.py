"""HVI-CIDNet and the reduced LHD as PyTorch models, and their training."""

import colorsys
import itertools
import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity
from torch.nn import functional as F

from hazehawk import InputError
from hazehawk_data.render import rendered_dataset
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.cidnet.hvi import from_hvi, to_hvi
from hazehawk_train.cidnet.loss import laplacian, ssim
from hazehawk_train.cidnet.network import Cidnet, Lca
from hazehawk_train.lhd.task import generate_haze
from hazehawk_train.models import PRESETS
from hazehawk_train.stepper import Stepper

CPU, K = torch.device("cpu"), torch.tensor([0.2])
LEVELS = [0, 1, 2, 127, 128, 254, 255]  # black, white, greys, primaries and near-red hues
COLOURS = torch.tensor(list(itertools.product(LEVELS, repeat=3))).T[None, :, None] / 255


@pytest.fixture(scope="module")
def dataset():
    return rendered_dataset(2, size_wh=(320, 180))


def test_hvi_is_hsv_on_a_disc_that_shrinks_towards_black():
    for bgr, hvi in zip(COLOURS[0, :, 0].T, to_hvi(COLOURS, K)[0, :, 0].T, strict=True):
        hue, saturation, value = colorsys.rgb_to_hsv(*bgr.flip(0).tolist())
        radius, angle = math.sin(math.pi * value / 2) ** 0.2 * saturation, 2 * math.pi * hue
        expected = radius * math.cos(angle), radius * math.sin(angle), value
        assert hvi.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("dtype", "levels"), [(torch.float32, 0.01), (torch.float16, 1.0)])
def test_hvi_round_trips_with_finite_gradients(dtype, levels):
    torch.manual_seed(0)
    colours = torch.cat([COLOURS, torch.rand(1, 3, 1, 5000)], dim=3).to(dtype).requires_grad_()
    k = K.to(dtype).clone().requires_grad_()
    back = from_hvi(to_hvi(colours, k), k)
    assert (back - colours).abs().max() * 255 <= levels
    back.float().mean().backward()
    assert colours.grad.isfinite().all() and k.grad.isfinite().all()


def test_the_full_width_has_the_reference_parameters_less_its_dead_block():
    model, dead = Cidnet(PRESETS["cidnet-full"].config), Lca(72, 4, 2.66, residual=True)
    assert sum(p.numel() for part in (model, dead) for p in part.parameters()) == 1_975_569


def test_every_shipped_cidnet_weight_reaches_the_output():
    model = load_checkpoint("cidnet").model
    model.k.data.fill_(0.5)  # the shipped one lies at its upper limit, where it has no gradient
    model(torch.rand(1, 3, 16, 24)).square().sum().backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


def test_the_losses_filters_equal_plain_ones():
    torch.manual_seed(0)
    x = torch.rand(1, 3, 24, 31)
    y = x * 0.6 + 0.2 * torch.rand_like(x)
    expected = structural_similarity(
        x[0].numpy(), y[0].numpy(), data_range=1, channel_axis=0, gaussian_weights=True,
        use_sample_covariance=False,
    )  # fmt: skip
    assert float(ssim(x, y)) == pytest.approx(expected, abs=1e-4)

    def blur(images):
        taps = torch.tensor([[0.05, 0.25, 0.4, 0.25, 0.05]])
        kernel = (taps.T @ taps).expand(3, 1, 5, 5)
        return F.conv2d(F.pad(images, (2,) * 4, "replicate"), kernel, groups=3)

    sparse = torch.zeros_like(x)
    sparse[..., ::2, ::2] = 4 * blur(x)[..., ::2, ::2]
    torch.testing.assert_close(laplacian(x), x - blur(sparse))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("cidnet", {}),
        ("cidnet", {"guided": False, "widths": (4, 4, 4, 4)}),
        ("hazegen", {"input_wh": (64, 64)}),
        ("lhd", {"input_wh": (96, 64)}),
        ("lhd", {"input_wh": (96, 64), "guided": False, "hazegen": "off"}),
    ],
    ids=str,
)
def test_steps_lower_the_loss_on_one_batch(dataset, name, changes):
    preset = PRESETS[name]
    torch.manual_seed(0)
    task = preset.task(dataset, replace(dataset, samples=()), CPU)
    stepper = Stepper(preset.network(replace(preset.config, **changes)), task, CPU)
    losses = []
    for _ in range(5):
        torch.manual_seed(1)
        losses.append(float(sum(stepper.step(2e-3, 1.0).values())))
        task._generated = None
    assert losses[-1] < 0.995 * losses[0]


def test_hazegen_learns_from_photographs_with_no_condition(dataset, tmp_path):
    cv2.imwrite(str(tmp_path / "fog.png"), np.full((90, 120, 3), 200, np.uint8))
    preset = PRESETS["hazegen"]
    task = preset.task(dataset, dataset, CPU)
    model = preset.network(replace(preset.config, input_wh=(64, 64), photos=str(tmp_path)))
    blank = []
    model.register_forward_pre_hook(lambda _, given: blank.extend(given[2].amax((1, 2, 3)) == 0))
    torch.manual_seed(0)
    for _ in range(12):
        task.losses(model, task.draw())
    assert np.mean(blank) == pytest.approx(0.7, abs=0.12)
    model.config = replace(model.config, photos=str(tmp_path / "absent"))
    with pytest.raises(InputError, match="not a folder of hazy photographs"):
        task.losses(model, task.draw())


def test_the_shipped_hazegen_veils_a_scene_differently_each_time(image):
    clear = torch.tensor(cv2.resize(image, (320, 192))).permute(2, 0, 1).expand(6, -1, -1, -1) / 255
    hazy = generate_haze(load_checkpoint("hazegen").model, clear, seed=0)
    assert (hazy.amin(1).mean((1, 2)) > clear.amin(1).mean() + 0.05).all()
    assert (hazy.diff().std((1, 2, 3)) < 0.8 * clear.diff().std()).all()
    assert np.corrcoef(hazy[0].diff().flatten(), clear[0].diff().flatten())[0, 1] > 0.8
    assert hazy.mean((1, 2, 3)).std() > 0.005
