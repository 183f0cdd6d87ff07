"""The structs of kernels.cu, as bytes and arrays."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from hazehawk import boxes, tone
from hazehawk.bundle import FILTERS
from hazehawk.picture import Size
from hazehawk.plan import Plan

JOB = struct.Struct("<" + "Qqqii" * 3 + "12f" + "iiQf4x")
_MAP = tone.IDENTITY.gain.shape
CORRECTION = np.dtype(
    [("gain", "f4", _MAP), ("offset", "f4", _MAP), ("weights", "f4", 2), ("level", "f4")]
)
_FOUND = np.dtype([("box", "f4", 4), ("logit", "f4"), ("class_id", "i4")])

PANELS_SHAPE = (1, tone.PANELS_WH[1], tone.PANELS_WH[0], 3)
MAPS_SHAPE = (1, *_MAP[:2], 7)
_NO_RIVALS = 2.0  # an IoU that no two boxes reach


def rules(plan: Plan, input_wh: Size) -> bytes:
    selection, contract = plan.selection, plan.detector.contract
    nms_iou = boxes.NMS_IOU if contract.decoder == "grid" else contract.nms_iou
    fixed = struct.pack(
        "<5i10f",
        *input_wh, len(selection.classes), selection.max_det, plan.options.enhance == "on",
        tone.PAD_LEVEL, tone.GATE_OPENS, tone.GATE_FULL, tone.MIN_WEIGHT, tone.CUT_RATIO,
        boxes.CELL_PX, boxes.SIDE_PX, boxes.MAX_LOG_SIDE, boxes.MIN_SIDE_PX,
        _NO_RIVALS if nms_iou is None else nms_iou,
    )  # fmt: skip
    return fixed + selection.min_logits.tobytes()


def box_rules(plan: Plan, rows: int) -> bytes:
    contract = plan.detector.contract
    centred = contract.resize == "centred"
    return struct.pack("<4i", rows, contract.best_class, centred, FILTERS.index(contract.filter))


def report(max_det: int) -> np.dtype[Any]:
    fields = [("count", "i4"), ("non_finite", "i4"), ("correction", CORRECTION)]
    return np.dtype([*fields, ("found", _FOUND, (max_det,))])


def scratch_bytes(logit_count: int) -> int:
    return 8 + _FOUND.itemsize * boxes.MAX_CANDIDATES + 8 * logit_count


def grid_shape(plan: Plan, input_wh: Size) -> tuple[int, int, int, int]:
    return 1, input_wh[1] // 8, input_wh[0] // 8, 4 * len(plan.selection.classes) + 16
