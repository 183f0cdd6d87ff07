"""Reading a recording back, as far as it is whole."""

from __future__ import annotations

import io
import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mcap.exceptions import InvalidMagic
from mcap.records import Channel, McapRecord, Message, Metadata
from mcap.stream_reader import StreamReader

from hazehawk.daemon import ros, segment
from hazehawk.daemon.recorder import MAVLINK_TOPIC, topic_of
from hazehawk.detections import Detections
from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.images import decode_image
from hazehawk.tone import IDENTITY, Correction, Smoother

log = logging.getLogger("hazehawk")

_MAX_RECORD_BYTES = 256 << 20
_PLAIN_FIELDS = "frame source status time_s capture_ns width height latency_ms".split()


class Playback:
    """The segments of one flight, in order. Times are the daemon's CLOCK_MONOTONIC again."""

    def __init__(self, paths: list[Path], camera: str | None = None) -> None:
        """With a `camera`, the others are passed over."""
        self._prefix = "/" if camera is None else f"{topic_of(camera)}/"
        self._paths, self._epoch_ns = paths, 0
        self._cut: set[Path] = set()
        self.about: dict[str, Any] = {}
        self.telemetry: list[tuple[int, bytes]] = []
        self.record_count = 0
        self._pictured: set[tuple[str, int]] = set()
        for topic, time_ns, content in self._messages():
            if topic == MAVLINK_TOPIC:
                self.telemetry.append((time_ns, ros.read_raw(content)))
            elif topic.endswith("/image/compressed"):
                self._pictured.add((ros.read_jpeg(content)[0], time_ns))
            self.record_count += topic.endswith("/record")
        if self.about and camera not in (None, *self.about["cameras"]):
            raise InputError(f"the recording's cameras are {', '.join(self.about['cameras'])}")
        if not self.record_count:
            raise InputError(f"{paths[0]} holds no records of hazehawk serve")

    @property
    def filmed(self) -> tuple[str, ...]:
        """The cameras that have frames."""
        return tuple(sorted({camera for camera, _ in self._pictured}))

    @property
    def frame_count(self) -> int:
        return len(self._pictured)

    def frames(self) -> Iterator[tuple[Frame, str]]:
        """Each recorded picture, with the status that its camera had."""
        smoothers: dict[tuple[str, int, int], Smoother] = defaultdict(Smoother)
        records: dict[tuple[str, int], dict[str, Any]] = {}
        for topic, time_ns, content in self._messages():
            if topic.endswith("/record"):
                record = json.loads(ros.read_text(content))
                if (record["source"], time_ns) in self._pictured:
                    records[record["source"], time_ns] = record
            elif topic.endswith("/image/compressed"):
                camera, jpeg = ros.read_jpeg(content)
                if known := records.pop((camera, time_ns), None):
                    # Decoded here: workers would bring the smoother its frames out of order.
                    picture = decode_image(io.BytesIO(jpeg), camera)
                    smoother = smoothers[camera, known["width"], known["height"]]
                    place = camera, known["frame"], known["time_s"], smoother
                    yield Frame(picture, *place, capture_ns=time_ns), known["status"]

    def results(self) -> Iterator[Result]:
        """What the daemon reported, but for positions."""
        class_ids: dict[str, int] = {}
        for topic, _, content in self._messages():
            if topic.endswith("/record"):
                yield _result(json.loads(ros.read_text(content)), class_ids)

    def _messages(self) -> Iterator[tuple[str, int, bytes]]:
        for path in self._paths:
            topics: dict[int, str] = {}
            for record in self._records(path):
                if isinstance(record, Metadata) and record.name == segment.METADATA:
                    if (version := record.metadata["version"]) != str(segment.VERSION):
                        raise InputError(f"{path} has format version {version}; upgrade hazehawk")
                    about = json.loads(record.metadata["flight"])
                    if self.about and about != self.about:
                        raise InputError(f"{path} is of another flight than {self._paths[0]}")
                    self.about, self._epoch_ns = about, about["monotonic_to_stamp_ns"]
                elif isinstance(record, Channel):
                    topics[record.id] = record.topic
                elif isinstance(record, Message) and self.about:
                    topic = topics[record.channel_id]
                    if topic == MAVLINK_TOPIC or topic.startswith(self._prefix):
                        yield topic, record.log_time - self._epoch_ns, record.data

    def _records(self, path: Path) -> Iterator[McapRecord]:
        """A power cut leaves the last segment short or zero-filled; all before that is kept."""
        with path.open("rb") as file:
            reader = StreamReader(file, validate_crcs=True, record_size_limit=_MAX_RECORD_BYTES)
            try:
                yield from reader.records
            except Exception as error:  # damage surfaces as any error of struct, zstd or mcap
                if isinstance(error, InvalidMagic) and len(self._paths) == 1 and file.tell() <= 8:
                    raise InputError(f"{path} is not an MCAP file") from None
                if path not in self._cut:
                    self._cut.add(path)
                    log.warning("%s is cut short or damaged; what comes before is read.", path)


def _result(record: dict[str, Any], class_ids: dict[str, int]) -> Result:
    """`class_ids` gains each new label, so that an id means one class throughout a flight."""
    found = record["detections"]
    ids = [class_ids.setdefault(each["label"], len(class_ids)) for each in found]
    tracked = bool(found) and "track" in found[0]
    detections = Detections(
        np.array([each["box"] for each in found], np.float32).reshape(-1, 4),
        np.array([each["score"] for each in found], np.float32),
        np.array(ids, np.intp),
        tuple(class_ids),
        np.array([each["track"] or 0 for each in found]) if tracked else None,
    )
    correction = Correction(IDENTITY, dict.fromkeys(record["enhanced"], 1.0))
    as_recorded = {key: record[key] for key in _PLAIN_FIELDS}
    return Result(**as_recorded, detections=detections, correction=correction, is_still=False)
