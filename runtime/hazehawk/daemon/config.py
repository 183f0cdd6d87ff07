"""The daemon's settings: one dataclass for each table of its TOML file."""

from __future__ import annotations

import grp
import ipaddress
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hazehawk.checks import check_range
from hazehawk.errors import InputError
from hazehawk.geo import GeoSettings
from hazehawk.live.address import Address, parse_address
from hazehawk.live.camera import TIMEOUT_S
from hazehawk.mavlink import MavlinkSettings
from hazehawk.options import MAX_DET_RANGE, Options
from hazehawk.picture import Size, parse_size
from hazehawk.plan import PERSON_KINDS, Plan

VERSION = 1
MAX_CAMERAS = 16
_MAX_NAME_BYTES = 64
_MIN_TOKEN = 16
_MAX_SOCKET_PATH = 107  # the kernel's limit


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The fields of `Options` that each camera may set. None leaves the default."""

    model: str | None = None
    size: int | None = None
    enhance: str | None = None
    dehaze: str | None = None
    illumination: str | None = None
    conf: float | None = None
    classes: tuple[str, ...] | None = None
    max_det: int | None = None
    tile: bool | None = None
    track: bool | None = None

    def given(self) -> dict[str, Any]:
        values = {key.name: getattr(self, key.name, None) for key in fields(Options)}
        return {name: value for name, value in values.items() if value is not None}

    def __post_init__(self) -> None:
        Options(**self.given())


@dataclass(frozen=True, kw_only=True)
class Detector(Tuning):
    backend: str | None = None
    precision: str | None = None
    engines: Path | None = None
    cpu_fallback: bool = False


@dataclass(frozen=True, kw_only=True)
class CameraSettings(Tuning):
    name: str
    source: str = field(repr=False)
    frame: str = "1920x1080"  # the size that engines are built and warmed up for
    timeout_s: float = TIMEOUT_S
    geo: GeoSettings | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.name.isprintable() and 0 < len(self.name.encode()) <= _MAX_NAME_BYTES):
            raise InputError(f"name must be printable text of 1 to {_MAX_NAME_BYTES} bytes")
        check_range("timeout_s", self.timeout_s, 0.1, 60)
        _ = self.address, self.frame_wh

    @property
    def address(self) -> Address:
        return parse_address(self.source)

    @property
    def frame_wh(self) -> Size:
        return parse_size(self.frame)


@dataclass(frozen=True, kw_only=True)
class Sockets:
    records: Path | None = None
    frames: Path | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        for path in filter(None, (self.records, self.frames)):
            if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
                raise InputError(f"{path} is longer than a socket's {_MAX_SOCKET_PATH} bytes")
        if self.records and self.records == self.frames:
            raise InputError("records and frames must be two sockets")
        if self.group is not None:
            try:
                grp.getgrnam(self.group)
            except (KeyError, ValueError):
                raise InputError(f"there is no group {self.group!r}") from None


@dataclass(frozen=True, kw_only=True)
class Http:
    listen: str = "127.0.0.1:8080"
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token is not None and len(self.token) < _MIN_TOKEN:
            raise InputError(f"token must have {_MIN_TOKEN} characters or more")
        if not is_loopback(self.address[0]) and not self.token:
            raise InputError(f"{self.listen} can be reached from other computers: set a token")

    @property
    def address(self) -> tuple[str, int]:
        try:
            url = urlsplit(f"//{self.listen}")
            if url.port is not None:
                return url.hostname or "127.0.0.1", url.port
        except ValueError:
            pass
        raise InputError(f"listen must be like 127.0.0.1:8080, not {self.listen!r}")


@dataclass(frozen=True, kw_only=True)
class Recording:
    folder: Path
    max_mb: float = 8000.0  # for all the flights in the folder
    frames_fps: float = 0.0
    segment_s: float = 60.0

    def __post_init__(self) -> None:
        check_range("max_mb", self.max_mb, 0.1, 1e9)
        check_range("frames_fps", self.frames_fps, 0, 240)
        check_range("segment_s", self.segment_s, 1, 3600)


@dataclass(frozen=True, kw_only=True)
class Mavlink(MavlinkSettings):
    camera: str | None = None  # the one that the ground station sees; by default the first


@dataclass(frozen=True, kw_only=True)
class Config:
    version: int = VERSION
    camera: tuple[CameraSettings, ...]
    detector: Detector = field(default_factory=Detector)
    sockets: Sockets = field(default_factory=Sockets)
    http: Http | None = None
    recording: Recording | None = None
    mavlink: Mavlink | None = None

    def __post_init__(self) -> None:
        if self.version != VERSION:
            raise InputError(f"its version is {self.version}; upgrade hazehawk")
        check_range("the number of cameras", len(self.camera), 1, MAX_CAMERAS)
        names = [camera.name for camera in self.camera]
        ports = [place for camera in self.camera for place in camera.address.places]
        if self.mavlink and (link := self.mavlink.address()).kind == "udpin":
            ports.append(f"{link.place}:{link.number}")
        ports = [place.replace("localhost:", "127.0.0.1:") for place in ports]
        for what, values in (
            ("cameras have the name", names),
            ("listeners have the address", ports),
        ):
            if twice := [value for value in values if values.count(value) > 1]:
                raise InputError(f"two {what} {twice[0]!r}")
        if not self.sockets.frames and any(c.address.kind == "push" for c in self.camera):
            raise InputError("a pushed camera needs a socket: set frames under [sockets]")
        if not self.mavlink and any(camera.geo for camera in self.camera):
            raise InputError("[camera.geo] needs telemetry: add a [mavlink] table")
        if self.linked_camera not in (None, *names):
            raise InputError(f"mavlink: there is no camera {self.linked_camera!r}")

    @property
    def linked_camera(self) -> str | None:
        return (self.mavlink.camera or self.camera[0].name) if self.mavlink else None

    def options(self, camera: CameraSettings) -> Options:
        """Targets and finds are tracks, so MAVLink's camera tracks unless told not to."""
        implied: dict[str, Any] = {"mode": "latency", "track": camera.name == self.linked_camera}
        return Options(**implied | self.detector.given() | camera.given())

    def shared_options(self, camera: CameraSettings) -> Options:
        """Those of the one pipeline that serves all cameras which differ only in what they keep."""

        def unselective(options: Options) -> Options:
            plan = Plan.of(options)
            merged = tuple(name for name in plan.classes if name not in PERSON_KINDS)
            classes = merged if plan.merges else None
            return replace(options, conf=0, classes=classes, max_det=MAX_DET_RANGE[1])

        own = self.options(camera)
        shared = unselective(own)
        group = {o for o in map(self.options, self.camera) if unselective(o) == shared}
        if group == {own}:
            return own
        return replace(shared, conf=min(options.conf for options in group))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
