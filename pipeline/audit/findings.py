"""The results of an audit's checks, and the helpers that the checks share."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Floats
from barstore.store.reader import Store

Finding = dict[str, Any]
"""One sign of look-ahead, as --json prints it: feature, window, instrument, time and problem."""


@dataclass
class Check:
    """The result of one check. `summary` says what was tested, or why the check was skipped."""

    summary: str
    findings: list[Finding] = field(default_factory=list)
    skipped: bool = False


def finding(
    store: Store, problem: str, feature: str | None = None, window: int | None = None
) -> Finding:
    """Return a finding. `{window}` in `problem` is replaced by a description of the window."""
    found: Finding = {"feature": feature, "window": window, "instrument": None, "time": None}
    if window is not None:
        found["instrument"] = store.instruments[store.entries.instrument[window]]
        found["time"] = str(store.entries.time[window].item())
    name = f"window {window} ({found['instrument']} at {found['time']})"
    return found | {"problem": problem.replace("{window}", name)}


def source_values(store: Store, rows: NDArray[np.float32]) -> Floats:
    """Return stored rows in the units of the sources, by undoing normalisation and --log1p."""
    values = rows * store.stats.std + store.stats.mean
    is_log1p = np.isin(store.features, store.settings.log1p)
    with np.errstate(over="ignore"):
        return np.where(is_log1p, np.sign(values) * np.expm1(abs(values)), values)
