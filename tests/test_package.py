"""The distribution: its wheel, its extras, and the direction of its imports."""

import ast
import subprocess
import sys
import zipfile

import cv2
import pytest

from support import ROOT, records

ALLOWED = {
    "runtime/hazehawk": set(),
    "data/hazehawk_data": {"hazehawk"},
    "training/hazehawk_train": {"hazehawk", "hazehawk_data"},
    "engines/hazehawk_engines": {"hazehawk", "hazehawk_data"},
    "export/hazehawk_export": {"hazehawk", "hazehawk_data", "hazehawk_train", "hazehawk_engines"},
}


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_point_one_way(package):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                )
                imported |= {
                    name.partition(".")[0] for name in names if name.startswith("hazehawk")
                }
    assert imported - {package.partition("/")[2]} <= ALLOWED[package]


def test_the_wheel_runs_the_main_job_outside_the_checkout_without_torch(tmp_path, image):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    weights = [
        f
        for f in zipfile.ZipFile(wheel).infolist()
        if f.filename.endswith((".onnx", ".safetensors"))
    ]
    assert 0 < sum(file.file_size for file in weights) < 25 * 2**20
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", "--no-compile", wheel], check=True)
    cv2.imwrite(str(tmp_path / "a.png"), image)

    def hazehawk(*words):
        return subprocess.run(
            ["venv/bin/hazehawk", *words], cwd=tmp_path, capture_output=True, text=True
        )

    assert len(records(hazehawk("run", "a.png", "--video", "a.mp4").stdout)[0]["detections"]) > 10
    assert "verify" in hazehawk("--help").stdout
    for words, extra in (
        (["export", "flight", "--out", "b"], "train"),
        (["train", "flight", "--data", ".", "--out", "r"], "train"),
        (["build", "flight"], "engines"),
    ):
        done = hazehawk(*words)
        assert done.returncode == 2 and f"[{extra}]" in done.stderr


def test_the_jetpack6_extra_resolves_to_wheels_for_the_jetson():
    target = [
        "--python-version",
        "3.10",
        "--python-platform",
        "aarch64-manylinux_2_35",
        "--only-binary",
        ":all:",
    ]
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "pyproject.toml",
        "--extra",
        "jetpack6",
    ]
    done = subprocess.run([*command, *target], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cuda-bindings==12." in done.stdout and "numpy==1." in done.stdout
    assert not any(name in done.stdout for name in ("tensorrt", "torch", "openvino"))
