"""The kernels' arithmetic, built for the host, against the CPU path."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import pytest

from hazehawk import Options, Picture
from hazehawk.boxes import decode, decode_grid
from hazehawk.bundle import FILTERS, boxes_contract
from hazehawk.cuda import layout
from hazehawk.picture import fit, yuv_to_bgr
from hazehawk.plan import Plan
from hazehawk.tone import PAD_LEVEL, Tone, thumbnail_panels


def call(kernel, *arrays):
    kernel(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))


def job(picture, content_wh):
    fields = []
    for plane in picture.planes:
        for channel in np.atleast_3d(plane).transpose(2, 0, 1):
            fields += [channel.ctypes.data, *channel.strides, *channel.shape[::-1]]
    is_yuv = len(picture.planes) > 1
    colours = yuv_to_bgr(picture.matrix, picture.full_range) if is_yuv else np.eye(3, 4)
    return np.frombuffer(layout.JOB.pack(*fields, *colours.flat, *content_wh, 0, 1), np.uint8)


def rules(plan, input_wh):
    return np.frombuffer(layout.rules(plan, input_wh), np.uint8)


def test_python_and_the_kernels_agree_on_struct_sizes(host_kernels):
    plan = Plan.of(Options())
    assert list((ctypes.c_int * 6).in_dll(host_kernels, "struct_sizes")) == [
        layout.JOB.size,
        len(layout.rules(plan, (32, 32))) - 4 * len(plan.selection.classes),
        layout.CORRECTION.itemsize,
        layout.report(0).itemsize,
        layout.scratch_bytes(0),
        len(layout.box_rules(plan, 0)),
    ]


@pytest.mark.parametrize(
    "size_wh", [(1920, 1080), (1280, 720), (853, 481), (90, 333), (2703, 1521), (1, 1)], ids=str
)
@pytest.mark.parametrize("kind", ["bgr", "nv12", "i420"])
def test_thumbnail_and_fused_pass_match_the_cpu(host_kernels, image, size_wh, kind):
    rng, plan = np.random.default_rng(0), Plan.of(Options(size=320))
    pitched = np.pad(cv2.resize(image, size_wh), ((0, 0), (0, 5), (0, 0)))[:, :-5]
    yuv = cv2.cvtColor(pitched, cv2.COLOR_BGR2YUV)
    y, uv = yuv[..., 0].copy(), yuv[::2, ::2, 1:].copy()
    planes = {"bgr": [pitched], "nv12": [y, uv], "i420": [y, uv[..., 0], uv[..., 1]]}[kind]
    picture = Picture.from_planes(*planes, matrix="bt709", full_range=kind == "i420")
    width, height = content_wh = fit(size_wh, 320)
    content, input_wh = picture.bgr(content_wh), plan.input_wh(content_wh)

    thumbnail = np.empty((3, 64, 96, 3), np.float16)
    call(host_kernels.thumbnail, job(picture, content_wh), thumbnail)
    assert np.abs(thumbnail - thumbnail_panels(content)).mean((1, 2, 3), float).max() < 1.2

    tone = Tone(
        *rng.uniform([[[[1]]], [[[-60]]]], [[[[2]]], [[[0]]]], (2, 8, 12, 3)).astype(np.float32)
    )
    report = np.zeros(1, layout.report(1))
    report["correction"] = (tone.gain, tone.offset, (1, 0), 0)
    out = np.full((input_wh[1], input_wh[0], 3), np.nan, np.float16)
    call(host_kernels.prepare, job(picture, content_wh), rules(plan, input_wh), report, out)
    assert np.abs(out[:height, :width] - tone.apply(content)).mean(dtype=float) < 1.2
    assert (out[height:] == PAD_LEVEL).all() and (out[:, width:] == PAD_LEVEL).all()


def select(kernels, plan, grid, input_wh, content_wh):
    report = np.zeros(1, layout.report(plan.selection.max_det))
    scratch = np.zeros(layout.scratch_bytes(grid.size), np.uint8)
    picture = Picture.from_array(np.zeros((2, 2, 3), np.uint8))
    call(kernels.threshold, rules(plan, input_wh), grid, scratch)
    call(
        kernels.select_boxes, job(picture, content_wh), rules(plan, input_wh), grid, scratch, report
    )
    return report[0]


@pytest.mark.parametrize(
    "options",
    [
        {"conf": 1.0},
        {"conf": 0.9},
        {"conf": 0.5, "classes": "car,bus"},
        {"conf": 0.001, "max_det": 4096},
        {"max_det": 3},
    ],
    ids=str,
)
def test_box_selection_matches_the_cpu(host_kernels, options):
    plan, input_wh, content_wh = Plan.of(Options(**options)), (160, 96), (160, 83)
    grid = np.random.default_rng(1).normal(0, 0.5, layout.grid_shape(plan, input_wh)[1:])
    grid[..., :40] = grid[..., :40] * 4 - 2
    grid = grid.astype(np.float16)
    expected = decode_grid(grid.astype(np.float32), plan.selection, content_wh, content_wh)
    report = select(host_kernels, plan, grid, input_wh, content_wh)
    found = report["found"][: report["count"]]
    assert found["class_id"].tolist() == expected.class_ids.tolist()
    assert found["box"] == pytest.approx(expected.boxes_xyxy, abs=1e-3)
    assert not report["non_finite"]


def test_a_nan_anywhere_in_the_output_is_reported(host_kernels):
    plan = Plan.of(Options())
    grid = np.full(layout.grid_shape(plan, (32, 32)), -9, np.float16)
    grid.flat[-1] = np.nan
    assert select(host_kernels, plan, grid, (32, 32), (32, 32))["non_finite"]


def boxes_plan(contract, **options):
    plan = Plan.of(Options(**options))
    return replace(plan, detector=replace(plan.detector, contract=contract))


def box_rules(plan, rows):
    return np.frombuffer(layout.box_rules(plan, rows), np.uint8)


@pytest.mark.parametrize("size_wh", [(848, 480), (45, 70), (1, 1)], ids=str)
@pytest.mark.parametrize("resize_rule", ["centred", "stretch"])
@pytest.mark.parametrize("name", FILTERS)
def test_each_filter_and_place_matches_the_cpu(host_kernels, size_wh, resize_rule, name):
    plan = boxes_plan(boxes_contract(64, None, resize=resize_rule, filter=name), size=150)
    noise = np.random.default_rng(0).integers(0, 256, (*size_wh[::-1], 3), np.uint8)
    nv12 = Picture.from_planes(noise[..., 0], noise[::2, ::2, 1:] // 4 + 96)
    for picture in (Picture.from_array(noise), nv12):
        content_wh = plan.content_wh(size_wh)
        input_wh = plan.input_wh(content_wh)
        (left, top), (width, height) = np.subtract(input_wh, content_wh) // 2, content_wh
        expected = np.full((*input_wh[::-1], 3), PAD_LEVEL)
        expected[top : top + height, left : left + width] = plan.scaled(picture) // 2
        report = np.zeros(1, layout.report(1))
        report["correction"] = (0.5, -0.25, (1, 0), 0)
        out = np.full(expected.shape, np.nan, np.float16)
        given = job(picture, content_wh), rules(plan, input_wh), report, out, box_rules(plan, 0)
        call(host_kernels.prepare_rows, *given)
        assert np.abs(out - expected).mean() < 0.4


def select_rows(kernels, plan, rows, input_wh, content_wh):
    report = np.zeros(1, layout.report(plan.selection.max_det))
    scratch = np.zeros(layout.scratch_bytes(rows.size), np.uint8)
    frame = job(Picture.from_array(np.zeros((2, 2, 3), np.uint8)), content_wh)
    fixed, how = rules(plan, input_wh), box_rules(plan, len(rows))
    call(kernels.threshold_rows, fixed, rows, scratch, how)
    call(kernels.select_rows, frame, fixed, rows, scratch, report, how)
    return report[0]


@pytest.mark.parametrize(
    "options", [{"conf": 1.0}, {"classes": "car,bus"}, {"conf": 0.001, "max_det": 4096}], ids=str
)
@pytest.mark.parametrize("nms_iou", [None, 0.7])
@pytest.mark.parametrize("best_class", [False, True])
def test_row_selection_matches_the_cpu(host_kernels, options, nms_iou, best_class):
    contract = boxes_contract(32, nms_iou, best_class=best_class, resize="centred")
    plan, rng = boxes_plan(contract, **options), np.random.default_rng(2)
    input_wh, content_wh = (2048, 96), (2048, 71)
    corners = rng.uniform((1900, -10), (2040, 90), (500, 2))
    logits = rng.normal(-2, 2, (500, 10)).round(1)  # with ties
    rows = np.hstack([corners, corners + rng.uniform(20, 30, (500, 2)), logits]).astype(np.float32)
    expected = decode(rows, contract, plan.selection, content_wh, content_wh, (0, 12))
    report = select_rows(host_kernels, plan, rows, input_wh, content_wh)
    found = report["found"][: report["count"]]
    assert found["class_id"].tolist() == expected.class_ids.tolist()
    assert found["box"] == pytest.approx(expected.boxes_xyxy, abs=1e-3)
    assert not report["non_finite"]
    rows[-1, 0] = np.inf
    assert select_rows(host_kernels, plan, rows, input_wh, content_wh)["non_finite"]


@pytest.mark.parametrize("capability", [87, 89, 90, 110])
def test_nvrtc_compiles_the_kernels_without_headers(capability):
    pytest.importorskip("cuda.bindings")
    from hazehawk.cuda.driver import compile_kernels

    cubin = compile_kernels(capability)
    assert cubin.startswith(b"\x7fELF") and b"select_boxes" in cubin


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_cmake_compiles_the_kernels_for_every_target(cmake_build):
    subprocess.run(["cmake", "--build", cmake_build, "--target", "cubins", "-j2"], check=True)
    assert {"sm_87", "sm_89", "sm_90"} <= {
        p.name.split(".")[1] for p in cmake_build.glob("*.cubin")
    }
