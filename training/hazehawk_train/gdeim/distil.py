"""Learning from the features of the shipped `flight` detector."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hazehawk_train.flight import Detector

TEACHER = "flight"
_RIDGE = 0.01


class Teacher:
    def __init__(self, device: torch.device) -> None:
        from hazehawk_train.checkpoint import load_checkpoint  # it imports the table of models

        model = load_checkpoint(TEACHER).model
        assert isinstance(model, Detector)
        self._model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._features: list[Tensor] = []
        for layer in (*model.levels[:2], model.merge16, model.merge8):
            layer.register_forward_hook(self._keep)

    def loss(self, images: Tensor, backbone: Sequence[Tensor], neck: Sequence[Tensor]) -> Tensor:
        self._features.clear()
        with torch.no_grad():
            self._model(images)
        at8, at16, merged16, merged8 = self._features
        return (
            unexplained(backbone[1], at8) / 2
            + unexplained(neck[1], torch.cat([at16, merged16], dim=1)) / 2
            + unexplained(neck[0], merged8)
        )

    def _keep(self, layer: nn.Module, inputs: object, output: Tensor) -> None:
        self._features.append(output)


def unexplained(student: Tensor, teacher: Tensor) -> Tensor:
    """The share of the teacher's variance that the best linear map from the student misses.

    The map is solved for in each batch, so the model carries no adapter and any widths will do.
    """
    known, wanted = (maps.float().permute(0, 2, 3, 1).flatten(0, 2) for maps in (student, teacher))
    known, wanted = known - known.mean(dim=0), wanted - wanted.mean(dim=0)
    with torch.no_grad():
        gram = known.T @ known
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-6)
        adapter = torch.linalg.solve_ex(gram, known.T @ wanted)[0]
    missed: Tensor = (known @ adapter - wanted).square().sum()
    return missed / wanted.square().sum().clamp(min=1e-6)
