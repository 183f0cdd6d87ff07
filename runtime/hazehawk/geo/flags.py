"""`GeoSettings` as a command's options."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from hazehawk.errors import InputError
from hazehawk.geo.settings import CHOICES, GeoSettings

F = TypeVar("F", bound=Callable[..., Any])


def _zoom(text: str) -> float | str:
    return text if text in ("auto", "reported") else float(text)


_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "calibration": (Path, "FILE", "The camera's OpenCV or ROS calibration."),
    "fov_deg": (float, "DEG", "Or its field of view across the frame."),
    "delay_s": (float, "S", "From exposure to the frame's timestamp."),
    "mount": (click.Choice(CHOICES["mount"]), None, "What holds the camera; fixed by default."),
    "pitch_deg": (float, "DEG", "The camera on its mount; -90 looks straight down."),
    "roll_deg": (float, "DEG", "Positive lowers its right side."),
    "yaw_deg": (float, "DEG", "Positive turns it right."),
    "gimbal_id": (int, "N", "Which gimbal, of several."),
    "zoom": (_zoom, "FACTOR|auto|reported", "Against the calibration."),
    "max_zoom": (float, "FACTOR", "The zoom at a reported level of 100%."),
    "zoom_camera_id": (int, "N", "Whose zoom reports, of several cameras'."),
    "height": (click.Choice(CHOICES["height"]), None, "Where the height above ground comes from."),
    "ground_elevation_m": (float, "M", "Above mean sea level."),
    "terrain_error_m": (float, "M", "How far off the ground's height may be."),
    "terrain_slope": (float, "0..1", "And how much more for each metre of distance."),
    "tilt_error_deg": (float, "DEG", "How far off the camera's pitch and roll may be."),
    "heading_error_deg": (float, "DEG", "How far off its heading may be."),
    "min_depression_deg": (float, "DEG", "No position nearer the horizon than this."),
    "stale_s": (float, "S", "The longest gap between two poses."),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def geo_options(command: F) -> F:
    for field in reversed(fields(GeoSettings)):
        kind, metavar, text = _FLAGS[field.name]
        command = click.option(flag(field.name), type=kind, metavar=metavar, help=text)(command)
    return command


def pop_geo_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take them out of a command's options, and return those that were given."""
    return {name: value for name in _FLAGS if (value := options.pop(name)) is not None}


def geo_settings(given: dict[str, Any]) -> GeoSettings:
    """Errors name the flags."""
    try:
        return GeoSettings(**given)
    except InputError as error:
        message = re.sub(r"\w+_\w+", lambda name: flag(name[0]), str(error))
        raise InputError(message.replace("a calibration file", "--calibration")) from None
