"""The shipped `flight` detector as a teacher of other detectors."""

from __future__ import annotations

import torch
from torch import Tensor

from hazehawk_data import visdrone
from hazehawk_data.dataset import Dataset
from hazehawk_train.flight import Detector

TEACHER = "flight"
_RIDGE = 0.01


def teacher_for(train: Dataset, device: torch.device) -> Detector | None:
    """None for other classes: its terms would pass to weights that owe nothing to VisDrone."""
    from hazehawk_train.checkpoint import load_checkpoint  # it imports the table of models

    if train.classes != visdrone.CLASSES:
        return None
    model = load_checkpoint(TEACHER).model
    assert isinstance(model, Detector)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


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
