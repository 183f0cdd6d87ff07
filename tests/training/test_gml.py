import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hazehawk.boxes import Selection, decode_boxes
from hazehawk_bench.papers import size
from hazehawk_data.dataset import IGNORED
from hazehawk_data.render import rendered_dataset
from hazehawk_train.assignment import assign
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.crops import Crops
from hazehawk_train.gml.geie import EdgePyramid, Sobel
from hazehawk_train.gml.heads import BINS, STRIDES, Cells
from hazehawk_train.gml.loss import gml_loss
from hazehawk_train.gml.mefe import pool_by_matrices
from hazehawk_train.gml.network import GmlConfig, YoloGml
from hazehawk_train.gml.presets import PRESETS
from hazehawk_train.gml.task import join, part
from hazehawk_train.overlaps import ciou, iou_and_giou
from hazehawk_train.settings import with_settings
from hazehawk_train.stepper import Stepper
from support import iou

CPU = torch.device("cpu")
PLAIN = ["mefe=off", "geie=off", "llscb=off"]
FIXED_DFL_WEIGHTS = 16


def network(name, settings=(), classes=3):
    config = with_settings(PRESETS[name].config, settings)
    return YoloGml(replace(config, classes=tuple(map(str, range(classes)))))


def blank_maps(rows, columns, classes=2):
    """For an input of that many cells at stride 32."""
    sides = [(rows * 32 // stride, columns * 32 // stride) for stride in STRIDES]
    return [(torch.zeros(1, 4 * BINS, *hw), torch.zeros(1, classes, *hw)) for hw in sides]


@pytest.mark.parametrize(("name", "count"), [("yolo-gml-s", 9_458_752), ("yolo-gml-n", 2_624_080)])
def test_with_every_module_off_it_is_exactly_yolo11(name, count):
    model = network(name, PLAIN, classes=80)
    assert sum(p.numel() for p in model.parameters()) == count - FIXED_DFL_WEIGHTS


def test_the_small_model_costs_what_its_paper_says():
    assert size(network("yolo-gml-s"))[1] == pytest.approx(28.7, rel=0.05)


@pytest.mark.parametrize("settings", [[], PLAIN, ["enhance_first=on", "edge_magnitude=on"]])
def test_folding_changes_no_box_and_leaves_no_normalisation(settings):
    torch.manual_seed(0)
    model = network("yolo-gml-n", settings).double().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.03 * torch.randn_like(parameter))
    for module in model.modules():
        module.momentum = 1.0
    images = torch.rand(4, 3, 96, 160, dtype=torch.float64)
    model(images)
    folded, expected = model.folded(), model.eval().boxes(images)
    assert expected[..., 4:].std(dim=0).min() > 0.01
    torch.testing.assert_close(folded.boxes(images), expected, atol=1e-3, rtol=0)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())


def test_matrices_pool_as_pytorch_does_at_any_size():
    torch.manual_seed(0)
    for height, width in torch.randint(1, 50, (40, 2)).tolist():
        features = torch.randn(1, 2, height, width)
        expected = [F.adaptive_avg_pool2d(features, bins) for bins in (3, 6, 9, 12)]
        torch.testing.assert_close(pool_by_matrices(features), expected)


