"""Collect what a command tells the user beside its result."""

import warnings
from dataclasses import dataclass, field

from barstore.errors import BarstoreWarning


@dataclass
class Diagnostics:
    """Notes say what was assumed. Warnings say what may be wrong."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def issue_warnings(self, stacklevel: int = 2) -> None:
        """Issue each warning as a `BarstoreWarning`. `stacklevel` counts from the caller."""
        for message in self.warnings:
            warnings.warn(message, BarstoreWarning, stacklevel=stacklevel + 1)
