"""The graphs of `image` stages."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from hazehawk import InputError, Pipeline
from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.bundle import load_bundle
from hazehawk_engines.half import load_graph, to_half
from hazehawk_export.bundles import export_bundle
from hazehawk_export.graphs import traced
from hazehawk_export.images import ImageGraph, example_input
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.cidnet.hvi import from_hvi, to_hvi


class RoundTrip(torch.nn.Module):
    def forward(self, image):
        k = torch.tensor([0.2])
        return from_hvi(to_hvi(image.permute(0, 3, 1, 2), k), k).permute(0, 2, 3, 1)


def test_hvi_round_trips_in_onnx_at_both_precisions():
    """Black, white, greys, primaries and near-red hues are all among these."""
    colours = np.float32([list(itertools.product([0, 1, 2, 127, 128, 254, 255], repeat=3))]) / 255
    graph = traced(RoundTrip(), torch.tensor(colours)[None])
    for form, levels in ((graph, 0.01), (to_half(load_graph(graph)).SerializeToString(), 1.0)):
        assert np.abs(OnnxRuntimeRunner(form, (0, 0), 1)(colours) - colours).max() * 255 <= levels


@pytest.mark.parametrize("name", ["cidnet", "lhd"])
def test_the_shipped_graphs_are_the_shipped_checkpoints(name):
    model, (stage,) = load_checkpoint(name).model, load_bundle(name).values()
    given = example_input(model)
    given[:40, :40], given[:40, 40:80] = 0, 1
    with torch.no_grad():
        expected = ImageGraph(model)(torch.tensor(given)[None])[0].numpy()
    for precision, levels in (("fp32", 0.1), ("fp16", 0.5)):
        output = OnnxRuntimeRunner(stage.graph(precision).read(), (0, 0), 1)(given)
        assert np.abs(output - expected).mean() * 255 < levels


def test_an_exported_stage_joins_flights_others_and_follows_its_config(tmp_path, image):
    checkpoint = load_checkpoint("lhd")
    checkpoint.model.config = replace(checkpoint.model.config, input_wh=(96, 64), guided=False)
    export_bundle([checkpoint], tmp_path / "bundle")
    contract = load_bundle(tmp_path / "bundle")["dehaze"].contract
    assert (contract.kind, contract.native_wh, contract.guided) == ("image", (96, 64), False)
    with Pipeline(tmp_path / "bundle", enhance="on", backend="onnxruntime") as pipeline:
        assert pipeline.process(image).enhanced == ("dehaze", "illumination")


@pytest.mark.parametrize(("name", "cause"), [("hazegen", "is no stage"), ("flight", "--alone is")])
def test_only_enhancers_export_alone(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        export_bundle([name], tmp_path / "bundle", alone=True)
