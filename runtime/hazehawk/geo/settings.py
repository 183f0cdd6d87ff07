"""What geolocation must be told about a camera and the ground."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hazehawk.checks import check_choice, check_range
from hazehawk.errors import InputError

CHOICES = {
    "mount": ("fixed", "stabilised", "gimbal"),
    "height": ("auto", "rangefinder", "elevation", "home"),
}
_RANGES = {
    "fov_deg": (0.1, 170),
    "delay_s": (-10, 10),
    "pitch_deg": (-180, 180),
    "roll_deg": (-360, 360),
    "yaw_deg": (-360, 360),
    "max_zoom": (1, 1000),
    "ground_elevation_m": (-500, 9000),
    "terrain_error_m": (0, 1000),
    "terrain_slope": (0, 1),
    "tilt_error_deg": (0, 30),
    "heading_error_deg": (0, 90),
    "min_depression_deg": (1, 89),
    "stale_s": (0.02, 5),
}


@dataclass(frozen=True, slots=True)
class GeoSettings:
    calibration: Path | None = None  # an OpenCV or ROS file
    fov_deg: float | None = None  # or the field of view across the frame's width
    delay_s: float = 0.0  # from exposure to the frame's timestamp
    mount: Literal["fixed", "stabilised", "gimbal"] = "fixed"
    pitch_deg: float | None = None  # the camera on its mount; -90 looks straight down
    roll_deg: float = 0.0
    yaw_deg: float = 0.0
    gimbal_id: int = 0  # 0: the only one
    zoom: float | Literal["auto", "reported"] = "auto"
    max_zoom: float | None = None  # the factor at a reported zoom level of 100%
    zoom_camera_id: int = 0
    height: Literal["auto", "rangefinder", "elevation", "home"] = "auto"
    ground_elevation_m: float | None = None  # above mean sea level
    terrain_error_m: float | None = None  # by default, according to the height's source
    terrain_slope: float = 0.05
    tilt_error_deg: float = 2.0
    heading_error_deg: float = 5.0
    min_depression_deg: float = 10.0
    stale_s: float = 1.0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(name, value, low, high)
        for name in ("gimbal_id", "zoom_camera_id"):
            check_range(name, getattr(self, name), 0, 255, whole=True)
        if self.zoom not in ("auto", "reported"):
            check_range("zoom, unless auto or reported,", self.zoom, 0.1, 1000)
        if (self.calibration is None) == (self.fov_deg is None):
            raise InputError("geolocation needs either a calibration file or fov_deg")
        if self.pitch_deg is None and self.mount != "gimbal":
            raise InputError(f"a {self.mount} mount needs pitch_deg; -90 looks straight down")
        if self.height == "elevation" and self.ground_elevation_m is None:
            raise InputError("a height from elevation needs ground_elevation_m")
