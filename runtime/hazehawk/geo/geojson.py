"""A flight's tracks as GeoJSON: a point each, with its best crop."""

from __future__ import annotations

import base64
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import cv2

from hazehawk.files import write_atomic
from hazehawk.frames import Result
from hazehawk.picture import Pixels, fit_within, resize

MAX_CROP_SIDE = 192
_CROP_MARGIN = 0.3  # of the box's longer side, all round
_BETTER = 1.05  # a crop is cut again only for this much more merit


class _Track:
    def __init__(self, source: str, number: int, first_s: float) -> None:
        self.properties: dict[str, Any] = {
            "track": number, "source": source, "label": None, "score": 0.0, "sightings": 0,
            "first_s": first_s, "last_s": first_s,
        }  # fmt: skip
        self.votes: dict[str, float] = defaultdict(float)
        self.point: list[float] | None = None
        self.merit = 0.0

    def see(self, record: dict[str, Any], found: dict[str, Any]) -> None:
        """The point is the surest single sighting: a mean would misplace whatever moves."""
        known, position = self.properties, found.get("position")
        self.votes[found["label"]] += found["score"]
        known.update(
            label=max(self.votes, key=self.votes.__getitem__),
            score=max(known["score"], found["score"]),
            sightings=known["sightings"] + 1,
            last_s=record["time_s"],
        )
        if position:
            known.pop("no_position", None)
            known["last_lat"], known["last_lon"] = position["lat"], position["lon"]
            if position["radius_m"] < known.get("radius_m", math.inf):
                self.point = [position["lon"], position["lat"]]
                known.update(
                    time_s=record["time_s"],
                    radius_m=position["radius_m"],
                    alt_msl_m=position["alt_msl_m"],
                    height_source=record["geo"]["height_source"],
                )
        elif not self.point:
            known["no_position"] = found.get("no_position", "no_telemetry")

    def feature(self) -> dict[str, Any]:
        geometry = {"type": "Point", "coordinates": self.point} if self.point else None
        return {"type": "Feature", "geometry": geometry, "properties": self.properties}


@contextmanager
def geojson_sink(path: Path) -> Iterator[Callable[[Result], None]]:
    """Takes tracked results with their pictures. The file appears at the end, if any came."""
    tracks: dict[tuple[str, int], _Track] = {}
    written = False

    def write(result: Result) -> None:
        nonlocal written
        written, record, image = True, result.record(), cache(result.image)
        for found in record["detections"]:
            if not found.get("track"):
                continue
            key = result.source, found["track"]
            track = tracks.get(key) or tracks.setdefault(key, _Track(*key, record["time_s"]))
            track.see(record, found)
            x1, y1, x2, y2 = found["box"]
            whole = min(x1, y1, result.width - x2, result.height - y2) >= 1
            merit = found["score"] * math.sqrt((x2 - x1) * (y2 - y1)) * (1 if whole else 0.25)
            if merit >= track.merit * _BETTER and result.picture:
                track.merit = merit
                track.properties.update(crop_frame=result.frame, crop=_crop(image(), found["box"]))

    yield write
    if written:
        features = [track.feature() for track in tracks.values()]
        write_atomic(path, json.dumps({"type": "FeatureCollection", "features": features}).encode())


def _crop(image: Pixels, box: list[float]) -> str:
    x1, y1, x2, y2 = box
    margin = max(8.0, _CROP_MARGIN * max(x2 - x1, y2 - y1))
    left, top = (max(round(edge - margin), 0) for edge in (x1, y1))
    crop = image[top : round(y2 + margin), left : round(x2 + margin)]
    crop = resize(crop, fit_within((crop.shape[1], crop.shape[0]), (MAX_CROP_SIDE,) * 2))
    _, jpeg = cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 88])
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
