"""A GPU that cannot do the job says so, and never becomes the CPU in silence."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from hazehawk import InputError, Options, Pipeline, SetupError, cascades, doctor
from hazehawk.backends import onnxruntime_cuda
from hazehawk.backends.onnxruntime import ort
from hazehawk.bundle import boxes_contract, load_bundle
from hazehawk.cuda.device import BrokenGpuError
from hazehawk.plan import Plan

driver = pytest.importorskip("hazehawk.cuda.driver")


@pytest.mark.parametrize(
    ("status", "device_file", "hidden", "broken"),
    [
        ("NO_DEVICE", False, False, False),
        ("NO_DEVICE", True, True, False),
        ("STUB_LIBRARY", False, False, False),
        ("NO_DEVICE", True, False, True),
        ("SYSTEM_DRIVER_MISMATCH", False, False, True),
        ("UNKNOWN", True, False, True),
    ],
)
def test_a_broken_gpu_is_told_from_an_absent_one(
    monkeypatch, tmp_path, caplog, status, device_file, hidden, broken
):
    result = getattr(driver.cu.CUresult, f"CUDA_ERROR_{status}")
    monkeypatch.setattr(driver.cu, "cuInit", lambda _: (result,))
    monkeypatch.setattr(driver, "DEVICE_FILES", [tmp_path] * device_file)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SetupError) as caught:
        driver.CudaDevice()
    assert (caught.type is BrokenGpuError) == (status in caplog.text) == broken


def test_a_broken_driver_is_asked_once_and_is_a_problem_unless_the_cpu_is_named(
    monkeypatch, caplog
):
    answers = [(driver.cu.CUresult.CUDA_ERROR_UNKNOWN,)]
    monkeypatch.setattr(driver.cu, "cuInit", lambda _: answers.pop())
    monkeypatch.setattr(driver, "_probe", cache(driver._probe.__wrapped__))
    assert cascades.find_gpu() is None
    for backend, level in (("auto", "problem"), ("onnxruntime", "note")):
        findings = doctor.examine({"backend": backend}, None)
        assert next(each for each in findings if each.topic == "driver").level == level
    assert caplog.text.count("cannot be used") == 1


def test_a_gpu_without_engines_is_an_error_under_auto(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(cascades, "open_gpu", lambda: SimpleNamespace(capability=89, name="RTX"))
    with pytest.raises(SetupError, match=r"has no fp16 .* engine.*hazehawk build flight"):
        Pipeline()


@pytest.mark.skipif(onnxruntime_cuda.PROVIDER in ort.get_available_providers(), reason="it starts")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_does_not_start_is_not_replaced(monkeypatch, capsys):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [onnxruntime_cuda.PROVIDER])
    backend = onnxruntime_cuda.OnnxRuntimeCudaBackend()
    with pytest.raises(SetupError, match="could not start CUDA"):
        backend.output_shape(load_bundle("flight")["detect"], (64, 64))
    assert not capsys.readouterr().out


def test_auto_passes_over_torch_for_a_boxes_detector_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(cascades, "open_gpu", object)
    monkeypatch.setattr(cascades, "_has_gpu_library", lambda name: name == "torch")
    plan = Plan.of(Options())
    assert cascades._automatic_backend(plan) == "torch" and not caplog.text
    plan = replace(plan, detector=replace(plan.detector, contract=boxes_contract(32, None)))
    assert cascades.open_cascade(plan)[1] == cascades.default_cpu_backend()
    assert "GPU is not in use" in caplog.text


def test_the_torch_backend_refuses_a_boxes_detector():
    from hazehawk.backends.torch import TorchBackend

    plan = Plan.of(Options())
    plan = replace(plan, detector=replace(plan.detector, contract=boxes_contract(32, None)))
    with pytest.raises(InputError, match="only flight's kind"):
        TorchBackend(plan, None)
