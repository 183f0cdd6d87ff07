"""Reading and writing still images."""

from __future__ import annotations

import warnings
import zipfile
from pathlib import Path
from typing import IO, cast

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Exif

from hazehawk.errors import InputError
from hazehawk.files import write_atomic
from hazehawk.picture import MAX_PIXELS, Picture, Pixels, check_size, fit

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .bmp .tif .tiff .gif .avif .ppm .pgm .pnm .jp2".split()
)
# Named so that no file, whatever it holds, makes Pillow start Ghostscript.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)

# Pillow warns of sizes that check_size allows, and of damage that it then raises an error for.
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_image(path: Path | zipfile.Path, long_side: int | None = None) -> Picture:
    """The image as displayed. A JPEG is decoded no larger than `long_side` needs, if given."""
    try:
        file = path.open("rb")
    except (OSError, zipfile.BadZipFile) as error:
        raise _unreadable(str(path), error) from None
    with file:
        return decode_image(file, str(path), long_side)


def decode_image(file: IO[bytes], name: str, long_side: int | None = None) -> Picture:
    try:
        with Image.open(file, formats=PILLOW_FORMATS) as image:
            width, height = image.size
            check_size(width, height, name)
            if long_side:
                image.draft(None, fit(image.size, long_side))
            turned = image.getexif().get(Exif.Orientation) in _TRANSPOSING_ORIENTATIONS
            if turned and image.format != "TIFF":  # Pillow gives a TIFF's size as displayed
                width, height = height, width
            ImageOps.exif_transpose(image, in_place=True)
            return Picture((_to_bgr(image, name),), (width, height))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is empty or not an image") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} exceeds the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}")


def is_image(path: Path) -> bool:
    """Whether the file starts as an image does, whatever its name."""
    try:
        Image.open(path, formats=PILLOW_FORMATS).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True


def _to_bgr(image: Image.Image, name: str) -> Pixels:
    if image.mode == "F":
        raise InputError(f"{name} holds floating-point samples; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        return Picture.from_array(np.asarray(image).clip(0, 65535).astype(np.uint16)).bgr()
    if image.mode != "RGB":
        image.info.pop("transparency", None)
        image = image.convert("RGB")
    # Pillow holds RGBX, and packs any other order a byte at a time with the GIL held.
    padded = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8)
    return cast(Pixels, cv2.cvtColor(padded.reshape(*image.size[::-1], 4), cv2.COLOR_RGBA2BGR))


def write_png(path: Path, image_bgr: Pixels) -> None:
    write_atomic(path, cv2.imencode(".png", image_bgr)[1].tobytes())
