"""From an ONNX file to a bundle."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from hazehawk.backends import first_line
from hazehawk.backends.onnxruntime import ORT_ERRORS, OnnxRuntimeRunner
from hazehawk.bundle import Stage, boxes_contract
from hazehawk.errors import InputError
from hazehawk.options import SIZE_RANGE
from hazehawk.picture import Floats, Size
from hazehawk_export.assemble import assemble, check_paths
from hazehawk_export.importing.families import Family, Outputs, recognise, stated_wh
from hazehawk_export.importing.notes import triple
from hazehawk_export.importing.source import (
    Source,
    dimensions,
    read_source,
    simplified,
    street,
)
from hazehawk_export.importing.sparse import sparse
from hazehawk_export.importing.wrap import Wrapped, wrap

log = logging.getLogger("hazehawk")

_TRIAL_WH = (384, 256)  # small, a multiple of every stride, and with anchors enough for any top-k
_COMPARED = 20  # boxes


def import_onnx(
    path: Path,
    out: Path,
    calibration: Path | None = None,
    *,
    names: Sequence[str] = (),
    family: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> None:
    """A bundle of this detector and, unless it is greyscale, `flight`'s enhancers.

    The keywords are `export`'s options.
    """
    check_paths(out, calibration)
    source = read_source(path)
    trial_wh, outputs = _first_run(source)
    found = recognise(source, outputs, trial_wh, tuple(names), family)
    how = found.preprocessing
    how = replace(how, mean=triple(mean or how.mean), std=triple(std or how.std))
    if not (all(map(math.isfinite, how.mean + how.std)) and min(how.std) > 0):
        raise InputError(f"the mean {how.mean} must be finite, and the deviation {how.std} above 0")
    strides = (
        []
        if any(dimensions(source.image)[2:])
        else sorted({how.stride, max(how.stride, 32), max(how.stride, 64)})
    )
    stride = next((n for n in strides if _takes(source, (trial_wh[0] + n, trial_wh[1] + 3 * n))), 0)
    if stride:
        how = replace(how, stride=stride)
    else:
        resize = "stretch" if how.resize == "unpadded" else how.resize
        how = replace(how, resize=resize, native_wh=trial_wh, stride=1)
    if not (min(how.native_wh) > 0 and SIZE_RANGE[0] <= max(how.native_wh) <= SIZE_RANGE[1]):
        raise source.unknown("its size must be from {} to {}".format(*SIZE_RANGE))
    found = replace(found, preprocessing=how)

    try:
        wrapped = _quickest(source, found, None if stride else trial_wh, trial_wh)
        model = simplified(wrapped.model)
    except ORT_ERRORS as error:
        raise source.unknown(f"as {found.name}, it does not run ({first_line(error)})") from None
    contract = boxes_contract(
        how.stride, wrapped.nms_iou, best_class=wrapped.best_class, resize=how.resize,
        filter=how.filter, native_wh=how.native_wh, fixed=not stride,
    )  # fmt: skip
    log.info(
        "%s is %s, with %d classes. Input: %s, %s %dx%d, RGB / 255, mean %s, deviation %s.",
        path, found.name, len(found.classes), how.resize, "by default" if stride else "always",
        *how.native_wh, *(",".join(f"{x:g}" for x in values) for values in (how.mean, how.std)),
    )  # fmt: skip
    licence = source.metadata.get("license", "not stated in the imported file")
    stage = Stage(
        "detect", contract, f"imported from {path.name}: {found.name}", licence, found.classes
    )
    graphs = [(stage, model.SerializeToString())]
    assemble(graphs, out, calibration, _sparse(model, trial_wh), fill=not source.is_grey)


def _first_run(source: Source) -> tuple[Size, Outputs]:
    """A graph may declare free sides and yet hold constants for one size."""
    height, width = dimensions(source.image)[2:]
    stated = stated_wh(source) if not (width and height) else (width, height)
    own = width or stated[0], height or stated[1]
    if max(own) > SIZE_RANGE[1]:
        raise source.unknown(f"its size is over the limit of {SIZE_RANGE[1]}")
    if not (width or height):
        with suppress(*ORT_ERRORS):
            return _TRIAL_WH, source.run(_TRIAL_WH)
    try:
        return own, source.run(own)
    except ORT_ERRORS as error:
        raise source.unknown(
            f"it does not run at {own[0]}x{own[1]} ({first_line(error)})"
        ) from None


def _takes(source: Source, size_wh: Size) -> bool:
    try:
        source.run(size_wh)
    except ORT_ERRORS:
        return False
    return True


def _quickest(source: Source, family: Family, fixed_wh: Size | None, trial_wh: Size) -> Wrapped:
    """With as many short cuts as leave the boxes unchanged."""
    plain = wrap(source, family, fixed_wh, cut=False, single=False)
    expected = _run(plain.model, trial_wh)
    if not np.isfinite(expected).all():
        raise source.unknown("it gives NaN or infinity")
    cuts = (True, False) if family.layout in ("anchors", "picks") else (False,)
    for single, cut in itertools.product((True, False) if source.batch > 1 else (False,), cuts):
        with suppress(*ORT_ERRORS):
            quick = wrap(source, family, fixed_wh, cut=cut, single=single)
            if not (single or cut) or _holds(_run(quick.model, trial_wh), expected):
                break
    if source.batch > 1 and not single:
        log.warning("Each frame costs a batch of %d; export with a batch of 1.", source.batch)
    return quick


def _sparse(model: onnx.ModelProto, trial_wh: Size) -> bytes | None:
    """Its sparse graph, if it has one that gives the same boxes."""
    if quick := sparse(model):
        expected = _run(model, trial_wh)
        floor = np.sort(expected[:, 4:], axis=None)[-_COMPARED:][0] - 0.01
        with suppress(*ORT_ERRORS):
            if _holds(_run(quick, trial_wh, floor), expected):
                return bytes(quick.SerializeToString())
    return None


def _run(model: onnx.ModelProto, size_wh: Size, min_logit: float = -np.inf) -> Floats:
    return OnnxRuntimeRunner(model.SerializeToString(), size_wh, 0)(street(size_wh), min_logit)


def _holds(rows: Floats, expected: Floats) -> bool:
    """Whether the best of the expected boxes are among the rows, with their scores."""
    if rows.shape[1:] != expected.shape[1:]:
        return False
    best = np.argsort(-expected[:, 4:], axis=None)[:_COMPARED]
    for row, class_id in zip(*np.unravel_index(best, expected[:, 4:].shape), strict=True):
        logit = expected[row, 4 + class_id]
        same_box = np.abs(rows[:, :4] - expected[row, :4]).max(axis=1) < 0.1
        same_score = np.abs(np.tanh(rows[:, 4 + class_id] / 2) - np.tanh(logit / 2)) < 1e-3
        if logit > -20 and not (same_box & same_score).any():  # lower ones pad a list of boxes
            return False
    return True
