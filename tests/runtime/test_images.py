import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from hazehawk import InputError
from hazehawk.images import read_image
from support import share_found

# How each EXIF orientation stores an upright picture.
STORED = {
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def apart(picture, expected):
    assert picture.size_wh == expected.shape[1::-1]
    return cv2.absdiff(picture.bgr(), expected).mean()


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("RGB", "a.bmp"),
        ("RGBA", "a.png"),
        ("CMYK", "a.jpg"),
        ("CMYK", "a.tif"),
        ("RGB", "été 1.WEBP"),
    ],
)
def test_colour_modes_read_alike(tmp_path, image, mode, name):
    Image.fromarray(image[..., ::-1]).convert(mode).save(tmp_path / name)
    assert apart(read_image(tmp_path / name), image) < 4


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_grey_and_sixteen_bits_read_alike(tmp_path, image, suffix, grey, scale):
    stored = image[..., 1] if grey else image
    cv2.imwrite(str(tmp_path / f"a{suffix}"), stored * scale)
    assert (
        apart(read_image(tmp_path / f"a{suffix}"), np.dstack([stored] * 3) if grey else image) < 0.6
    )


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_is_undone(tmp_path, image, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation](image)[..., ::-1]).save(tmp_path / f"a{suffix}", exif=exif)
    assert apart(read_image(tmp_path / f"a{suffix}", 160), image) < 12
    assert apart(read_image(tmp_path / f"a{suffix}"), image) < 4


def test_a_large_jpeg_is_decoded_small_and_its_boxes_are_full_size(
    tmp_path, image, scene, pipeline
):
    cv2.imwrite(str(tmp_path / "a.jpg"), cv2.resize(image, None, fx=15, fy=15))
    assert read_image(tmp_path / "a.jpg", 640).planes[0].shape[1] == 1200
    (result,) = pipeline.stream(tmp_path / "a.jpg")
    assert (result.width, result.height) == (9600, 5400)
    assert share_found(result.detections, scene, zoom=15) > 0.7


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_an_absurd_size_is_refused_from_the_header(tmp_path, side):
    png = bytearray(cv2.imencode(".png", np.zeros((1, 1), np.uint8))[1])
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(InputError, match="128 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".tif"])
@pytest.mark.parametrize("share", [0, 0.0005, 0.01, 0.5])
def test_a_file_cut_short_is_named(tmp_path, image, suffix, share):
    whole = cv2.imencode(suffix, image)[1].tobytes()
    (tmp_path / f"cut{suffix}").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(InputError, match=f"cut{suffix}"):
        read_image(tmp_path / f"cut{suffix}")
