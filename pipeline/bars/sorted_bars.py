"""The interface through which all later stages read bars, wherever the bars are kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import TimesAt, group_starts, offsets_of, ranges, search
from barstore.store.base.units import DAY, SECOND, Floats, Ints
from barstore.store.time.trading_days import TradingDays

_SAMPLE_SIZE = 256  # instruments, and bars of each


class BarRows(Protocol):
    """Some bars. Each method returns a new array, which the caller may change."""

    def times(self) -> Ints:
        """Return each bar's time in microseconds."""

    def hashes(self) -> NDArray[np.uint32]:
        """Return each bar's hash. The bars must have been read with hashes."""

    def column(self, column: int) -> Floats:
        """Return the values of one column, with NaN where a value is missing."""

    def columns(self, columns: Sequence[int]) -> Floats:
        """Return the values of several columns, in the shape (columns, bars)."""

    def subset(self, rows: Ints) -> "BarRows":
        """Return the bars at these positions."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SortedBars(ABC):
    """Each instrument's bars in time order, without duplicates.

    Bars are addressed by number: instrument i has the bars `first[i] : first[i] + counts[i]`.
    An implementation provides `take` and `release_before`.
    """

    instruments: list[str]  # sorted by name
    first: Ints
    counts: Ints
    days: TradingDays
    day_codes: set[int]  # from which `days` was computed
    dates: set[int]  # calendar days with a bar; filled only for markets with night sessions
    equal_duplicates: int
    overruled_duplicates: int

    @abstractmethod
    def take(self, bars: Ints) -> BarRows:
        """Return the bars with these numbers."""

    @abstractmethod
    def release_before(self, instrument: int | None) -> None:
        """Free the storage of all earlier instruments, or with None of all instruments."""

    @property
    def calendar(self) -> Ints:
        """The trading days that have a bar."""
        return self.days.calendar

    @property
    def stops(self) -> Ints:
        """For each instrument, the number that follows its last bar."""
        return self.first + self.counts

    @property
    def rows_read(self) -> int:
        """The number of rows before duplicates were removed."""
        return int(self.counts.sum()) + self.equal_duplicates + self.overruled_duplicates

    def times(self, bars: Ints) -> Ints:
        """Return the times of the bars with these numbers."""
        return self.take(bars).times()

    def first_from(self, time: Ints | int, times_at: TimesAt | None = None) -> Ints:
        """Return each instrument's first bar at or after `time`, or its stop if there is none."""
        return search(times_at or self.times, self.first, self.stops, time)

    def times_of_day(self, max_bars: int) -> Ints:
        """Return the local times of day of all bars, or of a random sample of `max_bars`."""
        offsets = offsets_of(self.counts)
        chosen = np.arange(min(offsets[-1], max_bars))
        if offsets[-1] > max_bars:
            chosen = np.sort(np.random.default_rng(0).integers(offsets[-1], size=max_bars))
        owner = offsets.searchsorted(chosen, "right") - 1
        return self.days.clock.local(self.times(self.first[owner] + chosen - offsets[owner])) % DAY

    def steps(self) -> Ints:
        """Return the sorted times between the first consecutive bars of sampled instruments."""
        chosen = np.arange(0, len(self.counts), len(self.counts) // _SAMPLE_SIZE + 1)
        earlier = ranges(self.first[chosen], np.minimum(self.counts[chosen] - 1, _SAMPLE_SIZE))
        return np.sort(self.times(earlier + 1) - self.times(earlier))

    def bar_length(self) -> int:
        """Estimate the bar length in microseconds, or return 0 if no instrument has two bars.

        It is the most common step between bars. Where trading is so thin that no step is
        typical, it is the shortest one that makes up 3% of the steps.
        """
        if not len(steps := self.steps()):
            return 0
        starts = group_starts(steps)
        fractions = np.diff(starts, append=len(steps)) / len(steps)
        sparse = 0.03 <= fractions.max() < 0.4
        return int(steps[starts[(fractions >= 0.03 if sparse else fractions).argmax()]])

    def bar_seconds(self) -> float | None:
        """Return `bar_length` in seconds, or None if it is unknown."""
        return self.bar_length() / SECOND or None
