"""The errors and the warning that barstore raises for the user.

Each message says what is wrong, where, and what to do.
"""

from typing import Any


class BarstoreError(Exception):
    """The base of all errors that input can cause. The command line exits with `exit_code`."""

    exit_code = 2


class SettingsError(BarstoreError):
    """A setting is malformed, or conflicts with another."""


class InputError(BarstoreError):
    """An input file is missing, or does not hold what it should."""


class NoWindowError(InputError):
    """The bars and the settings produce no window."""

    def __str__(self) -> str:
        return f"no window: {super().__str__()}"


class OutputError(BarstoreError):
    """The result cannot be written where it was asked for."""


class RemoteError(BarstoreError):
    """A cluster, an object store or another rank cannot be reached, or rejects a request."""


class WindowIndexError(BarstoreError, IndexError):
    """There is no window with this number."""


class DamageError(BarstoreError):
    """A store or a run has changed since it was written."""

    exit_code = 1


class CheckError(DamageError):
    """`verify` or `audit` found a problem. `facts` is the result that it would have returned."""

    def __init__(self, message: str, facts: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.facts = facts or {}


class BarstoreWarning(UserWarning):
    """The result is usable, but perhaps not what was meant."""
