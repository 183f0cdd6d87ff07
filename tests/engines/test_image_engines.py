"""`image` stages as RTX 4090 engines, compiled by TensorRT-RTX. None of them is run."""

import json
from pathlib import Path

import cv2
import onnx
import pytest

from hazehawk.bundle import load_bundle
from hazehawk_engines.build import gpu_graph
from support import cli


def test_cidnets_sums_over_pixels_stay_fp32():
    model = gpu_graph(load_bundle("cidnet")["illumination"], "fp16")
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for operators, expected in (
        (("MatMul", "ReduceL2", "LayerNormalization"), onnx.TensorProto.FLOAT),
        (("Conv",), onnx.TensorProto.FLOAT16),
    ):
        for operator in operators:
            assert {types[n.output[0]] for n in graph.node if n.op_type == operator} == {expected}


def test_both_compile_and_stay_fp16_beside_a_calibrated_int8_detector(tmp_path, image):
    pytest.importorskip("tensorrt_rtx")
    cv2.imwrite(str(tmp_path / "a.png"), image)
    paths = cli(
        "build", "flight", "--target", "rtx4090", "--dehaze", "lhd", "--illumination", "cidnet",
        "--precision", "int8", "--calibrate", tmp_path / "a.png", "--size", 64, "--frame", "64x64",
    ).stdout.split()  # fmt: skip
    sides = [json.loads(Path(path).with_suffix(".json").read_text()) for path in paths]
    assert [(side["stage"], side["precision"], side["input_wh"]) for side in sides] == [
        ("dehaze", "fp16", [320, 577]),
        ("illumination", "fp16", [704, 416]),
        ("detect", "int8", [64, 64]),
    ]
