"""From a detector's output to boxes. Both kinds of graph read (1, H, W, 3), BGR from 0 to 255.

`grid`, which is flight's, gives (1, H / 8, W / 8, 4 * classes + 16). Each position holds 2x2 cells
of 4 pixels: first every cell's class logits, then every cell's (dx, dy, log w, log h).

`boxes`, for all other detectors, gives (1, N, 4 + classes): x1, y1, x2, y2 in input pixels, then
the logits of independent scores. N depends on H and W alone, and every value is finite.

FP16 counts whole pixels from 1,024 up, which spoils small boxes. So a `boxes` output is FP32 in
every precision, and so is the arithmetic that leads to it from the last convolutions or matrix
products: anchors, strides and sums. The input of an FP16 graph is FP16, which holds bytes exactly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.bundle import Contract
from hazehawk.detections import Detections
from hazehawk.errors import SetupError
from hazehawk.picture import Floats, Size

CELL_PX = 4  # the unit of dx and dy
SIDE_PX = 12  # the side of a box whose log w or log h is 0
MAX_LOG_SIDE = 5.0
MIN_SIDE_PX = 0.5
NMS_IOU = 0.5
MAX_CANDIDATES = 4096


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """Which detections to keep."""

    classes: tuple[str, ...]
    min_logits: Floats  # per class; infinite for a class that is not wanted
    max_det: int

    @classmethod
    def of(
        cls, classes: tuple[str, ...], conf: float, max_det: int, wanted: tuple[str, ...] = ()
    ) -> Selection:
        conf = min(max(conf, 1e-9), 1 - 1e-9)
        logit = math.log(conf / (1 - conf))
        logits = [logit if name in (wanted or classes) else math.inf for name in classes]
        return cls(classes, np.array(logits, np.float32), max_det)


def decode_grid(grid: Floats, selection: Selection, content_wh: Size, frame_wh: Size) -> Detections:
    """Threshold, suppress and scale. The frame fills `content_wh` at the input's top left."""
    class_count = len(selection.classes)
    columns = grid.shape[1]
    if grid.shape[2] != 4 * class_count + 16:
        raise SetupError(
            f"the bundle names {class_count} classes; its detector has {grid.shape[2] // 4 - 4}"
        )
    positions = grid.reshape(-1, grid.shape[2])
    # Whole rows compare several times as fast as each position's logits apart.
    floors = np.concatenate([*[selection.min_logits] * 4, np.full(16, np.inf, np.float32)])
    passed = np.flatnonzero(
        grid.reshape(len(grid), columns * len(floors)) >= np.tile(floors, columns)
    )
    position, channel = np.divmod(passed, len(floors))
    logits = positions[position, channel]
    best = np.argsort(-logits, kind="stable")[:MAX_CANDIDATES]
    position, logits = position[best], logits[best]
    cell, class_ids = np.divmod(channel[best], class_count)

    shape = positions[:, 4 * class_count :].reshape(-1, 4, 4)[position, cell]
    cell_xy = np.column_stack(
        [position % columns * 2 + cell % 2, position // columns * 2 + cell // 2]
    )
    centres = (cell_xy + 0.5 + shape[:, :2]) * CELL_PX
    halves = np.exp(np.minimum(shape[:, 2:], MAX_LOG_SIDE)) * (SIDE_PX / 2)
    boxes = np.hstack([centres - halves, centres + halves]).clip(0, content_wh * 2)

    kept = _suppress(boxes, class_ids, NMS_IOU)[: selection.max_det]
    return to_frame(
        boxes[kept], logits[kept], class_ids[kept], selection.classes, content_wh, frame_wh
    )


def decode_boxes(
    rows: Floats,
    selection: Selection,
    content_wh: Size,
    frame_wh: Size,
    nms_iou: float | None,
    *,
    best_class: bool = False,
    origin_xy: Size = (0, 0),
) -> Detections:
    """From (N, 4 + classes), with per-class NMS unless `nms_iou` is None.

    The frame fills `content_wh` from `origin_xy` of the input.
    """
    class_count = len(selection.classes)
    check_rows(rows.shape, class_count)
    row, class_ids = np.divmod(np.flatnonzero(rows[:, 4:] >= selection.min_logits), class_count)
    if best_class:
        hopeful, which = np.unique(row, return_inverse=True)
        is_best = rows[hopeful, 4:].argmax(axis=1)[which] == class_ids
        row, class_ids = row[is_best], class_ids[is_best]
    logits = rows[row, 4 + class_ids]
    best = np.argsort(-logits, kind="stable")[:MAX_CANDIDATES]
    logits, class_ids = logits[best], class_ids[best]
    boxes = (rows[row[best], :4] - origin_xy * 2).clip(0, content_wh * 2)
    kept = _suppress(boxes, class_ids, nms_iou)[: selection.max_det]
    return to_frame(
        boxes[kept], logits[kept], class_ids[kept], selection.classes, content_wh, frame_wh
    )


def decode(
    output: Floats,
    contract: Contract,
    selection: Selection,
    content_wh: Size,
    frame_wh: Size,
    origin_xy: Size = (0, 0),
) -> Detections:
    """Any detector's output, without its batch axis."""
    if contract.decoder == "grid":
        return decode_grid(output, selection, content_wh, frame_wh)
    return decode_boxes(
        output, selection, content_wh, frame_wh, contract.nms_iou,
        best_class=contract.best_class, origin_xy=origin_xy,
    )  # fmt: skip


def check_rows(shape: tuple[int, ...], class_count: int) -> None:
    if len(shape) != 2:
        raise SetupError(f"the detector gives {(1, *shape)}, not (1, N, 4 + classes)")
    if shape[1] != 4 + class_count:
        raise SetupError(f"the bundle names {class_count} classes; its detector has {shape[1] - 4}")


def to_frame(
    boxes_xyxy: NDArray[np.floating],
    logits: Floats,
    class_ids: NDArray[np.integer],
    classes: tuple[str, ...],
    content_wh: Size,
    frame_wh: Size,
) -> Detections:
    """Detections in the frame's pixels, from boxes in the network's."""
    scaled = (boxes_xyxy / (content_wh * 2) * (frame_wh * 2)).astype(np.float32)
    return Detections(scaled, 1 / (1 + np.exp(-logits)), class_ids.astype(np.intp), classes)


def _suppress(
    boxes_xyxy: NDArray[np.floating], class_ids: NDArray[np.intp], iou: float | None
) -> NDArray[np.intp]:
    """Indices that survive per-class NMS, of boxes sorted best first. Empty boxes go too."""
    sides = boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]
    has_area = sides.min(axis=1) >= MIN_SIDE_PX
    if iou is None:
        return np.flatnonzero(has_area)
    rank = np.arange(len(sides), 0, -1, dtype=np.float32) * has_area
    xywh = np.hstack([boxes_xyxy[:, :2], sides])
    kept = cv2.dnn.NMSBoxesBatched(xywh, rank, class_ids.astype(np.int32), 0, iou)  # type: ignore[arg-type]
    return np.asarray(kept, np.intp)
