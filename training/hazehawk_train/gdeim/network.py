"""The whole detector."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hazehawk_train.detector import BoxDetector
from hazehawk_train.gdeim.backbone import Backbone
from hazehawk_train.gdeim.blocks import fold_within
from hazehawk_train.gdeim.config import GdeimConfig
from hazehawk_train.gdeim.decoder import Decoder, Selector
from hazehawk_train.gdeim.neck import Neck


class Gdeim(BoxDetector):
    STRIDE = 64
    SUPPRESS = False
    config: GdeimConfig

    def __init__(self, config: GdeimConfig) -> None:
        super().__init__(config)
        self.backbone, self.neck = Backbone(config), Neck(config)
        self.selector, self.decoder = Selector(config), Decoder(config)
        self.labels = nn.Embedding(len(config.classes), config.width)  # for denoising queries

    def boxes(self, images: Tensor) -> Tensor:
        maps = self.neck(self.backbone(images))
        decoded = self.decoder(self.selector.best(self.selector(maps), self.config.queries), maps)
        return torch.cat([decoded.boxes_xyxy[-1], decoded.logits[-1]], dim=-1)

    def folded(self) -> BoxDetector:
        model = super().folded()
        fold_within(model)
        return model.eval().requires_grad_(False)
