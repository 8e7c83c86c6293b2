"""Keep each instrument's last normalised rows, and find the windows that end at new rows.

Settled rows are in a ring. An instrument's newest final row stays out of it, because only its next
row shows whether it is a decision bar, and so do provisional rows.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.live.instrument_arrays import Arrays, InstrumentArrays
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.decisions import Mask, daily_decisions
from barstore.store.base.sorted_arrays import group_order, group_starts, ranges
from barstore.store.base.units import SECOND, Ints

Floats32 = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class LiveRows:
    """Normalised rows, ordered by instrument and time."""

    owner: Ints
    times: Ints
    values: Floats32  # (rows, features)
    lacking: Ints  # the number, from 1, of a feature that is missing; 0 if none is
    is_wanted: Mask  # by --where, and by a span of --every
    is_final: Mask
    is_new: Mask  # whether the last update brought or changed it

    @classmethod
    def empty(cls, features: int) -> Self:
        """Return no rows."""
        ints, flags = np.zeros(0, np.int64), np.zeros(0, np.bool_)
        return cls(ints, ints, np.zeros((0, features), np.float32), ints, flags, flags, flags)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Return the rows of all parts, which are in order of time."""
        arrays = [
            np.concatenate(each) for each in zip(*(p.arrays().values() for p in parts), strict=True)
        ]
        return cls(*arrays).take(group_order(arrays[0]))

    def arrays(self) -> Arrays:
        """Return the fields by name."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def take(self, rows: Ints) -> Self:
        """Return the rows at these positions."""
        return type(self)(*(array.take(rows, axis=0) for array in self.arrays().values()))


class Reached(NamedTuple):
    """For each row of a window's kind, what its instrument's rows up to it hold."""

    counts: Ints  # its rows, this one included
    after_missing: Ints  # the count at the last row that lacks a feature
    lacking: Ints  # that row's `lacking`
    before_gap: Ints  # the count at the last row that a gap over --max-gap follows
    times: Ints


class Ring(InstrumentArrays):
    """Each instrument's last settled rows, and the `Reached` of the last one."""

    def __init__(self, instruments: int, lookback: int, features: int, is_context: bool) -> None:
        self.held = np.zeros((instruments, lookback * is_context, features), np.float32)
        """For a context, the latest usable window that ends at a settled row."""
        self.held_at = np.zeros((instruments, 2), np.int64)  # that row's count and time
        self.rows = np.zeros((instruments, lookback, features), np.float32)
        self.reached = np.zeros((instruments, len(Reached._fields)), np.int64)
        self.reported = np.full(instruments, 0)  # the count at the last decision that was scored


class RecentWindows:
    """The windows that end at `rows`, which continue those in the `ring`.

    Positions count in `self.rows`, which with --window-of decisions are only the decision bars.
    """

    def __init__(self, ring: Ring, rows: LiveRows, window: WindowSpec, deadlines: Ints) -> None:
        self._ring, self._window = ring, window
        is_settled = np.append(rows.is_final[1:] & (np.diff(rows.owner) == 0), False)
        self.unsettled = rows.take(np.flatnonzero(~is_settled[: len(rows.owner)]))
        ends = slots = np.zeros(0, np.int64)
        if len(rows.owner) and not window.every:
            offsets = np.append(group_starts(rows.owner), len(rows.owner))
            ends, slots = daily_decisions(rows.times, offsets, deadlines)
        if window.window_of:
            rows, is_settled, ends = rows.take(ends), is_settled[ends], np.arange(len(ends))
        self.rows, self.is_settled = rows, is_settled[: len(rows.owner)]
        self.reached = self._count()
        if window.every:
            stride = window.every_bars or 1
            ends = np.flatnonzero((self.reached.counts - window.lookback) % stride == 0)
        self.ends = ends
        """The decision bars."""
        self.deadlines = deadlines.ravel()[slots] if window.at else None
        """With --at, the time that each decision is for."""

    def _count(self) -> Reached:
        rows, positions = self.rows, np.arange(len(self.rows.owner))
        earlier, starts = Reached(*self._ring.reached[rows.owner].T), group_starts(rows.owner)
        first = np.repeat(starts, np.diff(starts, append=len(positions)))
        counts = earlier.counts + positions - first + 1

        def last_where(flags: Mask, values: Ints, otherwise: Ints) -> Ints:
            at = np.maximum.accumulate(np.where(flags, positions, -1))
            return np.where(at >= first, values[at], otherwise)

        before_gap, is_bad = earlier.before_gap, rows.lacking > 0
        if max_gap := self._window.max_gap:
            previous = np.where(positions == first, earlier.times, np.roll(rows.times, 1))
            gaps = rows.times - previous > max_gap.total_seconds() * SECOND
            before_gap = last_where(gaps, counts - 1, before_gap)
        after_missing = last_where(is_bad, counts, earlier.after_missing)
        lacking = last_where(is_bad, rows.lacking, earlier.lacking)
        return Reached(counts, after_missing, lacking, before_gap, rows.times)

    def newest(self) -> Reached:
        """Return the `Reached` of each instrument's newest row."""
        reached, owner = self._ring.reached.copy(), self.rows.owner
        lasts = np.flatnonzero(np.diff(owner, append=-1))
        reached[owner[lasts]] = np.column_stack(self.reached)[lasts]
        return Reached(*reached.T)

    def gather(self, ends: Ints) -> Floats32:
        """Return the windows that end at these rows, with zeros before an instrument's first."""
        ring, lookback, owner = self._ring, self._window.lookback, self.rows.owner[ends]
        counts, ages = self.reached.counts[ends], np.arange(lookback - 1, -1, -1)
        # Slots before an instrument's first row have never been written, so they hold zeros.
        slots = (counts % lookback)[:, None] + np.arange(lookback)
        slots -= lookback * (slots >= lookback)
        slots += (owner * lookback)[:, None]
        windows = ring.rows.reshape(-1, ring.rows.shape[2]).take(slots, axis=0)
        fresh = np.minimum(counts - ring.reached[owner, 0], lookback)
        numbers, places = np.repeat(np.arange(len(ends)), fresh), ranges(lookback - fresh, fresh)
        windows[numbers, places] = self.rows.values[ends[numbers] - ages[places]]
        return windows

    def settle(self) -> None:
        """Write the settled rows to the ring. This object must not be used afterwards."""
        ring, lookback, rows = self._ring, self._window.lookback, np.flatnonzero(self.is_settled)
        owner, counts = self.rows.owner[rows], self.reached.counts[rows]
        lasts = rows[np.flatnonzero(np.diff(owner, append=-1))]
        ring.reached[self.rows.owner[lasts]] = np.column_stack(self.reached)[lasts]
        kept = counts > ring.reached[owner, 0] - lookback
        ring.rows[owner[kept], (counts[kept] - 1) % lookback] = self.rows.values[rows[kept]]


def exclusions(reached: Reached, window: WindowSpec) -> dict[str, NDArray[Any]]:
    """Return, for each reason to leave a window out, whether it applies to each of these rows."""
    before = np.maximum(reached.counts - window.lookback, 0)
    return {
        "short_history": reached.counts < window.fewest_bars,
        "long_gap": reached.before_gap > before,
        "missing_cell": reached.after_missing > before,
    }
