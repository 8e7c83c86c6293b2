"""Find decision bars and their windows, as pure functions of flat arrays.

The arrays hold several instruments end to end, each in time order: instrument i has the rows
`offsets[i] : offsets[i + 1]`. A window is given by its last row (`ends`), which is its decision
bar, and by its number of real bars (`lengths`).
"""

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import stepped_ranges
from barstore.store.base.units import Floats, Ints

Mask = NDArray[np.bool_]


def daily_decisions(times: Ints, offsets: Ints, deadlines: Ints) -> tuple[Ints, Ints]:
    """Return each day's last row at or before each deadline, and that deadline's flat index.

    A row that is the last before several deadlines is one decision, for the first of them.
    Deadlines lie on a regular grid, and a bar whose successor is in the same grid interval cannot
    be a decision, so most bars need no search.
    """
    flat, per_day = deadlines.ravel(), deadlines.shape[1]
    intervals = (times - (flat[0] + 1)) // max(np.gcd.reduce(flat - flat[0]), 1)
    candidate = np.empty(len(times), np.bool_)
    np.not_equal(intervals[:-1], intervals[1:], out=candidate[:-1])
    candidate[offsets[1:] - 1] = True
    rows = np.flatnonzero(candidate)
    slots = np.searchsorted(flat, times[rows])
    last = np.diff(slots, append=-1) != 0
    last[np.searchsorted(rows, offsets[1:] - 1)] = True
    if per_day > 1:
        last &= slots % per_day < per_day - 1
    return rows[last], slots[last]


def every_decisions(offsets: Ints, first_bar: Ints | int, lookback: int, every: int) -> Ints:
    """Return the rows of each instrument's bars number lookback, lookback + every, and so on.

    `first_bar` is how many bars precede the instrument's first row. Earlier bars on the same
    stride are included, so that they are counted as having too little history.
    """
    phase = (lookback - 1 - first_bar) % every
    return stepped_ranges(offsets[:-1] + phase, offsets[1:], every)


def holds_any(flags: Mask, ends: Ints, lengths: Ints) -> Mask:
    """Return whether each window contains a flagged row."""
    flagged = np.flatnonzero(flags)
    return flagged.searchsorted(ends - lengths, "right") < flagged.searchsorted(ends, "right")


def coverage(ends: Ints, lengths: Ints, rows: int) -> NDArray[np.int32]:
    """Return the number of windows that contain each row."""
    steps = np.zeros(rows + 1, np.int32)
    np.add.at(steps, ends + 1 - lengths, np.int32(1))  # short windows share their first row
    steps[ends + 1] -= 1
    return np.cumsum(steps[:-1], dtype=np.int32)


def padding(ends: Ints, lengths: Ints, lookback: int) -> tuple[Ints, Ints]:
    """Return the first rows of short windows, and how many rows of zeros must precede each."""
    short = np.flatnonzero(lengths < lookback)
    rows, shortest = np.unique(ends[short] + 1 - lengths[short], return_index=True)
    return rows, lookback - lengths[short[shortest]]


def fill_forward(values: Floats, offsets: Ints, carried: float) -> Floats:
    """Replace each NaN by its instrument's previous value. `carried` precedes the first row."""
    source = np.where(np.isnan(values), 0, np.arange(len(values)))
    source[offsets[:-1]] = offsets[:-1]
    np.maximum.accumulate(source, out=source)
    filled = values[source]
    if np.isnan(values[0]):
        filled[source == 0] = carried
    return filled
