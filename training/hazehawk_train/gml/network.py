"""The whole network. With `mefe`, `geie` and `llscb` off it is plain YOLO11."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hazehawk_train.detector import BoxDetector
from hazehawk_train.gml.blocks import C2PSA, SPPF, Block, Bottleneck, C3k2, Conv, Nested
from hazehawk_train.gml.geie import ConvEdgeFusion, EdgePyramid
from hazehawk_train.gml.heads import LLSCB, Cells, Maps, StockHead
from hazehawk_train.gml.mefe import MEFE


@dataclass(frozen=True, slots=True)
class GmlConfig:
    classes: tuple[str, ...] = ()
    width: int = 32  # at stride 2
    mefe: bool = True
    geie: bool = True
    llscb: bool = True
    geie_neck: bool = True  # fuse the edges into the neck's outputs as well as the backbone's
    edge_magnitude: bool = False
    enhance_first: bool = False

    def __post_init__(self) -> None:
        if self.width % 8 or not 8 <= self.width <= 128:
            raise ValueError("width must be a multiple of 8 from 8 to 128")


class YoloGml(BoxDetector):
    STRIDE = 32
    SUPPRESS = True

    def __init__(self, config: GmlConfig) -> None:
        super().__init__(config)
        w2, w4, w8, w16, w32 = (config.width * 2**level for level in range(5))
        mefe = partial(MEFE, enhance_first=config.enhance_first)
        plain: Block = mefe if config.mefe else partial(Bottleneck, squeeze=2)
        nested = partial(Nested, inner=mefe if config.mefe else Bottleneck)

        self.stem = nn.Sequential(Conv(3, w2, 3, 2), Conv(w2, w4, 3, 2), C3k2(w4, w8, plain, 0.25))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(Conv(w8, w8, 3, 2), C3k2(w8, w16, plain, 0.25)),
                nn.Sequential(Conv(w16, w16, 3, 2), C3k2(w16, w16, nested)),
                nn.Sequential(Conv(w16, w32, 3, 2), C3k2(w32, w32, nested)),
            ]
        )
        self.context = nn.Sequential(SPPF(w32), C2PSA(w32))
        self.up16, self.up8 = C3k2(w32 + w16, w16, plain), C3k2(2 * w16, w8, plain)
        self.to16, self.down16 = Conv(w8, w8, 3, 2), C3k2(w8 + w16, w16, plain)
        self.to32, self.down32 = Conv(w16, w16, 3, 2), C3k2(w16 + w32, w32, nested)

        edges, levels = (w4, w8, w16), (w8, w16, w32)
        self.edges = EdgePyramid(w8, edges, config.edge_magnitude) if config.geie else None
        self.backbone_fusions, self.neck_fusions = nn.ModuleList(), nn.ModuleList()
        if config.geie:
            self.backbone_fusions.extend(map(ConvEdgeFusion, edges, (w16, w16, w32)))
        if config.geie and config.geie_neck:
            self.neck_fusions.extend(map(ConvEdgeFusion, edges, levels))
        self.head: nn.Module = (LLSCB if config.llscb else StockHead)(levels, len(config.classes))

    def forward(self, images: Tensor) -> Maps:
        maps: Maps = self.head(self.features(images)[1])
        return maps

    def features(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The backbone's outputs at strides 4 to 32, and the neck's at 8 to 32."""
        features = self.stem(images)
        backbone, edges = [features], self.edges(features) if self.edges else []
        for level, stage in enumerate(self.stages):
            features = stage(features)
            if self.backbone_fusions:
                features = self.backbone_fusions[level](edges[level], features)
            backbone.append(features)

        top = self.context(features)
        middle = self.up16(torch.cat([F.interpolate(top, scale_factor=2.0), backbone[2]], dim=1))
        at8 = self.up8(torch.cat([F.interpolate(middle, scale_factor=2.0), backbone[1]], dim=1))
        at16 = self.down16(torch.cat([self.to16(at8), middle], dim=1))
        levels = [at8, at16, self.down32(torch.cat([self.to32(at16), top], dim=1))]
        for level, fuse in enumerate(self.neck_fusions):
            levels[level] = fuse(edges[level], levels[level])
        return backbone, levels

    def boxes(self, images: Tensor) -> Tensor:
        cells = Cells.of(self(images))
        return torch.cat([cells.boxes_xyxy(), cells.class_logits], dim=2)

    def folded(self) -> YoloGml:
        model = copy.deepcopy(self).eval()
        if isinstance(model.head, LLSCB):
            model.head = model.head.unshared()
        for module in list(model.modules()):
            if isinstance(module, Conv | MEFE):
                module.fold()
        return model.eval().requires_grad_(False)
