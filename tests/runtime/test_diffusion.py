"""LHD's sampling, against plain loops, autograd and distributions with known answers."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hazehawk.restoring.diffusion import SIGNAL, Sampling, acc_samp, sample
from hazehawk.restoring.fidelity import MsSsim
from hazehawk.restoring.patches import align, detail_gain, transmission


@pytest.fixture
def clear(image):
    return cv2.resize(image, (96, 64), interpolation=cv2.INTER_AREA).astype(np.float32) / 255


@pytest.mark.parametrize("shape", [(37, 37), (52, 61), (20, 47)])
def test_align_op_equals_a_loop_over_patches_and_reaches_the_edges(shape):
    hazy, draft = np.random.default_rng(0).random((2, *shape, 3), np.float32)
    total, count = np.zeros(hazy.shape), np.zeros(hazy.shape)
    tops, lefts = ({*range(0, n - 37, 10), max(0, n - 37)} for n in shape)
    for at in (np.s_[top : top + 37, left : left + 37] for top in tops for left in lefts):
        own, other = (np.sqrt(x[at].var(axis=(0, 1)) + 1e-6) for x in (hazy, draft))
        total[at] += (hazy[at] - hazy[at].mean((0, 1))) / own * other + draft[at].mean((0, 1))
        count[at] += 1
    np.testing.assert_allclose(align(hazy, draft), total / count, atol=1e-5)


def test_transmission_is_recovered_where_every_patch_has_a_black_pixel():
    scene = np.random.default_rng(0).random((60, 150, 3), np.float32) * 0.7
    scene[::4, ::4] = 0
    truth = np.repeat(np.float32([0.8, 0.3, 0.0]), 50)[None, :, None]
    found = transmission(scene * truth + np.float32([0.9, 0.85, 0.8]) * (1 - truth))
    np.testing.assert_allclose(found[30, [25, 75, 125], 0], [0.81, 0.335, 0.05], atol=1e-3)


def test_detail_gain_finds_a_change_of_contrast_even_where_the_image_is_flat(clear):
    clear[20:36, 30:46] = 0.5
    np.testing.assert_allclose(detail_gain(clear, 2.5 * clear - 0.4), 2.5, atol=0.02)


def test_the_gradient_of_ms_ssim_equals_autograd(clear):
    other = clear * 0.7 + np.random.default_rng(0).random(clear.shape, np.float32) * 0.1
    leaf = torch.tensor(other, dtype=torch.float64, requires_grad=True)
    x, y = (t.permute(2, 0, 1)[:, None] for t in (leaf, torch.tensor(clear).double()))
    taps = torch.tensor(cv2.getGaussianKernel(11, 1.5))

    def local(values):
        rows, columns = (np.pad(np.arange(n), 5, "symmetric") for n in values.shape[2:])
        return F.conv2d(values[:, :, rows][..., columns], (taps @ taps.T)[None, None])

    score = 1
    for scale, weight in enumerate([0.0448, 0.2856, 0.3001, 0.2363, 0.1333]):
        a, b = local(x), local(y)
        term = (2 * (local(x * y) - a * b) + 9e-4) / (local(x * x + y * y) - a * a - b * b + 9e-4)
        if scale == 4:
            term = term * (2 * a * b + 1e-4) / (a * a + b * b + 1e-4)
        score = score * term.mean() ** weight
        x, y = F.avg_pool2d(x, 2), F.avg_pool2d(y, 2)
    score.backward()
    expected = leaf.grad.numpy()
    assert np.abs(MsSsim(clear).gradient(other) - expected).max() < 0.01 * np.abs(expected).max()


def test_with_the_exact_denoiser_samples_follow_the_distribution():
    """Each value is 0.1 or 0.9, the second with probability 0.3."""

    def predict(state, ratio):
        seen, variance = state * np.hypot(1, ratio) / SIGNAL, (ratio / SIGNAL) ** 2
        log_odds = np.log(0.3 / 0.7) + 0.8 * seen / variance
        return 0.5 + 0.4 * np.tanh(log_odds / 2)

    values = sample(predict, (10_000,), 1000, seed=0)
    assert np.mean(np.abs(np.abs(values - 0.5) - 0.4) < 0.02) > 0.95
    assert np.mean(values > 0.5) == pytest.approx(0.3, abs=0.02)


def test_acc_samp_skips_the_middle_steps_and_restarts_from_the_aligned_image(clear):
    calls = []

    def predict(state, ratio):
        calls.append((state, ratio))
        return clear

    acc_samp(predict, clear * 0.4 + 0.5, Sampling(temperature=0))
    ratios = [ratio for _, ratio in calls]
    assert len(ratios) == 40 and ratios == sorted(ratios, reverse=True)
    # Stable Diffusion's deviations at timesteps 999 and 0; then those near 800 and 600.
    assert (ratios[0], ratios[-1]) == pytest.approx((14.6146, 0.0292), abs=1e-4)
    assert ratios[9] > 5 and ratios[10] < 2.3
    np.testing.assert_allclose(
        calls[10][0] * np.hypot(1, ratios[10]) / SIGNAL, clear - 0.5, 0, 0.01
    )


def test_guidance_gives_back_detail_and_more_of_it_under_thin_haze(clear):
    clear[::6, ::6] = 0
    left = np.repeat(np.float32([0.9, 0.15]), 48)[None, :, None]
    hazy, blurred = clear * left + 0.9 * (1 - left), cv2.blur(clear, (3, 3))
    plain, guided = (
        acc_samp(lambda *_: blurred, hazy, Sampling(guidance=guidance)) for guidance in (0, 2e-3)
    )
    gained = np.abs(plain - clear) - np.abs(guided - clear)
    assert gained[:, :20].mean() > 2 * gained[:, -20:].mean() > 0


def test_sampling_follows_its_seed(clear):
    def predict(state, ratio):
        return clear + cv2.blur(state, (5, 5))

    first, again, other = (
        acc_samp(predict, clear, replace(Sampling(steps=10), seed=seed)) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
