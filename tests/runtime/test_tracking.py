import gc

import cv2
import numpy as np
import pytest

import hazehawk
from flying import found
from hazehawk import Frame, Picture, Smoother
from hazehawk.tracking import Tracker, thumbnail
from hazehawk.tracking.motion import warp_of_pixels
from hazehawk.tracking.tracker import MAX_TRACKS
from support import DATA, cli, needs_data, records, write_video

SIZE = (1280, 720)


def boxes(centres, side=20):
    centres = np.reshape(centres, (-1, 2))
    return np.hstack([centres - side / 2, centres + side / 2])


def follow(frames, side=20):
    """Each frame's identities, from (time, centres) or (time, centres, image)."""
    tracker, ids = Tracker(), []
    for time_s, centres, *image in frames:
        small = thumbnail(Picture.from_array(image[0])) if image else None
        ids.append(tracker.update(found(boxes(centres, side)), time_s, SIZE, small).track_ids)
    return [each.tolist() for each in ids]


@pytest.fixture(scope="module")
def ground():
    noise = np.random.default_rng(0).integers(0, 256, (40, 130), np.uint8)
    return cv2.resize(noise, (3900, 1200), interpolation=cv2.INTER_CUBIC)


@pytest.fixture(scope="module")
def tracking():
    with hazehawk.Pipeline(track=True, backend=hazehawk.cascades.default_cpu_backend()) as opened:
        yield opened


@pytest.mark.parametrize("seed", range(4))
def test_identities_survive_uneven_rates_and_dropped_frames(seed):
    rng = np.random.default_rng(seed)
    times_s = np.r_[0, 0.03, 0.06, 0.1 + rng.choice([0.02, 0.03, 0.1, 0.4], 25).cumsum()]
    start = np.column_stack([rng.uniform(500, 700, 10), np.arange(10) * 60 + 80])
    velocity = np.column_stack([rng.uniform(-90, 90, 10), np.zeros(10)])
    frames = [(t, start + velocity * t + rng.normal(0, 0.5, (10, 2))) for t in times_s]
    assert follow(frames) == [list(range(1, 11))] * len(frames)


def test_crossing_objects_keep_their_own_identities():
    frames = [(n / 30, [(500 + 4 * n, 300), (700 - 4 * n, 304)]) for n in range(50)]
    assert follow(frames) == [[1, 2]] * 50


def test_a_fast_car_is_tracked_at_ten_frames_a_second():
    parked = [(100, 600), (600, 650), (1100, 600)]
    frames = [(n / 10, [*parked, (100 + 30 * n, 300)]) for n in range(25)]
    assert follow(frames, side=30) == [[1, 2, 3, 4]] * 25


def test_a_box_needs_two_sightings_and_a_hidden_object_is_waited_for():
    here, stray = (400, 300), (900, 500)
    seen = [
        [],
        [here],
        [here, stray],
        *[[here]] * 8,
        *[[]] * 15,
        [here],
        *[[]] * 35,
        [here],
        [here],
    ]
    ids = follow((n / 10, centres) for n, centres in enumerate(seen))
    assert ids[1:3] == [[0], [1, 0]] and ids[26] == [1] and ids[-2:] == [[0], [2]]


def test_a_lone_target_over_water_is_found_again():
    frames = [(n / 15, [] if 15 < n < 38 else [(300 + 2 * n, 300)]) for n in range(42)]
    assert follow(frames)[38:] == [[1]] * 4


def test_a_car_comes_out_from_under_a_bridge_as_itself():
    parked = [(100, 600), (600, 650), (1100, 600)]
    frames = [(n / 15, parked + [(100 + 8 * n, 300)] * (not 15 < n < 35)) for n in range(38)]
    assert follow(frames, side=30)[35:] == [[1, 2, 3, 4]] * 3


def test_a_clock_that_goes_back_or_a_new_resolution_keeps_identities():
    tracker = Tracker()
    for n, time_s in enumerate([5.0, 5.1, 5.2, 0.0, 0.0, 0.1, 0.2]):
        zoom = 1 if n < 5 else 0.5
        seen = found(boxes([(300 + 5 * n, 200), (800, 500)]) * zoom)
        ids = tracker.update(seen, time_s, (int(1280 * zoom), int(720 * zoom))).track_ids
        assert ids.tolist() == [1, 2]


@pytest.mark.parametrize("jump_px", [60, 330])
def test_one_small_target_survives_a_sudden_pan(ground, jump_px):
    lefts = [0, 0, 0, jump_px, 2 * jump_px, jump_px, jump_px]
    frames = [(n / 30, [(900 - x, 300)], ground[:720, x : x + 1280]) for n, x in enumerate(lefts)]
    assert follow(frames, side=12) == [[1]] * len(lefts)
    assert follow((frame[:2] for frame in frames), side=12)[3] == [0]  # boxes alone cannot tell


def test_a_turn_and_a_zoom_are_measured_from_the_pixels(ground):
    before = ground[:720, :1280]
    after = cv2.warpAffine(before, cv2.getRotationMatrix2D((639.5, 359.5), -4, 1.03), SIZE)
    warp = warp_of_pixels(*(thumbnail(Picture.from_array(image)) for image in (before, after)))
    assert abs(1 + warp.turn - 1.03 * np.exp(1j * np.radians(4))) < 0.005 and abs(warp.shift) < 2


