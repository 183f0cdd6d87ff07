"""GDEIM-SF's matching and losses, against `transformers` and arithmetic done by hand."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import DFineConfig
from transformers.loss.loss_d_fine import DFineLoss

from hazehawk_data.dataset import IGNORED
from hazehawk_train.crops import Crops
from hazehawk_train.gdeim import fdr
from hazehawk_train.gdeim.config import STRIDES
from hazehawk_train.gdeim.decoder import Queries
from hazehawk_train.gdeim.denoising import noised
from hazehawk_train.gdeim.loss import Answers, set_losses
from hazehawk_train.gdeim.matching import UNMATCHED, Truth, hungarian, union
from hazehawk_train.gdeim.network import Gdeim
from hazehawk_train.gdeim.objective import detection_losses
from hazehawk_train.gdeim.presets import PRESETS
from hazehawk_train.teacher import unexplained
from support import iou

SIDE = 128
TINY = replace(PRESETS["gdeim-sf-n"].config, classes=("a", "b", "c"), width=32, queries=20)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def some_boxes(*shape):
    return torch.cat([30 + 68 * torch.rand(*shape, 2), 8 + 40 * torch.rand(*shape, 2)], -1)


def truth_of(boxes_xyxy, class_ids, ignored=(0, 0, 0, 0)):
    regions = torch.tensor(ignored).float().expand(len(class_ids), 1, 4)
    images = torch.empty(len(class_ids), 3, SIDE, SIDE)
    return Truth.of(Crops(images, boxes_xyxy, torch.as_tensor(class_ids), regions))


def some_truth():
    class_ids = [[0, IGNORED, 2, 1, 1], [IGNORED] * 5, [IGNORED, IGNORED, 2, 0, IGNORED]]
    return truth_of(fdr.to_xyxy(some_boxes(3, 5)), class_ids)


def network(relative):
    model = Gdeim(replace(TINY, relative=relative))
    return model, [torch.randn(3, 32, SIDE // s, SIDE // s, requires_grad=True) for s in STRIDES]


def test_matching_and_the_box_losses_agree_with_transformers():
    truth, base = some_truth(), some_boxes(3, 40)
    logits, edges = torch.randn(3, 40, 3).repeat(2, 1, 1, 1), torch.randn(2, 3, 40, 4, fdr.BINS)
    boxes = fdr.to_xyxy(base).repeat(2, 1, 1, 1)
    matches = hungarian(logits, boxes, truth)
    ours = set_losses(Answers(logits, boxes, edges, base), matches, truth, 6)

    reference = DFineLoss(DFineConfig(num_labels=3))
    targets = [
        {"class_labels": class_ids[:count], "boxes": fdr.to_cxcywh(wanted[:count]) / SIDE}
        for wanted, class_ids, count in zip(*truth[:3], strict=True)
    ]
    output = {"logits": logits[0], "pred_boxes": base / SIDE, "ref_points": base / SIDE}
    pairs = reference.matcher(output, targets)
    for mine, (queries, objects) in zip(matches[0], pairs, strict=True):
        assert mine[queries].tolist() == objects.tolist()
        assert (mine != UNMATCHED).sum() == len(objects)
    plain = reference.loss_boxes(output, targets, pairs, 6)
    output |= {"teacher_corners": edges[1].flatten(2), "teacher_logits": logits[1]}
    local = [
        reference.loss_local(output | {"pred_corners": layer.flatten(2)}, targets, pairs, 6)
        for layer in edges
    ]
    expected = {
        "l1": 2 * 5 * plain["loss_bbox"],
        "giou": 2 * 2 * plain["loss_giou"],
        "fgl": 0.15 * sum(terms["loss_fgl"] for terms in local),
        "ddf": 1.5 * sum(terms["loss_ddf"] for terms in local),
    }
    torch.testing.assert_close({name: ours[name] for name in expected}, expected, rtol=1e-3, atol=0)


def test_an_edge_out_of_reach_takes_the_end_bin():
    base, wanted = torch.tensor([50.0, 50, 10, 10]), torch.tensor([0.0, 45, 20, 55])
    shares = fdr.encode(wanted, fdr.bin_values(), base)
    assert shares.argmax(dim=1).tolist() == [32, 16, 0, 16] and shares.amax(dim=1).min() == 1


def test_mal_by_hand_and_in_an_ignored_region():
    boxes = torch.tensor([[[[0.0, 0, 10, 5], [60, 60, 70, 70]]]])  # IoU 0.5, and nothing
    logits = torch.tensor([[[[0.8], [0.6]]]]).logit()
    answers = Answers(logits, boxes, torch.zeros(1, 1, 2, 4, fdr.BINS), fdr.to_cxcywh(boxes[0]))
    hit = -(0.5**1.5) * math.log(0.8) - (1 - 0.5**1.5) * math.log(0.2)
    for ignored, expected in ((0, 0, 0, 0), hit - 0.6**1.5 * math.log(0.4)), ((0, 0, 80, 80), hit):
        truth = truth_of(torch.tensor([[[0.0, 0, 10, 10]]]), [[0]], ignored)
        losses = set_losses(answers, torch.tensor([[[0, UNMATCHED]]]), truth, 1)
        assert float(losses["mal"]) == pytest.approx(expected, rel=1e-5)


def test_the_union_gives_a_query_its_most_frequent_object():
    matches = torch.tensor([[[-1, 0, -1]], [[-1, 2, -1]], [[1, 2, -1]]])
    assert union(matches).tolist() == [[1, 2, -1]]


def test_noised_positives_stay_within_half_a_side_and_negatives_go_beyond():
    box = torch.tensor([50.0, 50, 70, 70])
    noise = noised(truth_of(box.expand(1, 3, 4), [[1, 1, 1]]), 50, 300)
    positive = noise.matches[0] != UNMATCHED
    assert len(positive) == 600 and positive.sum() == 300 and noise.group.max() == 99
    moved = (fdr.to_xyxy(noise.boxes_cxcywh[0]) - box).abs().amax(dim=1)
    assert moved[positive].max() < 10.5 and 9 < moved[~positive].median() < 20
    assert (noise.class_ids != 1).float().mean() == pytest.approx(0.25, abs=0.06)
    assert len(noised(truth_of(box.expand(1, 9, 4), [[1] * 9]), 2, 4).group) == 8


@pytest.mark.parametrize("relative", [False, True])
def test_noised_queries_leak_nothing_to_ordinary_ones_or_to_other_groups(relative):
    model, maps = network(relative)
    for parameter in model.decoder.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    visible = noised(some_truth(), 3, 8).visible(5)  # two groups of eight, then five
    queries = Queries(torch.randn(3, 21, 32), some_boxes(3, 21), torch.randn(3, 21, 3))
    before = model.decoder(queries, maps, visible).logits[-1]
    for part in queries:
        part[:, 0] += 3
    changed = (model.decoder(queries, maps, visible).logits[-1] != before).any(dim=2).any(dim=0)
    assert changed[1:8].any() and not changed[8:].any()


@pytest.mark.parametrize("relative", [False, True])
def test_no_objects_and_more_objects_than_queries_reach_every_weight(relative):
    for class_id in (IGNORED, 1):
        model, maps = network(relative)
        truth = truth_of(fdr.to_xyxy(some_boxes(3, 30)), [[class_id] * 30] * 3)
        sum(detection_losses(model, maps, truth, 20, 10).values()).backward()
        for part in (model.selector, model.decoder, model.labels):
            assert all(parameter.grad.isfinite().all() for parameter in part.parameters())


def test_a_nan_reaches_the_loss():
    model, maps = network(relative=False)
    maps = [level * math.nan for level in maps]
    assert sum(detection_losses(model, maps, some_truth(), 20, 10).values()).isnan()


@pytest.mark.parametrize("relative", [False, True])
def test_minimising_the_losses_gives_one_confident_box_per_object(relative):
    model, maps = network(relative)
    wanted = torch.tensor([[[10.0, 14, 30, 24], [70, 60, 100, 110], [90, 20, 100, 34]]])
    truth = truth_of(wanted, [[0, 1, 2]])
    maps = [(0.1 * level[:1]).detach().requires_grad_() for level in maps]
    groups = [{"params": maps, "lr": 0.03}, {"params": model.parameters()}]
    optimiser, steps = torch.optim.Adam(groups, 5e-3), 150
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        sum(detection_losses(model, maps, truth, 20, 0).values()).backward()
        optimiser.step(), schedule.step()
    decoded = model.decoder(model.selector.best(model.selector(maps), 20), maps)
    query, class_ids = (decoded.logits[-1][0] > 0).nonzero(as_tuple=True)
    assert sorted(class_ids.tolist()) == [0, 1, 2]
    assert (
        iou(decoded.boxes_xyxy[-1][0, query].detach(), wanted[0, class_ids]).diagonal().min() > 0.8
    )


def test_distillation_asks_for_the_teachers_information_and_not_its_basis():
    teacher = torch.randn(4, 6, 20, 20)
    turned = torch.einsum("oc,bchw->bohw", torch.linalg.qr(torch.randn(6, 6)).Q, teacher) + 5
    assert unexplained(turned, teacher) < 0.001
    assert float(unexplained(teacher[:, :3], teacher)) == pytest.approx(0.5, abs=0.03)
