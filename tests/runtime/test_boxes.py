"""The `boxes` contract: its manifest, its shapes and its decoder."""

# ruff: noqa: E501

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from hazehawk import InputError, Options, SetupError, filters
from hazehawk.boxes import Selection, decode_boxes
from hazehawk.bundle import SHIPPED, Stage, boxes_contract, load_bundle, write_bundle
from hazehawk.plan import Plan
from support import iou

ROWS = np.array(
    [[10, 10, 30, 30, 3, 1], [11, 10, 31, 30, 2, -9], [90, 40, 120, 70, -9, 0.5], [0, 55, 9, 60, 4, 4]],
    np.float32,
)  # fmt: skip
BOTH = Selection.of(("a", "b"), 0.5, 100)


def bundle(folder, contract):
    write_bundle(folder, [(Stage("detect", contract, "", "", ("a", "b")), {"fp32": b""})])
    return folder


@pytest.mark.parametrize(
    ("nms_iou", "best_class", "lefts", "labels"),
    [
        (None, False, [20, 22, 20, 180], "aabb"),
        (0.7, False, [20, 20, 180], "abb"),
        (0.95, True, [20, 22, 180], "aab"),
        (0.7, True, [20, 180], "ab"),
    ],
)
def test_rows_become_clipped_boxes_in_the_frames_pixels(nms_iou, best_class, lefts, labels):
    found = decode_boxes(ROWS, BOTH, (100, 50), (200, 100), nms_iou, best_class=best_class)
    assert (found.boxes_xyxy[:, 0].tolist(), "".join(found.labels)) == (lefts, labels)
    assert found.boxes_xyxy[-1].tolist() == [180, 80, 200, 100]
    assert found.scores[0] == pytest.approx(0.9526, abs=1e-4)


def test_an_unwanted_best_class_does_not_give_way_to_the_second():
    only_b = Selection.of(("a", "b"), 0.5, 100, ("b",))
    assert len(decode_boxes(ROWS, only_b, (100, 50), (100, 50), 0.7, best_class=True)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_suppression_is_greedy_within_each_class(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 50, (60, 2))
    rows = np.hstack([corners, corners + rng.uniform(20, 40, (60, 2)), rng.normal(size=(60, 2))])
    expected = []
    for _, row, k in sorted((-x, *at) for at, x in np.ndenumerate(rows[:, 4:]) if x >= 0):
        if all(iou(rows[row, :4], rows[r, :4]) <= 0.5 for r, c in expected if c == k):
            expected.append((row, k))
    found = decode_boxes(rows.astype(np.float32), BOTH, (99, 99), (99, 99), 0.5)
    assert found.boxes_xyxy == pytest.approx(rows[[r for r, _ in expected], :4], abs=1e-3)


def test_nothing_found_and_a_wrong_class_count():
    assert not len(decode_boxes(ROWS[:0], BOTH, (9, 9), (9, 9), 0.7, best_class=True))
    with pytest.raises(SetupError, match="names 2 classes; its detector has 1"):
        decode_boxes(ROWS[:, :5], BOTH, (9, 9), (9, 9), None)


def test_a_contract_survives_its_manifest_and_flights_gains_no_field(tmp_path):
    contract = boxes_contract(64, 0.7, resize="centred", native_wh=(128, 64), fixed=True)
    assert load_bundle(bundle(tmp_path / "a", contract))["detect"].contract == contract
    flight = load_bundle("flight").values()
    write_bundle(tmp_path / "b", [(s, {p: g.read() for p, g in s.graphs.items()}) for s in flight])
    old, new = (
        json.loads((folder / "manifest.json").read_text())
        for folder in (SHIPPED / "flight", tmp_path / "b")
    )
    assert old == new


@pytest.mark.parametrize(
    "wrong",
    [{"resize": "crop"}, {"fixed": True}, {"native_wh": (0, 9)}, {"filter": "cubic"}],
    ids=str,
)
def test_a_contract_that_cannot_be_followed_is_refused(tmp_path, wrong):
    with pytest.raises(InputError, match="cannot run"):
        load_bundle(bundle(tmp_path, boxes_contract(32, None, **wrong)))


@pytest.mark.parametrize(
    ("stride", "rest", "options", "content_wh", "input_wh", "origin_xy"),
    [
        (64, {}, {"size": 300}, (300, 169), (320, 192), (0, 0)),
        (32, {"resize": "centred", "native_wh": (960, 960)}, {}, (960, 540), (960, 544), (0, 2)),
        (32, {"resize": "centred", "native_wh": (320, 96), "fixed": True}, {}, (171, 96), (320, 96), (74, 0)),
        (32, {"resize": "stretch", "native_wh": (640, 640)}, {"size": 300}, (320, 320), (320, 320), (0, 0)),
        (1, {"resize": "unpadded", "native_wh": (1333, 800)}, {}, (1333, 750), (1333, 750), (0, 0)),
        (1, {"resize": "unpadded", "native_wh": (1333, 800)}, {"size": 320}, (320, 180), (320, 180), (0, 0)),
    ],
)  # fmt: skip
def test_where_a_1080p_frame_lies(tmp_path, stride, rest, options, content_wh, input_wh, origin_xy):
    plan = Plan.of(Options(bundle(tmp_path, boxes_contract(stride, None, **rest)), **options))
    assert plan.content_wh((1920, 1080)) == content_wh
    assert plan.input_wh(content_wh) == input_wh
    assert plan.origin_xy(content_wh, input_wh) == origin_xy


def test_the_torchvision_filter_is_pytorchs_to_the_bit():
    rng = np.random.default_rng(0)
    for sides in [
        (1, 1, 5, 5),
        (40, 30, 40, 30),
        (136, 77, 133, 75),
        *rng.integers(1, 300, (30, 4)),
    ]:
        width, height, *size_wh = map(int, sides)
        image = rng.integers(0, 256, (height, width, 3), np.uint8)
        planes = torch.tensor(image).permute(2, 0, 1)[None]
        expected = interpolate(planes, size_wh[::-1], mode="bilinear", antialias=True)[0]
        assert np.array_equal(filters.torchvision(image, size_wh), expected.permute(1, 2, 0))


def test_a_fixed_shape_refuses_another_size(tmp_path):
    bundle(tmp_path, boxes_contract(32, None, native_wh=(320, 320), fixed=True))
    assert Plan.of(Options(tmp_path)).options.size == 320
    with pytest.raises(InputError, match="takes only 320x320, not size 960"):
        Plan.of(Options(tmp_path, size=960))


def test_the_papers_models_say_how_to_get_a_bundle_without_loading_torch(tmp_path):
    script = (
        "import sys, hazehawk\n"
        "for name in sys.argv[1:]:\n"
        "    try: hazehawk.Pipeline(name)\n"
        "    except hazehawk.InputError as error: print(error)\n"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "gdeim-sf-n", "yolo-gml-s"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert "hazehawk export gdeim-sf-n --out gdeim-sf-n" in lines[0]
    assert "no weights" in lines[1] and "hazehawk train yolo-gml-s --data" in lines[1]
