"""The graphs of `image` stages, checked against their models."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.bundle import Contract, image_contract
from hazehawk.errors import HazehawkError, InputError
from hazehawk.picture import Floats
from hazehawk.restoring.diffusion import Chain
from hazehawk.restoring.stages import shares, stacked
from hazehawk_data.degrade import degrade
from hazehawk_data.render import Flight
from hazehawk_export.graphs import traced
from hazehawk_train.cidnet.network import Cidnet
from hazehawk_train.lhd.network import Denoiser, DiffDehazeConfig

_TOLERANCE = 2 / 255  # weights are rounded to FP16


class ImageGraph(nn.Module):
    def __init__(self, network: Cidnet | Denoiser) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        planes = image.permute(0, 3, 1, 2)
        if isinstance(self.network, Cidnet):
            restored: Tensor = self.network(planes)
        else:
            state, condition, estimate, row = torch.split(planes, planes.shape[2] // 3, dim=2)
            restored = self.network(state, row[:, :1, :, :1], condition, estimate)
        return restored.permute(0, 2, 3, 1)


def contract_of(model: Cidnet | Denoiser) -> Contract:
    if isinstance(model, Cidnet):
        return image_contract("image", model.config.input_wh, guided=model.config.guided)
    if not isinstance(model.config, DiffDehazeConfig):
        raise InputError("hazegen adds haze for lhd to learn from, and is no stage; export lhd")
    return image_contract("diffusion", model.config.input_wh, guided=model.config.guided)


def export_image_graph(model: Cidnet | Denoiser) -> bytes:
    stage, given = ImageGraph(model).eval(), example_input(model)
    example = torch.tensor(given)[None]
    graph = traced(stage, example)
    with torch.no_grad():
        expected = stage(example)[0].numpy()
    error = np.abs(OnnxRuntimeRunner(graph, (0, 0), 1)(given) - expected).max()
    if not error <= _TOLERANCE:
        raise HazehawkError(f"the ONNX graph differs from the PyTorch model by {error:.1%}")
    return graph


def example_input(model: Cidnet | Denoiser) -> Floats:
    """A rendered street at dusk or in haze, as the stage's graph takes it."""
    clear = Flight(size_wh=model.config.input_wh).frame(0).read().bgr()
    if isinstance(model, Cidnet):
        return shares(degrade(clear, "dark"))
    estimate, hazy = shares(clear), shares(degrade(clear, "haze"))
    return stacked(Chain(50, 0).noised(estimate, 20), 1.2, hazy, estimate)
