"""The errors that a user can mend. The command line prints each as one line and exits 2."""


class HazehawkError(Exception):
    """Base of every error that hazehawk raises on purpose."""


class InputError(HazehawkError, ValueError):
    """A file, array or option is wrong."""


class SetupError(HazehawkError, RuntimeError):
    """A package, device or engine that the job needs is missing or unusable."""
