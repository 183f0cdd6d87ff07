"""GDEIM-SF's sizes and switches."""

from __future__ import annotations

from dataclasses import dataclass, field

STRIDES = (8, 16, 32)  # of the maps that the decoder reads
_MAX_QUERIES = 3840  # TensorRT's TopK goes no further


@dataclass(frozen=True, slots=True)
class GdeimConfig:
    """The defaults are the paper's size, `-s`."""

    classes: tuple[str, ...] = ()
    # The modules of the paper's ablation.
    capr: bool = True
    asf: bool = True
    saf: bool = True
    # HGNetV2. Its stages are at strides 4 to 32.
    stem: tuple[int, ...] = (16, 16)
    mids: tuple[int, ...] = (16, 32, 64, 128)
    widths: tuple[int, ...] = (64, 256, 512, 1024)
    blocks: tuple[int, ...] = (1, 1, 2, 1)
    light: tuple[bool, ...] = (False, False, True, True)  # 1x1 and depthwise 5x5, or else 3x3
    affine: bool = True  # a learnt scale and shift after each ReLU
    neck: int = 128
    repeats: tuple[int, ...] = (3, 2, 3)  # RepVGG blocks in Low-GD, at stride 8, and elsewhere
    # The decoder.
    width: int = 256
    heads: int = 8
    layers: int = 3
    points: tuple[int, ...] = (3, 6, 3)
    queries: int = 300
    anchor_px: int = 32  # the side at stride 8; it doubles with the stride
    denoising: int = 100  # the most objects, counting repeats, that an image's noised queries show
    # Queries know only where they lie among each other, and correct their cells' scores.
    # It is fixed because the training crops of `-n` rely on it.
    relative: bool = field(default=False, metadata={"fixed": True})

    def __post_init__(self) -> None:
        sizes = (*self.stem, *self.mids, *self.widths, *self.blocks, *self.points, self.neck)
        if min(*sizes, self.width, self.heads, self.layers, self.queries, self.anchor_px) < 1:
            raise ValueError("only repeats and denoising may be 0")
        if self.width % self.heads:
            raise ValueError(f"width must be a multiple of heads, {self.heads}")
        if self.queries > _MAX_QUERIES:
            raise ValueError(f"there can be at most {_MAX_QUERIES} queries")
