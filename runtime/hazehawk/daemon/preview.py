"""Pictures for the live page. Until one is asked for, a frame costs a look at a flag."""

from __future__ import annotations

import threading
from dataclasses import replace

import cv2

from hazehawk.draw import annotated
from hazehawk.frames import Result
from hazehawk.picture import Picture, fit_within

_ROOM_WH = (960, 720)
_WAIT_S = 1.0


class Preview:
    """One camera's. Viewers share each picture, and draw it on their own threads."""

    def __init__(self) -> None:
        self._wanted, self._arrived = False, threading.Condition()
        self._result: Result | None = None
        self._drawing, self._jpeg = threading.Lock(), b""

    def offer(self, result: Result) -> None:
        if self._wanted and result.picture:
            small = result.picture.bgr(fit_within(result.picture.size_wh, _ROOM_WH)).copy()
            with self._arrived:
                self._result = replace(result, picture=Picture.from_array(small))
                self._wanted = False
                self._arrived.notify_all()

    def next_jpeg(self) -> bytes | None:
        """The next frame as it came, beside the same enhanced and with its boxes."""
        with self._arrived:
            self._wanted = True
            if not self._arrived.wait(_WAIT_S):
                return None
        with self._drawing:
            with self._arrived:
                result, self._result = self._result, None
            if result and result.picture:
                raw, size_wh = result.picture.bgr(), result.picture.size_wh
                pair = cv2.hconcat([raw, annotated(result, size_wh)])
                self._jpeg = cv2.imencode(".jpg", pair, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
            return self._jpeg
