"""GDEIM-SF's network. The decoder is compared with the D-FINE of `transformers`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import DFineConfig
from transformers.models.d_fine import modeling_d_fine as d_fine

from hazehawk_data.visdrone import CLASSES
from hazehawk_train.gdeim import fdr
from hazehawk_train.gdeim.config import STRIDES, GdeimConfig
from hazehawk_train.gdeim.decoder import Decoder, Queries
from hazehawk_train.gdeim.deformable import DeformableAttention, Level
from hazehawk_train.gdeim.neck import Asf, Saf
from hazehawk_train.gdeim.network import Gdeim
from hazehawk_train.gdeim.presets import PRESETS
from hazehawk_train.gdeim.relative import Rivalry

NANO = replace(PRESETS["gdeim-sf-n"].config, classes=CLASSES)
SMALL = replace(PRESETS["gdeim-sf-s"].config, classes=CLASSES)
REFERENCE = DFineConfig(
    d_model=32,
    hidden_size=32,
    decoder_attention_heads=4,
    decoder_n_points=[3, 6, 3],
    decoder_layers=3,
    decoder_ffn_dim=128,
    decoder_activation_function="silu",
    attn_implementation="eager",
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def stirred(module, amount=0.05):
    """Many weights start at zero or one, where a fault would not show."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(amount * torch.randn_like(tensor))
    return module.eval()


def some_boxes(*shape, side=640):
    """As centre and size. Many reach beyond the image."""
    return torch.cat([torch.rand(*shape, 2), 0.02 + 0.6 * torch.rand(*shape, 2)], -1) * side


