"""Running a pipeline over a dataset and scoring what it gives."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hazehawk import Detections, Frame, InputError, Options, Picture, Pipeline
from hazehawk.images import read_image
from hazehawk.picture import Pixels, fit
from hazehawk.plan import PERSON, PERSON_KINDS, Plan
from hazehawk.progress import track
from hazehawk_data.dataset import IGNORED, OTHER, Dataset, Sample, class_key
from hazehawk_data.degrade import Condition, degrade
from hazehawk_data.scoring import psnr, score_detections, score_heights, ssim
from hazehawk_data.toolkit import score_as_visdrone

log = logging.getLogger("hazehawk")

Protocol = Literal["coco", "visdrone"]
AP_CONF = 0.002  # AP needs the whole curve, far below any useful threshold


def evaluate_detection(
    dataset: Dataset,
    condition: Condition | None = None,
    seed: int = 0,
    protocol: Protocol = "coco",
    **options: Any,
) -> dict[str, Any]:
    """Detection figures and, under a `condition`, fidelity at the network's size."""
    plan = Plan.of(Options(**options))
    asked = plan.options
    dataset, classes = scored_classes(plan, dataset)
    unscored = [name for name in dataset.classes if name not in classes]
    if unscored and asked.classes is None:
        log.warning("Not scored, since the model has no such class: %s.", ", ".join(unscored))
        if PERSON in map(class_key, unscored) and {*PERSON_KINDS} <= {*plan.classes}:
            log.warning("--classes %s scores it.", PERSON)
    references: dict[int, Pixels] = {}

    def load(index: int, sample: Sample) -> Picture:
        if condition is None:
            return sample.read(None if asked.tile else plan.decode_side)
        clear = sample.read()
        references[index] = clear.bgr(fit(clear.size_wh, plan.size))
        return Picture.from_array(degrade(clear.bgr(), condition, seed, sample.name))

    frames = (Frame(partial(load, i, s), s.name, i) for i, s in enumerate(dataset.samples))
    outcomes, sizes, fidelity, enhanced = [], [], [], 0
    options["conf"] = min(asked.conf, AP_CONF)
    with Pipeline(**options) as pipeline:
        results = pipeline.stream(frames, pictures=condition is not None)
        for result in track(results, "Evaluating", len(dataset.samples)):
            sample = dataset.samples[result.frame]
            outcomes.append(in_classes(result.detections, sample, dataset.classes, classes))
            sizes.append((result.width, result.height))
            enhanced += bool(result.enhanced)
            if result.picture:
                reference = references.pop(result.frame)
                raw = result.picture.bgr((reference.shape[1], reference.shape[0]))
                fidelity.append(_fidelity(raw, result.correction.apply(raw), reference))
    if protocol == "visdrone":
        figures = score_as_visdrone(outcomes, sizes, classes, asked.conf)
    else:
        figures = score_detections(outcomes, classes, asked.conf, asked.max_det)
    scales = [1.0 if asked.tile else plan.content_wh(size)[1] / size[1] for size in sizes]
    return (
        {"split": dataset.part or None, "protocol": protocol}
        | _about(pipeline, len(outcomes))
        | {"size": asked.size, "tile": asked.tile, "max_det": asked.max_det, "conf": asked.conf}
        | {"degrade": condition, "enhanced_images": enhanced, "unscored_classes": unscored}
        | figures
        | score_heights(outcomes, scales, asked.conf)
        | _mean_fidelity(fidelity)
    )


def evaluate_pairs(pairs: list[tuple[Path, Path]], **options: Any) -> dict[str, Any]:
    """Fidelity of each enhanced image to its twin, at full size."""
    fidelity = []
    with Pipeline(**options) as pipeline:
        for degraded, twin in track(pairs, "Evaluating", len(pairs)):
            raw, reference = read_image(degraded), read_image(twin)
            if raw.size_wh != reference.size_wh:
                raise InputError(f"{degraded} is {raw.size_wh} but {twin} is {reference.size_wh}")
            fidelity.append(_fidelity(raw.bgr(), pipeline.enhance(raw), reference.bgr()))
    return {"protocol": "pairs"} | _about(pipeline, len(pairs)) | _mean_fidelity(fidelity)


def scored_classes(plan: Plan, dataset: Dataset) -> tuple[Dataset, tuple[str, ...]]:
    """The dataset, with both kinds called `person` if that is asked for, and its wanted classes."""
    if plan.options.asks_for(PERSON):
        names = (PERSON if class_key(name) in PERSON_KINDS else name for name in dataset.classes)
        dataset = replace(dataset, classes=tuple(names))
    wanted = set(map(class_key, plan.wanted))
    classes = tuple(dict.fromkeys(name for name in dataset.classes if class_key(name) in wanted))
    if not classes:
        raise InputError(f"the model knows none of the classes {', '.join(dataset.classes)}")
    return dataset, classes


def in_classes(
    found: Detections, sample: Sample, sample_classes: tuple[str, ...], classes: tuple[str, ...]
) -> tuple[Detections, Sample]:
    """Both with only `classes`, matched by name, and with ids that index them."""
    absent = OTHER - 1
    index = {class_key(name): at for at, name in enumerate(classes)}

    def table(names: tuple[str, ...]) -> Any:
        """The two negative ids index its end."""
        return np.array([index.get(class_key(name), absent) for name in names] + [OTHER, IGNORED])

    found_ids, true_ids = table(found.classes)[found.class_ids], table(sample_classes)
    held = true_ids[sample.held_ids]
    return (
        replace(found, class_ids=found_ids, classes=classes)[found_ids != absent],
        replace(sample, class_ids=true_ids[sample.class_ids], ignored_as=held).only(held != absent),
    )


def _about(pipeline: Pipeline, images: int) -> dict[str, Any]:
    options = pipeline.options
    return {
        "model": str(options.model),
        "size": options.size,
        "enhance": options.enhance,
        "backend": pipeline.backend,
        "numeric_precision": pipeline.precision,
        "images": images,
    }


def _fidelity(raw: Pixels, restored: Pixels, reference: Pixels) -> list[float]:
    return [measure(image, reference) for image in (restored, raw) for measure in (psnr, ssim)]


def _mean_fidelity(rows: list[list[float]]) -> dict[str, float]:
    means = np.mean(rows, axis=0).round(4).tolist() if rows else []
    return dict(zip(("psnr", "ssim", "input_psnr", "input_ssim"), means, strict=False))
