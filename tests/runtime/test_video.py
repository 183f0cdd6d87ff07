import cv2
import numpy as np
import pytest

from hazehawk import InputError
from hazehawk.video import read_video
from support import write_video


@pytest.fixture(scope="module")
def clip(flight):
    return [flight.frame(index / 10).read().bgr((320, 180)) for index in range(30)]


def read_until_fault(path):
    frames = []
    with pytest.raises(InputError, match=path.name):
        frames.extend(read_video(path))
    return frames


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"colour": (6, 2)}),
        ("a.mp4", {"colour": (1, 1)}),
        ("a.mkv", {"pix_fmt": "yuv420p10le"}),
        ("a.mkv", {"pix_fmt": "yuv422p10le", "colour": (1, 2)}),
        ("a.MOV", {"codec": "libx265"}),
        ("a.ts", {"pix_fmt": "yuv444p"}),
        ("a.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p", "colour": (6, 2)}),
        ("a.mkv", {"codec": "ffv1", "pix_fmt": "bgr0"}),
        ("a.h264", {}),
    ],
    ids=str,
)
def test_every_format_gives_the_colours_that_went_in(tmp_path, name, how):
    colours = np.array(
        [[[0, 0, 0], [255, 255, 255], [30, 40, 220], [40, 200, 30], [210, 60, 40]]], np.uint8
    )
    bars = colours.repeat(64, axis=0).repeat(32, axis=1)
    frames = list(read_video(write_video(tmp_path / name, [bars] * 20, **how)))
    assert [frame.time_s for frame in frames] == pytest.approx([i / 25 for i in range(20)])
    assert cv2.absdiff(frames[-1].read().bgr()[32:33, 16::32], colours).max() <= 5


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_turned_video_comes_upright(tmp_path, clip, degrees, mirrored):
    path = write_video(tmp_path / "a.mp4", clip[:2], turn=(degrees, mirrored))
    shown = np.rot90(clip[1], degrees // 90)[:, :: -1 if mirrored else 1]
    assert cv2.absdiff(list(read_video(path))[1].read().bgr(), shown).mean() < 5


def test_variable_rate_keeps_its_timestamps(tmp_path, clip):
    times_ms = [0, 33, 100, 110, 900]
    frames = read_video(write_video(tmp_path / "a.mp4", clip[:5], times_ms))
    assert [round(1000 * frame.time_s) for frame in frames] == times_ms


@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "empty_moov", "frag_duration": "200000"}),
        ("a.mkv", {}),
        ("a.mkv", {"live": "1"}),
        ("a.ts", {}),
        ("a.avi", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("zero_filled", [False, True])
def test_a_video_cut_short_gives_its_good_frames_and_then_says_so(
    tmp_path, clip, name, muxer, zero_filled
):
    path = write_video(tmp_path / name, clip, muxer=muxer)
    assert len(list(read_video(path))) == len(clip)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) * 6 // 10 | 1].ljust(len(whole) * zero_filled, b"\0"))
    frames = read_until_fault(path)
    assert 10 < len(frames) < len(clip)
    assert cv2.absdiff(frames[10].read().bgr(), clip[10]).mean() < 5


@pytest.mark.parametrize(
    "content",
    [
        b"notes\n" * 400,
        b"#EXTM3U\n#EXTINF:1,\nother.ts\n",
        b"ffconcat version 1.0\nfile other.ts\n",
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.mp4"])
def test_text_and_playlists_are_not_videos(tmp_path, clip, name, content):
    write_video(tmp_path / "other.ts", clip[:2])
    (tmp_path / name).write_bytes(content)
    assert not read_until_fault(tmp_path / name)


def test_a_matroska_file_that_lost_only_its_last_frame_says_so(tmp_path, clip):
    path = write_video(tmp_path / "a.mkv", clip)
    path.write_bytes(path.read_bytes()[:-300])
    assert len(read_until_fault(path)) == len(clip) - 1


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path, clip):
    path = write_video(tmp_path / "a.mp4", clip[:2])
    head, _, tail = path.read_bytes().rpartition(b"Lavf")
    path.write_bytes(head + b"\xe9t\xe9 " + tail)
    assert len(list(read_video(path))) == 2
