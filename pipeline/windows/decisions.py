"""Decisions and windows, as pure functions of flat arrays.

The arrays hold several instruments end to end, each in time order: instrument i has the rows
`offsets[i] : offsets[i + 1]`. A window is known by its last row, its decision bar.
"""

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import stepped_ranges
from barstore.store.base.units import Floats, Ints

Mask = NDArray[np.bool_]


def daily_decisions(times: Ints, offsets: Ints, deadlines: Ints) -> tuple[Ints, Ints]:
    """The last row of each day at or before each deadline, and that deadline's flat place.

    A row that is the last before several deadlines is one decision, for the first of them.
    """
    flat, per_day = deadlines.ravel(), deadlines.shape[1]
    # Deadlines lie on a grid, and a bar whose successor is in the same cell cannot be the last
    # before one. That spares most bars the search.
    cells = (times - (flat[0] + 1)) // max(np.gcd.reduce(flat - flat[0]), 1)
    candidate = np.empty(len(times), np.bool_)
    np.not_equal(cells[:-1], cells[1:], out=candidate[:-1])
    candidate[offsets[1:] - 1] = True
    rows = np.flatnonzero(candidate)
    slots = np.searchsorted(flat, times[rows])
    last = np.diff(slots, append=-1) != 0
    last[np.searchsorted(rows, offsets[1:] - 1)] = True
    if per_day > 1:
        last &= slots % per_day < per_day - 1
    return rows[last], slots[last]


def every_decisions(offsets: Ints, first_bar: Ints | int, lookback: int, every: int) -> Ints:
    """Bars number lookback, lookback + every and so on, when rows begin at `first_bar`.

    The same beat before bar number lookback is included, to be counted as too short.
    """
    phase = (lookback - 1 - first_bar) % every
    return stepped_ranges(offsets[:-1] + phase, offsets[1:], every)


def holds_any(flags: Mask, ends: Ints, lengths: Ints) -> Mask:
    """Whether any of the `lengths` rows up to each end is flagged."""
    flagged = np.flatnonzero(flags)
    found: Mask = np.searchsorted(flagged, ends - lengths, "right") < np.searchsorted(
        flagged, ends, "right"
    )
    return found


def coverage(ends: Ints, lengths: Ints, rows: int) -> NDArray[np.int32]:
    """How many of these windows each row is in."""
    steps = np.zeros(rows + 1, np.int32)
    np.add.at(steps, ends + 1 - lengths, np.int32(1))  # short windows share their first row
    steps[ends + 1] -= 1
    return np.cumsum(steps[:-1], dtype=np.int32)


def padding(ends: Ints, lengths: Ints, lookback: int) -> tuple[Ints, Ints]:
    """The rows that short windows begin with, and how many rows of zeros each needs before it."""
    short = np.flatnonzero(lengths < lookback)
    rows, shortest = np.unique(ends[short] + 1 - lengths[short], return_index=True)
    return rows, lookback - lengths[short[shortest]]


def fill_forward(values: Floats, offsets: Ints, carried: float) -> Floats:
    """Each NaN as its instrument's previous value. The first instrument starts from `carried`."""
    source = np.where(np.isnan(values), 0, np.arange(len(values)))
    source[offsets[:-1]] = offsets[:-1]
    np.maximum.accumulate(source, out=source)
    filled = values[source]
    if np.isnan(values[0]):
        filled[source == 0] = carried
    return filled
