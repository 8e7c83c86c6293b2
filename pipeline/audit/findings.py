"""What an audit's checks come to."""

from dataclasses import dataclass, field
from typing import Any

from barstore.store.reader import Store

Finding = dict[str, Any]


@dataclass
class Check:
    summary: str  # what was tried, or why nothing was
    findings: list[Finding] = field(default_factory=list)
    skipped: bool = False


def finding(store: Store, problem: str, feature: str | None, window: int | None) -> Finding:
    """`{window}` in the problem stands for the window's number, instrument and time."""
    found: Finding = {"feature": feature, "window": window, "instrument": None, "time": None}
    if window is not None:
        found["instrument"] = store.instruments[store.entries.instrument[window]]
        found["time"] = str(store.entries.time[window].item())
    name = f"window {window} ({found['instrument']} at {found['time']})"
    return found | {"problem": problem.replace("{window}", name)}
