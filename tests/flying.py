"""A pretend vehicle's MAVLink, and results to go with it."""

import math

import numpy as np
from pymavlink.dialects.v20 import common as mavlink

from hazehawk import Detections, Result
from hazehawk.tone import IDENTITY, Correction

CLASSES = ("pedestrian", "car")


def found(boxes, class_ids=None, track_ids=None):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    class_ids = np.zeros(len(boxes), np.intp) if class_ids is None else np.array(class_ids)
    track_ids = None if track_ids is None else np.array(track_ids, np.int64)
    return Detections(boxes, np.full(len(boxes), 0.9, np.float32), class_ids, CLASSES, track_ids)


def result(detections, capture_s=None, size_wh=(1280, 720), status="ok"):
    capture_ns = None if capture_s is None else round(capture_s * 1e9)
    return Result(
        0, "front", 0.0, *size_wh, 1.0, detections, Correction(IDENTITY, {}), False,
        status=status, capture_ns=capture_ns,
    )  # fmt: skip


def packet(kind, *fields, sender=(1, 1), **named):
    encoder = mavlink.MAVLink(None, *sender)
    return getattr(encoder, f"{kind}_encode")(*fields, **named).pack(encoder)


def pose(
    boot_s, euler_deg=(0, 0, 0), lat=47.0, lon=8.0, *, fix=3, rates_deg=(0, 0, 0),
    velocity=(0, 0, 0), above_home=100.0, sender=(1, 1),
):  # fmt: skip
    """Attitude, position and fix, 500 m above the sea."""
    boot_ms, place = round(boot_s * 1e3), (round(lat * 1e7), round(lon * 1e7), 500_000)
    motion = round(above_home * 1e3), *(round(100 * v) for v in velocity), 0
    return (
        packet("attitude", boot_ms, *map(math.radians, (*euler_deg, *rates_deg)), sender=sender)
        + packet("global_position_int", boot_ms, *place, *motion, sender=sender)
        + packet("gps_raw_int", 0, fix, *place, 80, 120, 0, 0, 12, sender=sender)
    )
