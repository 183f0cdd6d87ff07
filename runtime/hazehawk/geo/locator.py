"""Where one camera's detections lie on level ground, and how far off that may be."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import POSITION
from hazehawk.frames import Geo, Result
from hazehawk.geo import earth
from hazehawk.geo.lens import Lens, read_lens
from hazehawk.geo.settings import GeoSettings
from hazehawk.geo.telemetry import Pose, Telemetry, Turning, Withheld
from hazehawk.picture import Size

MIN_HEIGHT_M = 1.0
# Bounds, each meant to hold 19 times in 20.
_TERRAIN_ERRORS_M = {"rangefinder": 2.0, "elevation": 8.0, "home": 5.0}
_DELAY_ERROR_S = 0.02
_ANGULAR_ACCELERATION = math.radians(120)  # a second squared
_ACCELERATION_M_S2 = 4.0


class Locator:
    """It reads the calibration at once, so that a bad file is an error before any frame."""

    def __init__(
        self, settings: GeoSettings, telemetry: Telemetry, lens: Lens | None = None
    ) -> None:
        """A `lens` stands in for the calibration file."""
        self.settings, self._telemetry = settings, telemetry
        self._lens = lens or (
            read_lens(Path(settings.calibration)) if settings.calibration else None
        )
        angles_deg = settings.roll_deg, settings.pitch_deg or 0.0, settings.yaw_deg
        self._mounting = earth.from_euler(*map(math.radians, angles_deg))

    def locate(self, result: Result, capture_ns: int | None = None) -> Result:
        """`result` with positions, or the reason for none. It never waits for telemetry.

        The capture time, by default the result's own, is on the clock of the telemetry's arrivals.
        """
        positions = np.full(len(result.detections), np.nan, POSITION)
        try:
            geo = self._fill(
                positions, result, result.capture_ns if capture_ns is None else capture_ns
            )
        except Withheld as reason:
            geo = Geo(str(reason))
        return replace(result, geo=geo, detections=replace(result.detections, positions=positions))

    def _fill(self, positions: NDArray[Any], result: Result, capture_ns: int | None) -> Geo:
        settings, size_wh = self.settings, (result.width, result.height)
        if result.is_blind:
            raise Withheld("blind")
        if capture_ns is None:
            raise Withheld("no_capture_time")
        lens = self._lens or Lens.of_fov(settings.fov_deg or 0.0, size_wh)
        if not lens.fits(size_wh):
            raise Withheld("wrong_calibration")
        time_s = capture_ns / 1e9 - settings.delay_s
        pose = self._telemetry.pose(time_s, settings.stale_s)
        mount, zoom = self._mount(time_s, pose.body), self._zoom(time_s, lens, size_wh)
        source, height_m = self._height(time_s, pose)
        if height_m < MIN_HEIGHT_M:
            raise Withheld("too_low")

        boxes = result.detections.boxes_xyxy.astype(np.float64)
        rays = lens.rays((boxes[:, :2] + boxes[:, 2:]) / 2, size_wh, zoom)
        rays = rays @ (mount.rotation @ self._mounting).T
        depression = np.arctan2(rays[:, 2], np.hypot(rays[:, 0], rays[:, 1]))
        timing_s = math.hypot(pose.clock_error_s, _DELAY_ERROR_S)
        tilt_error = math.hypot(
            math.radians(settings.tilt_error_deg),
            mount.rate * timing_s,
            _ANGULAR_ACCELERATION * mount.slack_s2,
        )
        lowest = max(math.radians(settings.min_depression_deg), 1.2 * tilt_error)
        positions["range_m"][depression < lowest] = math.inf
        placed = depression >= lowest
        rays, depression = rays[placed], depression[placed]

        ground_m = pose.alt_msl_m - height_m
        steps_m = rays[:, :2] * (height_m / rays[:, 2:])
        out_m = height_m / np.tan(depression)
        known_at_m = np.zeros(2)  # where the ground's height was taken
        if source == "home" and pose.home is not None:
            known_at_m = earth.steps_to(pose.place, pose.home, ground_m)
        base_m = settings.terrain_error_m
        base_m = _TERRAIN_ERRORS_M[source] if base_m is None else base_m
        terrain_m = np.hypot(base_m, settings.terrain_slope * np.hypot(*(steps_m - known_at_m).T))
        errors_m: list[Any] = [
            math.hypot(
                pose.gps_error_m, pose.speed_m_s * timing_s, _ACCELERATION_M_S2 * pose.slack_s2
            ),
            height_m / np.tan(depression - tilt_error) - out_m,
            out_m * math.radians(settings.heading_error_deg),
            out_m * terrain_m / height_m,
        ]
        lat, lon = earth.lat_lon(earth.stepped(pose.place, steps_m, ground_m))
        radius_m = np.sqrt(sum(error**2 for error in errors_m))
        columns = lat, lon, ground_m, radius_m, np.hypot(out_m, height_m)
        for name, column in zip(POSITION.names or (), columns, strict=True):
            positions[name][placed] = column
        below_m = math.hypot(base_m, settings.terrain_slope * math.hypot(*known_at_m))
        return Geo("ok", source, float(height_m), below_m)

    def _mount(self, time_s: float, body: Turning) -> Turning:
        settings = self.settings
        if settings.mount == "gimbal":
            return self._telemetry.gimbal(time_s, settings.stale_s, settings.gimbal_id, body)
        if settings.mount == "stabilised":
            return body._replace(rotation=earth.heading_only(body.rotation))
        return body

    def _zoom(self, time_s: float, lens: Lens, size_wh: Size) -> float:
        settings = self.settings
        if not isinstance(settings.zoom, str):
            return settings.zoom
        expected = settings.zoom == "reported" or settings.max_zoom or settings.zoom_camera_id
        if not expected and settings.mount != "gimbal":
            return 1.0
        zoom = self._telemetry.zoom(time_s, settings.zoom_camera_id)
        if zoom is None:
            if not expected:
                return 1.0
        elif zoom.is_fov:
            return lens.zoom_at(zoom.value, size_wh)
        elif settings.max_zoom or not zoom.value:
            return 1 + ((settings.max_zoom or 1) - 1) * zoom.value / 100
        raise Withheld("unknown_zoom")

    def _height(self, time_s: float, pose: Pose) -> tuple[str, float]:
        settings = self.settings
        if settings.height in ("auto", "rangefinder"):
            if (ground_m := self._telemetry.ranged_ground_m(time_s, settings.stale_s)) is not None:
                return "rangefinder", pose.alt_msl_m - ground_m
            if settings.height == "rangefinder":
                raise Withheld("no_range")
        if settings.height != "home" and settings.ground_elevation_m is not None:
            return "elevation", pose.alt_msl_m - settings.ground_elevation_m
        return "home", pose.above_home_m
