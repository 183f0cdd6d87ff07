"""From options to the stages, shapes and thresholds that any cascade follows."""

from __future__ import annotations

from dataclasses import dataclass

from hazehawk.boxes import Selection
from hazehawk.bundle import ENHANCERS, Stage, load_bundle
from hazehawk.errors import InputError
from hazehawk.options import Options
from hazehawk.picture import Size, fit


@dataclass(frozen=True, slots=True)
class Plan:
    options: Options
    enhancers: tuple[Stage, ...]  # in the order in which they run
    detector: Stage
    selection: Selection

    @classmethod
    def of(cls, options: Options) -> Plan:
        own = load_bundle(options.model)
        if "detect" not in own:
            raise InputError(f"{options.model} holds no detector")
        enhancers = []
        for name in ENHANCERS:
            choice = getattr(options, name)
            stages = {} if choice == "off" else own if choice is None else load_bundle(choice)
            if name in stages:
                enhancers.append(stages[name])
            elif choice not in (None, "off"):
                raise InputError(f"{choice} holds no {name} stage")
        classes = own["detect"].classes
        selection = Selection.of(classes, options.conf, options.max_det, options.wanted(classes))
        return cls(
            options, () if options.enhance == "off" else tuple(enhancers), own["detect"], selection
        )

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.enhancers, self.detector)

    def content_wh(self, frame_wh: Size) -> Size:
        """A frame's size as the detector sees it."""
        return fit(frame_wh, int(self.options.size))

    def input_wh(self, content_wh: Size) -> Size:
        """That size padded to the detector's stride."""
        stride = self.detector.contract.stride
        return content_wh[0] + -content_wh[0] % stride, content_wh[1] + -content_wh[1] % stride
