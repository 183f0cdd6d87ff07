import ctypes
import subprocess

import pytest

import hazehawk
from hazehawk_data.render import Flight
from support import ROOT


@pytest.fixture(autouse=True)
def _own_engine_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HAZEHAWK_ENGINES", str(tmp_path / "default-engines"))


@pytest.fixture(scope="session")
def flight():
    return Flight(3, (640, 360))


@pytest.fixture(scope="session")
def scene(flight):
    """A rendered frame with its true boxes."""
    return flight.frame(0)


@pytest.fixture
def image(scene):
    return scene.read().bgr().copy()


@pytest.fixture(scope="session")
def pipeline():
    with hazehawk.Pipeline(backend=hazehawk.cascades.default_cpu_backend()) as opened:
        yield opened


@pytest.fixture(scope="session")
def cmake_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cmake")
    subprocess.run(["cmake", "-S", ROOT, "-B", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def host_kernels(cmake_build):
    subprocess.run(
        ["cmake", "--build", cmake_build, "--target", "hazehawk_host_kernels"], check=True
    )
    return ctypes.CDLL(str(next(cmake_build.glob("libhazehawk_host_kernels.*"))))
