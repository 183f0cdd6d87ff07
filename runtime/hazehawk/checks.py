"""Checks that settings share."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

from hazehawk.errors import InputError


def check_range(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not (isinstance(value, kind) and low <= float(value) <= high):
        what = "a whole number " if whole else ""
        raise InputError(f"{name} must be {what}from {low:g} to {high:g}, not {value!r}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
