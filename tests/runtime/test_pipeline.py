import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from hazehawk import Frame, InputError, Picture, Pipeline, SetupError, Smoother, cascades
from hazehawk_data.degrade import NumpyDice, degrade, draw_lamps, expose
from hazehawk_data.scoring import psnr
from support import iou, share_found


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("backend", ["onnxruntime", cascades.default_cpu_backend()])
def test_every_cpu_set_up_finds_the_rendered_objects(image, scene, backend, precision):
    found = Pipeline(backend=backend, precision=precision).detect(image)
    assert share_found(found, scene) > 0.8
    assert (iou(found.boxes_xyxy, scene.boxes_xyxy).max(axis=1) > 0.4).mean() > 0.9
    assert "car" in found.labels
    assert (np.diff(found.scores) <= 0).all()


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 999), (777, 2), (33, 31), (641, 361), (3000, 17)], ids=str
)
def test_any_shape_gives_boxes_inside_the_frame(image, shape):
    boxes = Pipeline(conf=0.001, size=160).detect(cv2.resize(image, shape)).boxes_xyxy
    assert ((boxes >= 0) & (boxes <= shape * 2)).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()


def test_a_portrait_frame_has_its_boxes_in_place(pipeline, image, scene):
    tall = np.pad(image, ((0, 381), (0, 0), (0, 0)), constant_values=110)
    assert share_found(pipeline.detect(tall), scene) > 0.7


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a.astype(np.uint16) * 257,
        lambda a: np.dstack([a, a[..., 0]]),
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
    ],
)
def test_other_forms_of_an_array_give_the_same_boxes(pipeline, image, form):
    assert np.array_equal(
        pipeline.detect(form(image)).boxes_xyxy, pipeline.detect(image).boxes_xyxy
    )


@pytest.mark.parametrize(
    "bad",
    [
        None,
        "a.jpg",
        np.zeros((0, 4, 3), np.uint8),
        np.zeros((3, 9, 9), np.uint8),
        np.zeros((4, 4, 3)),
    ],
)
def test_what_is_not_an_image_is_refused(pipeline, bad):
    with pytest.raises(InputError):
        pipeline.detect(bad)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 64.5},
        {"conf": float("nan")},
        {"classes": "cow"},
        {"classes": []},
        {"enhance": True},
        {"model": "nope"},
        {"dehaze": "nope"},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        Pipeline(**options)


def test_classes_and_max_det_keep_the_best_of_what_is_asked(pipeline, image):
    everything = pipeline.detect(image)
    cars = everything[np.array(everything.labels) == "car"]
    limited = Pipeline(classes=["car"], max_det=3, backend=pipeline.backend).detect(image)
    assert np.array_equal(limited.boxes_xyxy, cars.boxes_xyxy[:3])


def test_auto_leaves_a_clear_frame_exactly_alone(pipeline, image):
    assert pipeline.process(image).enhanced == ()
    assert np.array_equal(pipeline.enhance(image), image)
    assert Pipeline(enhance="on").process(image).enhanced == ("dehaze", "illumination")


@pytest.mark.parametrize(("condition", "stage"), [("haze", "dehaze"), ("dark", "illumination")])
def test_auto_restores_a_degraded_frame_with_the_right_stage(pipeline, image, condition, stage):
    degraded = degrade(cv2.resize(image, (1280, 720)), condition, seed=2)
    result = pipeline.process(degraded)
    assert result.enhanced == (stage,)
    assert psnr(result.image((640, 360)), image) > psnr(cv2.resize(degraded, (640, 360)), image) + 6
    assert Pipeline(**{stage: "off"}).process(degraded).enhanced == ()


@pytest.mark.parametrize("level", [0, 40, 128, 255])
def test_a_blank_frame_is_left_alone(pipeline, level):
    noise = np.random.default_rng(0).normal(0, 2, (360, 640, 3))
    assert pipeline.process((level + noise).clip(0, 255).astype(np.uint8)).enhanced == ()


