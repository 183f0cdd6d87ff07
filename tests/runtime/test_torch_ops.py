import numpy as np
import pytest
import torch

from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.backends.torch_ops import TorchGraph
from hazehawk.bundle import STAGES, load_bundle
from hazehawk.tone import thumbnail_panels


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("fp32", torch.float32, 1e-3), ("fp16", torch.float16, 0.25)],
)
def test_the_torch_mapping_equals_onnx_runtime(scene, stage, precision, dtype, tolerance):
    graph, image = (
        load_bundle("flight")[stage].graph(precision).read(),
        np.vstack(thumbnail_panels(scene.read().bgr())),
    )
    result = TorchGraph(graph, torch.device("cpu"))(torch.tensor(image, dtype=dtype)[None])[0]
    expected = OnnxRuntimeRunner(graph, (96, 192), 1)(image)
    np.testing.assert_allclose(result.float(), expected, rtol=tolerance / 10, atol=tolerance)
