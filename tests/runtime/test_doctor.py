from hazehawk.doctor import check_board, check_conflicts
from support import cli


def problems(findings):
    return [finding.text for finding in findings if finding.level == "problem"]


def test_doctor_runs_the_pipeline_and_fails_if_it_cannot():
    assert "flight at size 640" in cli("doctor").stdout
    assert "problem pipeline" in cli("doctor", "--model", "absent", code=1).stdout


def test_packages_that_overwrite_each_other_are_named_with_a_remedy():
    assert not problems(check_conflicts({"onnxruntime": "1"}.get))
    (text,) = problems(check_conflicts({"onnxruntime": "1", "onnxruntime-gpu": "1"}.get))
    assert text.endswith("pip install onnxruntime-gpu")


def test_a_jetson_needs_a_recent_jetpack_and_its_own_tensorrt():
    assert not problems(check_board((36, 4), {"cuda-bindings": "12.9"}.get))
    old, hidden, unused = problems(check_board((36, 3), {"tensorrt-cu12": "10"}.get))
    assert "JetPack 6.1" in old and "pip uninstall" in hidden and "jetpack6" in unused
