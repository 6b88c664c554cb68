"""Failures that deserve one plain message instead of a traceback."""


class DeburrError(Exception):
    """A failure whose message tells the user what happened and what to do."""

    exit_code = 1


class InputError(DeburrError, ValueError):
    """The user's input is wrong. The message names the file, key or line."""

    exit_code = 2


class NothingToExport(DeburrError):
    """The study ran, but no trial is complete and within the constraints."""

    exit_code = 3


class MemoryExhausted(DeburrError):
    """One item does not fit, even after shrinking everything and waiting."""


class NonFiniteError(DeburrError):
    """The model produced NaN or infinity."""
