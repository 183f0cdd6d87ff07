"""A frame's pixels as they arrived, and the one way in which they are scaled."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from hazehawk.errors import InputError

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Size = tuple[int, int]  # width, height
ColourMatrix = Literal["bt601", "bt709", "bt2020"]

MAX_PIXELS = 128_000_000
MAX_SIDE = 32_000
_SAMPLE_WH = (256, 24)
_RED_BLUE_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def check_size(width: int, height: int, name: str) -> None:
    if min(width, height) < 1:
        raise InputError(f"{name} is {width}x{height}: it has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"{name} is {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels"
            f" and {MAX_SIDE} pixels a side"
        )


def parse_size(text: str) -> Size:
    if not (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text.strip())):
        raise InputError(f"{text!r} is not a size such as 1920x1080")
    check_size(int(match[1]), int(match[2]), "a frame")
    return int(match[1]), int(match[2])


def fit(size_wh: Size, long_side: int) -> Size:
    """`size_wh` scaled so that its longer side is `long_side`."""
    scale = long_side / max(size_wh)
    return max(1, round(size_wh[0] * scale)), max(1, round(size_wh[1] * scale))


def fit_within(size_wh: Size, room_wh: Size) -> Size:
    """`size_wh`, scaled down if it has to be to fit `room_wh`."""
    scale = min(1, room_wh[0] / size_wh[0], room_wh[1] / size_wh[1])
    return max(1, round(size_wh[0] * scale)), max(1, round(size_wh[1] * scale))


def resize(pixels: Pixels, size_wh: Size) -> Pixels:
    """Halve by averaging while that stays above `size_wh`, then interpolate linearly.

    Within rounding this averages noise as well as an area filter does, at a fifth of its cost.
    The result may be `pixels` itself.
    """
    width, height = size_wh
    while pixels.shape[1] >= 2 * width and pixels.shape[0] >= 2 * height:
        half = pixels.shape[1] // 2, pixels.shape[0] // 2
        pixels = cast(Pixels, cv2.resize(pixels, half))  # at 2:1, linear is the 2x2 mean
    if pixels.shape[:2] == (height, width):
        return pixels
    return cast(Pixels, cv2.resize(pixels, size_wh))


def plane_shapes(layout: str, width: int, height: int) -> list[tuple[int, ...]]:
    check_size(width, height, "the picture")
    chroma = (height + 1) // 2, (width + 1) // 2
    layouts: dict[str, list[tuple[int, ...]]] = {
        "bgr": [(height, width, 3)],
        "nv12": [(height, width), (*chroma, 2)],
        "i420": [(height, width), chroma, chroma],
    }
    if layout not in layouts:
        raise InputError(f"layout must be one of {', '.join(layouts)}, not {layout!r}")
    return layouts[layout]


def carve(block: Pixels, shapes: Sequence[tuple[int, ...]]) -> list[Pixels]:
    """Views of these shapes, end to end in a block of bytes."""
    views, start = [], 0
    for shape in shapes:
        views.append(block[start : (start := start + math.prod(shape))].reshape(shape))
    return views


@cache
def yuv_to_bgr(matrix: ColourMatrix, full_range: bool) -> Floats:
    """The 3x4 matrix that takes (Y, U, V, 1) to (B, G, R)."""
    red, blue = _RED_BLUE_LUMA[matrix]
    green = 1 - red - blue
    u, v = 2 * (1 - blue), 2 * (1 - red)
    linear = np.array([[1, u, 0], [1, -u * blue / green, -v * red / green], [1, 0, v]])
    if not full_range:
        linear *= (255 / 219, 255 / 224, 255 / 224)
    black = (0 if full_range else 16, 128, 128)
    return np.column_stack([linear, -linear @ black]).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Picture:
    """One upright 8-bit frame. It borrows its planes, which may lie in host or GPU memory.

    The planes are (BGR,), (Y, U, V) or (Y, UV). `size_wh` is the size that boxes refer to; a JPEG
    decoded at reduced size has a smaller plane.
    """

    planes: tuple[Any, ...]
    size_wh: Size
    matrix: ColourMatrix = "bt601"
    full_range: bool = False

    @classmethod
    def from_planes(
        cls, *planes: Any, matrix: ColourMatrix = "bt601", full_range: bool = False
    ) -> Picture:
        """From byte arrays in host or GPU memory, borrowed as they are.

        BGR is one of (H, W, 3); NV12 is (H, W) and (H/2, W/2, 2); I420 is three without channels.
        """
        shapes = [_byte_shape(plane) for plane in planes]
        if [shape[2:] for shape in shapes] not in ([(3,)], [(), (2,)], [(), (), ()]):
            raise InputError(
                f"planes of shapes {shapes} are not BGR (H, W, 3), NV12 (H, W) and (H/2, W/2, 2),"
                " or I420's three without channels"
            )
        if len({isinstance(plane, np.ndarray) for plane in planes}) > 1:
            raise InputError("a picture's planes must all be on the host or all on the GPU")
        if matrix not in _RED_BLUE_LUMA:
            raise InputError(f"matrix must be one of {', '.join(_RED_BLUE_LUMA)}, not {matrix!r}")
        for shape in shapes:
            check_size(shape[1], shape[0], "a plane")
        return cls(planes, (shapes[0][1], shapes[0][0]), matrix, full_range)

    @classmethod
    def from_array(cls, image: Any) -> Picture:
        """From a BGR, BGRA or grey array of uint8 or uint16, or BGR bytes on a GPU."""
        if hasattr(image, "__cuda_array_interface__"):
            return cls.from_planes(image)
        if not isinstance(image, np.ndarray):
            raise InputError(f"an image must be a NumPy array, not {type(image).__name__}")
        channels = image.shape[2] if image.ndim == 3 else 1
        if image.ndim not in (2, 3) or channels not in (1, 3, 4):
            raise InputError(f"an image's shape must be (H, W) or (H, W, 1|3|4), not {image.shape}")
        height, width = image.shape[:2]
        check_size(width, height, "the image")
        if image.dtype.kind != "u" or image.dtype.itemsize > 2:
            raise InputError(f"an image's type must be uint8 or uint16, not {image.dtype}")
        if image.dtype.itemsize == 2:
            image = (image >> 8).astype(np.uint8)
        if channels != 3:
            image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR)
        return cls((image,), (width, height))

    @property
    def on_gpu(self) -> bool:
        return not isinstance(self.planes[0], np.ndarray)

    def copy(self) -> Picture:
        """With host planes of its own."""
        return replace(self, planes=tuple(plane.copy() for plane in self.planes))

    def bgr(self, size_wh: Size | None = None) -> Pixels:
        """The picture as BGR at `size_wh`, by default its own. May be the plane itself."""
        if self.on_gpu:
            raise InputError(
                "this frame is in GPU memory; a CPU backend, or a picture, needs it on the host"
            )
        size_wh = size_wh or self.size_wh
        planes = [resize(plane, size_wh) for plane in self.planes]
        if len(planes) == 1:
            return planes[0]
        colours = yuv_to_bgr(self.matrix, self.full_range)
        return cast(Pixels, cv2.transform(cv2.merge(planes), colours))

    def level(self) -> float:
        """The mean of blue, green and red, from a sample that is quick to take at any size."""
        rows = tuple(plane[:: max(1, len(plane) // _SAMPLE_WH[1])] for plane in self.planes)
        return sum(cv2.mean(replace(self, planes=rows).bgr(_SAMPLE_WH))) / 3


def _byte_shape(plane: Any) -> tuple[int, ...]:
    on_host = isinstance(plane, np.ndarray)
    described = (
        plane.__array_interface__ if on_host else getattr(plane, "__cuda_array_interface__", {})
    )
    if described.get("typestr", "")[1:] != "u1" or len(described["shape"]) < 2:
        raise InputError("a plane must be a NumPy or CUDA array of uint8, with rows and columns")
    return tuple(described["shape"])
