"""Learning from the features of the shipped `flight` detector."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hazehawk_train.flight import Detector
from hazehawk_train.teacher import unexplained


def distillation_loss(
    teacher: Detector, images: Tensor, backbone: Sequence[Tensor], neck: Sequence[Tensor]
) -> Tensor:
    with torch.no_grad():
        at8, merged16, merged8 = teacher.features(images)
        both16 = torch.cat([teacher.levels[1](at8), merged16], dim=1)
    return (
        unexplained(backbone[1], at8) / 2
        + unexplained(neck[1], both16) / 2
        + unexplained(neck[0], merged8)
    )
