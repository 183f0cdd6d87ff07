"""The demo's geography: the rendered flight's telemetry, and its tracks on a map."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from hazehawk import Result
from hazehawk.draw import caption, class_colour
from hazehawk.files import write_atomic
from hazehawk.geo import GeoSettings, earth
from hazehawk.geometry import ious
from hazehawk.packets import dialect
from hazehawk.picture import Floats, Pixels
from hazehawk_data.dataset import IGNORED, Sample
from hazehawk_data.render import TURN_RATE, VELOCITY_M_S, Flight, Points

START_TIME = "2026-06-21T19:00:00Z"
FOV_DEG = 60.0
CAMERA = GeoSettings(fov_deg=FOV_DEG, pitch_deg=-90)
_ORIGIN, _GROUND_M = earth.normal_at(47.0, 8.0), 400.0
_TELEMETRY_HZ, _BOOT_S = 10, 60
_MAP_WH = (300, 260)


def write_tlog(path: Path, flight: Flight, seconds: float, start_ns: int) -> None:
    """What a faultless autopilot would have sent."""
    encoder, records = dialect().MAVLink(None, 1, 1), []
    height_m = flight.view_m / 2 / math.tan(math.radians(FOV_DEG) / 2)
    heights_mm = round((_GROUND_M + height_m) * 1e3), round(height_m * 1e3)
    east_cm_s, south_cm_s = (round(100 * speed) for speed in VELOCITY_M_S)
    for tick in range(-1, math.ceil(seconds * _TELEMETRY_HZ) + 2):
        time_s = tick / _TELEMETRY_HZ
        (east_m, south_m), yaw = flight.pose(time_s)
        place = earth.stepped(_ORIGIN, np.array([-south_m, east_m]), _GROUND_M)
        lat, lon = (round(float(degrees) * 1e7) for degrees in earth.lat_lon(place))
        boot_ms, yaw = round((_BOOT_S + time_s) * 1e3), math.remainder(yaw, math.tau)
        for message in (
            encoder.attitude_encode(boot_ms, 0, 0, yaw, 0, 0, TURN_RATE),
            encoder.global_position_int_encode(
                boot_ms, lat, lon, *heights_mm, -south_cm_s, east_cm_s, 0, 65_535
            ),
            encoder.gps_raw_int_encode(0, 3, lat, lon, heights_mm[0], 80, 120, 0, 0, 14),
        ):
            stamp_us = start_ns // 1000 + round(time_s * 1e6)
            records.append(stamp_us.to_bytes(8, "big") + message.pack(encoder))
    write_atomic(path, b"".join(records))


class Map:
    """North is up. It gathers each track's trail, and each position's error."""

    def __init__(self, flight: Flight, seconds: float) -> None:
        self._flight = flight
        ends_m = np.array([flight.pose(0)[0], flight.pose(seconds)[0]])
        self._middle_m = ends_m.mean(axis=0)
        self._px_per_m = (_MAP_WH / (np.ptp(ends_m, axis=0) + 1.15 * flight.view_m)).min()
        self._trails: Pixels = np.full((*_MAP_WH[::-1], 3), 36, np.uint8)
        self._last_px: dict[int, tuple[int, int]] = {}
        self._errors_m: list[float] = []

    def draw(self, result: Result, truth: Sample, places_m: Points) -> Pixels:
        """Add a frame, and return the map as it then stands."""
        positions = result.detections.positions
        assert positions is not None
        found = result.detections[~np.isnan(positions["lat"])]
        assert found.positions is not None and found.track_ids is not None
        normals = [earth.normal_at(lat, lon) for lat, lon in found.positions[["lat", "lon"]]]
        north_east_m = earth.steps_to(_ORIGIN, np.reshape(normals, (-1, 3)), _GROUND_M)
        found_m = north_east_m[:, ::-1] * (1, -1)
        self._score(found.boxes_xyxy, found_m, truth, places_m)
        dots = []
        for number, class_id, at_m in zip(
            found.track_ids.tolist(), found.class_ids.tolist(), found_m, strict=True
        ):
            if number:
                at, colour = self._px(at_m), class_colour(class_id)
                dim = [0.6 * level for level in colour]
                cv2.line(self._trails, self._last_px.get(number, at), at, dim, 1, cv2.LINE_AA)
                self._last_px[number] = at
                dots.append((at, colour))
        image = self._trails.copy()
        for at, colour in dots:
            cv2.circle(image, at, 2, colour, -1, cv2.LINE_AA)
        self._decorate(image, result.time_s)
        return image

    def figures(self) -> dict[str, Any]:
        median_m, p95_m = np.percentile(self._errors_m or [math.nan], (50, 95)).round(2).tolist()
        errors = {"median": median_m, "p95": p95_m} if self._errors_m else None
        return {
            "tracks": len(self._last_px),
            "positions": len(self._errors_m),
            "position_error_m": errors,
        }

    def _score(self, boxes_xyxy: Floats, found_m: Points, truth: Sample, places_m: Points) -> None:
        """Boxes are matched to objects in the picture, whatever their positions say."""
        overlap = ious(boxes_xyxy, truth.boxes_xyxy)
        rows, objects = np.nonzero((overlap >= 0.5) & (truth.class_ids != IGNORED))
        self._errors_m += np.hypot(*(found_m[rows] - places_m[objects]).T).tolist()

    def _decorate(self, image: Pixels, time_s: float) -> None:
        (camera_m, yaw), white = self._flight.pose(time_s), (255, 255, 255)
        width, height = self._flight.size_wh
        right = np.array([math.cos(yaw), math.sin(yaw)]) * self._flight.view_m / 2
        down = right[::-1] * (-1, 1) * height / width
        corners = [camera_m + x * right + y * down for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
        outline = np.array([self._px(corner) for corner in corners], np.int32)
        cv2.polylines(image, [outline], True, (150, 150, 150), 1, cv2.LINE_AA)
        cv2.line(
            image, self._px(self._flight.pose(0)[0]), self._px(camera_m), white, 1, cv2.LINE_AA
        )
        cv2.drawMarker(image, self._px(camera_m), white, cv2.MARKER_TILTED_CROSS, 9, 2)
        bottom = _MAP_WH[1] - 6
        cv2.line(image, (8, bottom), (8 + round(20 * self._px_per_m), bottom), white, 2)
        caption(image, "20 m; north is up", (6, bottom - 4), 0.4)
        error = f", median error {np.median(self._errors_m):.2f} m" if self._errors_m else ""
        caption(image, f"{len(self._last_px)} tracks{error}", (4, 20), 0.45)

    def _px(self, east_south_m: Points) -> tuple[int, int]:
        x, y = (east_south_m - self._middle_m) * self._px_per_m + np.array(_MAP_WH) / 2
        return round(x), round(y)
