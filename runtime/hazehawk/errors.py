"""The errors that a user can mend. The command line prints each as one line and exits 2."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class HazehawkError(Exception):
    """Base of every error that hazehawk raises on purpose."""


class InputError(HazehawkError, ValueError):
    """A file, array or option is wrong."""


class SetupError(HazehawkError, RuntimeError):
    """A package, device or engine that the job needs is missing or unusable."""


def attempt(work: Callable[[], T]) -> T | InputError:
    """The result of `work`, or what was wrong with its input."""
    try:
        return work()
    except InputError as fault:
        return fault
