"""One optimisation step, by the recipe's optimiser, and the weights' average."""

from __future__ import annotations

import copy
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from hazehawk_train.task import Readout, Recipe, Task, has_bf16
from hazehawk_train.team import Team

_EAGER_STEPS = 3  # cuDNN picks its algorithms and the optimiser allocates before a capture


class Stepper:
    """Muon takes the hidden layers and leaves the rest to AdamW; the others take everything.

    With Muon on a lone GPU the whole step, from cropping to averaging, replays as one CUDA graph.
    Muon is written out here because `torch.optim.Muon` takes only matrices and reads its rate on
    the host, which a graph cannot replay.
    """

    def __init__(
        self, model: nn.Module, task: Task, device: torch.device, team: Team | None = None
    ) -> None:
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.team = team or Team(device)
        self._task, self._device, recipe = task, device, task.recipe
        muon = recipe.optimiser == "muon"
        self._replay = device.type == "cuda" and muon and recipe.replayable and self.team.size == 1
        self._matrices = [m.weight for m in model.modules() if muon and _is_hidden(m)]
        self._momenta = [torch.zeros_like(weight) for weight in self._matrices]
        self._rate, self._blend = torch.zeros((), device=device), torch.ones((), device=device)
        others = [p for p in model.parameters() if not any(p is m for m in self._matrices)]
        self._optimiser = _optimiser(recipe, others, self._rate)
        self._means, self._current = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.average, self.model)
        )
        self._parameters = list(model.parameters())
        self.team.follow(self._means + self._current)
        self._steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._losses: dict[str, Tensor] = {}

    def step(self, rate: float, blend: float) -> dict[str, Tensor]:
        """Returns the losses, valid until the next step. `blend` is the average's share of it."""
        self._rate.fill_(rate)
        self._blend.fill_(blend)
        self._steps += 1
        if self._graph is None and self._replay and self._steps > _EAGER_STEPS:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self._update()
        if self._graph is None:
            self._update()
        else:
            self._graph.replay()
        return self._losses

    def state(self) -> dict[str, Tensor]:
        """Every tensor that resuming needs."""
        state = {f"model.{k}": v for k, v in self.model.state_dict().items()}
        state |= {f"average.{k}": v for k, v in self.average.state_dict().items()}
        state |= {f"muon.{i}": momentum for i, momentum in enumerate(self._momenta)}
        for index, slots in self._optimiser.state_dict()["state"].items():
            state |= {f"adam.{index}.{k}": v for k, v in slots.items()}
        return state

    def restore(self, saved: dict[str, Tensor]) -> None:
        """Only the team's leader needs to hold `saved`."""
        self.step(rate=0, blend=0)  # allocates the optimiser's state
        if self.team.leads:
            for key, tensor in self.state().items():
                tensor.copy_(saved[key])
        self.team.follow(list(self.state().values()))

    def _backward(self) -> dict[str, Tensor]:
        with torch.no_grad():
            batch = self._task.draw()
        losses = self._task.losses(self.model, batch)
        terms = torch.stack(list(losses.values())) / self._task.recipe.accumulate
        terms.sum().backward()  # type: ignore[no-untyped-call]
        return dict(zip(losses, terms.detach(), strict=True))

    def _update(self) -> None:
        self.model.zero_grad()
        self._losses = self._backward()
        for _ in range(self._task.recipe.accumulate - 1):
            self._losses = {k: self._losses[k] + loss for k, loss in self._backward().items()}
        with torch.no_grad():
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            self.team.average([*gradients, *self._losses.values()])
            nn.utils.clip_grad_norm_(self._parameters, self._task.recipe.clip)
            self._optimiser.step()
            for weight, momentum in zip(self._matrices, self._momenta, strict=True):
                self._muon(weight, momentum)
            for mean, current in zip(self._means, self._current, strict=True):
                mean.lerp_(current, self._blend)

    def _muon(self, weight: Tensor, momentum: Tensor) -> None:
        if weight.grad is None:
            return
        momentum.lerp_(weight.grad, 0.05)
        update = weight.grad.lerp(momentum, 0.95).flatten(1)
        update = update / (update.norm() + 1e-12)
        if has_bf16(self._device):
            update = update.bfloat16()
        tall = update.shape[0] > update.shape[1]
        update = update.T if tall else update
        for _ in range(5):  # Newton-Schulz: singular values go to about 1
            gram = update @ update.T
            polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            update = torch.addmm(update, polynomial, update, beta=3.4445)
        update = update.T if tall else update
        adam_like = update.reshape(weight.shape) * (0.2 * max(update.shape) ** 0.5)
        weight.sub_(adam_like.float().add_(weight, alpha=self._task.recipe.decay).mul_(self._rate))


def _optimiser(
    recipe: Recipe, parameters: list[nn.Parameter], rate: Tensor
) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [{"params": parameters, "weight_decay": 0.01}]
    if recipe.optimiser != "muon":
        groups = [
            {"params": [p for p in parameters if _is_weight(p)], "weight_decay": recipe.decay},
            {"params": [p for p in parameters if not _is_weight(p)], "weight_decay": 0.0},
        ]
    if recipe.optimiser == "sgd":
        return torch.optim.SGD(groups, rate, recipe.betas[0], nesterov=True, foreach=False)
    return torch.optim.AdamW(
        groups, rate, recipe.betas, foreach=rate.is_cuda, capturable=rate.is_cuda
    )


def _is_weight(parameter: Tensor) -> bool:
    """Biases and scales do not decay."""
    return parameter.dim() in (2, 4)


def _is_hidden(module: nn.Module) -> TypeGuard[nn.Conv2d | nn.Linear]:
    """Layers that read pixels or one channel (depthwise), or write outputs, are not for Muon."""
    if isinstance(module, nn.Conv2d):
        return module.bias is None and module.weight.shape[1] > 8
    if isinstance(module, nn.Linear):
        return not isinstance(module, Readout) and min(module.weight.shape) > 8
    return False