@pytest.mark.parametrize("kind", ["black", "noise", "stripes"])
def test_pictures_that_say_nothing_leave_it_to_the_boxes(ground, kind):
    rng = np.random.default_rng(1)
    centres, frames = rng.uniform((400, 100), (1100, 620), (12, 2)), []
    for n, left in enumerate([0, 2, 4, 6, 8, 150, 152, 154, 156]):
        blank = {
            "black": np.zeros((720, 1280), np.uint8),
            "noise": rng.integers(0, 40, (720, 1280), np.uint8),
            "stripes": np.tile(np.arange(720, dtype=np.uint8)[:, None], 1280),
        }[kind]
        image = blank if 3 <= n <= 6 else ground[:720, left : left + 1280]
        frames.append((n / 30, centres - (left, 0), image))
    assert follow(frames) == [list(range(1, 13))] * len(frames)


def test_memory_stays_flat_under_constant_turnover_and_no_identity_is_shared():
    rng, tracker, held = np.random.default_rng(2), Tracker(), []
    centres = rng.random((40, 2)) * SIZE
    for n in range(700):
        centres[n % 20 * 2 :][:2] = rng.random((2, 2)) * SIZE
        ids = tracker.update(found(boxes(centres, 8)), n / 30, SIZE).track_ids
        assert len(set(ids[ids > 0])) == (ids > 0).sum() > 30
        held.append(len(tracker))
    assert ids.max() > 1000 and max(held[400:]) <= 1.1 * max(held[:400]) < MAX_TRACKS


def test_each_camera_has_its_own_tracks_and_a_refilled_buffer_is_safe(tracking, flight):
    images = [flight.frame(n / 10).read().bgr() for n in range(5)]
    buffer, front, rear = np.empty_like(images[0]), Smoother(), Smoother()

    def frames(smoother):
        for n, image in enumerate(images):
            buffer[:] = image
            yield Frame(Picture.from_array(buffer), "camera", n, n / 10, smoother)

    one = [tracking.process(frame).detections.track_ids for frame in frames(front)]
    other = [result.detections.track_ids for result in tracking.stream(frames(rear))]
    assert len(set(one[0]) & set(one[-1])) > 0.7 * len(one[0]) > 5
    offset = other[0].min() - one[0].min()
    assert offset > 0 and [(a + offset * (a > 0)).tolist() for a in one] == [*map(list, other)]
    assert tracking.process(images[0]).detections.track_ids is None
    del front, rear
    gc.collect()
    assert not tracking._trackers


def test_run_gives_tracks_to_videos_and_none_to_stills(tmp_path, flight, image):
    write_video(tmp_path / "b.mp4", [flight.frame(n / 25).read().bgr() for n in range(4)])
    cv2.imwrite(str(tmp_path / "a.png"), image)
    still, first, *_, last = records(cli("run", tmp_path, "--track").stdout)
    assert still["detections"] and not any("track" in each for each in still["detections"])
    boxes_of = {each["track"]: each["box"] for each in first["detections"]}
    kept = [each for each in last["detections"] if each["track"] in boxes_of]
    assert len(kept) > 10 and all(np.allclose(e["box"], boxes_of[e["track"]], 0, 14) for e in kept)


@needs_data
def test_a_real_flight_with_jolts_and_half_its_frames_dropped():
    from hazehawk_bench.tracking import idf1, ours, spoiled

    sequence, truths = spoiled(np.loadtxt(DATA / "tracks/M0601.txt", delimiter=","), 11, 0.5)
    assert idf1(sequence, ours(sequence), truths) > 83


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_any_frames_give_each_identity_to_one_box_at_most(seed, ground):
    rng, tracker, time_s = np.random.default_rng(seed), Tracker(), 0.0
    for n in range(150):
        if n % 15 == 0:
            size_wh = tuple(rng.choice([1, 30, 200, 700], 2).tolist())
            corners = np.sort(rng.random((60, 2, 2)) * size_wh, axis=1).round()  # some have no area
        time_s += rng.choice([0.03, 0.03, 0.03, 0, 1e-7, 4, 9, -2])
        left, scale = rng.choice([0, 5, 900]), rng.choice([0, 0.02, 1, 1])
        image = (ground[: size_wh[1], left : left + size_wh[0]] * scale).astype(np.uint8)
        seen = found(corners[rng.random(60) < rng.choice([0, 0.05, 0.9])])
        ids = tracker.update(seen, time_s, size_wh, thumbnail(Picture.from_array(image))).track_ids
        assert len(ids) == len(seen) and len(set(ids[ids > 0])) == (ids > 0).sum()


def test_an_object_keeps_its_identity_when_its_box_swells_and_splits():
    true, swollen = [700, 250, 726, 276], [700, 250, 726, 296]
    frames = [[true]] * 20 + [[[700, 250, 726, y]] for y in (282, 288, 294, 296, 296)]
    tracker = Tracker()
    for index, boxes in enumerate([*frames, [true, swollen], [true], [true]]):
        seen = hazehawk.Detections(
            np.float32(boxes), np.ones(len(boxes), "f"), np.zeros(len(boxes), np.intp), ("car",)
        )
        ids = tracker.update(seen, index / 30, (1280, 720)).track_ids
    assert ids.tolist() == [1]
