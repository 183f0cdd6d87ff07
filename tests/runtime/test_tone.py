import cv2
import numpy as np
import pytest

from hazehawk.picture import Picture
from hazehawk.tone import IDENTITY, ByteTone, Correction, Smoother, Tone, thumbnail_panels


def smooth_tone(seed):
    rng = np.random.default_rng(seed)
    gain = cv2.resize(rng.uniform(1, 4, (2, 2, 3)).astype(np.float32), (12, 8))
    return Tone(gain, (1 - gain) * np.float32(rng.uniform(-5, 120)))


def test_panels_show_one_black_and_one_white_pixel_that_the_mean_hides():
    image = np.full((256, 384, 3), 100, np.uint8)
    image[43, 80], image[7, 383] = 0, 255
    mean, darkest, brightest = thumbnail_panels(image)[..., 0]
    assert np.abs(mean - 100.0).max() < 11
    assert np.argwhere(darkest != 100).tolist() == [[10, 20]] and darkest.min() == 0
    assert np.argwhere(brightest != 100).tolist() == [[1, 95]] and brightest.max() == 255


def test_composing_equals_applying_in_turn():
    half, more = (Tone(IDENTITY.gain * g, IDENTITY.offset + o) for g, o in ((0.5, 10), (3, -20)))
    assert (
        half.then(more).apply(np.full((5, 7, 3), 100, np.uint8)).mean() == (100 * 0.5 + 10) * 3 - 20
    )


@pytest.mark.parametrize("seed", range(4))
def test_bands_and_bytes_match_the_plain_formula(image, seed):
    tone = smooth_tone(seed)
    gain, offset = (cv2.resize(m, (640, 360)) for m in (tone.gain, tone.offset))
    expected = (image * gain + offset).clip(0, 255)
    assert np.abs(tone.apply(image) - expected).max() <= 0.51
    out = np.empty_like(image)
    ByteTone(tone, (640, 360)).write(image, out)
    assert np.abs(out - expected).mean() < 1.5


def test_a_pictures_level_is_its_mean_in_any_layout(image):
    y, u, v = np.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420).ravel(), [230400, 288000])
    y, u, v = y.reshape(360, 640), u.reshape(180, 320), v.reshape(180, 320)
    for planes in ((image,), (y, u, v), (y, np.dstack([u, v]))):
        assert Picture.from_planes(*planes).level() == pytest.approx(image.mean(), rel=0.02)


@pytest.mark.parametrize(
    ("level", "time_s", "gain"),
    [(100, 0.03, 1), (100, 0.7, 1 + 2 * (1 - np.exp(-1))), (100, -5, 3), (40, 0.03, 3)],
    ids=["fresh maps are kept", "one time constant", "the clock went back", "a cut"],
)
def test_a_video_follows_a_new_estimate(level, time_s, gain):
    def follow(level, time_s, gain):
        estimate = Correction(Tone(IDENTITY.gain * gain, IDENTITY.offset), {"dehaze": 1.0})
        picture = Picture.from_array(np.full((4, 4, 3), level, np.uint8))
        return smoother.follow(picture, time_s, lambda: estimate)

    smoother = Smoother()
    follow(100, 0, 1)
    assert follow(level, time_s, 3).tone.gain.mean() == pytest.approx(gain)
