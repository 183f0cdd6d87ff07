"""The ROS 2 messages of a recording, in little-endian CDR.

They are packed here because mcap-ros2-support walks the schema for every number, 47 of them per
detection, and would hold the GIL for longer than the detector takes.
"""

from __future__ import annotations

import struct
from typing import Any

DETECTIONS = "vision_msgs/msg/Detection2DArray"
TEXT = "std_msgs/msg/String"
JPEG = "sensor_msgs/msg/CompressedImage"
BYTES = "std_msgs/msg/UInt8MultiArray"

_FIELDS = {
    "builtin_interfaces/Time": "int32 sec; uint32 nanosec",
    "std_msgs/Header": "builtin_interfaces/Time stamp; string frame_id",
    "std_msgs/String": "string data",
    "std_msgs/MultiArrayDimension": "string label; uint32 size; uint32 stride",
    "std_msgs/MultiArrayLayout": "std_msgs/MultiArrayDimension[] dim; uint32 data_offset",
    "std_msgs/UInt8MultiArray": "std_msgs/MultiArrayLayout layout; uint8[] data",
    "sensor_msgs/CompressedImage": "std_msgs/Header header; string format; uint8[] data",
    "geometry_msgs/Point": "float64 x; float64 y; float64 z",
    "geometry_msgs/Quaternion": "float64 x 0; float64 y 0; float64 z 0; float64 w 1",
    "geometry_msgs/Pose": "geometry_msgs/Point position; geometry_msgs/Quaternion orientation",
    "geometry_msgs/PoseWithCovariance": "geometry_msgs/Pose pose; float64[36] covariance",
    "vision_msgs/Point2D": "float64 x; float64 y",
    "vision_msgs/Pose2D": "vision_msgs/Point2D position; float64 theta",
    "vision_msgs/BoundingBox2D": "vision_msgs/Pose2D center; float64 size_x; float64 size_y",
    "vision_msgs/ObjectHypothesis": "string class_id; float64 score",
    "vision_msgs/ObjectHypothesisWithPose": "vision_msgs/ObjectHypothesis hypothesis;"
    " geometry_msgs/PoseWithCovariance pose",
    "vision_msgs/Detection2D": "std_msgs/Header header;"
    " vision_msgs/ObjectHypothesisWithPose[] results; vision_msgs/BoundingBox2D bbox; string id",
    "vision_msgs/Detection2DArray": "std_msgs/Header header; vision_msgs/Detection2D[] detections",
}
_LITTLE_ENDIAN = b"\0\1\0\0"  # alignment counts from after this
_NO_POSE = struct.pack("<43d", *[0] * 6, 1, *[0] * 36)


def definition(message_type: str) -> bytes:
    """The type's fields, and those of every type inside it, as `ros2msg` text."""
    names = [message_type.replace("/msg/", "/")]
    for name in names:
        kinds = (field.split()[0].partition("[")[0] for field in _FIELDS[name].split("; "))
        names += [kind for kind in dict.fromkeys(kinds) if kind in _FIELDS and kind not in names]
    inner = [f"{'=' * 80}\nMSG: {name}\n{_FIELDS[name]}" for name in names[1:]]
    return "\n".join([_FIELDS[names[0]], *inner, ""]).replace("; ", "\n").encode()


def detections(record: dict[str, Any], stamp_ns: int) -> bytes:
    header = _header(stamp_ns, record["source"])
    out = bytearray(header + struct.pack("<I", len(record["detections"])))
    for found in record["detections"]:
        x1, y1, x2, y2 = found["box"]
        out += header + struct.pack("<I", 1) + _string(found["label"])
        out += bytes(-len(out) % 8) + struct.pack("<d", found["score"]) + _NO_POSE
        out += struct.pack("<5d", (x1 + x2) / 2, (y1 + y2) / 2, 0, x2 - x1, y2 - y1)
        out += _string(str(found.get("track") or ""))
    return _LITTLE_ENDIAN + out


def text(content: str) -> bytes:
    return _LITTLE_ENDIAN + _string(content)


def jpeg(content: bytes, stamp_ns: int, camera: str) -> bytes:
    return _LITTLE_ENDIAN + _header(stamp_ns, camera) + _string("jpeg") + _sequence(content)


def raw(content: bytes) -> bytes:
    return _LITTLE_ENDIAN + bytes(8) + _sequence(content)


def read_text(message: bytes) -> str:
    return _read_sequence(message, 4)[0][:-1].decode()


def read_jpeg(message: bytes) -> tuple[str, bytes]:
    """The camera's name, and the file."""
    camera, at = _read_sequence(message, 12)
    return camera[:-1].decode(), _read_sequence(message, _read_sequence(message, at)[1])[0]


def read_raw(message: bytes) -> bytes:
    return _read_sequence(message, 12)[0]


def _read_sequence(message: bytes, at: int) -> tuple[bytes, int]:
    """Its content, and where the next field starts."""
    (length,) = struct.unpack_from("<I", message, at)
    return message[at + 4 : at + 4 + length], at + 4 + length + -length % 4


def _header(stamp_ns: int, frame_id: str) -> bytes:
    return struct.pack("<II", *divmod(stamp_ns, 10**9)) + _string(frame_id)


def _string(content: str) -> bytes:
    """Padded for the 4-byte field that follows."""
    packed = _sequence(content.encode() + b"\0")
    return packed + bytes(-len(packed) % 4)


def _sequence(content: bytes) -> bytes:
    return struct.pack("<I", len(content)) + content
