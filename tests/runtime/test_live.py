"""A stream's clock, and telling a blind picture from a dark or a calm one."""

import random
from fractions import Fraction

import av
import numpy as np
import pytest

from hazehawk import Picture
from hazehawk.live.clock import StreamClock
from hazehawk.live.sight import Sight
from hazehawk.video import to_picture
from hazehawk_data.degrade import degrade


@pytest.mark.parametrize("seed", range(5))
def test_resets_jumps_and_drift_of_the_stamps_do_not_read_as_lag(seed):
    dice, clock, stamp_s = random.Random(seed), StreamClock(), 95_000.0
    for index in range(5000):
        stamp_s += 0.999 / 30 if dice.random() > 0.002 else dice.choice((-900, -2, 5, 9e4))
        assert 0 <= clock.lag_s(stamp_s, 7 + index / 30 + dice.uniform(0, 0.005), 0.03) < 0.06


def test_a_starved_reader_sees_its_whole_backlog_even_across_a_reset():
    clock = StreamClock()
    for index in range(600):  # it takes 50 ms for frames that are 40 ms apart
        lag_s = clock.lag_s(index % 400 * 0.04, index * 0.05, 0)
        assert lag_s == pytest.approx(index * 0.01, abs=0.011)


@pytest.mark.parametrize("held", [1, 2])
def test_the_last_frames_of_a_dead_sender_do_not_make_its_successor_late(held):
    clock = StreamClock()
    clock.lag_s(50.0, 7.0, 0.04)
    assert clock.lag_s(50.04, 7.9, 0.9) == pytest.approx(0.86)  # the demuxer held it back
    if held == 2:
        assert clock.lag_s(50.08, 7.94, 0.04) == pytest.approx(0.86)
    assert clock.lag_s(1.4, 7.9 + 0.04 * held, 0.04) == pytest.approx(0, abs=1e-9)


def last_status(images):
    sight = Sight()
    return [sight.status(Picture.from_array(x), at / 10) for at, x in enumerate(images)][-1]


def test_noise_or_movement_is_sight_and_repeats_or_a_lens_cap_are_not(image):
    def noisy(scene, sigma):
        noise = np.random.default_rng(0).normal(0, sigma, (15, *scene.shape))
        return (scene + noise).round().clip(0, 255).astype(np.uint8)

    assert last_status([image] * 9) == "ok"
    assert last_status([image] * 15) == "frozen"
    assert last_status([image] * 15 + [np.roll(image, 9, 1)]) == "ok"
    assert last_status(noisy(image, 0.5)) == "ok"
    assert last_status(noisy(np.ones_like(image), 2)) == "black"
    assert all(last_status([degrade(image, "dark", seed)]) == "ok" for seed in range(10))


@pytest.mark.parametrize(
    "settings", [{"g": "10"}, {"g": "10", "b": "200k"}, {"intra-refresh": "1"}]
)
def test_a_still_that_a_codec_keeps_refining_is_frozen_and_a_slow_flight_is_not(flight, settings):
    def statuses(images):
        encoder, decoder = (
            av.CodecContext.create("libx264", "w"),
            av.CodecContext.create("h264", "r"),
        )
        encoder.width, encoder.height, encoder.pix_fmt = 640, 360, "yuv420p"
        encoder.time_base, sight = Fraction(1, 10), Sight()
        encoder.options = {"preset": "veryfast", "tune": "zerolatency", "g": "10"} | settings
        for at, image in enumerate(images):
            for packet in encoder.encode(av.VideoFrame.from_ndarray(image, "bgr24")):
                yield from (sight.status(to_picture(f), at / 10) for f in decoder.decode(packet))

    assert set(list(statuses([flight.frame(0).read().bgr()] * 45))[30:]) == {"frozen"}
    assert set(statuses(flight.frame(at / 100).read().bgr() for at in range(20))) == {"ok"}
