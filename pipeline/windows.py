"""Decisions and windows, as pure functions of flat arrays.

The arrays hold several instruments end to end, each in time order: instrument i has the rows
`offsets[i] : offsets[i + 1]`. A window is known by its last row, its decision bar.
"""

import datetime as dt
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.arrays import ranges
from barstore.pipeline.clock import DAY, SECOND, Clock, Floats, Ints

Mask = NDArray[np.bool_]


def deadlines(calendar: Ints, at: Sequence[dt.time], clock: Clock) -> Ints:
    """(days, slots): the last time of each decision slot, and then of the day itself."""
    slots = [(time.hour * 3_600 + time.minute * 60 + time.second) * SECOND for time in at]
    local = calendar[:, None] * DAY + np.array([*slots, DAY - 1])
    return clock.times(local.ravel()).reshape(local.shape)


def daily_decisions(times: Ints, offsets: Ints, deadlines: Ints) -> tuple[Ints, Ints]:
    """The last row of each day at or before each deadline, and that deadline's flat place.

    A row that is the last before several deadlines is one decision, for the first of them.
    """
    slots = np.searchsorted(deadlines.ravel(), times)
    last = np.empty(len(times), np.bool_)
    np.not_equal(slots[:-1], slots[1:], out=last[:-1])
    last[offsets[1:] - 1] = True
    rows = np.flatnonzero(last)
    if (per_day := deadlines.shape[1]) > 1:
        rows = rows[slots[rows] % per_day < per_day - 1]
    return rows, slots[rows]


def every_decisions(offsets: Ints, first_bar: int, lookback: int, every: int) -> Ints:
    """Bars number lookback, lookback + every and so on, when rows begin at `first_bar`.

    The same beat before bar number lookback is included, to be counted as too short.
    """
    phase = (lookback - 1 - first_bar) % every
    counts = np.maximum(np.diff(offsets) - phase + every - 1, 0) // every
    return np.repeat(offsets[:-1] + phase, counts) + every * ranges(np.zeros_like(counts), counts)


def holds_any(flags: Mask, ends: Ints, length: int) -> Mask:
    """Whether any of the `length` rows up to each end is flagged."""
    flagged = np.flatnonzero(flags)
    found: Mask = np.searchsorted(flagged, ends - length, "right") < np.searchsorted(
        flagged, ends, "right"
    )
    return found


def coverage(ends: Ints, lookback: int, rows: int) -> NDArray[np.int32]:
    """How many of these windows each row is in."""
    steps = np.zeros(rows + 1, np.int32)
    steps[ends + 1 - lookback] = 1
    steps[ends + 1] -= 1
    return np.cumsum(steps[:-1], dtype=np.int32)


def fill_forward(values: Floats, offsets: Ints, carried: float) -> Floats:
    """Each NaN as its instrument's previous value. The first instrument starts from `carried`."""
    source = np.where(np.isnan(values), 0, np.arange(len(values)))
    source[offsets[:-1]] = offsets[:-1]
    np.maximum.accumulate(source, out=source)
    filled = values[source]
    if np.isnan(values[0]):
        filled[source == 0] = carried
    return filled


def signed_log1p(values: Floats) -> Floats:
    """sign(x) * log1p(|x|).

    log(1 + x) is three times faster and as exact, except between 0 and 1. Each cell's result
    depends on that cell alone.
    """
    result = np.abs(values)
    small = np.flatnonzero((result < 1) & (result > 0))
    exact = np.log1p(result[small])
    result += 1
    np.log(result, out=result)
    result[small] = exact
    return result if values.min(initial=0) >= 0 else np.copysign(result, values, out=result)