@pytest.mark.parametrize("bars", [(14, 0), (60, 0), (0, 80)], ids=str)
def test_black_bars_do_not_change_what_a_frame_needs(pipeline, image, bars):
    rows, columns = bars
    for frame, needed in ((image, ()), (degrade(image, "haze"), ("dehaze",))):
        boxed = np.pad(frame, ((rows, rows), (columns, columns), (0, 0)))
        assert pipeline.process(boxed).enhanced == needed


def test_a_lamplit_night_is_brightened(pipeline, image):
    night = expose(image, None, draw_lamps(NumpyDice(1), 1, 360, 640), NumpyDice(1))
    assert pipeline.enhance(night).mean() > 1.5 * night.mean()


def test_a_videos_brightness_is_steadier_than_its_stills(pipeline, flight):
    dark = [degrade(flight.frame(i / 3).read().bgr(), "dark", 2, frame=i) for i in range(16)]
    smoother = Smoother()

    def flicker(frames):
        return np.abs(
            np.diff([r.image().mean() for r in pipeline.stream(frames, pictures=True)])
        ).max()

    video = [Frame(Picture.from_array(d), "", i, i / 30, smoother) for i, d in enumerate(dark)]
    assert flicker(video) < min(flicker(dark), 3)


def test_detect_is_safe_from_threads_and_results_stay_put(pipeline, image):
    images = [degrade(image[:, 20 * i :], "haze", i) for i in range(6)] * 3
    expected = [pipeline.detect(each).boxes_xyxy.copy() for each in images]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(pipeline.detect, images))
    assert all(np.array_equal(f.boxes_xyxy, e) for f, e in zip(found, expected, strict=True))


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_a_stream_keeps_its_order_when_the_source_refills_one_array(pipeline, image, mode):
    reused = np.empty_like(image)

    def frames():
        for shift in range(12):
            reused[:] = np.roll(image, 7 * shift, axis=1)
            yield reused

    results = list(Pipeline(mode=mode, backend=pipeline.backend).stream(frames(), pictures=True))
    for index, (result, frame) in enumerate(zip(results, frames(), strict=True)):
        assert result.frame == index
        assert np.array_equal(result.picture.bgr(), frame)
        assert result.detections.boxes_xyxy == pytest.approx(
            pipeline.detect(frame).boxes_xyxy, abs=0.01
        )


def test_an_abandoned_stream_stops_reading_and_leaves_no_thread(pipeline, image):
    before, pulled = threading.active_count(), []
    results = pipeline.stream(pulled.append(i) or image for i in range(10_000))
    next(results)
    results.close()
    assert len(pulled) < 20
    assert threading.active_count() == before


def test_a_callers_source_is_read_on_one_thread(pipeline, image):
    readers = set()
    assert len(list(pipeline.stream(readers.add(threading.get_ident()) or image for _ in range(9))))
    assert len(readers) == 1


def test_an_abandoned_folder_leaves_no_thread(pipeline, image, tmp_path):
    for index in range(30):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), image)
    before = threading.active_count(), cv2.getNumThreads()
    results = pipeline.stream(tmp_path)
    next(results)
    results.close()
    assert (threading.active_count(), cv2.getNumThreads()) == before


def test_a_producer_can_fill_an_nv12_picture_in_place(pipeline, image, scene):
    picture = pipeline.input_picture(640, 360, "nv12")
    packed = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
    picture.planes[0][:] = packed[:360]
    picture.planes[1][:] = packed[360:].reshape(2, 180, 320).transpose(1, 2, 0)
    assert share_found(pipeline.detect(picture), scene) > 0.8


@pytest.mark.parametrize("broken_width", [96, 640])
def test_a_network_that_gives_nan_never_reads_as_an_empty_scene(monkeypatch, image, broken_width):
    real = cascades.cpu_runner("onnxruntime")

    def open_runner(graph, size_wh, threads):
        runner = real(graph, size_wh, threads)
        return (lambda x: runner(x) * np.nan) if size_wh[0] == broken_width else runner

    monkeypatch.setattr(cascades, "cpu_runner", lambda _: open_runner)
    broken = Pipeline(backend="onnxruntime")
    assert broken.process(image).record()["status"] == "non_finite"
    with pytest.raises(SetupError, match="not finite"):
        broken.detect(image)
