"""Files that a release wrote, opened by today's code. See tests/stored/README.md."""

import fcntl
import hashlib
import json
import lzma
import os
import socket
import threading
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest
import torch

from hazehawk import Frame, Options, Picture, Pipeline, memfd, wire
from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.bundle import load_bundle, write_bundle
from hazehawk.cuda.cascade import CudaCascade
from hazehawk.daemon.config_file import load_config
from hazehawk.daemon.push import Pushers
from hazehawk.engines import EngineStore, Platform
from hazehawk.geo.lens import read_lens
from hazehawk.live.feed import Feed
from hazehawk.plan import Plan
from hazehawk.tone import IDENTITY, Tone, thumbnail_panels
from hazehawk_bench.baseline import read_report, regressions
from hazehawk_data.readers import open_dataset
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.loop import Budget, read_run
from hazehawk_train.start import train_model
from simulated_gpu import SimulatedBackend, SimulatedGpu
from support import ROOT, cli, records

STORED = ROOT / "tests/stored"
RELEASE = STORED / "0.1.0"
CPU = {"backend": "onnxruntime", "precision": "fp32"}
FLIGHT = "bundle-maps-grid"
BUNDLES = FLIGHT, "bundle-boxes", "bundle-image", "bundle-diffusion"
CLAIMED = set()


def opens(*samples, release=RELEASE):
    """The test runs in a folder that holds a copy of these samples, and of no others."""
    patterns = [f"{sample}{tail}" for sample in samples for tail in ("", "/*", ".expected.*")]
    files = {path for each in patterns for path in release.glob(each) if path.is_file()}
    CLAIMED.update(files)
    return pytest.mark.parametrize("copies", [files], ids=[release.name], indirect=True)


@pytest.fixture(autouse=True)
def copies(request, tmp_path, monkeypatch):
    for path in getattr(request, "param", ()):
        copy, content = tmp_path.joinpath(*path.relative_to(STORED).parts[1:]), path.read_bytes()
        if path.suffix == ".xz":
            copy, content = copy.with_suffix(""), lzma.decompress(content)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(content)
    monkeypatch.chdir(tmp_path)


def expected(sample):
    return json.loads((RELEASE / f"{sample}.expected.json").read_text())


