"""The CUDA cascade on a simulated device: this proves the schedule, not CUDA."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from hazehawk import Frame, InputError, Options, Picture, Pipeline, Smoother
from hazehawk.cuda.cascade import RING, CudaCascade
from hazehawk.picture import carve
from hazehawk.plan import Plan
from hazehawk_data.degrade import degrade
from simulated_gpu import Hazard, SimulatedBackend, SimulatedGpu
from support import iou


@pytest.fixture
def gpu(host_kernels):
    def open_cascade(seed=0, integrated=False, input_sizes=(), device=SimulatedGpu, **options):
        simulated = device(host_kernels, seed, integrated)
        plan = Plan.of(Options(**{"size": 128, "conf": 0.1} | options))
        return CudaCascade(plan, simulated, SimulatedBackend(simulated, input_sizes)), simulated

    return open_cascade


def distinct_frames(image, count):
    crops = (image[3 * i : 3 * i + 90, 200 + 9 * i : 360 + 9 * i] for i in range(count))
    return [
        Frame(Picture.from_array(degrade(crop, "haze", i) if i % 2 else crop), index=i)
        for i, crop in enumerate(crops)
    ]


def essence(result):
    return result.frame, result.detections.boxes_xyxy.tolist(), result.correction.tone.gain.tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"enhance": "on"}, {"enhance": "off"}, {"dehaze": "off"}, {"illumination": "off"}],
    ids=str,
)
def test_boxes_and_corrections_match_the_cpu_path(gpu, image, options):
    picture = Picture.from_array(degrade(cv2.resize(image, (1280, 720)), "haze") // 2)
    result = gpu(size=640, conf=0.3, **options)[0].process(Frame(picture))
    expected = Pipeline(backend="onnxruntime", precision="fp16", **options).process(picture)
    assert result.enhanced == expected.enhanced
    assert cv2.absdiff(result.image(), expected.image()).mean() < 1
    sure = expected.detections[expected.detections.scores > 0.6]
    assert len(sure) > 5
    assert iou(sure.boxes_xyxy, result.detections.boxes_xyxy).max(axis=1).min() > 0.75


@pytest.mark.parametrize(("seed", "integrated"), [(0, False), (1, False), (2, False), (3, True)])
def test_delayed_streams_give_each_frame_its_own_result_in_order(gpu, image, seed, integrated):
    frames = distinct_frames(image, 3 * RING)
    alone = gpu(mode="latency")[0]
    expected = [essence(alone.process(frame)) for frame in frames]
    assert len({str(each[1:]) for each in expected}) == len(frames)
    cascade, device = gpu(seed, integrated)
    assert [essence(result) for result in cascade.stream(frames, owned=bool(seed % 2))] == expected
    assert device.most_busy_streams >= 5


@pytest.mark.parametrize("forgotten", range(4))
def test_the_simulator_fails_when_any_one_wait_is_left_out(gpu, image, forgotten):
    class Forgetful(SimulatedGpu):
        waits = -1

        def wait(self, stream, event):
            self.waits += 1
            if self.waits != forgotten:
                super().wait(stream, event)

    with pytest.raises(Hazard):
        gpu(device=Forgetful)[0].process(distinct_frames(image, 1)[0])


def test_nothing_is_allocated_once_the_ring_has_turned(gpu, image):
    cascade, device = gpu()
    frames = distinct_frames(image, 2 * RING)
    list(cascade.stream(frames, owned=False))
    before = len(device.blocks)
    list(cascade.stream(frames, owned=False))
    assert len(device.blocks) == before


def test_a_source_may_refill_one_array(gpu, image):
    frames, cascade = distinct_frames(image, RING + 2), gpu()[0]
    reused = np.empty((90, 160, 3), np.uint8)

    def refilled():
        for frame in frames:
            reused[:] = frame.read().bgr()
            yield Frame(Picture.from_array(reused), index=frame.index)

    expected = [essence(cascade.process(frame)) for frame in frames]
    assert [essence(result) for result in cascade.stream(refilled(), owned=False)] == expected


def test_threads_share_a_cascade(gpu, image):
    frames, cascade = distinct_frames(image, 12), gpu()[0]
    expected = [essence(cascade.process(frame)) for frame in frames]
    with ThreadPoolExecutor(4) as pool:
        assert list(map(essence, pool.map(cascade.process, frames))) == expected


def test_a_bad_still_comes_back_in_its_turn(gpu, image):
    def broken():
        raise InputError("b.jpg is bad")

    first, last = distinct_frames(image, 2)
    outcomes = gpu()[0].stream([first, Frame(broken), last], owned=True)
    assert [getattr(each, "frame", str(each)) for each in outcomes] == [0, "b.jpg is bad", 1]


def test_frames_before_a_sources_error_are_not_lost(gpu, image):
    def failing():
        yield from distinct_frames(image, 3)
        raise OSError("unplugged")

    seen = []
    with pytest.raises(OSError, match="unplugged"):
        seen.extend(result.frame for result in gpu()[0].stream(failing(), owned=False))
    assert seen == [0, 1, 2]


def test_a_videos_correction_follows_as_on_the_cpu(gpu, image):
    hazy = degrade(image, "haze")
    pictures = [
        cv2.addWeighted(image, 1 - share, hazy, share, 0) for share in np.linspace(0, 1, 12)
    ]
    pictures += [hazy // 3] * 2

    def video():
        smoother = Smoother()
        return [
            Frame(Picture.from_array(p), "", i, i / 5, smoother) for i, p in enumerate(pictures)
        ]

    cpu = Pipeline(size=128, backend="onnxruntime", precision="fp16").stream(video())
    for result, expected in zip(gpu()[0].stream(video(), owned=True), cpu, strict=True):
        assert result.correction.tone.gain == pytest.approx(expected.correction.tone.gain, rel=0.1)
        assert result.correction.tone.gain.mean() == pytest.approx(
            expected.correction.tone.gain.mean(), rel=0.04
        )


def test_a_pinned_frame_is_not_staged_and_jetson_copies_nothing(gpu, image):
    for integrated in (False, True):
        cascade, device = gpu(integrated=integrated)
        expected = cascade.process(Frame(Picture.from_array(image[:2, :2])))
        (plane,) = carve(cascade.buffer(image.size), [image.shape])
        plane[:] = image
        pinned, copied = sum(b.pinned for b in device.blocks), device.copied_bytes
        result = cascade.process(Frame(Picture.from_planes(plane[:2, :2])))
        assert sum(b.pinned for b in device.blocks) == pinned
        assert (device.copied_bytes - copied > image.size) != integrated
        assert essence(result) == essence(expected)


def test_a_frame_on_the_gpu_is_read_in_place_after_its_producers_stream(gpu, image):
    cascade, device = gpu()
    expected = cascade.process(Frame(Picture.from_array(image)))
    planar = np.ascontiguousarray(image.transpose(2, 0, 1))
    source, memory = device.pin(image.size), device.allocate(image.size)
    source.host[:] = planar.ravel()
    device.foreign[77] = device.stream()
    device.copy(memory.pointer, source.pointer, image.size, device.foreign[77])

    class Foreign:
        __cuda_array_interface__ = planar.transpose(1, 2, 0).__array_interface__ | {
            "data": (memory.pointer, False),
            "stream": 77,
        }

    copied = device.copied_bytes
    assert essence(cascade.process(Frame(Picture.from_array(Foreign())))) == essence(expected)
    assert device.copied_bytes - copied < image.size / 10


def test_another_shape_is_letterboxed_into_an_engine_that_exists(gpu, image):
    tall = np.ascontiguousarray(image[:, 200:440])
    cascade = gpu(size=640, conf=0.5, input_sizes=[(640, 256), (640, 384)])[0]
    found = cascade.process(Frame(Picture.from_array(tall))).detections
    expected = Pipeline(size=384, backend="onnxruntime", precision="fp16", conf=0.6).detect(tall)
    assert len(expected) > 3
    assert iou(expected.boxes_xyxy, found.boxes_xyxy).max(axis=1).min() > 0.75
