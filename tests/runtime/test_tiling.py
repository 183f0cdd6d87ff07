from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest

from hazehawk import Detections, Frame, InputError, Options, Picture, Pipeline, Smoother
from hazehawk.bundle import boxes_contract
from hazehawk.cuda.cascade import CudaCascade
from hazehawk.frames import Result
from hazehawk.plan import Plan
from hazehawk.seams import Views
from hazehawk.tiling import TiledCascade, lay_out
from hazehawk.tone import IDENTITY, Correction, Tone
from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import degrade
from hazehawk_data.evaluate import evaluate_detection
from hazehawk_data.readers import open_dataset
from hazehawk_data.render import Flight
from simulated_gpu import SimulatedBackend, SimulatedGpu
from support import DATA, cli, iou, needs_data, records, share_found

CLASSES = ("person", "car", "bus")
PLAN = Plan.of(Options(tile=True))


def detections(rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.intp), CLASSES)


def merged(frame_wh, objects, blind=()):
    """What comes of views that each report exactly the part of every object that they show."""
    rectangles = lay_out(frame_wh, PLAN)
    seen = []
    for index, (x1, y1, x2, y2) in enumerate(rectangles):
        parts = np.array(objects, np.float32)
        parts[:, :4] = (parts[:, :4] - (x1, y1, x1, y1)).clip(0, (x2 - x1, y2 - y1) * 2)
        shown = (parts[:, 2:4] - parts[:, :2] >= 2).all(axis=1) & (index not in blind)
        seen.append(detections(parts[shown]))
    scales = [640 / max(x2 - x1, y2 - y1) for x1, y1, x2, y2 in rectangles]
    return Views(rectangles, scales).merge(seen)


@pytest.fixture(scope="module")
def tiled():
    with Pipeline(tile=True, backend="onnxruntime", size=320) as pipeline:
        yield pipeline


@pytest.mark.parametrize("seed", range(40))
def test_tiles_cover_any_frame_with_overlap_and_are_not_scaled(seed):
    width, height = np.exp(np.random.default_rng(seed).uniform(2, 9, 2)).astype(int).tolist()
    whole, *parts = lay_out((width, height), PLAN)
    assert whole == (0, 0, width, height)
    assert bool(parts) == (max(width, height) > 640)
    tiles = [part for part in parts if max(part[2] - part[0], part[3] - part[1]) == 640]
    assert len(parts) - len(tiles) in (0, 4)
    for axis, length in enumerate((width, height) if parts else ()):
        spans = sorted({(tile[axis], tile[axis + 2]) for tile in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert all(a[1] - b[0] >= 78 for a, b in pairwise(spans))


def test_the_pixels_detected_grow_no_faster_than_the_area():
    def share(frame_wh):
        sizes = [(x2 - x1, y2 - y1) for x1, y1, x2, y2 in lay_out(frame_wh, PLAN)]
        return sum(np.prod(PLAN.input_wh(PLAN.content_wh(s))) for s in sizes) / np.prod(frame_wh)

    shares = [share((16 * k, 9 * k)) for k in (80, 120, 240, 480)]
    assert shares == sorted(shares, reverse=True)


@pytest.mark.parametrize(
    ("contract", "tile_wh"),
    [
        ({"native_wh": (640, 384), "fixed": True}, (640, 384)),
        ({"native_wh": (640, 640), "resize": "stretch"}, (640, 640)),
    ],
)
def test_an_imported_detector_gets_tiles_of_its_own_shape(contract, tile_wh):
    detector = replace(PLAN.detector, contract=boxes_contract(32, None, **contract))
    tiles = lay_out((1360, 765), replace(PLAN, detector=detector))[1:]
    assert {(x2 - x1, y2 - y1) for x1, y1, x2, y2 in tiles} == {tile_wh}


def test_too_many_tiles_are_refused():
    with pytest.raises(InputError, match="Raise --size"):
        lay_out((8000, 8000), Plan.of(Options(size=64)))


@pytest.mark.parametrize("seed", range(30))
def test_an_object_appears_once_and_whole_wherever_it_lies(seed):
    random = np.random.default_rng(seed)
    frame_wh = [(1360, 765), (1920, 1080), (3840, 2160)][seed % 3]
    tile = lay_out(frame_wh, PLAN)[-1]
    half = np.exp(random.uniform(2, 5.3, 2))
    centre = tile[:2] + random.uniform(-1, 1, 2) * half + random.choice([0, 80], 2)
    box = [*(centre - half).clip(0), *(centre + half)]
    found = merged(frame_wh, [[*box, 0.9, 1]])
    assert len(found[found.scores > 0.2]) == 1
    assert found.boxes_xyxy[0] == pytest.approx(box, abs=4)
    assert found.scores[0] == pytest.approx(0.9, abs=0.02)


def test_pieces_are_joined_where_no_view_saw_the_whole():
    bus = [300, 300, 1500, 700]
    found = merged((1920, 1080), [[*bus, 0.9, 2]], blind=[0])
    assert found.boxes_xyxy.tolist() == [bus]


@pytest.mark.parametrize("label", [0, 2], ids=["a person", "the same class"])
def test_small_objects_inside_and_beside_a_large_one_survive(label):
    objects = [[400, 100, 800, 300, 0.9, 2]]
    objects += [[x, y, x + 14, y + 30, 0.8, label] for x in (420, 500, 630) for y in (150, 295)]
    found = merged((1920, 1080), objects)
    assert len(found) == 7 and found.scores.min() > 0.75
    assert (iou(np.array(objects)[:, :4], found.boxes_xyxy).max(axis=1) > 0.99).all()


def test_a_piece_taken_for_another_class_is_no_second_object():
    views = Views([(0, 0, 1200, 600), (0, 0, 640, 600), (560, 0, 1200, 600)], [0.53, 1, 1])
    piece, car = [610, 50, 640, 80, 0.9, 0], [50, 50, 110, 80, 0.9, 1]
    found = views.merge([detections([[610, 50, 670, 80, 0.8, 1]]), *map(detections, (piece, car))])
    assert found.labels == ["car"]
    assert found.boxes_xyxy[0] == pytest.approx([610, 50, 670, 80], abs=0.01)


class Recorder:
    """A cascade that finds nothing, and keeps the pictures that it is given."""

    def __init__(self, plan, correction, pictures):
        self.correction = correction if plan.enhancers else Correction(IDENTITY, {})
        self.pictures = pictures

    def process(self, frame):
        self.pictures.append(picture := frame.read())
        return Result.of(frame, picture, detections([]), self.correction, finite=True)

    def stream(self, frames, owned):
        yield from map(self.process, frames)


@pytest.mark.parametrize("layout", ["bgr", "i420"])
def test_every_tile_is_its_part_of_the_one_corrected_frame(layout):
    random = np.random.default_rng(0)
    gain, offset = random.uniform(1, 2, (8, 12, 3)), random.uniform(-30, 0, (8, 12, 3))
    correction = Correction(Tone(gain.astype("f4"), offset.astype("f4")), {"dehaze": 1.0})
    image = cv2.resize(random.integers(40, 120, (30, 50, 3), np.uint8), (1400, 800))
    picture = Picture.from_array(image)
    if layout == "i420":
        y, u, v = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2YUV))
        picture = Picture.from_planes(y, u[::2, ::2], v[::2, ::2])
    pictures = []
    TiledCascade(PLAN, lambda plan: Recorder(plan, correction, pictures)).process(Frame(picture))
    expected = correction.apply(picture.bgr())
    tiles = lay_out((1400, 800), PLAN)[1:]
    for (x1, y1, x2, y2), tile in zip(tiles, pictures[1:], strict=True):
        assert cv2.absdiff(tile.bgr(), expected[y1:y2, x1:x2]).mean() < 1.2


