"""What the training loop needs to know about a model."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from hazehawk.bundle import StageName
from hazehawk.errors import InputError
from hazehawk_data.dataset import Dataset

_Function = TypeVar("_Function", bound=Callable[..., Any])

DEFAULT_RECIPE = "quick"
_WARMUP, _FLAT = 0.02, 0.3  # shares of the budget
_LEAST_RATE = 0.01  # of the peak


@dataclass(frozen=True, slots=True)
class Recipe:
    batch: int  # in each process
    samples_per_epoch: int
    rate: float = 6e-3
    decay: float = 0.04
    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    betas: tuple[float, float] = (0.9, 0.99)  # AdamW's; the first is also SGD's Nesterov momentum
    clip: float = 10.0  # the gradient's greatest norm
    accumulate: int = 1  # batches per step
    rate_per_process: bool = False  # whether `torchrun` multiplies the rate, as it does the batch
    fall: Literal["hold", "linear", "cosine"] = "hold"
    warmup_epochs: float = 0.0  # at 0, warming up takes a share of the budget
    epochs: float | None = None  # the budget, if none is given
    blend: float = 1e-3  # a late step's share of the weights' average
    replayable: bool = True  # whether the task keeps to what a CUDA graph can replay
    teacher: str = ""  # the shipped model that the task distils from
    advance: Callable[[float], None] | None = None  # told the share of the budget that is spent

    def rate_share(self, done: float, samples: int) -> float:
        """Of the peak: warm up, then fall to almost nothing. "hold" waits before it falls."""
        epochs = samples / self.samples_per_epoch
        rise = epochs / self.warmup_epochs if self.warmup_epochs else done / _WARMUP
        falls = {
            "hold": (1 - done) / (1 - _FLAT),
            "linear": 1 - done,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
        }
        return max(_LEAST_RATE, min(rise, 1, falls[self.fall]))


class Task(Protocol):
    """With a replayable recipe, `draw` and `losses` keep to fixed shapes and read nothing back."""

    recipe: Recipe

    def draw(self) -> Any:
        """A fresh batch."""

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Named terms; their sum is minimised."""

    def finish(self, model: nn.Module) -> dict[str, float]:
        """Last touches to the trained model, and its figures on the flights set aside."""


TaskMaker = Callable[[Dataset, Dataset, torch.device], Task]  # to train on, and set aside


@dataclass(frozen=True, slots=True)
class Preset:
    stage: StageName
    network: Callable[[Any], nn.Module]  # from a config, which it keeps as `.config`
    config: Any  # a frozen dataclass of JSON's types; a detector's has `classes`
    task: TaskMaker
    recipes: Mapping[str, TaskMaker] = field(default_factory=dict)  # the others, for `--recipe`

    def task_for(self, recipe: str) -> TaskMaker:
        tasks = {DEFAULT_RECIPE: self.task, **self.recipes}
        if recipe not in tasks:
            raise InputError(f"this model has no recipe {recipe!r}; it has {', '.join(tasks)}")
        return tasks[recipe]


class Readout(nn.Linear):
    """A linear layer that writes a prediction, which Muon therefore leaves to AdamW."""

    @classmethod
    def zeroed(cls, inputs: int, outputs: int) -> Readout:
        layer = cls(inputs, outputs)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer


def fused(function: _Function, device: torch.device) -> _Function:
    """On a GPU, a chain of per-pixel operations as one kernel; apart, they outcost the network."""
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return function
    return cast(_Function, torch.compile(function, dynamic=False))


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 where the hardware has it; emulated, it is slower than FP32."""
    return torch.autocast(device.type, torch.bfloat16, has_bf16(device), cache_enabled=False)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())
