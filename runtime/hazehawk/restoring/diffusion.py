"""LHD's noise schedule and samplers, in NumPy. Images are floats in [0, 1]."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hazehawk.picture import Floats
from hazehawk.restoring.fidelity import MsSsim
from hazehawk.restoring.patches import align, transmission

TIMESTEPS = 1000
# The share of the signal's variance that is left at each timestep, as in Stable Diffusion.
ALPHA_BAR = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, TIMESTEPS) ** 2)
# That schedule is for latents, each of which stands for 8x8 pixels. Pixels from -1 to 1 are an
# eighth as large here, so that a timestep hides as much of a picture as it does there.
SIGNAL = 2 / 8

# From the noisy state, and its noise-to-signal ratio, to the clean image.
Predict = Callable[[Floats, float], Floats]


@dataclass(frozen=True, slots=True)
class Sampling:
    steps: int = 50
    early: float = 0.8  # AccSamp's tau: the share of the steps that is left when the draft is taken
    late: float = 0.6  # its omega: the share that runs again from the aligned image
    guidance: float = 3e-3  # times the gradient of MS-SSIM, summed over pixels
    temperature: float = 0.25  # of the noise; at 1 the result is a draw from the whole posterior
    seed: int = 0


class Chain:
    """Spaced DDPM steps. Step -1 is the clean image."""

    def __init__(self, steps: int, seed: int, temperature: float = 1.0) -> None:
        spaced = np.linspace(0, TIMESTEPS - 1, steps).round().astype(int)
        self._kept: list[float] = [*ALPHA_BAR[spaced].tolist(), 1.0]
        self._rng, self._temperature = np.random.default_rng(seed), temperature

    def noise(self, shape: tuple[int, ...], deviation: float = 1.0) -> Floats:
        return self._rng.standard_normal(shape, np.float32) * (deviation * self._temperature)

    def noised(self, image: Floats, step: int) -> Floats:
        kept = self._kept[step]
        return math.sqrt(kept) * _signal(image) + self.noise(image.shape, math.sqrt(1 - kept))

    def run(
        self,
        predict: Predict,
        state: Floats,
        steps: range,
        pull: Callable[[Floats], Floats] | None = None,
    ) -> Floats:
        """The last step's prediction. `pull` says how far a step's mean moves, as an image."""
        for step in steps:
            kept, after = self._kept[step], self._kept[step - 1]
            beta = 1 - kept / after
            of_image = math.sqrt(after) * beta / (1 - kept)
            of_state = math.sqrt(1 - beta) * (1 - after) / (1 - kept)
            image = predict(state, math.sqrt(1 / kept - 1)).clip(0, 1)
            if pull:
                image = image + pull(image) / of_image
            state = of_image * _signal(image) + of_state * state
            state += self.noise(state.shape, math.sqrt(beta * (1 - after) / (1 - kept)))
        return image.clip(0, 1)


def sample(predict: Predict, shape: tuple[int, ...], steps: int, seed: int) -> Floats:
    """From noise to an image, through every step."""
    chain = Chain(steps, seed)
    return chain.run(predict, chain.noise(shape), range(steps - 1, -1, -1))


def acc_samp(predict: Predict, hazy: Floats, how: Sampling) -> Floats:
    """A few steps give a draft's colours, AlignOp gives them the hazy image's detail, and the
    last steps start from that. Guidance holds them to it, most where the haze is thin."""
    chain = Chain(how.steps, how.seed, how.temperature)
    early, late = (round(how.steps * share) for share in (how.early, how.late))
    draft = chain.run(predict, chain.noise(hazy.shape), range(how.steps - 1, early - 1, -1))
    aligned = align(hazy, draft).clip(0, 1)
    likeness = MsSsim(aligned)
    weight = transmission(hazy) * (how.guidance * hazy.size)

    def pull(image: Floats) -> Floats:
        return weight * likeness.gradient(image)

    state = chain.noised(aligned, late - 1)
    return chain.run(predict, state, range(late - 1, -1, -1), pull if how.guidance else None)


def _signal(image: Floats) -> Floats:
    return (image - 0.5) * SIGNAL