def test_tiles_find_what_is_too_small_in_the_whole_frame(tiled, scene, image, tmp_path):
    frame = np.tile(image, (2, 2, 1))
    with Pipeline(backend="onnxruntime", size=320) as plain:
        assert share_found(plain.detect(frame), scene) < 0.4
    found = tiled.detect(frame)
    assert share_found(found, scene) > 0.7
    assert (np.diff(found.scores) <= 0).all() and found.scores.min() >= 0.5

    cv2.imwrite(str(tmp_path / "a.jpg"), frame, [cv2.IMWRITE_JPEG_QUALITY, 98])
    (record,) = records(cli("run", tmp_path / "a.jpg", "--tile", "--size", 320).stdout)
    assert len(record["detections"]) == pytest.approx(len(found), rel=0.2)


def test_a_frame_no_larger_than_a_tile_gives_what_it_does_untiled(tiled, image):
    small = image[:180, :320]
    with Pipeline(backend="onnxruntime", size=320) as plain:
        assert tiled.detect(small).boxes_xyxy.tolist() == plain.detect(small).boxes_xyxy.tolist()


def test_a_video_keeps_its_smoothed_correction(tiled):
    flight = Flight(3, (480, 270))
    images = [degrade(flight.frame(t).read().bgr(), "haze") for t in (0, 0.3, 0.6)]

    def gains(pipeline, smoother):
        frames = [
            Frame(Picture.from_array(m), "", i, 0.3 * i, smoother) for i, m in enumerate(images)
        ]
        return [result.correction.tone.gain.tolist() for result in pipeline.stream(frames)]

    with Pipeline(backend="onnxruntime", size=320) as plain:
        expected = np.array(gains(plain, Smoother()))
    assert np.array(gains(tiled, Smoother())) == pytest.approx(expected, abs=1e-5)
    assert np.array(gains(tiled, None)) != pytest.approx(expected, abs=1e-5)


def test_a_bad_file_costs_only_itself(tiled, image, tmp_path):
    for name in "ac":
        cv2.imwrite(str(tmp_path / f"{name}.png"), image)
    (tmp_path / "b.png").write_text("no image")
    sources = []
    with pytest.raises(InputError, match=r"b\.png"):
        sources.extend(result.source for result in tiled.stream(tmp_path))
    assert sources == ["a.png", "c.png"]


def test_fixed_engines_get_tiles_of_their_shape(host_kernels, scene, image):
    device, shapes = SimulatedGpu(host_kernels, 0, False), [(256, 160)]
    backend = SimulatedBackend(device, shapes)
    plan = Plan.of(Options(size=256, tile=True))
    cascade = TiledCascade(plan, lambda inner: CudaCascade(inner, device, backend), shapes)
    tiles = lay_out((640, 360), plan, shapes)[1:]
    assert {(x2 - x1, y2 - y1) for x1, y1, x2, y2 in tiles} == {(256, 160)}
    result = cascade.process(Frame(Picture.from_array(degrade(image, "haze"))))
    assert result.enhanced and share_found(result.detections, scene) > 0.6


@needs_data
def test_tiling_gains_four_points_on_real_images():
    val = open_dataset(DATA / "visdrone/val")
    some = Dataset(val.classes, val.samples[::10])
    assert evaluate_detection(some, tile=True)["ap50"] > evaluate_detection(some)["ap50"] + 4
