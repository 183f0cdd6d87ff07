import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hazehawk import Detections
from hazehawk_data.dataset import IGNORED, OTHER, Sample
from hazehawk_data.evaluate import in_classes
from hazehawk_data.readers import open_dataset
from hazehawk_data.render import rendered_dataset
from hazehawk_data.scoring import score_detections
from hazehawk_data.toolkit import score_as_visdrone
from support import cli, write_visdrone

CLASSES = CAR, BUS = "car", "bus"


def outcome(truths, claims):
    """Truths are a box, a class and whether it counts; claims a box, a score and a class."""
    truths, claims = (np.array(rows, np.float32).reshape(-1, 6) for rows in (truths, claims))
    held = truths[:, 4].astype(np.intp)
    sample = Sample("", Path(), truths[:, :4], np.where(truths[:, 5], held, IGNORED), held)
    return Detections(claims[:, :4], claims[:, 4], claims[:, 5].astype(np.intp), CLASSES), sample


def as_visdrone(*outcomes):
    return score_as_visdrone(outcomes, [(400, 400)] * len(outcomes), CLASSES, 0.5)


def test_visdrone_figures_match_a_case_worked_by_hand():
    first = outcome(
        [
            [10, 10, 30, 30, 0, 1],
            [50, 10, 70, 30, 0, 1],
            [100, 10, 140, 50, 0, 0],  # a car of score 0: it excuses, and is never found
            [200, 10, 220, 30, OTHER, 0],
            [300, 100, 308, 200, IGNORED, 0],  # two regions, each 40% of what follows
            [312, 100, 320, 200, IGNORED, 0],
            [300, 120, 320, 140, 1, 1],
        ],
        [
            [300, 150, 320, 170, 0.95, 0],  # dropped
            [10, 10, 30, 30, 0.9, 0],  # right
            [105, 15, 115, 25, 0.85, 0],  # excused
            [200, 10, 220, 30, 0.8, 0],  # wrong
            [50, 10, 70, 24.4, 0.6, 0],  # IoU 0.72: right at five of the ten thresholds
        ],
    )
    second = outcome(
        [[10, 10, 30, 30, 0, 1], [50, 50, 90, 90, 1, 1]],
        [[10, 10, 30, 30, 0.7, 0], [200, 200, 240, 240, 0.45, 1], [50, 50, 90, 90, 0.4, 1]],
    )
    # Four cars: right, wrong, right, and then right or wrong. One bus: wrong, right.
    car50, car75, bus = (1 + 3 / 4 + 3 / 4) / 4, (1 + 2 / 3) / 4, 1 / 2

    def weighted(car, bus):  # cars are in two images, buses in one
        return pytest.approx(100 * (2 * car + bus) / 3, abs=0.01)

    figures = as_visdrone(first, second)
    assert figures["ap50"] == weighted(car50, bus)
    assert figures["ap75"] == weighted(car75, bus)
    assert figures["ap"] == weighted((car50 + car75) / 2, bus)
    assert figures["ar1"] == weighted(2 / 4, 0)
    assert figures["ar10"] == figures["ar500"] == weighted(2.5 / 4, 1)
    assert (figures["precision"], figures["recall"], figures["objects"]) == (75, 60, 5)


@pytest.mark.parametrize(("before", "recall"), [(499, 100), (500, 0)])
def test_visdrone_counts_an_images_first_500_detections_over_all_classes(before, recall):
    claims = [[50, 50, 60, 60, 0.9, 1]] * before + [[10, 10, 30, 30, 0.8, 0]]
    figures = as_visdrone(outcome([[10, 10, 30, 30, 0, 1]], claims))
    assert (figures["ar500"], figures["ar100"]) == (recall, 0)
    assert figures["per_class"][BUS]["ap"] is None


@pytest.mark.parametrize(("left", "precision"), [(93, 50), (94, 100), (115, 100), (116, 50)])
def test_visdrone_regions_reach_one_pixel_further_left(left, precision):
    truths = [[100, 100, 120, 200, IGNORED, 0], [10, 10, 30, 30, 0, 1]]
    claims = [[left, 120, left + 10, 130, 0.9, 0], [10, 10, 30, 30, 0.8, 0]]
    assert as_visdrone(outcome(truths, claims))["precision"] == precision


def test_visdrone_scores_nothing_as_nothing():
    assert as_visdrone(outcome([], []))["ap"] is None
    assert as_visdrone(outcome([[1, 1, 9, 9, 0, 1]], []))["ap"] == 0


def test_a_crowd_excuses_only_its_own_class_and_hides_no_object():
    truths = [[0, 0, 100, 100, 0, 0], [10, 10, 20, 20, 0, 1], [200, 0, 220, 20, 1, 1]]
    claims = [[50, 50, 60, 60, 0.9, 0], [50, 50, 60, 60, 0.9, 1]]
    claims += [[10, 10, 20, 20, 0.8, 0], [200, 0, 220, 20, 0.8, 1]]
    figures = score_detections([outcome(truths, claims)], CLASSES, 0.5, 500)
    assert [figures["per_class"][name]["ap50"] for name in CLASSES] == [100, 50]
    assert (figures["precision"], figures["recall"]) == (66.67, 100)


def test_classes_match_by_name_however_it_is_written():
    found, sample = outcome(
        [[0, 0, 9, 9, k, k >= 0] for k in (0, 1, 2, OTHER)], [[0, 0, 9, 9, 1, 1]]
    )
    found, sample = in_classes(found, sample, ("Bus", "boat", "CAR"), ("Bus", "CAR"))
    assert found.labels == ["Bus"]
    assert (sample.class_ids.tolist(), sample.held_ids.tolist()) == ([0, 1, -1], [0, 1, OTHER])


def test_eval_and_pack_name_their_split_and_keep_what_the_protocols_need(tmp_path):
    root, rendered = tmp_path / "set", rendered_dataset(2)
    shutil.copytree(write_visdrone(root / "train", rendered), root / "val")
    with (root / "val/annotations" / f"{rendered.samples[0].name}.txt").open("a") as file:
        file.write("1,1,9,9,0,11,0,0\n")
    report = json.loads(cli("eval", root, "--protocol", "visdrone", "--json").stdout)
    assert (report["protocol"], report["split"]) == ("visdrone", "val")
    assert report["ap50"] > 60 and report["ar500"] > report["ar1"]
    cli("pack", f"{root}:val", "--out", tmp_path / "shards")
    assert open_dataset(tmp_path / "shards").samples[0].held_ids[-1] == OTHER
