"""From a TOML file to a `Config`, or to one line that says what is wrong with it."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import tomli

from hazehawk.bundle import SHIPPED
from hazehawk.daemon.config import CameraSettings, Config, Mavlink
from hazehawk.errors import InputError
from hazehawk.geo.lens import read_lens
from hazehawk.plan import PERSON, PERSON_KINDS, Plan

_MAX_BYTES = 1 << 20
_BUNDLE_KEYS = ("model", "dehaze", "illumination")


def load_config(path: Path) -> Config:
    """Paths in the file are relative to it. No error quotes a value that could be a password."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    try:
        if len(content) > _MAX_BYTES:
            raise InputError("it is over 1 MiB, and cannot be a configuration")
        table = _prepared(tomli.loads(content.decode("utf-8-sig")), Config, (), path.parent)
        config = pydantic.TypeAdapter(Config).validate_json(
            json.dumps(table, default=str), strict=True
        )
        for camera in config.camera:
            _check_files(config, camera)
        return config
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        text = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            text = "this is required"
        cause = _place(fault["loc"]) + text
    except (tomli.TOMLDecodeError, InputError) as error:
        cause = str(error)
    raise InputError(f"{path}: {cause}")


def file_stamp(path: Path) -> str:
    """Changes with the file. A digest would let its passwords be guessed."""
    status = path.stat()
    return f"{status.st_ino}-{status.st_mtime_ns}"


def _check_files(config: Config, camera: CameraSettings) -> None:
    """The camera's model and calibration load, and the classes named for it exist."""
    plan = Plan.of(config.options(camera))
    if camera.geo and camera.geo.calibration:
        read_lens(camera.geo.calibration)
    link = config.mavlink
    if link and camera.name == config.linked_camera and link.announce:
        _check_announce(link.announce, plan, camera.name)


def _check_announce(announce: tuple[str, ...], plan: Plan, camera: str) -> None:
    """The default names people in every model's way, so one of its names is enough."""
    classes = plan.wanted if plan.merges else plan.classes
    unknown = [name for name in announce if name.casefold() not in map(str.casefold, classes)]
    if not unknown or (announce == Mavlink().announce and len(unknown) < len(announce)):
        return
    remedy = f"set announce to some of {', '.join(classes)}, or to []"
    if unknown[0] == PERSON and {*PERSON_KINDS} <= {*classes}:
        remedy = f"add {PERSON} to its classes"
    raise InputError(f"mavlink: the camera {camera} has no class {unknown[0]!r}; {remedy}")


def _prepared(value: Any, hint: Any, where: tuple[str | int, ...], folder: Path) -> Any:
    """The value with its paths resolved, once its keys are known to be right."""
    kinds = list(_kinds(hint))
    if isinstance(value, list):
        return [_prepared(item, hint, (*where, at), folder) for at, item in enumerate(value)]
    if isinstance(value, str):
        is_bundle = where[-1] in _BUNDLE_KEYS and value != "off" and not (SHIPPED / value).is_dir()
        if Path in kinds or (is_bundle and (folder / value).exists()):
            return str(folder.absolute() / os.path.expanduser(value))
    table = next(filter(dataclasses.is_dataclass, kinds), None)
    if not (isinstance(value, dict) and table):
        return value
    if typing.get_origin(hint) is tuple and isinstance(where[-1], str):
        raise InputError(f"write [[{where[-1]}]], with two brackets")
    hints = typing.get_type_hints(table)
    for key in value.keys() - hints.keys():
        if homes := [name for name, keys in _tables(Config, "") if key in keys]:
            raise InputError(f"{_place(where)}{key!r} belongs under {' or '.join(homes)}")
        (nearest,) = difflib.get_close_matches(key.lower(), hints, 1, cutoff=0)
        raise InputError(f"{_place(where)}there is no key {key!r}; the nearest is {nearest!r}")
    return {key: _prepared(item, hints[key], (*where, key), folder) for key, item in value.items()}


def _tables(table: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every table below this one, with its keys."""
    for key, hint in typing.get_type_hints(table).items():
        for inner in filter(dataclasses.is_dataclass, _kinds(hint)):
            yield f"[{name}{key}]", typing.get_type_hints(inner)
            yield from _tables(inner, f"{name}{key}.")


def _kinds(hint: Any) -> Iterator[Any]:
    yield hint
    for inner in typing.get_args(hint):
        yield from _kinds(inner)


def _place(where: tuple[str | int, ...]) -> str:
    words = (str(part + 1) if isinstance(part, int) else part for part in where)
    return f"{' '.join(words)}: " if where else ""
