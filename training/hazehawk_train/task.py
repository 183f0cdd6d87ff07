"""What the training loop needs to know about a model."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from hazehawk.bundle import StageName
from hazehawk_data.dataset import Dataset

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Recipe:
    batch: int
    samples_per_epoch: int
    rate: float = 6e-3
    decay: float = 0.04
    replayable: bool = True  # whether the task keeps to what a CUDA graph can replay
    teacher: str = ""  # the shipped model that the task distils from


class Task(Protocol):
    """`draw` and `losses` keep to fixed shapes and read nothing back: a CUDA graph replays them."""

    recipe: Recipe

    def draw(self) -> Any:
        """A fresh batch."""

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Named terms; their sum is minimised."""

    def finish(self, model: nn.Module) -> dict[str, float]:
        """Last touches to the trained model, and its figures on the flights set aside."""


@dataclass(frozen=True, slots=True)
class Preset:
    stage: StageName
    network: Callable[[Any], nn.Module]  # from a config, which it keeps as `.config`
    config: Any  # a frozen dataclass of JSON's types; a detector's has `classes`
    task: Callable[[Dataset, Dataset, torch.device], Task]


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
