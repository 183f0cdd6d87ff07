"""From a PyTorch model to the FP32 ONNX graph of a stage, checked against the model."""

from __future__ import annotations

import copy
import logging
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.errors import HazehawkError
from hazehawk.picture import Floats, Size
from hazehawk.tone import PANELS_WH, THUMBNAIL_WH, thumbnail_panels
from hazehawk_data.degrade import degrade
from hazehawk_data.render import Flight
from hazehawk_engines.half import store_weights_as_half, with_nodes
from hazehawk_train.detector import BoxDetector
from hazehawk_train.flight import Detector
from hazehawk_train.tone_nets import ToneNet

OPSET = 19  # the first with FP16 Q/DQ; TensorRT 10.3 reads it
IR_VERSION = 9
_TOLERANCE = 0.03  # of each output channel's largest value; FP16 weights alone can cost 0.01
_COORDINATE_SCALE_PX = 25
_SAME_QUERIES = 0.9  # near ties may fall either way where a model picks its best queries


class _DetectStage(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = copy.deepcopy(detector)
        self.detector.fold_calibration()
        with torch.no_grad():  # in the weights, scaling costs nothing and the input stays bytes
            next(self.detector.stem.parameters()).div_(255)

    def forward(self, image: Tensor) -> Tensor:
        grid: Tensor = self.detector(image.permute(0, 3, 1, 2))
        return grid


class _BoxesStage(nn.Module):
    def __init__(self, detector: BoxDetector) -> None:
        super().__init__()
        self.detector = detector
        (slope, intercept), count = detector.calibration.tolist(), len(detector.config.classes)
        self._slopes = torch.tensor([1.0] * 4 + [slope] * count)
        self._intercepts = torch.tensor([0.0] * 4 + [intercept] * count)

    def forward(self, image: Tensor) -> Tensor:
        rows = self.detector.boxes(image.permute(0, 3, 1, 2) * (1 / 255))
        return rows * self._slopes + self._intercepts


class _MapsStage(nn.Module):
    """One output of seven channels: gain, offset in pixel levels, and the gate's logit."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        gain, offset, gate = self.network(image.permute(0, 3, 1, 2) * (1 / 255))
        gate = gate + torch.zeros(1, 1, *gain.shape[2:])
        return torch.cat([gain, offset * 255, gate], dim=1).permute(0, 2, 3, 1)


def export_graph(model: nn.Module) -> bytes:
    """A detector's graph takes any size that is a multiple of its stride."""
    stage: nn.Module
    reference: nn.Module
    if isinstance(model, BoxDetector):
        stage, reference = _BoxesStage(model.folded()), _BoxesStage(model).eval()
    else:
        stage = _DetectStage(model) if isinstance(model, Detector) else _MapsStage(model)
        reference = stage
    if isinstance(model, Detector | BoxDetector):
        sizes = [(320, 192), (3 * model.STRIDE, 256)]
        rows, columns = torch.export.Dim("rows", max=512), torch.export.Dim("columns", max=512)
        dynamic = ({1: model.STRIDE * rows, 2: model.STRIDE * columns},)
    else:
        assert isinstance(model, ToneNet)
        sizes, dynamic = [PANELS_WH if model.config.extremes else THUMBNAIL_WH], None
    graph = traced(stage, torch.zeros(1, sizes[0][1], sizes[0][0], 3), dynamic)
    for size_wh in sizes:
        check_graph(graph, reference, size_wh)
    return graph


def traced(stage: nn.Module, example: Tensor, dynamic: Any = None) -> bytes:
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            stage.eval(), (example,), input_names=["image"], output_names=["output"],
            opset_version=OPSET, dynamic_shapes=dynamic, verbose=False,
        )  # fmt: skip
    assert program is not None
    return bytes(store_weights_as_half(_stripped(program.model_proto)).SerializeToString())


def check_graph(graph: bytes, stage: nn.Module, size_wh: Size) -> None:
    is_maps = isinstance(stage, _MapsStage)
    clear = Flight(size_wh=(320, 192) if is_maps else size_wh).frame(0).read().bgr()
    runner = OnnxRuntimeRunner(graph, size_wh, 1)
    for frame in (clear, degrade(clear, "both")):
        image = np.concatenate(thumbnail_panels(frame))[: size_wh[1]] if is_maps else frame
        with torch.no_grad():
            expected = stage(torch.tensor(image)[None].float())[0].numpy()
        if isinstance(stage, _BoxesStage):
            error = _rows_error(runner(image), expected, ordered=stage.detector.SUPPRESS)
        else:
            scale = np.abs(expected).max(axis=(0, 1)).clip(min=2)
            error = float((np.abs(runner(image) - expected) / scale).max())
        if not error <= _TOLERANCE:
            raise HazehawkError(f"the ONNX graph differs from the PyTorch model by {error:.1%}")


def _rows_error(rows: Floats, expected: Floats, *, ordered: bool) -> float:
    if rows.shape != expected.shape:
        return 1.0
    scale = np.abs(expected).max(axis=0).clip(min=2)
    scale[:4] = _COORDINATE_SCALE_PX
    if ordered:
        return float((np.abs(rows - expected) / scale).max())
    nearest = [(np.abs(rows - row) / scale).max(axis=1).min() for row in expected]
    return float(np.quantile(nearest, _SAME_QUERIES))


def _stripped(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without the exporter's notes, which name the paths of the machine that exported."""
    model.ir_version = IR_VERSION
    graph = model.graph
    for part in (*graph.node, *graph.initializer, *graph.input, *graph.output):
        del part.metadata_props[:]
        part.ClearField("doc_string")
    return with_nodes(model, list(graph.node))
