"""Real RTX 4090 engines, compiled by TensorRT-RTX. None of them is run."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from onnx import numpy_helper

from hazehawk import Options, SetupError
from hazehawk.backends.tensorrt import platform
from hazehawk.bundle import STAGES, load_bundle
from hazehawk.cascades import find_gpu
from hazehawk.engines import EngineStore
from hazehawk_data.render import rendered_dataset
from hazehawk_engines.build import build_engines, gpu_graph
from hazehawk_engines.builder import compile_graph, with_input_size
from support import COMMAND, cli, refused, write_visdrone

pytest.importorskip("tensorrt_rtx")
BUILD = ["build", "flight", "--target", "rtx4090"]


def convolution_types(log):
    """The weights' type in each convolution of the final engine."""
    layers = (line for line in log if re.match(r"Name: .*?, LayerType: (correlation|gemm)", line))
    return [re.search(r"Constants: .*?Datatype: (\w+)", line)[1] for line in layers]


@pytest.mark.parametrize(
    ("stage", "precision"), [*((s, "fp16") for s in STAGES), ("detect", "int8")]
)
def test_every_quantised_convolution_really_is_int8(tmp_path, stage, precision):
    model = with_input_size(
        gpu_graph(load_bundle("flight")[stage], precision),
        (640, 384) if stage == "detect" else (96, 192),
    )
    compiled = compile_graph(
        model.SerializeToString(), platform("tensorrt-rtx", 89, ""), tmp_path / "cache"
    )
    types = convolution_types("\n".join(compiled.log).splitlines())
    convolutions = sum(node.op_type == "Conv" for node in model.graph.node)
    kept_fp16 = {"int8": 2, "fp16": convolutions}[precision]
    assert types.count("Int8") == convolutions - kept_fp16
    assert set(types) <= {"Int8", "Half"} and "Half" in types
    zero_points = [
        numpy_helper.to_array(t) for t in model.graph.initializer if t.name.endswith(".zero")
    ]
    assert not any(zero.any() for zero in zero_points)


def test_shapes_follow_size_and_frame_and_the_side_file_says_so():
    paths = cli(*BUILD, "--size", 960, "--frame", "1280x720", "--frame", "1080x1920").stdout.split()
    sides = [json.loads(Path(path).with_suffix(".json").read_text()) for path in paths]
    assert [side["input_wh"] for side in sides] == [[96, 192], [96, 192], [544, 960], [960, 544]]
    assert sides[-1]["platform"]["gpu"] == "sm_89"
    assert sides[-1]["graph_sha256"] == load_bundle("flight")["detect"].graph("fp32").sha256


def test_two_builds_at_once_build_once_and_damage_is_mended(tmp_path):
    command = [*COMMAND, *BUILD, "--out", tmp_path]
    runs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(re.search(r"(\d) built", run.communicate()[1])[1] for run in runs) == ["0", "4"]
    next(tmp_path.glob("dehaze*.plan")).write_bytes(b"cut")
    assert "1 built, 3 cached" in cli(*BUILD, "--out", tmp_path).stderr


def test_calibrating_on_other_images_gives_other_engines(tmp_path):
    images = write_visdrone(tmp_path / "set", rendered_dataset(2))
    words = [*BUILD, "--precision", "int8", "--frame", "1280x720"]
    cli(*words)
    assert "1 built, 2 cached" in cli(*words, "--calibrate", images).stderr
    assert "0 built, 3 cached" in cli(*words, "--calibrate", images).stderr


def test_a_stale_or_foreign_engine_names_both_sides_and_the_remedy():
    build_engines(Options(precision="fp16"), "rtx4090", [(1280, 720)])
    stage, built = load_bundle("flight")["detect"], platform("tensorrt-rtx", 89, "")

    def error(stage=stage, here=built, size=640):
        with pytest.raises(SetupError, match=r"Run: REMEDY$") as caught:
            EngineStore().find(stage, "fp16", here, size, "REMEDY")
        return str(caught.value)

    assert re.search(
        f"{built.library_version} on sm_89; this is .* 9.9 ",
        error(here=replace(built, library_version="9.9")),
    )
    assert re.search("sm_89; this is .* sm_87", error(here=replace(built, gpu="sm_87")))
    assert "this is abcdef" in error(
        replace(stage, graphs={"fp32": replace(stage.graph("fp32"), sha256="abcdef")})
    )
    assert "for size 960" in error(size=960)


@pytest.mark.skipif(bool(find_gpu()), reason="there is a GPU")
def test_without_a_gpu_nothing_pretends_to_have_one(tmp_path):
    assert "--target rtx4090" in refused("build", "flight")
    assert "no GPU" in refused("verify", "flight")
    assert "no NVIDIA GPU" in refused("bench", "--backend", "tensorrt", "--frames", 1)
