"""The shipped `image` stages in a pipeline, alone and mixed with flight's."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from hazehawk import Frame, InputError, Options, Picture, Pipeline, SetupError, Smoother, cascades
from hazehawk.bundle import SHIPPED, image_contract, load_bundle
from hazehawk.plan import Plan
from hazehawk.restoring.diffusion import Sampling
from hazehawk.restoring.stages import Diffusion, Tiled
from hazehawk.tone import IDENTITY
from hazehawk_data.dataset import Dataset
from hazehawk_data.degrade import degrade
from hazehawk_data.evaluate import evaluate_detection
from hazehawk_data.scoring import psnr, ssim
from simulated_gpu import SimulatedBackend, SimulatedGpu
from support import share_found

BOTH = {"dehaze": "lhd", "illumination": "cidnet"}


@pytest.fixture(scope="module")
def both():
    with Pipeline(backend=cascades.default_cpu_backend(), **BOTH) as opened:
        yield opened


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr(Diffusion, "sampling", Sampling(steps=5))


def tiled(runner):
    stage = load_bundle("cidnet")["illumination"]
    return Tiled(replace(stage, contract=image_contract("image", (96, 64), guided=False)), runner)


@pytest.mark.parametrize("shape", [(1, 1), (64, 96), (65, 97), (3, 700), (301, 203)])
def test_tiles_cover_any_image_once(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert np.array_equal(tiled(lambda x: 1 - x).look(image, IDENTITY, 1.0)(image), 255 - image)


def test_tiles_that_disagree_fade_into_each_other():
    ramp = np.broadcast_to(np.arange(250, dtype=np.uint8)[:, None], (64, 250, 3)).copy()
    flat = tiled(lambda x: np.full_like(x, x.mean())).look(ramp, IDENTITY, 1.0)(ramp).astype(int)
    assert np.ptp(flat) > 140 and np.abs(np.diff(flat, axis=1)).max() <= 3


def test_a_tile_is_reused_for_its_own_frame_but_not_for_an_equal_one():
    calls, image = [], np.zeros((64, 96, 3), np.uint8)
    stage = tiled(lambda x: calls.append(x) or x)
    for _ in range(2):
        restore = stage.look(image, IDENTITY, 1.0)
        assert np.array_equal(restore(image), restore(image))
    assert len(calls) == 2


def test_auto_leaves_a_clear_frame_exactly_as_it_is(both, pipeline, image):
    result = both.process(image)
    assert result.enhanced == () and np.array_equal(result.image(), image)
    assert np.array_equal(result.detections.boxes_xyxy, pipeline.detect(image).boxes_xyxy)


def test_lhd_clears_haze_the_same_way_each_time_and_at_any_size(both, scene, image):
    hazy = degrade(image, "haze", 1)
    result = both.process(hazy)
    assert result.record()["enhanced"] == ["dehaze"] and share_found(result.detections, scene) > 0.5
    assert psnr(result.image(), image) > psnr(hazy, image) + 6
    assert np.array_equal(both.enhance(hazy), result.image())
    large = result.image((1280, 720))
    assert psnr(cv2.resize(large, (640, 360)), result.image()) > 28


def test_eval_scores_cidnets_own_picture_which_is_cleaner_than_flights(both, pipeline, scene):
    clear = scene.read().bgr()
    dark = degrade(clear, "dark", 0, scene.name)
    restored = both.enhance(dark)
    assert ssim(restored, clear) > ssim(pipeline.enhance(dark), clear) + 0.05
    figures = evaluate_detection(
        Dataset(both.classes, (scene,)), "dark", backend=both.backend, **BOTH
    )
    assert figures["psnr"] == pytest.approx(psnr(restored, clear), abs=1e-3)


@pytest.mark.parametrize("mix", [{"dehaze": "lhd"}, {"illumination": "cidnet"}], ids=str)
def test_a_mix_dehazes_first_and_then_lights(mix, image, few_steps):
    spoilt, options = degrade(image, "both", 1), {"enhance": "on", "backend": "onnxruntime"} | mix
    result = Pipeline(**options).process(spoilt)
    dehazed = Pipeline(**options | {"illumination": "off"}).enhance(spoilt)
    assert result.enhanced == ("dehaze", "illumination")
    assert np.array_equal(result.image(), Pipeline(**options | {"dehaze": "off"}).enhance(dehazed))


def test_tiling_and_tracking_see_the_restored_frame(flight, few_steps):
    scenes, smoother = [flight.frame(index / 30) for index in range(3)], Smoother()
    frames = [
        Frame(Picture.from_array(degrade(s.read().bgr(), "haze", 1)), "", i, i / 30, smoother)
        for i, s in enumerate(scenes)
    ]
    with Pipeline(dehaze="lhd", size=384, tile=True, track=True) as pipeline:
        last = list(pipeline.stream(frames))[-1]
    assert last.enhanced == ("dehaze",) and not last.is_still and last.detections.track_ids.any()
    assert share_found(last.detections, scenes[-1]) > 0.5


def test_a_stage_that_gives_nan_blinds_the_frame_and_says_so(image):
    with Pipeline(illumination="cidnet", enhance="on", backend="onnxruntime") as pipeline:
        pipeline._cascade._stages["illumination"]._runner = lambda tile: tile * np.nan
        result = pipeline.process(image)
        assert result.status == "non_finite" and not result.detections
        with pytest.raises(SetupError, match="illumination stage gave values that are not finite"):
            pipeline.enhance(image)


def test_on_a_simulated_gpu_the_fp16_graphs_give_the_cpus_picture(
    both, host_kernels, image, few_steps, monkeypatch
):
    device = SimulatedGpu(host_kernels)
    monkeypatch.setattr(cascades, "open_gpu", lambda: device)
    monkeypatch.setattr(cascades, "gpu_backend", lambda *_: (SimulatedBackend(device), "fp16"))
    spoilt = degrade(image, "both", 1)
    result, expected = Pipeline(backend="tensorrt", **BOTH).process(spoilt), both.process(spoilt)
    assert result.enhanced == expected.enhanced == ("dehaze", "illumination")
    assert device.copied_bytes > 4 * 320 * 577 * 6
    assert cv2.absdiff(result.image(), expected.image()).mean() < 1.5


def test_enhance_writes_full_size_pictures_without_torch(tmp_path, image):
    cv2.imwrite(str(tmp_path / "a.png"), degrade(image[:333, :201], "both", 1))
    script = "import sys; sys.modules['torch'] = None; from hazehawk.cli import main; main()"
    words = "enhance a.png --out out --dehaze lhd --illumination cidnet --enhance on".split()
    subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, check=True)
    written, given = (cv2.imread(str(tmp_path / name)) for name in ("out/a.png", "a.png"))
    assert written.shape == given.shape and written.std() > 1.5 * given.std()


@pytest.mark.parametrize(
    "change",
    [{"native_wh": [320, 100]}, {"native_wh": None}, {"decoder": "flow"}, {"guided": "no"}],
    ids=str,
)
def test_a_contract_that_is_not_known_is_refused(tmp_path, change):
    folder = shutil.copytree(SHIPPED / "lhd", tmp_path / "lhd")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["stages"]["dehaze"] |= change
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="cannot run a dehaze stage"):
        load_bundle(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dehaze": "cidnet"}, "holds no dehaze stage"),
        ({"model": "lhd"}, "holds no detector"),
        ({"illumination": "cidnet-full"}, "has no weights"),
    ],
)
def test_a_stage_in_the_wrong_place_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Plan.of(Options(**options))
