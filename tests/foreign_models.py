"""Small detectors with the inputs and outputs of other libraries' ONNX exports."""

import json
import warnings

import numpy as np
import onnx
import torch
from torch import nn

from hazehawk_export.importing.importer import import_onnx

NAMES = ("boat", "buoy", "swimmer")
ULTRALYTICS = {"names": str(dict(enumerate(NAMES))), "task": "detect", "imgsz": "[320, 320]"}
SPOT_BOX = np.array([[300, 60, 380, 160]])
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def spot_frame():
    """A red patch on grey, beside a blue one that a model fed BGR would take for it."""
    frame = np.full((270, 480, 3), 120, np.uint8)
    frame[60:160, 300:380], frame[180:240, 40:90] = (20, 20, 230), (230, 20, 20)
    return frame


def export(model, path, inputs, outputs, *, dynamic=False, metadata=None, opset=17):
    """`inputs` are examples, by name."""
    axes = {
        name: {0: "n", x.ndim - 2: "h", x.ndim - 1: "w"} for name, x in inputs.items() if x.ndim > 2
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), tuple(inputs.values()), path, input_names=list(inputs),
            output_names=outputs, dynamic_axes=axes if dynamic else None, opset_version=opset,
            dynamo=False,
        )  # fmt: skip
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, metadata or {})
    onnx.save(graph, path)
    return path


class Spotter(nn.Module):
    """Boxes the pixels that are as red as the patch, if they are scaled as its family's are."""

    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, image, extra=None):
        batch, _, height, width = image.shape
        if self.layout == "softmax":
            image = (image * IMAGENET[1] + IMAGENET[0]) * extra[:, None]
        red = ((image[:, 0] - 0.8).abs() < 0.13).float() * (image[:, 2] < 0.3).float()
        runs = red.amax(1), red.amax(2)
        low = torch.stack([run.argmax(1) for run in runs], 1).float()
        sides = torch.stack([run.sum(1) for run in runs], 1)
        size = torch.stack([torch.as_tensor(width), torch.as_tensor(height)]).float()
        corners, centred = torch.cat([low, low + sides], 1), torch.cat([low + sides / 2, sides], 1)
        corners = torch.stack([corners, corners * 0 + 9], 1)
        centred = torch.stack([centred, centred * 0 + 9], 1)
        unit, every = centred / size.repeat(2), torch.ones(batch, 1, 1)
        shares = torch.tensor([[0.01, 0.9, 0.02], [0.01, 0.01, 0.01]]) * every
        scores, labels = torch.tensor([0.9, 0.01]) * every[:, 0], torch.tensor([1, 0]) * every[:, 0]
        picks = torch.stack([scores, labels], 2)
        return {
            "anchors": lambda: torch.cat([centred, shares], 2).transpose(1, 2),
            "picks": lambda: torch.cat([corners, picks], 2),
            "unit-picks": lambda: torch.cat([unit, picks], 2),
            "queries": lambda: torch.cat([unit, shares], 2),
            "columns": lambda: (
                labels.long(),
                corners / size.repeat(2) * extra.repeat(1, 2)[:, None],
                scores,
            ),
            "sigmoid": lambda: ((shares / (1 - shares)).log(), unit),
            "softmax": lambda: (torch.cat([shares, 1 - shares.sum(2, True)], 2).log() + 3, unit),
        }[self.layout]()