def assert_holds(today, then, tolerance=1e-9, where=""):
    """Everything written down is still so. Today's may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(today[key], value, tolerance, f"{where}/{key}")
    elif isinstance(then, list):
        assert len(today) == len(then), where
        for index, value in enumerate(then):
            assert_holds(today[index], value, tolerance, f"{where}/{index}")
    elif isinstance(then, float):
        assert abs(today - then) <= tolerance, (where, today, then)
    else:
        assert today == then, (where, today, then)


def frame():
    return cv2.imread("frame.png")


def test_every_file_is_opened_by_a_test_and_is_as_it_was_written():
    sums = dict(line.split()[::-1] for line in (STORED / "SHA256SUMS").read_text().splitlines())
    files = {path for path in STORED.rglob("*") if path.is_file()}
    assert files - {STORED / "README.md", STORED / "SHA256SUMS"} == CLAIMED
    assert sums == {
        path.relative_to(STORED).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in CLAIMED
    }
    assert sum(path.stat().st_size for path in files) < 1.5 * 2**20


@opens(*BUNDLES)
@pytest.mark.parametrize("bundle", BUNDLES)
def test_a_bundle_keeps_its_stages_and_every_graph(bundle):
    stages, then = load_bundle(bundle), expected(bundle)["stages"]
    assert stages.keys() == then.keys()
    for name, stage in stages.items():
        today = asdict(stage.contract) | asdict(stage)
        today |= {"graphs": sorted(stage.graphs), "ranges": len(stage.ranges)}
        today["input_wh"] = None if name == "detect" else stage.enhancer_wh
        assert_holds(today, then[name])
    read = {g.path.name for stage in stages.values() for g in stage.graphs.values() if g.read()}
    assert set(os.listdir(bundle)) == {"manifest.json", *read}


def as_dehazer():
    """The stored `maps` stage in the first place, which it fits as well as the second."""
    stage = replace(load_bundle(FLIGHT)["illumination"], name="dehaze")
    folder = stage.graphs["fp32"].path.parent.with_name("dehazer")
    write_bundle(folder, [(stage, {name: graph.read() for name, graph in stage.graphs.items()})])
    return folder


@pytest.fixture(params=["cpu", "simulated gpu"])
def correct(request):
    """From an image and options to its correction, with the stored bundle as the model."""

    def on_either(image, **options):
        options = {"size": 192, "enhance": "on"} | options
        if request.param == "cpu":
            return Pipeline(FLIGHT, **options, **CPU).process(image).correction
        device = SimulatedGpu(request.getfixturevalue("host_kernels"))
        cascade = CudaCascade(Plan.of(Options(FLIGHT, **options)), device, SimulatedBackend(device))
        return cascade.process(Frame(Picture.from_array(image))).correction

    return on_either


@opens(FLIGHT, "frame.png")
def test_a_thumbnail_stage_gives_the_maps_that_it_gave(correct):
    then = expected(FLIGHT)
    for name, dehaze in (("once", "off"), ("twice", as_dehazer())):
        tone = correct(frame(), dehaze=dehaze).tone
        assert abs(tone.gain - then[name]["gain"]).max() < 0.01
        assert abs(tone.offset - then[name]["offset"]).max() < 0.2
    assert correct(frame(), enhance="auto").weights == then["gate"]


@opens(FLIGHT, "frame.png")
@pytest.mark.parametrize("shipped", ["dehaze", "illumination"])
def test_a_thumbnail_stage_composes_with_the_shipped_other_stage(correct, shipped):
    both = {"dehaze": as_dehazer(), "illumination": FLIGHT} | {shipped: "flight"}
    image, tone = frame(), IDENTITY
    for name, bundle in both.items():
        stage = load_bundle(bundle)[name]
        panels = tone.apply_each(thumbnail_panels(image))
        seen = np.vstack(panels) if stage.contract.resize == "panels" else panels[0]
        maps = OnnxRuntimeRunner(stage.graph("fp32").read(), stage.enhancer_wh, 1)(seen)
        tone = tone.then(Tone(maps[..., :3], maps[..., 3:6]))
    assert cv2.absdiff(correct(image, **both).apply(image), tone.apply(image)).mean() < 3


@opens(FLIGHT, "frame.png")
@pytest.mark.parametrize(("precision", "slack_px"), [("fp32", 0.02), ("fp16", 0.5), ("int8", 1.0)])
def test_a_grid_detector_gives_the_boxes_that_it_gave(precision, slack_px):
    options = CPU | {"precision": precision, "enhance": "off", "conf": 0, "max_det": 8}
    found, then = (
        Pipeline(FLIGHT, size=192, **options).detect(frame()),
        expected(FLIGHT)["detections"],
    )
    nearest = [abs(found.boxes_xyxy - box).max(axis=1).argmin() for box in then["boxes_xyxy"]]
    assert_holds(found.boxes_xyxy[nearest], then["boxes_xyxy"], slack_px)
    assert found.scores[nearest] == pytest.approx(then["scores"], rel=slack_px / 10)
    assert [found.labels[index] for index in nearest] == then["labels"]


@opens("bundle-boxes")
def test_an_imported_detector_gives_the_box_that_it_gave():
    image = np.full((270, 480, 3), 120, np.uint8)
    image[60:160, 300:380], image[180:240, 40:90] = (20, 20, 230), (230, 20, 20)
    found = Pipeline("bundle-boxes", **CPU).detect(image)
    today = asdict(found) | {"labels": found.labels}
    assert_holds(today, expected("bundle-boxes")["detections"], 0.01)


@opens("bundle-image", "bundle-diffusion", "bundle-boxes", "frame.png")
@pytest.mark.parametrize("bundle", ["bundle-image", "bundle-diffusion"])
def test_an_image_stage_gives_the_picture_that_it_gave(bundle):
    then = expected(bundle)
    pipeline = Pipeline("bundle-boxes", enhance="on", **{then["stage"]: bundle}, **CPU)
    blocks = pipeline.enhance(frame()[:64, :96]).reshape(4, 16, 6, 16, 3)
    assert_holds(blocks.mean(axis=(1, 3)), then["block_means"], 0.5)


@opens("engines", FLIGHT)
def test_engines_are_found_for_their_bundle():
    store, then = EngineStore("engines"), expected("engines")
    here = Platform(**then["platform"])
    assert 2 * len(store.all()) == len(os.listdir("engines"))
    for name, stage in load_bundle(FLIGHT).items():
        (engine,) = store.find(stage, stage.engine_precision("int8"), here, 640, "")
        assert list(engine.input_wh) == then["input_wh"][name] and engine.verified
        assert store.read(engine, "") == f"stands in for the {name} plan\n".encode()


@torch.no_grad()
def assert_same_model(checkpoint, then):
    model, width = checkpoint.model, 96 if checkpoint.name == "flight-illumination" else 128
    image = torch.tensor(frame()[:64, :width]).permute(2, 0, 1)[None] / 255
    if hasattr(model, "boxes"):
        outputs = model.boxes(image)[..., 4:].flatten().topk(16).values
    elif checkpoint.name in ("lhd", "hazegen"):
        outputs = model(image, torch.ones(1, 1, 1, 1), image, image)
    else:
        outputs = model(image)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    today = {key: getattr(checkpoint, key) for key in ("origin", "licence", "greyscale")}
    today |= {"model": checkpoint.name, "config": asdict(model.config)}
    today["outputs"] = [each.flatten()[:: each.numel() // 24 | 1].tolist() for each in outputs]
    assert_holds(today, {key: then[key] for key in today}, 1e-4)


@opens("checkpoints", "frame.png")
def test_the_papers_checkpoints_give_the_outputs_that_they_gave():
    then = expected("checkpoints")
    assert set(os.listdir("checkpoints")) == {f"{name}.safetensors" for name in then}
    for name, facts in then.items():
        assert_same_model(load_checkpoint(f"checkpoints/{name}.safetensors"), facts)


@opens("run-flight", "run-flight-illumination", "shards", "frame.png")
@pytest.mark.parametrize("name", ["flight", "flight-illumination"])
def test_a_run_gives_the_outputs_that_it_gave_and_resumes(tmp_path, name):
    folder, then = tmp_path / f"run-{name}", expected(f"run-{name}")
    checkpoint = load_checkpoint(str(folder))
    assert_same_model(checkpoint, then)
    # The optimiser's state is stored by each parameter's place in this order.
    assert [key for key, _ in checkpoint.model.named_parameters()] == then["parameters"]
    before, old = read_run(folder)
    old = {key: tensor.clone() for key, tensor in old.items()}
    assert (before.steps, before.samples) == (then["steps"], then["samples"])

    budget = Budget(epochs=then["epochs"] + 0.01)
    train_model(name, tmp_path / "shards", folder, budget, resume=True, device="cpu")
    after, new = read_run(folder)
    assert after.steps == then["steps"] + 1 and new.keys() == old.keys()
    assert after.history[: len(before.history)] == before.history
    assert new["adam.0.step"] == after.steps
    moves = [(new[f"model.{key}"] - old[f"model.{key}"]).abs().max() for key in then["parameters"]]
    assert 0 < max(moves) < 0.001
    assert load_checkpoint(str(folder)).model.config == checkpoint.model.config


@opens("shards")
def test_shards_keep_their_images_and_labels(tmp_path):
    dataset, then = open_dataset(tmp_path / "shards"), expected("shards")
    assert list(dataset.classes) == then["classes"]
    for sample, facts in zip(dataset.samples, then["samples"], strict=True):
        image = sample.read().bgr()
        assert_holds(image.mean(axis=(0, 1)), facts.pop("mean_bgr"), 0.5)
        today = {key: getattr(sample, key) for key in ("name", "boxes_xyxy", "class_ids")}
        assert_holds(today | {"ignored_as": sample.held_ids, "shape": image.shape}, facts, 1e-3)


@opens("bench.json", "bench.expected.json")
def test_a_benchmark_result_still_serves_as_a_baseline(tmp_path):
    baseline, slower = (read_report(tmp_path / "bench.json") for _ in range(2))
    slower["results"][0]["fps"] = 1
    assert regressions(baseline, baseline, 0.15) == []
    assert regressions(slower, baseline, 0.15) == [
        "{name} on {workload}: fps went from {fps} to 1.0".format(**expected("bench"))
    ]


@opens("config")
def test_a_configuration_and_its_calibration_keep_their_meaning(tmp_path):
    config, then = load_config(tmp_path / "config/flight.toml"), expected("config")
    text = json.dumps(asdict(config), default=lambda path: os.path.relpath(path, "config"))
    sockets = then["config"].pop("sockets")
    assert_holds(json.loads(text), then["config"])
    assert {key: str(getattr(config.sockets, key)) for key in sockets} == sockets
    assert_holds(read_lens(config.camera[0].geo.calibration).numbers(), then["lens"])


def without(lines, *keys):
    return [{k: v for k, v in record.items() if k not in keys} for record in records(lines)]


@opens("recording")
def test_a_recording_replays_what_the_daemon_reported(tmp_path):
    then = without((tmp_path / "recording.expected.jsonl").read_text(), "utc", "dropped")
    assert_holds(records(cli("run", "recording", "--as-recorded").stdout), then, 1e-6)


@opens("recording", "bundle-boxes", "records.jsonl", "tracks.geojson")
def test_records_and_tracks_keep_every_field(tmp_path):
    model = "--model", "bundle-boxes", "--backend", "onnxruntime"
    today = records(cli("run", "recording", *model, "--geojson", "today.geojson").stdout)
    assert all(record["latency_ms"] > 0 for record in today)
    assert_holds(today, without((tmp_path / "records.jsonl").read_text(), "latency_ms"), 1e-6)
    now, then = (json.loads((tmp_path / f"{n}.geojson").read_text()) for n in ("today", "tracks"))
    crops = [each["features"][0]["properties"].pop("crop").split(",")[0] for each in (now, then)]
    assert crops[0] == crops[1]
    assert_holds(now, then, 1e-6)


@opens("protocol")
def test_a_released_client_is_understood_and_gets_the_same_bytes(tmp_path):
    then, arrived = expected("protocol"), threading.Condition()
    sent, answers = ((tmp_path / f"protocol/{n}.bin").read_bytes() for n in ("client", "daemon"))
    feed, pixels = Feed(then["camera"], arrived), bytes(range(100, 196))
    client, daemon = socket.socketpair()
    client.settimeout(10)
    serving = threading.Thread(target=Pushers({feed.name: feed}).serve, args=[daemon])
    serving.start()
    with daemon, client, open(memfd.create("slot"), "wb", 0) as slot:
        slot.write(pixels)
        fcntl.fcntl(slot, 1033, 2)  # F_ADD_SEALS, with only the F_SEAL_SHRINK that is required
        while sent:
            kind, length = wire.read_header(sent, wire.MAX_REQUEST)
            end = wire.HEADER.size + length
            socket.send_fds(client, [sent[:end]], [slot.fileno()] * (kind == wire.Kind.SLOT))
            sent = sent[end:]
        with arrived:
            shot = arrived.wait_for(feed.take, 10)
        shot.release(json.dumps(then.pop("record")).encode() + b"\n")
        with client.makefile("rb") as replies:
            assert replies.read(len(answers)) == answers
        client.shutdown(socket.SHUT_RDWR)
        serving.join()
    picture = shot.picture
    today = asdict(picture) | {"plane_shapes": [plane.shape for plane in picture.planes]}
    today |= {"camera": feed.name, "frame_id": shot.frame_id, "capture_ns": shot.capture_ns}
    assert_holds(today, then)
    assert b"".join(plane.tobytes() for plane in picture.planes) == pixels


@opens("bundle-panels", "panels.safetensors.xz", "frame.png", release=STORED / "0.2.0")
def test_a_panels_stage_and_its_checkpoint_give_the_maps_that_they_gave():
    then = json.loads((STORED / "0.2.0/bundle-panels.expected.json").read_text())["gain"]
    alone = Pipeline(dehaze="bundle-panels", illumination="off", enhance="on", size=160, **CPU)
    assert_holds(alone.process(frame()).correction.tone.gain.tolist(), then, 2e-3)
    panels = torch.tensor(np.concatenate(thumbnail_panels(frame()))).permute(2, 0, 1)[None] / 255
    gain = load_checkpoint("panels.safetensors").model(panels)[0]
    assert_holds(gain[0].permute(1, 2, 0).tolist(), then, 5e-3)