def some_maps(height, width):
    """And the same as `transformers` takes them."""
    maps = [torch.randn(2, 32, height // stride, width // stride) for stride in STRIDES]
    shapes = [tuple(level.shape[2:]) for level in maps]
    return maps, {
        "encoder_hidden_states": torch.cat([level.flatten(2).mT for level in maps], dim=1),
        "spatial_shapes": torch.tensor(shapes),
        "spatial_shapes_list": shapes,
    }


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_the_small_model_has_the_papers_size_and_the_nano_one_fits_a_checkpoint():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = Gdeim(SMALL).eval()
        model.boxes(torch.empty(1, 3, 640, 640))
    assert parameters(model) == pytest.approx(10.15e6, rel=0.1)
    assert parameters(model.backbone) == pytest.approx(1.85e6, rel=0.01)  # HGNetV2-B0
    assert counter.get_total_flops() == pytest.approx(22.16e9, rel=0.1)
    assert parameters(Gdeim(NANO)) < 2.4e6


def test_deformable_attention_agrees_with_transformers():
    ours = stirred(DeformableAttention(32, 4, (3, 6, 3)), 0.3)
    theirs = d_fine.DFineMultiscaleDeformableAttention(REFERENCE)
    theirs.sampling_offsets, theirs.attention_weights = ours.offsets, ours.weights
    maps, memory = some_maps(128, 192)
    queries, boxes = torch.randn(2, 50, 32), some_boxes(2, 50, side=1)
    expected, _ = theirs(queries, reference_points=boxes[:, :, None], **memory)
    found = ours(queries, boxes * torch.tensor([192, 128] * 2), [Level.of(m, 4) for m in maps])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_fdr_decoding_agrees_with_transformers():
    edges, base = 3 * torch.randn(2, 50, 4, fdr.BINS), some_boxes(2, 50)
    values = d_fine.weighting_function(32, torch.tensor([0.5]), torch.tensor([4.0]))
    distances = d_fine.DFineIntegral(REFERENCE)(edges.flatten(2), values)
    expected = fdr.to_xyxy(d_fine.distance2bbox(base, distances, 4))
    found = fdr.decode(edges.softmax(-1), fdr.bin_values(), base)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_whole_decoder_agrees_with_transformers_given_the_same_weights():
    ours = stirred(Decoder(GdeimConfig(CLASSES, width=32, heads=4)))
    for parameter in ours.locate[-1].parameters():
        parameter.zero_()  # the "pre" box moves in pixels here, and in logits there
    theirs = d_fine.DFineDecoder(REFERENCE).eval()
    theirs.query_pos_head, theirs.pre_bbox_head = ours.position, ours.locate
    theirs.bbox_embed = nn.ModuleList(layer.refine for layer in ours.layers)
    theirs.class_embed = nn.ModuleList(layer.classify for layer in ours.layers)
    for a, b, lqe in zip(ours.layers, theirs.layers, theirs.lqe_layers, strict=True):
        own, cross = b.self_attn, b.encoder_attn
        own.q_proj, own.k_proj, own.v_proj, own.o_proj = a.query, a.key, a.value, a.output
        cross.sampling_offsets, cross.attention_weights = a.look.offsets, a.look.weights
        b.self_attn_layer_norm, b.gateway.norm, b.final_layer_norm = a.norms
        b.gateway.gate, b.mlp, lqe.reg_conf = a.gate, a.feed, a.quality.body
    maps, memory = some_maps(640, 640)
    content, boxes = torch.randn(2, 20, 32), some_boxes(2, 20)
    expected = theirs(reference_points=(boxes / 640).logit(), inputs_embeds=content, **memory)
    found = ours(Queries(content, boxes, torch.empty(0)), maps)
    wanted = 640 * fdr.to_xyxy(expected.intermediate_reference_points[:, -1])
    torch.testing.assert_close(found.boxes_xyxy[-1], wanted, atol=0.01, rtol=0)
    torch.testing.assert_close(
        found.logits[-1], expected.intermediate_logits[:, -1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("training", [True, False])
def test_asf_equals_the_papers_3d_form(training):
    asf = stirred(Asf(8, factor=2), 0.2).train(training)
    local, *coarse = torch.randn(2, 8, 6, 4), torch.randn(2, 8, 3, 2), torch.randn(2, 8, 3, 2)
    norm = nn.BatchNorm3d(8).train(training)
    norm.load_state_dict(asf.mix.norm.state_dict())
    stack = torch.stack([local, *(F.interpolate(part, (6, 4)) for part in coarse)], dim=2)
    expected = F.silu(norm(F.conv3d(stack, asf.mix.conv.weight[..., None]))).amax(dim=2)
    torch.testing.assert_close(asf(local, *coarse), expected)
    if not training:
        torch.testing.assert_close(asf.fold()(local, *coarse), expected)


def test_saf_starts_as_the_identity_and_then_adds_what_a_blur_removes():
    saf, features = Saf(2), torch.randn(1, 2, 7, 9)
    torch.testing.assert_close(saf(features), features)
    saf.share.fill_(1), saf.gate.weight.zero_(), saf.gate.bias.fill_(50)
    taps = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    blurred = torch.tensor(ndimage.convolve(features.numpy(), taps, mode="nearest"))
    torch.testing.assert_close(saf(features), 2 * features - blurred)


@pytest.mark.parametrize("config", [NANO, SMALL, replace(NANO, capr=False, asf=False, saf=False)])
def test_folded_equals_unfolded(config):
    model, images = stirred(Gdeim(config), 0.02), torch.rand(2, 3, 128, 192)
    folded = model.folded()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    maps = [network.neck(network.backbone(images)) for network in (model, folded)]
    torch.testing.assert_close(*maps, atol=1e-3, rtol=1e-3)
    # Queries that nearly tie may change places.
    apart = torch.cdist(model.boxes(images), folded.boxes(images), p=float("inf")).amin(dim=2)
    assert apart.quantile(0.9) < 0.02


@pytest.mark.parametrize("switch", ["capr", "asf", "saf"])
def test_a_switch_takes_out_its_module_and_nothing_else(switch):
    whole, ablated = Gdeim(NANO), Gdeim(replace(NANO, **{switch: False})).eval()
    gone = whole.state_dict().keys() ^ ablated.state_dict().keys()
    assert gone and all(f".{switch}." in key for key in gone)
    # The smallest input has fewer cells, 8x8 + 4x4 + 2x2, than there are queries.
    assert ablated.boxes(torch.rand(1, 3, 64, 64)).shape == (1, 84, 4 + len(CLASSES))


def test_relative_queries_start_as_their_cells_and_do_not_know_where_they_are():
    model = Gdeim(NANO).eval()
    maps = [torch.randn(1, 64, 256 // stride, 256 // stride) for stride in STRIDES]
    queries = Queries(torch.randn(1, 30, 64), some_boxes(1, 30, side=20), torch.randn(1, 30, 10))
    queries.boxes_cxcywh[..., :2] += 64
    fresh = model.decoder(queries, maps)
    torch.testing.assert_close(fresh.logits[-1], queries.logits)
    torch.testing.assert_close(fresh.boxes_xyxy[-1], fdr.to_xyxy(queries.boxes_cxcywh))

    decoder, step = stirred(model.decoder), torch.tensor([96.0, 0, 0, 0])
    moved = [level.roll(96 // stride, 3) for level, stride in zip(maps, STRIDES, strict=True)]
    there = decoder(queries._replace(boxes_cxcywh=queries.boxes_cxcywh + step), moved)
    torch.testing.assert_close(there.logits, decoder(queries, maps).logits, atol=1e-3, rtol=0)


def test_rivalry_reads_the_overlap_with_a_better_box_even_in_fp16():
    rivalry = Rivalry()
    rivalry.body = nn.Identity()
    boxes = torch.tensor([[[900.0, 900, 600, 600], [1200, 900, 600, 600], [20, 20, 4, 4]]])
    clues = rivalry(boxes.half(), torch.tensor([[[2.0], [1], [0]]]).half(), None)
    assert ((clues[0, :, 0] + 1) / 4).tolist() == pytest.approx([0, 1 / 3, 0], abs=0.01)
