"""What each enhancement stage buys, beside the baselines, on the same images."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hazehawk import Detections, InputError, Options, Picture, Pipeline
from hazehawk.draw import annotated
from hazehawk.images import read_image
from hazehawk.picture import Pixels, Size, fit
from hazehawk.plan import Plan
from hazehawk.progress import track
from hazehawk_data.classical import clahe, dark_channel_prior
from hazehawk_data.contact_sheet import ContactSheet
from hazehawk_data.dataset import Dataset, Sample
from hazehawk_data.degrade import Condition, degrade
from hazehawk_data.evaluate import AP_CONF, Protocol, in_classes, scored_classes
from hazehawk_data.scoring import psnr, score_detections, ssim
from hazehawk_data.toolkit import score_as_visdrone

T = TypeVar("T")
Row = dict[str, Any]

_STAGES = {
    "none": (),
    "illumination": ("illumination",),
    "dehaze": ("dehaze",),
    "both": ("dehaze", "illumination"),
}
_CLASSICAL = {"dark channel": dark_channel_prior, "CLAHE": clahe}
_PAIRS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    pipeline: Pipeline
    before: Callable[[Pixels], Pixels] | None = None  # a classical enhancer, ahead of the pipeline


@dataclass(slots=True)
class _Record:
    """What one method has made of one condition's images."""

    outcomes: list[tuple[Detections, Sample]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    fidelity: list[tuple[float, float]] = field(default_factory=list)
    changed: int = 0

    def figures(self) -> Row:
        means = np.mean(self.fidelity, axis=0).round(4).tolist() if self.fidelity else [None] * 2
        return {
            "psnr": means[0],
            "ssim": means[1],
            "images": len(self.seconds),
            "enhanced_images": self.changed,
            # The median leaves out the first frame of each shape, which compiles the networks.
            "ms": round(1000 * statistics.median(self.seconds), 2),
        }


class Ablation:
    """Every method sees the same pixels. One image is held at a time."""

    def __init__(self, plan: Plan, methods: Sequence[Method]) -> None:
        self.plan, self.methods, self.sheet = plan, methods, ContactSheet()

    def about(self) -> Row:
        asked, pipeline = self.plan.options, self.methods[0].pipeline
        return {
            "model": str(asked.model),
            **{s.name: str(getattr(asked, s.name) or asked.model) for s in self.plan.enhancers},
            **{key: getattr(asked, key) for key in ("enhance", "size", "tile", "max_det", "conf")},
            "backend": pipeline.backend,
            "numeric_precision": pipeline.precision,
        }

    def detection(
        self,
        title: str,
        dataset: Dataset,
        condition: Condition | None = None,
        seed: int = 0,
        protocol: Protocol = "coco",
    ) -> list[Row]:
        """A row for each method. Under a `condition` it has fidelity, at the network's size."""
        asked, (dataset, classes) = self.plan.options, scored_classes(self.plan, dataset)
        records, sizes = [_Record() for _ in self.methods], []
        shown = dataset.samples[len(dataset.samples) // 2]
        for sample in track(dataset.samples, f"Ablation, {title}", len(dataset.samples)):
            picture, reference = self._load(sample, condition, seed)
            sizes.append(picture.size_wh)
            size_wh, fidelity = fit(picture.size_wh, self.plan.size), _Fidelity(reference)
            for method, record in zip(self.methods, records, strict=True):
                start_s, seen = time.perf_counter(), picture
                if method.before:
                    seen = replace(picture, planes=(method.before(picture.planes[0]),))
                result = method.pipeline.process(seen)
                record.seconds.append(time.perf_counter() - start_s)
                found = result.detections
                record.outcomes.append(in_classes(found, sample, dataset.classes, classes))
                record.changed += bool(method.before or result.enhanced)
                if condition:
                    record.fidelity.append(fidelity(result.image(size_wh)))
                if sample is shown:
                    sure = replace(result, detections=found[found.scores >= asked.conf])
                    self.sheet.add(title, method.name, annotated(sure, size_wh))
        return [
            {"condition": title, "method": method.name}
            | self._scores(record, sizes, classes, protocol)
            | record.figures()
            for method, record in zip(self.methods, records, strict=True)
        ]

    def pairs(self, pairs: Sequence[tuple[Path, Path]]) -> list[Row]:
        """A row for each method: the fidelity of its images to their twins, at full size."""
        records, shown = [_Record() for _ in self.methods], evenly(pairs, _PAIRS_SHOWN)
        for degraded, twin in track(pairs, "Ablation", len(pairs)):
            raw, reference = read_image(degraded), read_image(twin)
            if raw.size_wh != reference.size_wh:
                raise InputError(f"{degraded} is {raw.size_wh} but {twin} is {reference.size_wh}")
            fidelity = _Fidelity(reference.bgr())
            for method, record in zip(self.methods, records, strict=True):
                start_s = time.perf_counter()
                image = (method.before or method.pipeline.enhance)(raw.bgr())
                record.seconds.append(time.perf_counter() - start_s)
                record.changed += not np.array_equal(image, raw.bgr())
                record.fidelity.append(fidelity(image))
                if (degraded, twin) in shown:
                    self.sheet.add(degraded.name, method.name, image)
            if (degraded, twin) in shown:
                self.sheet.add(degraded.name, "reference", reference.bgr())
        return [
            {"condition": "pairs", "method": method.name}
            | record.figures()
            | {
                "per_pair": {
                    file.name: {"psnr": round(decibels, 4), "ssim": round(likeness, 4)}
                    for (file, _), (decibels, likeness) in zip(pairs, record.fidelity, strict=True)
                }
            }
            for method, record in zip(self.methods, records, strict=True)
        ]

    def _load(
        self, sample: Sample, condition: Condition | None, seed: int
    ) -> tuple[Picture, Pixels]:
        """The picture in one plane, scaled already if the detector allows, and the clear image."""
        side = None if self.plan.options.tile else self.plan.decode_side
        picture = clear = sample.read(None if condition else side)
        if condition:
            picture = Picture.from_array(degrade(clear.bgr(), condition, seed, sample.name))
        size_wh = fit(clear.size_wh, self.plan.size)
        return Picture((picture.bgr(size_wh if side else None),), clear.size_wh), clear.bgr(size_wh)

    def _scores(
        self, record: _Record, sizes: list[Size], classes: tuple[str, ...], protocol: Protocol
    ) -> Row:
        asked = self.plan.options
        if protocol == "visdrone":
            figures = score_as_visdrone(record.outcomes, sizes, classes, asked.conf)
        else:
            figures = score_detections(record.outcomes, classes, asked.conf, asked.max_det)
        return {key: figures[key] for key in ("precision", "recall", "ap50", "ap")} | {
            "class_ap50": {name: each["ap50"] for name, each in figures["per_class"].items()}
        }


class _Fidelity:
    """PSNR and SSIM against one reference. Methods whose gates are shut give equal images."""

    def __init__(self, reference: Pixels) -> None:
        self._reference = reference
        self._known: list[tuple[Pixels, tuple[float, float]]] = []

    def __call__(self, image: Pixels) -> tuple[float, float]:
        for other, figures in self._known:
            if np.array_equal(image, other):
                return figures
        figures = psnr(image, self._reference), ssim(image, self._reference)
        self._known.append((image, figures))
        return figures


@contextmanager
def open_ablation(against: str | None = None, **options: Any) -> Iterator[Ablation]:
    """The methods that the options' stages allow. `against` is another detector, unenhanced."""
    plan = Plan.of(Options(**options))
    present = {stage.name for stage in plan.enhancers}
    if not present:
        raise InputError("an ablation needs a dehaze or an illumination stage, and both are off")
    options |= {"conf": min(plan.options.conf, AP_CONF), "mode": "latency"}
    with ExitStack() as stack:

        def opened(**changes: Any) -> Pipeline:
            return stack.enter_context(Pipeline(**options | changes))

        methods = [
            Method(name, opened(**dict.fromkeys(present - set(stages), "off")))
            for name, stages in _STAGES.items()
            if present.issuperset(stages)
        ]
        methods += [Method(name, methods[0].pipeline, how) for name, how in _CLASSICAL.items()]
        if against:
            rival = opened(model=against, dehaze="off", illumination="off")
            methods.append(Method("other detector", rival))
        yield Ablation(plan, methods)


def evenly(items: Sequence[T], count: int | None) -> tuple[T, ...]:
    """At most `count` of the items, spread over them all."""
    count = min(count or len(items), len(items))
    return tuple(items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count))
