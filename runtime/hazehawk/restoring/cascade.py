"""A cascade that restores the image itself, and hands it to one that only detects."""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from hazehawk.backends import OpenRunner, Runner
from hazehawk.bundle import Stage, load_bundle
from hazehawk.cpu import CpuCascade
from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.overlap import one_by_one
from hazehawk.picture import Picture, Pixels
from hazehawk.plan import Plan
from hazehawk.restoring.stages import DECODERS, NotFiniteError, Restore
from hazehawk.tone import IDENTITY, Correction, Smoother

if TYPE_CHECKING:
    from hazehawk.cascades import Cascade


@dataclass(frozen=True, slots=True, eq=False)
class Restoration(Correction):
    """One frame's steps, which no `tone` can stand for. Applying them may run a network."""

    steps: tuple[Restore, ...] = ()

    def apply(self, image: Pixels) -> Pixels:
        for step in self.steps:
            image = step(image)
        return image if self.steps else image.copy()


class RestoringCascade:
    """For plans with an `image` stage. `flight`'s stage of the same name is its gate and guide."""

    def __init__(
        self,
        plan: Plan,
        open_inner: Callable[[Plan], Cascade],
        on_cpu: OpenRunner,
        open_stage: Callable[[Stage], Runner],
    ) -> None:
        self._plan, self._inner = plan, open_inner(replace(plan, enhancers=()))
        self._stages = {
            stage.name: DECODERS[stage.contract.decoder](stage, open_stage(stage))
            for stage in plan.enhancers
            if stage.is_image
        }
        self._maps = {
            stage.name: CpuCascade(replace(plan, enhancers=(maps_of(stage),)), on_cpu, "fp32")
            for stage in plan.enhancers
        }
        self._smoothers: weakref.WeakKeyDictionary[Smoother, dict[str, Smoother]]
        self._smoothers = weakref.WeakKeyDictionary()

    def process(self, frame: Frame) -> Result:
        frame = frame.loaded()
        picture, start_ns = frame.read(), time.monotonic_ns()
        image = picture.bgr() if self._plan.options.tile else self._plan.scaled(picture)
        frame.note("scale", start_ns)
        try:
            restoration, image = self._restored(frame, image)
        except NotFiniteError:
            restoration = Restoration(IDENTITY, {}, finite=False)
        seen = self._inner.process(replace(frame, picture=Picture((image,), picture.size_wh)))
        finite = restoration.finite and seen.status == "ok"
        return Result.of(frame, picture, seen.detections, restoration, finite=finite)

    def stream(
        self, frames: Iterable[Frame], *, owned: bool
    ) -> Generator[Result | InputError, None, None]:
        ahead = owned and self._plan.options.mode == "throughput"
        return one_by_one(self.process, frames, ahead=ahead)

    def correction(self, picture: Picture) -> Correction:
        return self._restored(Frame(picture), self._plan.scaled(picture))[0]

    def buffer(self, size: int) -> Pixels:
        return self._inner.buffer(size)

    def close(self) -> None:
        self._inner.close()

    def _restored(self, frame: Frame, image: Pixels) -> tuple[Restoration, Pixels]:
        weights: dict[str, float] = {}
        steps = []
        for stage in self._plan.enhancers:
            start_ns = time.monotonic_ns()
            maps = self._estimate(stage, frame, image)
            weights |= maps.weights
            if maps.stages:
                step: Restore = maps.apply
                if stage.is_image:
                    guide = maps.tone if stage.contract.guided else IDENTITY
                    step = self._stages[stage.name].look(image, guide, weights[stage.name])
                steps.append(step)
                image = step(image)
            frame.note(stage.name, start_ns)
        return Restoration(IDENTITY, weights, steps=tuple(steps)), image

    def _estimate(self, stage: Stage, frame: Frame, image: Pixels) -> Correction:
        estimate = partial(_estimated, self._maps[stage.name], image)
        if frame.smoother:
            own = self._smoothers.setdefault(frame.smoother, defaultdict(Smoother))[stage.name]
            maps = own.follow(Picture.from_array(image), frame.time_s, estimate)
        else:
            maps = estimate()
        if not maps.finite:
            raise NotFiniteError(f"the {stage.name} stage gave values that are not finite")
        return maps


def maps_of(stage: Stage) -> Stage:
    """An enhancer itself or, for an `image` stage, its gate and guide."""
    return load_bundle("flight")[stage.name] if stage.is_image else stage


def _estimated(cascade: CpuCascade, image: Pixels) -> Correction:
    return cascade.correction(Picture.from_array(image))