def spotter(folder, layout, *, dynamic=False, batch=1, described=True):
    """With what its library would write in it or beside it, if `described`."""
    image, metadata = torch.rand(batch, 3, 320, 320), {}
    inputs, outputs = {"images": image}, ["output0"]
    config = {"id2label": dict(enumerate(NAMES))}
    if layout == "columns":
        inputs["orig_target_sizes"] = torch.ones(batch, 2, dtype=torch.long)
        outputs = ["labels", "boxes", "scores"]
    elif layout in ("sigmoid", "softmax"):
        inputs, outputs = {"pixel_values": image}, ["logits", "pred_boxes"]
        config["model_type"] = "rt_detr" if layout == "sigmoid" else "detr"
        if layout == "softmax":
            inputs["pixel_mask"] = torch.ones(batch, 320, 320, dtype=torch.long)
    elif described:
        head = "Detect" if layout in ("anchors", "picks") else "RTDETRDecoder"
        metadata, config = ULTRALYTICS | {"head": head}, None
    if described and config:
        (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.onnx"
    return export(Spotter(layout), path, inputs, outputs, dynamic=dynamic, metadata=metadata)


def imported_spotter(folder, layout, **how):
    import_onnx(spotter(folder, layout, **how), folder / "bundle")
    return folder / "bundle"


class TinyYolo(nn.Module):
    """Random weights under a head of YOLO's shape. `end`: anchors, top, nms or agnostic."""

    def __init__(self, end="anchors", channels=3):
        super().__init__()
        torch.manual_seed(0)

        def unit(inputs, side=3, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, 16, side, stride, side // 2), nn.SiLU())

        self.end = end
        self.downs = nn.ModuleList([unit(channels, 9, 8), unit(16, 3, 2), unit(16, 3, 2)])
        self.sides = nn.ModuleList(
            nn.Sequential(unit(16), unit(16), nn.Conv2d(16, 4, 1)) for _ in self.downs
        )
        self.logits = nn.ModuleList(
            nn.Sequential(unit(16), nn.Conv2d(16, 3, 1)) for _ in self.downs
        )
        for weights in self.parameters():
            if weights.ndim == 4:
                nn.init.kaiming_normal_(weights)
        for sides, logits in zip(self.sides, self.logits, strict=True):
            nn.init.constant_(sides[-1].bias, 3)
            nn.init.constant_(logits[-1].bias, -0.5)

    def dense(self, image):
        """Corners and probabilities, as (batch, channels, anchors)."""
        sides, logits, anchors, strides = [], [], [], []
        for level, down in enumerate(self.downs):
            image = down(image)
            batch, _, rows, columns = image.shape
            sides.append(self.sides[level](image).view(batch, 4, -1))
            logits.append(self.logits[level](image).view(batch, 3, -1))
            ys, xs = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
            anchors.append(torch.stack([xs, ys]).flatten(1) + 0.5)
            strides.append(torch.ones(rows * columns) * 8 * 2**level)
        sides, anchors = torch.cat(sides, 2), torch.cat(anchors, 1)
        corners = torch.cat([anchors - sides[:, :2], anchors + sides[:, 2:]], 1)
        return corners * torch.cat(strides), torch.cat(logits, 2).sigmoid()

    def forward(self, image):
        corners, shares = self.dense(image)
        if self.end == "anchors":
            low, high = corners[:, :2], corners[:, 2:]
            return torch.cat([torch.cat([low + high, 2 * (high - low)], 1) / 2, shares], 1)
        table = torch.cat([corners, shares], 1)[0].T
        if self.end == "top":
            scores, at = table[:, 4:].flatten().topk(30)
            rows, labels = at // 3, at % 3
        else:
            scores, labels = table[:, 4:].max(1)
            apart = (
                table[:, :4] + 1000 * labels[:, None].float() if self.end == "nms" else table[:, :4]
            )
            rows = Nms.apply(apart[None], scores[None, None])[:, 2]
            scores, labels = scores[rows], labels[rows]
        return torch.cat([table[rows, :4], scores[:, None], labels[:, None].float()], 1)[None]


class Nms(torch.autograd.Function):
    IOU = 0.4

    @staticmethod
    def forward(ctx, boxes, scores):
        return torch.zeros(30, 3, dtype=torch.long)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = torch.tensor([30]), torch.tensor([Nms.IOU])
        return graph.op(
            "NonMaxSuppression", boxes, scores, *(graph.op("Constant", value_t=x) for x in limits)
        )


def tiny_yolo(folder, end="anchors", *, batch=1, channels=3, **how):
    inputs = {"images": torch.rand(batch, channels, 320, 320)}
    model = TinyYolo(end, channels)
    return export(
        model, folder / "yolo.onnx", inputs, ["output0"], **{"metadata": ULTRALYTICS} | how
    )
