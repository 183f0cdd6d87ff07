"""Helpers that several test modules share."""

import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from hazehawk_data.dataset import IGNORED

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "hazehawk"]
DATA = Path(os.environ.get("HAZEHAWK_DATA", "/nonexistent"))
needs_data = pytest.mark.skipif(
    not DATA.is_dir(), reason="HAZEHAWK_DATA names no folder of real data"
)


def needs_program(*names):
    missing = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def cli(*words, code=0, **how):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **how)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def refused(*words):
    """The one line with which a command exits 2."""
    done = cli(*words, code=2)
    (line,) = done.stderr.splitlines()
    assert not done.stdout
    return line


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def iou(these, those):
    a, b = np.asarray(these, float).reshape(-1, 1, 4), np.asarray(those, float).reshape(1, -1, 4)
    shared = (
        (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
    )
    return shared / ((a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2) - shared)


def share_found(found, scene, zoom=1.0):
    """The share of a rendered scene's objects that have a box on them."""
    truth = scene.boxes_xyxy[scene.class_ids != IGNORED] * zoom
    return (iou(truth, found.boxes_xyxy).max(axis=1, initial=0) > 0.5).mean()


def write_video(
    path,
    images,
    times_ms=None,
    codec="libx264",
    pix_fmt="yuv420p",
    colour=(6, 1),
    muxer=None,
    turn=None,
):
    """`colour` is FFmpeg's colour space and range; `turn` its display rotation and mirroring."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        options = {"crf": "14", "preset": "ultrafast"} if codec.startswith("libx") else {}
        options |= {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 25, options)
        encoder = stream.codec_context
        encoder.height, encoder.width = images[0].shape[:2]
        encoder.pix_fmt, encoder.bit_rate = pix_fmt, 8_000_000
        encoder.time_base = Fraction(1, 1000 if times_ms else 25)
        encoder.colorspace, encoder.color_range = colour
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24").reformat(
                format=pix_fmt,
                dst_colorspace="ITU709" if colour[0] == 1 else "ITU601",
                dst_color_range=colour[1],
            )
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, encoder.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_visdrone(folder, dataset):
    for part in ("images", "annotations"):
        (folder / part).mkdir(parents=True)
    for sample in dataset.samples:
        cv2.imwrite(str(folder / "images" / f"{sample.name}.jpg"), sample.read().bgr())
        rows = [
            f"{x1:.1f},{y1:.1f},{x2 - x1:.1f},{y2 - y1:.1f},{int(k != IGNORED)},{k + 1},0,0\n"
            for (x1, y1, x2, y2), k in zip(sample.boxes_xyxy, sample.class_ids, strict=True)
        ]
        (folder / "annotations" / f"{sample.name}.txt").write_text("".join(rows))
    return folder
