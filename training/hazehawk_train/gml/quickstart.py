"""What lets YOLO-GML learn in a few thousand steps: its first weights, and a teacher."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.flight import Detector
from hazehawk_train.gml.blocks import C3k2, Conv
from hazehawk_train.gml.network import YoloGml
from hazehawk_train.teacher import unexplained

_NEARLY_LINEAR = 1.0  # a shift that keeps most of a normalised input clear of SiLU's bend
_LIKE_RELU = 6.0  # magnified, SiLU is close to ReLU; the next normalisation undoes the factor
_TOP_DOWN = 0.25
_FOREGROUND = 0.2  # the share of cells in which the teacher sees the most


@torch.no_grad()
def start_shallow(model: YoloGml) -> None:
    """Let the 1x1 layers pass their input on, and the deep levels add little to the finest."""
    for layer in model.modules():
        if isinstance(layer, Conv) and isinstance(layer[2], nn.SiLU):
            weight, _, shift = layer.parameters()
            weight.copy_(nn.init.orthogonal_(torch.empty(weight.shape)).to(weight) * (weight != 0))
            shift.fill_(_NEARLY_LINEAR if weight.shape[2] == 1 else 0)
    for block in (model.up16, model.up8):
        weight = next(block.parameters())
        weight[:, : weight.shape[1] // 2] *= _TOP_DOWN


@torch.no_grad()
def lend_layers(teacher: Detector, student: YoloGml) -> None:
    """Its first three convolutions. The student's block among them becomes an identity."""
    width, block = student.config.width, student.stem[2]
    assert isinstance(block, C3k2)
    if teacher.config.widths[:3] != (width, 2 * width, 4 * width):
        return
    ours = [student.stem[0], student.stem[1], student.stages[0].get_submodule("0")]
    theirs = [*teacher.stem, teacher.levels[0].get_submodule("0")]
    for layer, source in zip(ours, theirs, strict=True):
        (weight, scale, shift), known = layer.parameters(), list(source.parameters())
        weight.zero_()[:, : known[0].shape[1]] = known[0]
        scale.copy_(_LIKE_RELU * known[1])
        shift.copy_(_LIKE_RELU * known[2])
    # The block normalises each channel, so the layer after it puts the scale back.
    spread = student.stem[1].get_parameter("1.weight").abs()
    weight[:, : len(spread)] *= (spread / spread.mean())[:, None, None]
    for layer in (block.split, block.merge):
        kernel, _, bias = (part[: len(spread)] for part in layer.parameters())
        nn.init.dirac_(kernel)
        bias.fill_(1.5 * _NEARLY_LINEAR)


def imitation_loss(
    teacher: Detector, images: Tensor, backbone: Sequence[Tensor], neck: Sequence[Tensor]
) -> Tensor:
    """How much of the teacher's features is missed: everywhere, and again near objects."""
    with torch.no_grad():
        at8, at16, merged8 = teacher.features(images)
        logits = teacher.head(teacher.widen(merged8))[:, : teacher.logit_channels]
        interest = F.avg_pool2d(logits.amax(dim=1).sigmoid(), 3, 1, 1).flatten()
        cells = interest.topk(int(_FOREGROUND * len(interest))).indices

    def foreground(maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(0, 2)[cells, :, None, None]

    everywhere = unexplained(backbone[1], at8) + unexplained(neck[1], at16)
    everywhere = everywhere + unexplained(neck[0], merged8)
    return everywhere / 3 + unexplained(foreground(neck[0]), foreground(merged8))
