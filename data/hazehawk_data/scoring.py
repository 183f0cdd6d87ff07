"""Detection scores, by COCO's rules, and image fidelity."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from hazehawk.detections import Detections
from hazehawk.picture import Floats, Pixels
from hazehawk_data.dataset import IGNORED, Sample
from hazehawk_data.matching import claims, drop_ignored, drop_regions, hits

HEIGHTS_PX = (0, 4, 6, 8, 12, 16, 24, 32)  # where each band of `score_heights` starts
MAX_PSNR_DB = 100.0  # for equal images: JSON has no infinity


@dataclass(frozen=True, slots=True)
class Tally:
    """Outcomes at one confidence, at IoU 0.5."""

    right: int = 0
    reported: int = 0
    objects: int = 0

    @classmethod
    def of(cls, found: Detections, sample: Sample) -> Tally:
        found, truth = drop_ignored(found, sample)
        return cls(int(hits(found, truth).sum()), len(found), len(truth.class_ids))

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            self.right + other.right, self.reported + other.reported, self.objects + other.objects
        )

    def figures(self) -> dict[str, float | None]:
        return {
            "precision": percent(self.right / self.reported) if self.reported else None,
            "recall": percent(self.right / self.objects) if self.objects else None,
        }


def score_detections(
    outcomes: list[tuple[Detections, Sample]], classes: tuple[str, ...], conf: float, max_det: int
) -> dict[str, Any]:
    """AP, precision and recall in percent. A figure with nothing to measure is None.

    Detections and samples both index `classes`. Precision and recall count scores from `conf` up.
    """
    from faster_coco_eval import COCO, COCOeval_faster

    truths: list[dict[str, Any]] = []
    reported: list[dict[str, Any]] = []
    for image_id, outcome in enumerate(outcomes):
        found, truth = drop_regions(*outcome)
        rows = _coco_rows(image_id, truth.boxes_xyxy, truth.held_ids.tolist())
        crowds = (truth.class_ids == IGNORED).tolist()
        truths += [row | {"iscrowd": int(c)} for row, c in zip(rows, crowds, strict=True)]
        rows = _coco_rows(image_id, found.boxes_xyxy, found.class_ids.tolist())
        reported += [row | {"score": s} for row, s in zip(rows, found.scores.tolist(), strict=True)]

    def coco(rows: list[dict[str, Any]]) -> Any:
        return COCO(
            {
                "images": [{"id": index} for index in range(len(outcomes))],
                "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
                "annotations": [row | {"id": index} for index, row in enumerate(rows, 1)],
            }
        )

    evaluation = COCOeval_faster(
        coco(truths), coco(reported), "bbox", print_function=lambda *_: None
    )
    evaluation.params.maxDets = [max_det]
    evaluation.evaluate()
    evaluation.accumulate()
    table = evaluation.eval["precision"][..., 0]  # IoU, recall, class, size; -1 without objects

    def mean(cells: Floats) -> float | None:
        return percent(float(cells[cells >= 0].mean())) if (cells >= 0).any() else None

    tally = sum((Tally.of(found[found.scores >= conf], s) for found, s in outcomes), Tally())
    return {
        "ap": mean(table[..., 0]),
        "ap50": mean(table[0, ..., 0]),
        "ap_small": mean(table[..., 1]),
        **tally.figures(),
        "objects": tally.objects,
        "per_class": {
            name: {"ap": mean(table[:, :, index, 0]), "ap50": mean(table[0, :, index, 0])}
            for index, name in enumerate(classes)
        },
    }


def score_heights(
    outcomes: list[tuple[Detections, Sample]], scales: list[float], conf: float
) -> dict[str, Any]:
    """Recall by an object's height times its image's scale, and wrong boxes, from `conf` up."""
    objects, right = np.zeros((2, len(HEIGHTS_PX)), int)
    wrong = 0
    for (found, sample), scale in zip(outcomes, scales, strict=True):
        found, truth = drop_ignored(found[found.scores >= conf], sample)
        heights = (truth.boxes_xyxy[:, 3] - truth.boxes_xyxy[:, 1]) * scale
        bands, rows = np.digitize(heights, HEIGHTS_PX[1:]), claims(found, truth)
        np.add.at(objects, bands, 1)
        np.add.at(right, bands[rows[rows >= 0]], 1)
        wrong += int((rows < 0).sum())
    return {
        "false_alarms_per_image": round(wrong / len(outcomes), 2),
        "by_height": [
            {"from_px": start, "objects": count, "recall": percent(hit / count) if count else None}
            for start, count, hit in zip(HEIGHTS_PX, objects.tolist(), right.tolist(), strict=True)
        ],
    }


def psnr(image: Pixels, reference: Pixels) -> float:
    error = cv2.norm(image, reference, cv2.NORM_L2SQR) / image.size
    return min(10 * math.log10(255**2 / error), MAX_PSNR_DB) if error else MAX_PSNR_DB


def ssim(image: Pixels, reference: Pixels) -> float:
    """Wang's index: an 11x11 Gaussian window of sigma 1.5, averaged over the three colours."""

    def local(values: Any) -> Any:
        blurred = cv2.GaussianBlur(values, (11, 11), 1.5)
        return blurred[5:-5, 5:-5] if min(values.shape[:2]) > 10 else blurred

    x, y = image.astype(np.float32) / 255, reference.astype(np.float32) / 255
    mean_x, mean_y = local(x), local(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = local(x * y) - product, local(x * x + y * y) - squares
    likeness = (2 * product + 0.01**2) * (2 * covariance + 0.03**2)
    return float((likeness / ((squares + 0.01**2) * (variances + 0.03**2))).mean())


def _coco_rows(image_id: int, boxes_xyxy: Floats, class_ids: list[int]) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image_id,
            "category_id": class_id,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            "iscrowd": 0,
        }
        for (x1, y1, x2, y2), class_id in zip(boxes_xyxy.tolist(), class_ids, strict=True)
    ]


def percent(share: float) -> float:
    return round(100 * float(share), 2)
