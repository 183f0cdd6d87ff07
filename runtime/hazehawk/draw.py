"""Boxes and captions on pictures."""

from __future__ import annotations

import cv2

from hazehawk.frames import Result
from hazehawk.picture import Pixels, Size

_COLOURS = (
    (60, 220, 255), (0, 150, 255), (255, 120, 220), (110, 240, 90), (255, 210, 70),
    (255, 130, 90), (140, 110, 255), (200, 255, 190), (90, 70, 255), (240, 90, 160),
)  # fmt: skip
_LABELLED_FROM_PX = 36  # a label would hide a narrower box's neighbours


def class_colour(class_id: int) -> tuple[int, int, int]:
    return _COLOURS[class_id % len(_COLOURS)]


def annotated(result: Result, size_wh: Size) -> Pixels:
    """The enhanced frame at `size_wh`, with its boxes and a count per class in their colours."""
    image, found = result.image(size_wh), result.detections
    scale = max(1.0, max(size_wh) / 1280)
    boxes = (found.boxes_xyxy / ((result.width, result.height) * 2) * (size_wh * 2)).round()
    class_ids = found.class_ids.tolist()
    numbers = [0] * len(found) if found.track_ids is None else found.track_ids.tolist()
    for box, score, class_id, number in zip(
        boxes.astype(int).tolist(), found.scores, class_ids, numbers, strict=True
    ):
        colour = class_colour(class_id)
        for out in range(round(2 * scale)):  # video keeps colour for every other pixel only
            cv2.rectangle(image, (box[0] - out, box[1] - out), (box[2] + out, box[3] + out), colour)
        if box[2] - box[0] >= _LABELLED_FROM_PX * scale:
            text = f"{found.classes[class_id]} " + (f"#{number}" if number else f"{score:.2f}")
            caption(image, text, (box[0], box[1] - 1), 0.36 * scale, colour)
        elif number:
            caption(image, str(number), (box[0], box[1] - 1), 0.3 * scale, colour)
    left = 4
    for class_id in sorted(set(class_ids)):
        text = f"{class_ids.count(class_id)} {found.classes[class_id]}"
        colour = class_colour(class_id)
        left += caption(image, text, (left, size_wh[1] - 4), 0.5 * scale, colour) + 4
    return image


def caption(
    image: Pixels,
    text: str,
    bottom_left: Size,
    size: float,
    colour: tuple[int, int, int] = (255, 255, 255),
) -> int:
    """Write `text` on a dark plate, and return the plate's width."""
    (width, height), descent = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, size, 1)
    x, y = bottom_left
    cv2.rectangle(image, (x, y - height - descent - 1), (x + width + 4, y), (24, 24, 24), -1)
    cv2.putText(
        image, text, (x + 2, y - descent), cv2.FONT_HERSHEY_SIMPLEX, size, colour, 1, cv2.LINE_AA
    )
    return int(width) + 4