def test_edge_maps_respond_to_edges_and_only_there():
    step = torch.zeros(1, 2, 32, 32)
    step[:, 0, :, :13] = 1
    pyramid = EdgePyramid(2, (1, 1, 1), magnitude=False).eval()
    response = pyramid.sobel(step)[0, :, 1:-1, 1:-1]
    assert response[0, :, 11:13].eq(4).all() and response.count_nonzero() == 60
    for level, edges in enumerate(pyramid(step), 1):
        changed = (edges != pyramid(torch.zeros_like(step))[level - 1])[0, 0, 1]
        assert changed.nonzero().flatten().tolist() == [12 // 2**level]


def test_only_the_magnitude_sees_both_diagonals():
    ramp = (torch.arange(5.0) - torch.arange(5.0)[:, None])[None, None]
    assert Sobel(1)(ramp)[0, 0, 2, 2] == 0 and Sobel(1)(ramp.flip(3))[0, 0, 2, 2] == 16
    assert Sobel(1, magnitude=True)(ramp)[0, 0, 2, 2] == 16


def test_overlaps_match_a_case_worked_by_hand():
    box, truth = torch.tensor([0.0, 0, 4, 2]), torch.tensor([2.0, 0, 6, 4])
    shape = 4 / math.pi**2 * (math.atan(2) - math.atan(1)) ** 2
    assert iou_and_giou(box, truth) == pytest.approx((4 / 20, 4 / 20 - 4 / 24), abs=1e-6)
    assert ciou(box, truth) == pytest.approx(0.2 - 5 / 52 - shape**2 / (0.8 + shape), abs=1e-6)


def test_every_object_however_small_gets_from_one_to_ten_cells():
    torch.manual_seed(0)
    cells = Cells.of(blank_maps(4, 4))
    for _ in range(50):
        low = torch.rand(1, 1, 2) * 90
        truth = torch.cat([low, low + 36 ** torch.rand(1, 1, 2)], dim=2)
        predicted = cells.class_logits, cells.boxes_xyxy(), cells.centres_xy
        assert 1 <= assign(*predicted, truth, torch.tensor([[1]])).quality.count_nonzero() <= 10


def test_minimising_the_loss_gives_boxes_that_the_runtime_decodes_to_the_truth():
    boxes = torch.tensor([[[2.0, 9, 7, 20], [30, 6, 60, 30], [11, 9, 16, 22]]])
    crops = Crops(None, boxes, torch.tensor([[0, 1, 0]]), torch.zeros(1, 1, 4))
    maps = blank_maps(1, 2)
    optimiser = torch.optim.Adam([m.requires_grad_() for level in maps for m in level], 0.2)
    for _ in range(150):
        optimiser.zero_grad()
        sum(gml_loss(Cells.of(maps), crops).values()).backward()
        optimiser.step()
    cells = Cells.of(maps)
    rows = torch.cat([cells.boxes_xyxy(), cells.class_logits], dim=2)[0].detach().numpy()
    found = decode_boxes(rows, Selection.of(("a", "b"), 0.6, 9), (64, 32), (64, 32), 0.5)
    overlaps = iou(boxes[0], found.boxes_xyxy)
    assert len(found) == 3 and overlaps.max(axis=1).min() > 0.85
    assert found.class_ids[overlaps.argmax(axis=1)].tolist() == [0, 1, 0]


def test_an_ignored_region_costs_nothing():
    maps = [(boxes, classes - 20) for boxes, classes in blank_maps(1, 1)]
    maps[0][1][0, 0, 1, 2] = 5

    def cost(region):
        nothing = torch.zeros(1, 1, 4), torch.tensor([[IGNORED]])
        return gml_loss(Cells.of(maps), Crops(None, *nothing, torch.tensor([[region]])))["class"]

    assert cost([16.0, 8, 24, 16]) < 1e-3 and cost([8.0, 16, 16, 24]) > 2.5


def test_a_mosaic_parts_into_its_crops_at_a_coarser_stride():
    crops = torch.rand(12, 3, 4, 4)
    mosaics = join(crops, 2, 3)
    assert torch.equal(mosaics[1, :, 4:, 8:], crops[11])
    assert torch.equal(part(F.max_pool2d(mosaics, 2), 2, 3), F.max_pool2d(crops, 2))


def test_the_papers_recipe_lowers_the_loss(monkeypatch):
    monkeypatch.setattr("hazehawk_train.gml.task._PAPER_SIDE_PX", 128)
    monkeypatch.setattr("hazehawk_train.gml.task._PAPER_BATCH", 2)
    torch.manual_seed(0)
    dataset = rendered_dataset(2, size_wh=(320, 180))
    task = PRESETS["yolo-gml-s"].task_for("paper")(dataset, dataset, CPU)
    batch = task.draw()
    assert (batch.class_ids != IGNORED).any()
    task.draw, task.recipe = lambda: batch, replace(task.recipe, accumulate=1)
    stepper = Stepper(YoloGml(GmlConfig(dataset.classes, 16)), task, CPU)
    losses = [sum(stepper.step(task.recipe.rate, 1).values()) for _ in range(24)]
    assert losses[-1] < 0.9 * losses[0]


def test_only_new_weights_take_layers_from_the_teacher():
    dataset = rendered_dataset(2, size_wh=(320, 180))
    preset, taught = PRESETS["yolo-gml-n"], next(load_checkpoint("flight").model.parameters())

    def first_layer_after_a_batch(model, recipe):
        task = preset.task_for(recipe)(dataset, dataset, CPU)
        with torch.no_grad():
            assert ("teacher" in task.losses(model, task.draw())) == bool(task.recipe.teacher)
        return next(model.parameters()).clone()

    new, used = network("yolo-gml-n", classes=10), network("yolo-gml-n", classes=10)
    assert torch.equal(first_layer_after_a_batch(new, "quick"), taught)
    own = first_layer_after_a_batch(used, "untaught")
    assert not torch.equal(own, taught)
    assert torch.equal(first_layer_after_a_batch(used, "quick"), own)
