"""`train --set KEY=VALUE`: changing fields of a model's config."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from hazehawk.errors import InputError

_SWITCH = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_EXPECTED = {bool: "on or off", int: "a whole number from 0 to 65536", float: "a number"}
_MAX_COUNT = 65536


def with_settings(config: Any, settings: Sequence[str]) -> Any:
    """Each value is read as the type of the one that it replaces."""
    current = {
        field.name: getattr(config, field.name)
        for field in fields(config)
        if field.name != "classes" and not field.metadata.get("fixed")
    }
    changes = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        key = key.replace("-", "_")
        if key not in current or not equals:
            raise InputError(f"--set {setting}: give KEY=VALUE; the keys are {', '.join(current)}")
        old = current[key]
        many = isinstance(old, tuple)
        kinds = [type(item) for item in (old if many else [old])]
        parts = text.strip("()[]").split(",") if many else [text]
        try:
            values = tuple(_read(k, part.strip()) for k, part in zip(kinds, parts, strict=True))
        except (KeyError, ValueError):
            count = f"{len(old)} values with commas between, each " if many else ""
            raise InputError(f"--set {setting}: expected {count}{_EXPECTED[kinds[0]]}") from None
        changes[key] = values if many else values[0]
    try:
        return replace(config, **changes)
    except ValueError as error:
        raise InputError(f"--set {' '.join(settings)}: {error}") from None


def restored(config: Any, values: dict[str, Any]) -> Any:
    """A config like `config` from JSON. A field newer than the file takes its class's default."""
    return type(config)(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def _read(kind: type, text: str) -> Any:
    value = _SWITCH[text.lower()] if kind is bool else kind(text)
    if (kind is int and not 0 <= value <= _MAX_COUNT) or (
        kind is float and not math.isfinite(value)
    ):
        raise ValueError(text)
    return value
