import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from hazehawk import Detections
from hazehawk_data.dataset import Sample
from hazehawk_data.degrade import degrade
from hazehawk_data.render import rendered_dataset
from hazehawk_data.scoring import psnr, score_detections, score_heights, ssim
from support import DATA, cli, needs_data, records, write_visdrone

A, B, ELSEWHERE, REGION = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60], [100, 0, 200, 99]


def score(boxes, scores, max_det=500):
    truth = Sample(
        "", Path(), np.array([A, B, REGION, [110, 5, 120, 15]], np.float32), np.array([0, 0, -1, 0])
    )
    found = Detections(
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array(scores),
        np.zeros(len(scores), int),
        ("car", "bus"),
    )
    return score_detections([(found, truth)], found.classes, 0.5, max_det)


@pytest.mark.parametrize(
    ("boxes", "scores", "ap50", "precision", "recall"),
    [
        ([], [], 0, None, 0),
        ([A, B], [0.9, 0.8], 100, 100, 100),
        ([[150, 50, 160, 60], A, B], [0.95, 0.9, 0.8], 100, 100, 100),
        ([A, ELSEWHERE, B], [0.9, 0.8, 0.3], (51 + 50 * 2 / 3) / 1.01, 50, 50),
        ([A, A], [0.9, 0.8], 51 / 1.01, 50, 50),
    ],
    ids=["nothing", "all", "ignored region", "false alarm", "duplicate"],
)
def test_figures_match_a_count_by_hand(boxes, scores, ap50, precision, recall):
    figures = score(boxes, scores)
    assert figures["ap50"] == figures["ap_small"] == pytest.approx(ap50, abs=0.01)
    assert (figures["precision"], figures["recall"]) == (precision, recall)
    assert figures["per_class"]["bus"]["ap50"] is None


def test_more_than_a_hundred_detections_count():
    assert score([ELSEWHERE] * 198 + [A, B], np.linspace(1, 0.6, 200))["ap50"] == 1


def test_psnr_and_ssim_match_scikit_image(image):
    other = degrade(image, "dark")
    assert psnr(other, image) == pytest.approx(peak_signal_noise_ratio(image, other))
    expected = structural_similarity(
        image, other, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert ssim(other, image) == pytest.approx(expected, abs=1e-4)


def test_eval_scores_labelled_images_and_restoration(tmp_path):
    folder = write_visdrone(tmp_path, rendered_dataset(4))
    report = json.loads(
        cli("eval", folder, "--degrade", "haze", "--classes", "car", "--json").stdout
    )
    assert list(report["per_class"]) == ["car"]
    assert report["ap50"] > 80 and report["psnr"] > report["input_psnr"] + 5


def test_eval_scores_pairs(tmp_path, image):
    for name, pixels in (("low", image // 3), ("high", image)):
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "1.png"), pixels)
    report = json.loads(cli("eval", tmp_path, "--json").stdout)
    assert report["psnr"] > report["input_psnr"] + 8


def test_the_demo_says_it_is_synthetic_and_finds_objects_in_every_weather(tmp_path):
    assert "synthetic" in cli("demo", "--seconds", 2, "--out", tmp_path).stdout
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert len(records((tmp_path / "detections.jsonl").read_text())) == summary["frames"] == 30
    assert min(phase["auto"]["recall"] for phase in summary["phases"].values()) > 40
    assert cv2.imread(str(tmp_path / "demo.png")).shape == (540, 1920, 3)


@needs_data
def test_the_real_night_flight_is_brightened_and_seen():
    report = json.loads(cli("eval", DATA / "visdrone/night", "--json").stdout)
    assert report["ap50"] >= 21 and report["enhanced_images"] == report["images"]


def test_recall_by_height_counts_scaled_objects_and_sure_boxes():
    boxes = np.float32([[0, 0, 5, 10], [20, 0, 25, 11], [40, 0, 60, 80], [90, 0, 99, 9]])
    truth = Sample("a", None, boxes[:3], np.zeros(3, np.intp))
    found = Detections(
        boxes[[0, 3, 2]], np.float32([0.9, 0.8, 0.2]), np.zeros(3, np.intp), ("person",)
    )
    report = score_heights([(found, truth)] * 2, [0.5, 0.5], 0.5)
    bands = [tuple(band.values()) for band in report["by_height"] if band["objects"]]
    assert bands == [(4, 4, 50), (32, 2, 0)] and report["false_alarms_per_image"] == 1
