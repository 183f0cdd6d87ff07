import json

import cv2
import numpy as np
import pytest

from hazehawk import Detections, InputError, Pipeline
from hazehawk.people import merge_people
from hazehawk_data.render import rendered_dataset
from support import cli, write_visdrone

CLASSES = ("pedestrian", "people", "car")
LEFT, NEAR_LEFT, RIGHT = [0, 0, 10, 20], [1, 0, 11, 20], [50, 0, 60, 20]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], []),
        ([(LEFT, 0.6, 1)], [(LEFT, 0.6, "person")]),
        ([(LEFT, 0.3, 0), (NEAR_LEFT, 0.3, 1)], [([0.5, 0, 10.5, 20], 0.6, "person")]),
        ([(LEFT, 0.9, 1), (LEFT, 0.4, 0)], [(LEFT, 1, "person")]),
        ([(LEFT, 0.4, 0), (RIGHT, 0.3, 1)], [(LEFT, 0.4, "person"), (RIGHT, 0.3, "person")]),
        (
            [(LEFT, 0.5, 2), (LEFT, 0.4, 0), (LEFT, 0.2, 1)],
            [(LEFT, 0.6, "person"), (LEFT, 0.5, "car")],
        ),
    ],
    ids=["none", "one", "a split score", "at most 1", "two people", "a car stays"],
)
def test_two_boxes_on_one_person_become_one(rows, expected):
    boxes, scores, class_ids = ([row[at] for row in rows] for at in range(3))
    found = Detections(
        np.float32(boxes).reshape(-1, 4), np.float32(scores), np.intp(class_ids), CLASSES
    )
    merged = merge_people(found, (*CLASSES, "person"))
    assert merged.labels == [row[2] for row in expected]
    assert merged.scores.tolist() == pytest.approx([row[1] for row in expected])
    assert merged.boxes_xyxy.tolist() == [row[0] for row in expected]


@pytest.mark.parametrize("options", [{}, {"tile": True, "size": 512}], ids=str)
def test_person_finds_whom_either_class_finds_and_leaves_cars_alone(image, options):
    split = Pipeline(classes="pedestrian,people,car", **options).detect(image)
    merged = Pipeline(classes="person,car", **options).detect(image)
    assert set(merged.labels) == {"person", "car"} and merged.scores.min() >= 0.5
    assert merged.labels.count("person") >= split.labels.count("pedestrian") > 0
    assert merged.labels.count("car") == split.labels.count("car")


def test_classes_add_up_whatever_their_case(tmp_path, image):
    cv2.imwrite(str(tmp_path / "a.png"), image)
    record = json.loads(cli("run", tmp_path, "--classes", "Person", "--classes", "CAR").stdout)
    assert {found["label"] for found in record["detections"]} == {"person", "car"}


def test_max_det_counts_merged_people(image):
    assert Pipeline(classes="person", max_det=1).detect(image).labels == ["person"]


def test_person_and_a_part_of_it_are_refused():
    with pytest.raises(InputError, match="person includes people"):
        Pipeline(classes="person,people")


def test_eval_scores_person_against_both_kinds_by_height(tmp_path):
    dataset = rendered_dataset(2, seed=50)
    people = sum(int((sample.class_ids == 0).sum()) for sample in dataset.samples)
    folder = write_visdrone(tmp_path / "set", dataset)
    report = json.loads(cli("eval", folder, "--classes", "person", "--json").stdout)
    assert list(report["per_class"]) == ["person"] and report["recall"] > 30
    assert sum(band["objects"] for band in report["by_height"]) == people > 0
