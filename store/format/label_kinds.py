"""The kinds of label and of horizon. `pipeline/windows/labels/` computes the labels.

This module does not import numpy, so that `--help` starts quickly.
"""

import datetime as dt
import re
from dataclasses import dataclass
from typing import Any

from barstore.options import integer, items, time_span

Horizon = int | str
"""A number of trading days or of bars, or a span of trading time as text, such as "30m"."""
SPAN_PATTERN = r"^[1-9][0-9]{0,8}[smh]\Z"
_UNIT_SECONDS = {"h": 3_600, "m": 60, "s": 1}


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
    """Whether a number as the horizon counts bars, and not trading days, with `--every`."""
    always_counts_bars: bool = False
    """Whether it does so without `--every` too."""

    def in_bars(self, every: int | str | None) -> bool:
        """Return whether a number as the horizon counts bars, given the value of `--every`."""
        return self.always_counts_bars or (self.counts_bars and bool(every))


LABEL_KINDS = {
    "close": LabelKind(description="the return from the decision bar's close", counts_bars=True),
    "next-bar": LabelKind(
        description="the return from the next bar's open",
        entry_text=" from the next bar's open",
        required_columns=("open",),
        always_counts_bars=True,
    ),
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


def horizon(value: Any) -> Horizon:
    """Parse a number, or a span in s, m or h. A span is written in its largest whole unit."""
    is_span = isinstance(value, dt.timedelta) or re.fullmatch(
        r"(?i)[0-9.]+ *(s|m|min|h)", str(value).strip()
    )
    if is_span:
        seconds = integer(1, 999_999_999)(round(time_span(value).total_seconds()))
        return next(f"{seconds // n}{unit}" for unit, n in _UNIT_SECONDS.items() if not seconds % n)
    try:
        return int(integer(1)(value))
    except ValueError as error:
        raise ValueError(f"{error}, or a span such as 30m or 2h") from None


def horizons(value: Any) -> Horizon | tuple[Horizon, ...]:
    """Parse 1 to 16 horizons, and drop repeats. A single horizon is not put in a tuple."""
    found = tuple(dict.fromkeys(map(horizon, items(value) or [None])))
    if len(found) > 16:
        raise ValueError("at most 16 numbers")
    if len(set(map(type, found))) > 1:
        raise ValueError("either all numbers or all spans")
    return found if len(found) > 1 else found[0]


def horizon_size(value: Horizon) -> int:
    """Return a number as it is, and a span in seconds."""
    return value if isinstance(value, int) else int(value[:-1]) * _UNIT_SECONDS[value[-1]]
