"""Recording a flight on a thread of its own, within a cap, through a full disk."""

from __future__ import annotations

import errno
import json
import logging
import math
import os
import queue
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2

from hazehawk.daemon import ros
from hazehawk.daemon.config import Recording
from hazehawk.daemon.segment import Segment, most_bytes, sync_folder
from hazehawk.frames import SIGHTED, Result
from hazehawk.picture import Picture

log = logging.getLogger("hazehawk")

MAVLINK_TOPIC = "/mavlink"
_SYNC_S = 0.5
_RETRY_S = 2.0
_SEGMENT_BYTES = 64 << 20
_FRAME_SHARE = 0.8  # of the room at the start; the rest is kept for detections
_MAX_QUEUED, _MAX_QUEUED_FRAMES = 2000, 4
_RATE_SYNCS = 60
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_JPEG = [cv2.IMWRITE_JPEG_QUALITY, 85]


class Recorder:
    """Nothing here waits for the disk, or raises, on the caller's thread."""

    def __init__(self, settings: Recording, about: dict[str, Any], *, rehearse: bool) -> None:
        """Every segment holds `about`. A rehearsal measures the rate, and keeps nothing."""
        self._settings, self._rehearse = settings, rehearse
        self._room = self._frame_room = 0.0
        self._surveyed = False
        # Fixed, so that a step of the wall clock cannot reorder a flight.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._about = json.dumps(about | {"monotonic_to_stamp_ns": self._epoch_ns})
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._frame_slots = threading.Semaphore(_MAX_QUEUED_FRAMES)
        self._frame_due_s: dict[str, float] = {}
        self._flight: Path | None = None
        self._segment: Segment | None = None
        self._closed_bytes = self._segments = self.dropped = 0
        self._opened_s = self._failed_s = -math.inf
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_SYNCS)
        self._limit = self._fault = ""
        self._attempt(self._survey)
        self._thread = threading.Thread(target=self._run, name="hazehawk-recorder", daemon=True)
        self._thread.start()

    def record(self, result: Result, line: bytes) -> None:
        """`line` is the result's JSON record. Its picture need last only through this call."""
        assert result.capture_ns is not None
        stamp_ns, fps = self._epoch_ns + result.capture_ns, self._settings.frames_fps
        self._submit(partial(self._write_record, line, stamp_ns))
        now_s, due_s = time.monotonic(), self._frame_due_s.get(result.source, 0.0)
        if result.picture and fps and not self._limit and now_s >= due_s:
            self._frame_due_s[result.source] = max(due_s + 1 / fps, now_s)
            if self._frame_slots.acquire(blocking=False):
                picture = result.picture.copy()
                self._jobs.put(partial(self._write_frame, result.source, picture, stamp_ns))
            else:
                self.dropped += 1

    def record_mavlink(self, message: bytes, arrived_ns: int) -> None:
        stamp_ns = self._epoch_ns + arrived_ns
        self._submit(partial(self._add, MAVLINK_TOPIC, ros.BYTES, ros.raw(message), stamp_ns))

    def health(self) -> dict[str, Any]:
        history, minutes = list(self._history), None
        if history and (grown := history[-1][1] - history[0][1]) > 0:
            left = max(0, min(self._room - self._written, self._free()))
            minutes = round(left / grown * (history[-1][0] - history[0][0]) / 60, 1)
        stuck = self._jobs.qsize() >= _MAX_QUEUED or not self._thread.is_alive()
        fault = self._fault or ("the disk cannot keep up" if stuck else None)
        return {
            "status": "failing" if fault else self._limit or "ok",
            "fault": fault,
            "bytes": self._written,
            "minutes_left": minutes,
            "dropped": self.dropped,
        }

    def close(self, timeout_s: float) -> None:
        self._jobs.put(None)
        self._thread.join(timeout_s)

    @property
    def _written(self) -> int:
        segment = self._segment
        return self._closed_bytes + (segment.written if segment else 0)

    def _free(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(self._settings.folder).free
        return 0

    def _survey(self) -> None:
        """How much room earlier flights have left. A folder that is unusable now is tried again."""
        folder = self._settings.folder
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, "it cannot be written")
        earlier = sum(file.stat().st_size for file in folder.glob("flight-*/*.mcap"))
        self._room = self._settings.max_mb * 1e6 - earlier
        self._frame_room = _FRAME_SHARE * min(self._room, self._free())
        self._surveyed = True

    def _submit(self, job: Callable[[], None]) -> None:
        if self._jobs.qsize() < _MAX_QUEUED:
            self._jobs.put(job)
        else:
            self.dropped += 1

    def _run(self) -> None:
        due_s = time.monotonic() + _SYNC_S
        while True:
            with suppress(queue.Empty):
                if not (job := self._jobs.get(timeout=max(0, due_s - time.monotonic()))):
                    break
                self._attempt(job)
            if (now_s := time.monotonic()) >= due_s:
                due_s = now_s + _SYNC_S
                self._attempt(self._sync)
        self._attempt(self._end_segment)

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except OSError as error:
            if not self._fault:
                folder = self._settings.folder
                log.error("Cannot record in %s: %s. Detection goes on.", folder, error.strerror)
            self._closed_bytes, self._segment = self._written, None
            self._fault, self._failed_s = str(error.strerror), time.monotonic()
            if error.errno in _OUT_OF_ROOM and self._settings.frames_fps:
                self._limit = self._limit or "no_frames"  # what room comes free is for detections

    def _sync(self) -> None:
        if not self._segment:
            return
        self._segment.sync()
        now_s = time.monotonic()
        self._history.append((now_s, self._written))
        # A new segment's first bytes may fit where its next do not.
        if self._fault and now_s - self._opened_s > 2 * _RETRY_S:
            self._fault = ""
            log.info("Recording again.")
        aged = now_s - self._opened_s > self._settings.segment_s
        if aged or self._segment.written > _SEGMENT_BYTES or self._limit == "full":
            self._end_segment()

    def _end_segment(self) -> None:
        if self._segment:
            self._segment.close()
            self._closed_bytes, self._segment = self._written, None

    def _write_record(self, line: bytes, stamp_ns: int) -> None:
        record = json.loads(line)
        topic = topic_of(record["source"])
        self._add(f"{topic}/record", ros.TEXT, ros.text(line.decode().rstrip()), stamp_ns)
        # An empty array would read as an empty scene.
        if record["detections"] or record["status"] in SIGHTED:
            content = ros.detections(record, stamp_ns)
            self._add(f"{topic}/detections", ros.DETECTIONS, content, stamp_ns)

    def _write_frame(self, camera: str, picture: Picture, stamp_ns: int) -> None:
        self._frame_slots.release()
        content = cv2.imencode(".jpg", picture.bgr(), _JPEG)[1].tobytes()
        topic = f"{topic_of(camera)}/image/compressed"
        self._add(topic, ros.JPEG, ros.jpeg(content, stamp_ns, camera), stamp_ns)

    def _add(self, topic: str, message_type: str, content: bytes, stamp_ns: int) -> None:
        is_frame, now_s = message_type == ros.JPEG, time.monotonic()
        if self._limit == "full" or now_s - self._failed_s < _RETRY_S:
            self.dropped += 1
            return
        if not self._surveyed:
            self._survey()
        room = (
            (self._frame_room if is_frame else self._room) - self._closed_bytes - len(self._about)
        )
        if self._segment and self._segment.size_with(topic, content) > room:
            self._segment.sync()  # compressed, what is pending may leave room after all
        size = self._segment.size_with(topic, content) if self._segment else most_bytes(content)
        if size > room:
            self._give_up("no_frames" if is_frame else "full")
            return
        if not self._segment:
            self._segment, self._opened_s = Segment(self._next_path(), self._about), now_s
        self._segment.add(topic, message_type, content, stamp_ns)

    def _give_up(self, limit: str) -> None:
        self.dropped += 1
        if limit != self._limit:
            self._limit = limit
            what = (
                "is full: recording stops" if limit == "full" else "is nearly full: no more frames"
            )
            log.warning("%s %s. Move flights out, or raise max_mb.", self._settings.folder, what)

    def _next_path(self) -> Path | None:
        if self._rehearse:
            return None
        folder = self._settings.folder
        while not self._flight:
            names = (re.fullmatch(r"flight-(\d+)", path.name) for path in folder.iterdir())
            number = 1 + max((int(name[1]) for name in names if name), default=0)
            with suppress(FileExistsError):
                (flight := folder / f"flight-{number:04d}").mkdir(0o750)
                self._flight = flight
                sync_folder(folder)
        self._segments += 1
        return self._flight / f"{self._segments:05d}.mcap"


def topic_of(camera: str) -> str:
    """A name that ROS accepts: other characters become their codes."""
    return "/" + re.sub(r"^[^A-Za-z]|[^A-Za-z0-9_]", lambda c: f"x{ord(c[0]):02x}", camera)
