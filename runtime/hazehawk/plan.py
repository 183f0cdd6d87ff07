"""From options to the stages, shapes and thresholds that any cascade follows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hazehawk import filters
from hazehawk.boxes import Selection
from hazehawk.bundle import ENHANCERS, Contract, Stage, load_bundle
from hazehawk.errors import InputError
from hazehawk.options import Options
from hazehawk.picture import Picture, Pixels, Size, fit

DEFAULT_SIZE = 640
PERSON, PERSON_KINDS = "person", ("pedestrian", "people")


@dataclass(frozen=True, slots=True)
class Plan:
    options: Options  # with the size that is really used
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
        options = replace(options, size=_size(options, own["detect"].contract))
        selection = Selection.of(
            classes, options.conf, options.max_det, _own_wanted(options, classes)
        )
        return cls(
            options, () if options.enhance == "off" else tuple(enhancers), own["detect"], selection
        )

    @property
    def merges(self) -> bool:
        """Whether `person` is asked of a model that splits it, which `hazehawk.people` mends."""
        return _merges(self.options, self.detector.classes)

    @property
    def classes(self) -> tuple[str, ...]:
        """What a result's class ids index."""
        return self.detector.classes + (PERSON,) * self.merges

    @property
    def wanted(self) -> tuple[str, ...]:
        return self.options.wanted(self.classes)

    @property
    def own_wanted(self) -> tuple[str, ...]:
        """Those of the detector's classes that `wanted` needs."""
        return _own_wanted(self.options, self.detector.classes)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.enhancers, self.detector)

    @property
    def restores(self) -> bool:
        """Whether an enhancer returns an image, which `hazehawk.restoring` then takes over."""
        return any(stage.is_image for stage in self.enhancers)

    @property
    def size(self) -> int:
        return int(self.options.size or DEFAULT_SIZE)

    @property
    def decode_side(self) -> int | None:
        """The long side to which a JPEG may shrink as it is decoded. That averages its pixels."""
        contract = self.detector.contract
        ours = contract.filter == "area" and contract.resize != "stretch"
        return self.size if ours else None

    def content_wh(self, frame_wh: Size) -> Size:
        """A frame's size as the detector sees it."""
        contract, size = self.detector.contract, self.size
        native = contract.native_wh
        if contract.resize == "stretch" or (contract.fixed and contract.resize == "unpadded"):
            return self.input_wh(fit(native or (1, 1), size))
        if native and contract.fixed:
            scale = min(native[0] / frame_wh[0], native[1] / frame_wh[1])
            return max(1, round(frame_wh[0] * scale)), max(1, round(frame_wh[1] * scale))
        if contract.resize == "unpadded":
            limits = native if native and size == native[0] else (size, size)
            return self.input_wh(_within_limits(frame_wh, *limits))
        return fit(frame_wh, size)

    def input_wh(self, content_wh: Size) -> Size:
        """That size padded to the detector's stride, or to its one shape."""
        contract = self.detector.contract
        if contract.fixed and contract.native_wh:
            return contract.native_wh
        stride = contract.stride
        return content_wh[0] + -content_wh[0] % stride, content_wh[1] + -content_wh[1] % stride

    def origin_xy(self, content_wh: Size, input_wh: Size) -> Size:
        """Where the frame starts in the input."""
        if self.detector.contract.resize != "centred":
            return 0, 0
        return (input_wh[0] - content_wh[0]) // 2, (input_wh[1] - content_wh[1]) // 2

    def scaled(self, picture: Picture) -> Pixels:
        """The frame at `content_wh`, through the filter that the detector was trained with."""
        size_wh, name = self.content_wh(picture.size_wh), self.detector.contract.filter
        if name != "area" and not picture.on_gpu:
            resize = filters.BY_NAME[name]
            picture = replace(picture, planes=tuple(resize(p, size_wh) for p in picture.planes))
        return picture.bgr(size_wh)


def _merges(options: Options, classes: tuple[str, ...]) -> bool:
    return options.asks_for(PERSON) and _splits_people(classes)


def _splits_people(classes: tuple[str, ...]) -> bool:
    return PERSON not in classes and {*PERSON_KINDS} <= {*classes}


def _own_wanted(options: Options, classes: tuple[str, ...]) -> tuple[str, ...]:
    """The detector's classes that are needed."""
    if not _merges(options, classes):
        offered = _splits_people(classes) and options.class_names  # an error lists it
        return options.wanted((*classes, PERSON) if offered else classes)
    others = tuple(name for name in options.wanted((*classes, PERSON)) if name != PERSON)
    if twice := sorted({*others} & {*PERSON_KINDS}):
        raise InputError(f"the class {PERSON} includes {twice[0]}; ask for one or the other")
    return others + PERSON_KINDS


def _size(options: Options, contract: Contract) -> int:
    """The default gives way to the size that an imported model was made for."""
    if contract.native_wh is None:
        return options.size or DEFAULT_SIZE
    width, height = contract.native_wh
    if options.size is None or options.size == max(width, height):
        return max(width, height)
    if contract.fixed:
        raise InputError(
            f"{options.model} takes only {width}x{height}, not size {options.size};"
            " leave the size out, or import an ONNX file of that size or with dynamic shapes"
        )
    return int(options.size)


def _within_limits(frame_wh: Size, longest: int, shortest: int) -> Size:
    """DETR's rule, with its rounding: as large as both limits allow."""
    long, short = max(frame_wh), min(frame_wh)
    exact = min(shortest, longest * short / long)
    if round(exact) != short:
        long, short = int(exact * long / short), max(1, round(exact))
    long = min(long, longest)
    return (long, short) if frame_wh[0] > frame_wh[1] else (short, long)
