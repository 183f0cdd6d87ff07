"""Our TensorRT calls on a simulated device, each checked against the real bindings' signature.

The stand-in runs the ONNX graph it was given. It proves our own logic, and nothing of TensorRT's.
"""

import re
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest

from foreign_models import SPOT_BOX, imported_spotter, spot_frame
from hazehawk import Options, Pipeline, SetupError, cascades
from hazehawk.backends import tensorrt as backend
from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.engines import EngineStore
from hazehawk_engines import build, builder
from simulated_gpu import SimulatedGpu
from support import share_found

real = pytest.importorskip("tensorrt_rtx")
TYPES = {"str": str, "bool": bool, "SupportsInt": int, "int": int, "Buffer": bytes}


def accepts(method, args, kwargs):
    """Whether any overload in a pybind11 docstring takes these arguments."""
    for signature in re.findall(rf"{method.__name__}\(self: [\w.]+(.*)\) ->", method.__doc__):
        parameters = re.findall(r", (\w+): (?:\w+\.)*(\w+)( = )?", signature)
        given = dict(zip((name for name, _, _ in parameters), args, strict=False)) | kwargs
        known = {name: TYPES.get(kind, object) for name, kind, _ in parameters}
        if (
            len(given) == len(args) + len(kwargs)
            and all(
                name in known and isinstance(value, known[name]) for name, value in given.items()
            )
            and all(name in given or default for name, _, default in parameters)
        ):
            return True
    return False


class Like:
    """An object with these members, each of which the real class must have."""

    def __init__(self, kind, **members):
        self.__dict__.update(kind=kind, members=members)

    def __getattr__(self, name):
        actual, member = getattr(self.kind, name), self.members[name]
        if isinstance(actual, property):
            return member

        def call(*args, **kwargs):
            assert accepts(actual, args, kwargs), f"{name}{args} {kwargs}"
            return member(*args, **kwargs)

        return call

    def __setattr__(self, name, value):
        assert getattr(self.kind, name).fset


def stand_in(device, spoil):
    def engine(plan):
        graph = onnx.load_from_string(plan).graph
        shapes = {
            v.name: [d.dim_value for d in v.type.tensor_type.shape.dim]
            for v in (*graph.input, *graph.output)
        }
        types = {
            v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type)
            for v in (*graph.input, *graph.output)
        }
        runner = OnnxRuntimeRunner(plan, (0, 0), 1)

        def context():
            at = {}

            def run():
                image, output = (
                    device.block(at[n]).array.view(types[n]).reshape(s) for n, s in shapes.items()
                )
                output[0] = spoil(runner(image[0]))

            def execute(handle):
                stream = next(s for s in device.streams if int(s) == handle)
                device.enqueue(stream, run, [at["image"]], [at["output"]])
                return True

            return Like(
                real.IExecutionContext, set_tensor_address=at.__setitem__, execute_async_v3=execute
            )

        modes = {"image": real.TensorIOMode.INPUT, "output": real.TensorIOMode.OUTPUT}
        return Like(
            real.ICudaEngine, num_io_tensors=2, get_tensor_name=list(shapes).__getitem__,
            get_tensor_mode=modes.get, get_tensor_shape=shapes.get,
            get_tensor_dtype=lambda name: getattr(real, types[name].name),
            create_execution_context=context,
        )  # fmt: skip

    parsed = []
    cache = Like(real.ITimingCache, serialize=lambda: b"timings")
    config = Like(
        real.IBuilderConfig,
        create_timing_cache=lambda _: cache,
        set_timing_cache=lambda *_, **__: True,
    )
    doubles = {
        "__version__": "10.3.0",
        "Runtime": lambda _: Like(real.Runtime, deserialize_cuda_engine=engine),
        "OnnxParser": lambda *_: Like(
            real.OnnxParser, parse=lambda graph: not parsed.append(graph)
        ),
        "Builder": lambda _: Like(
            real.Builder,
            create_network=lambda _: None,
            create_builder_config=lambda: config,
            build_serialized_network=lambda *_: parsed[-1],
        ),
    }
    return type("tensorrt", (), {k: v for k, v in vars(real).items() if k[0] != "_"} | doubles)


@pytest.fixture
def jetson(monkeypatch, host_kernels):
    def install(spoil=lambda output: output, model="flight", reference=None):
        device = SimulatedGpu(host_kernels, integrated=True)
        device.name, device.capability = "Orin", 87
        library = stand_in(device, spoil)
        for module in (backend, builder):
            monkeypatch.setattr(module, "load_library", lambda _: library)
        monkeypatch.setattr(cascades, "open_gpu", lambda: device)
        monkeypatch.setattr(
            build, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda _: None))
        )
        return build.build_engines(
            Options(model, precision="fp16"), "this", [(1280, 720)], reference=reference
        )

    return install


def test_the_signature_check_can_fail():
    method = real.IExecutionContext.set_tensor_address
    assert accepts(method, ("image", 1), {})
    assert not any(
        accepts(method, args, {}) for args in [(1, "image"), ("image",), ("image", 1, 2)]
    )


def test_verified_engines_are_installed_and_run(jetson, scene):
    assert len(jetson()) == 3
    assert all(
        engine.verified and engine.platform.gpu == "sm_87 Orin" for engine in EngineStore().all()
    )
    assert next(EngineStore().folder.glob("timing-*")).read_bytes() == b"timings"
    assert share_found(Pipeline(backend="tensorrt").detect(scene.read()), scene) > 0.8


@pytest.mark.parametrize("layout", ["anchors", "softmax"])
def test_an_imported_detectors_engines_are_verified_and_run(jetson, tmp_path, layout):
    bundle = imported_spotter(tmp_path, layout)
    for index in range(10):
        cv2.imwrite(str(tmp_path / f"{index}.png"), spot_frame())
    jetson(model=bundle, reference=tmp_path)
    pipeline = Pipeline(bundle, backend="tensorrt", enhance="off")
    assert pipeline.detect(spot_frame()).boxes_xyxy == pytest.approx(SPOT_BOX, abs=3)
    taller = np.pad(spot_frame(), ((0, 60), (0, 0), (0, 0)), "edge")
    assert pipeline.detect(taller).boxes_xyxy == pytest.approx(SPOT_BOX, abs=3)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x - 4 * (x.shape[2] > 7), "were lost"),
        (lambda x: x * (1.3 if x.shape[2] == 7 else 1), "levels off"),
    ],
)
def test_an_engine_that_is_wrong_is_not_installed(jetson, spoil, cause):
    with pytest.raises(SetupError, match=f"not installed.*{cause}"):
        jetson(spoil)
    assert not list(EngineStore().folder.glob("*.plan"))
