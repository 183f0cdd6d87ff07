"""From pixels to rays, by a calibration file or a field of view."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from hazehawk.errors import InputError
from hazehawk.geo.earth import Array
from hazehawk.picture import Size

MAX_FILE_BYTES = 4 << 20
_MODELS = {
    "plumb_bob": False, "rational_polynomial": False, "radtan": False,
    "equidistant": True, "fisheye": True,
}  # fmt: skip
_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-6)
_undistort: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # one from OpenCV 5


@dataclass(frozen=True, slots=True, eq=False)
class Lens:
    matrix: Array  # OpenCV's: whole coordinates are pixel centres
    distortion: Array
    size_wh: Size | None  # what it was calibrated at, if the file says
    fisheye: bool = False

    @classmethod
    def of_fov(cls, fov_deg: float, size_wh: Size) -> Lens:
        width, height = size_wh
        focal = width / 2 / math.tan(math.radians(fov_deg) / 2)
        matrix = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
        return cls(matrix, np.zeros(0), size_wh)

    @classmethod
    def of_numbers(cls, numbers: dict[str, Any]) -> Lens:
        matrix, distortion = (np.array(numbers[name], float) for name in ("matrix", "distortion"))
        size_wh = numbers["size_wh"] and tuple(numbers["size_wh"])
        return cls(matrix, distortion, size_wh, numbers["fisheye"])

    def numbers(self) -> dict[str, Any]:
        """Its fields, in JSON's types."""
        return {name: np.asarray(value).tolist() for name, value in asdict(self).items()}

    def fits(self, size_wh: Size) -> bool:
        """A scaled frame does; a cropped or turned one does not."""
        if self.size_wh is None:
            return bool((abs(self.matrix[:2, 2] / size_wh - 0.5) < 0.08).all())
        return abs(self.size_wh[0] * size_wh[1] / (self.size_wh[1] * size_wh[0]) - 1) < 0.01

    def zoom_at(self, fov_deg: float, size_wh: Size) -> float:
        """The zoom that gives this field of view across the frame."""
        half_width = (self.size_wh or size_wh)[0] / 2 / float(self.matrix[0, 0])
        return half_width / math.tan(math.radians(fov_deg) / 2)

    def rays(self, points_xy: Array, size_wh: Size, zoom: float) -> Array:
        """Forward, right and down; NaN where the distortion cannot be undone."""
        pixels = points_xy / size_wh * (self.size_wh or size_wh) - 0.5
        if len(pixels) and (self.fisheye or self.distortion.any()):
            plane = self._undistorted(pixels)
        else:
            plane = (pixels - self.matrix[:2, 2]) / self.matrix.diagonal()[:2]
        return np.column_stack([np.ones(len(plane)), plane / zoom])

    def _undistorted(self, pixels: Array) -> Array:
        model, still = (self.matrix, self.distortion), np.zeros((3, 1))
        if self.fisheye:
            plane = cv2.fisheye.undistortPoints(pixels[:, None], *model).reshape(-1, 2)
            back = cv2.fisheye.distortPoints(plane[:, None], *model)
        else:
            plane = _undistort(pixels[:, None], *model, R=None, P=None, criteria=_CRITERIA)
            plane = plane.reshape(-1, 2)
            back, _ = cv2.projectPoints(np.insert(plane, 2, 1, axis=1), still, still, *model)
        undone = abs(back.reshape(-1, 2) - pixels).max(axis=1, keepdims=True) < 1
        return np.where(undone, plane, np.nan)


def read_lens(path: Path) -> Lens:
    """From OpenCV's YAML, XML or JSON, ROS's calibration file, or a printed CameraInfo."""
    fields = {re.sub("[_ ]", "", key.lower()): value for key, value in _fields(path).items()}

    def numbers(*names: str) -> Array:
        value: Any = next((fields[name] for name in names if name in fields), [])
        value = value.get("data", "?") if isinstance(value, dict) else value
        try:
            return np.array(value.split() if isinstance(value, str) else value, float).ravel()
        except (ValueError, TypeError):
            raise InputError(f"{path}: its {names[0]} holds something other than numbers") from None

    matrix = numbers("cameramatrix", "k", "mtx", "intrinsicmatrix")
    if not (len(matrix) == 9 and np.isfinite(matrix).all() and min(matrix[[0, 4]]) > 0):
        raise InputError(f"{path} holds no camera_matrix of 9 numbers with positive focal lengths")
    if matrix[6:].tolist() != [0, 0, 1]:
        raise InputError(f"{path}: the last row of its camera_matrix must be 0, 0, 1")
    names = "distortioncoefficients distcoeffs distcoeff distortioncoeffs distortion dist d".split()
    if not any(name in fields for name in names):
        raise InputError(f"{path} holds no distortion_coefficients; for none, give five zeros")
    distortion, model = numbers(*names), str(fields.get("distortionmodel") or "plumb_bob")
    if model not in _MODELS:
        raise InputError(f"{path}: distortion_model must be one of {', '.join(_MODELS)}")
    fisheye = _MODELS[model] or bool(numbers("fisheyemodel").any())
    counts = (4,) if fisheye else (0, 4, 5, 8, 12, 14)
    if len(distortion) not in counts or not np.isfinite(distortion).all():
        raise InputError(f"{path}: its {len(distortion)} distortion_coefficients fit no such lens")
    size = np.r_[numbers("imagewidth", "width"), numbers("imageheight", "height")]
    size = size if len(size) else numbers("cameraresolution", "imagesize", "resolution")
    if len(size) and not (len(size) == 2 and ((size >= 1) & (size < 1e6)).all()):
        raise InputError(f"{path} needs both an image_width and an image_height, in pixels")
    size_wh = (int(size[0]), int(size[1])) if len(size) else None
    return Lens(matrix.reshape(3, 3), distortion, size_wh, fisheye)


def _fields(path: Path) -> dict[str, Any]:
    from xml.etree import ElementTree

    import yaml

    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is not a calibration file of up to {MAX_FILE_BYTES >> 20} MB")
        text = path.read_text("utf-8-sig", "replace").replace("\xa0", " ").strip()
        if text.startswith("<"):
            root = ElementTree.fromstring(text)
            return {node.tag: node.findtext("data", node.text or "").strip() for node in root}
        # OpenCV's first line is not YAML, and its tags mean nothing to the base loader.
        text = re.sub(r"(?m)^%YAML.*", "", text).expandtabs(4)
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise InputError(f"{path} uses YAML aliases; write the numbers out")
        fields = next(yaml.load_all(text, yaml.BaseLoader), None)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path} is not valid YAML: line {line}: {error.problem}") from None
    except (yaml.YAMLError, ElementTree.ParseError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not an OpenCV or ROS calibration in YAML, XML or JSON")
    return fields
