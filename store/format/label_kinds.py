"""The kinds of label that `--label` offers. `pipeline/windows/labels.py` computes them.

This module does not import numpy, so that `--help` starts quickly.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LabelKind:
    """What one kind of label measures, and what it needs from the bars."""

    description: str
    """A phrase for `--help`."""
    entry_text: str = ""
    """The words that follow "the return over 5 trading days" in a summary."""
    required_columns: tuple[str, ...] = ()
    """Columns without which a build fails. Bars without `close` only give unlabelled windows."""
    entry_day: int = 0
    """Trading days from the decision to the entry."""
    counts_bars: bool = False
    """Whether the horizon is in bars, and not in trading days, when `--every` is given."""


LABEL_KINDS = {
    "close": LabelKind(description="the return from the decision bar's close", counts_bars=True),
    "next-open": LabelKind(
        description="the return from the next trading day's open",
        entry_text=" from the next open",
        required_columns=("open",),
        entry_day=1,
    ),
    "vwap": LabelKind(
        description="the return from the next trading day's volume-weighted average price",
        entry_text=" from the next day's VWAP",
        required_columns=("amount", "volume"),
        entry_day=1,
    ),
}
