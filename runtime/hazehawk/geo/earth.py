"""Rotations, and small steps over the WGS84 ellipsoid.

A place is held as the ellipsoid's unit normal, which knows neither date line nor poles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_EQUATOR_M = 6_378_137.0
_ECCENTRICITY_SQUARED = 6.694_379_990_14e-3


def from_euler(roll: float, pitch: float, yaw: float) -> Array:
    """Takes forward-right-down axes, turned by yaw, then pitch, then roll, to their parent's."""
    return from_vector((0, 0, yaw)) @ from_vector((0, pitch, 0)) @ from_vector((roll, 0, 0))


def from_quaternion(w: float, x: float, y: float, z: float) -> Array:
    sine = math.hypot(x, y, z)
    return from_vector(np.array([x, y, z]) * (2 * math.atan2(sine, w) / sine if sine else 0))


def from_vector(axis_times_angle: Array | Sequence[float]) -> Array:
    return cast(Array, cv2.Rodrigues(np.array(axis_times_angle, np.float64).reshape(3, 1))[0])


def turn_between(before: Array, after: Array) -> Array:
    """The axis times the angle, in `before`'s axes."""
    return cast(Array, cv2.Rodrigues(before.T @ after)[0].ravel())


def heading_only(rotation: Array) -> Array:
    return from_vector((0, 0, math.atan2(rotation[1, 0], rotation[0, 0])))


def normal_at(lat_deg: float, lon_deg: float) -> Array:
    lat, lon = math.radians(lat_deg), math.radians(lon_deg)
    return np.array([math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat)])


def lat_lon(normals: Array) -> tuple[Array, Array]:
    x, y, z = normals.T
    return np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x))


def stepped(normal: Array, north_east_m: Array, alt_m: float) -> Array:
    """The places, not quite of unit length, that these steps at this altitude lead to."""
    return normal + north_east_m @ _per_metre(normal, alt_m)


def steps_to(normal: Array, others: Array, alt_m: float) -> Array:
    """Metres north and east to other places nearby."""
    axes = _per_metre(normal, alt_m)
    return (others - normal) @ axes.T / (axes**2).sum(axis=1)


def _per_metre(normal: Array, alt_m: float) -> Array:
    """How the normal changes for a metre north, and for a metre east."""
    x, y, sine = normal.tolist()
    lon, squeeze = math.atan2(y, x), 1 - _ECCENTRICITY_SQUARED * sine**2
    across_m = _EQUATOR_M / math.sqrt(squeeze)
    along_m = across_m * (1 - _ECCENTRICITY_SQUARED) / squeeze
    north = np.array([-sine * math.cos(lon), -sine * math.sin(lon), math.hypot(x, y)])
    east = np.array([-math.sin(lon), math.cos(lon), 0])
    return np.array([north / (along_m + alt_m), east / (across_m + alt_m)])
