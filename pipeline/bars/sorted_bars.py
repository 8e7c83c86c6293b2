"""Each instrument's bars in time order, once each: a list of positions in the spill."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.bars.spill.reader import Spill, SpillRows
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.sources.scan.scanner import Scanner
from barstore.store.base.sorted_arrays import (
    group_starts,
    groups,
    key_order,
    offsets_of,
    ranges,
    search,
    time_slices,
)
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.time.trading_days import DayRule, TradingDays

_SAMPLE = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Bars:
    """Instrument i has the bars `first[i] : first[i] + counts[i]`."""

    spill: Spill
    positions: NDArray[np.integer]
    first: Ints
    counts: Ints
    days: TradingDays
    day_codes: set[int]  # that those were settled from
    dates: set[int]  # calendar days, where nights make them differ from the marks
    equal_duplicates: int
    overruled_duplicates: int

    @property
    def instruments(self) -> list[str]:
        return self.spill.instruments

    @property
    def calendar(self) -> Ints:
        return self.days.calendar

    def take(self, bars: Ints) -> SpillRows:
        return self.spill.take(self.positions.take(bars))

    def times(self, bars: Ints) -> Ints:
        return self.take(bars).times()

    def times_of_day(self, most: int) -> Ints:
        """Of all bars, or of a sample of this many."""
        offsets = offsets_of(self.counts)
        chosen = np.arange(min(offsets[-1], most))
        if offsets[-1] > most:
            chosen = np.sort(np.random.default_rng(0).integers(offsets[-1], size=most))
        owner = offsets.searchsorted(chosen, "right") - 1
        return self.days.clock.local(self.times(self.first[owner] + chosen - offsets[owner])) % DAY

    def steps(self) -> Ints:
        """Between bars, among the first few of a spread of instruments. Sorted."""
        chosen = np.arange(0, len(self.counts), len(self.counts) // _SAMPLE + 1)
        earlier = ranges(self.first[chosen], np.minimum(self.counts[chosen] - 1, _SAMPLE))
        return np.sort(self.times(earlier + 1) - self.times(earlier))

    def bar_seconds(self) -> float | None:
        """The commonest of the steps; among sparse bars, the shortest that is at all common."""
        if not len(steps := self.steps()):
            return None
        starts = group_starts(steps)
        shares = np.diff(starts, append=len(steps)) / len(steps)
        sparse = 0.03 <= shares.max() < 0.4
        return int(steps[starts[(shares >= 0.03 if sparse else shares).argmax()]]) / SECOND


@dataclass
class _Sorted:
    counts: Ints
    day_codes: set[int] = field(default_factory=set)
    dates: set[int] = field(default_factory=set)
    overruled: int = 0


class BarSorter:
    def __init__(
        self,
        space: Workspace,
        spill: Spill,
        columns: Columns,
        rule: DayRule,
        duplicates: str,
        scanner: Scanner | None,
    ) -> None:
        self._space, self._spill, self._columns = space, spill, columns
        self._rule, self._duplicates, self._scanner = rule, duplicates, scanner
        self._offsets = offsets_of(spill.row_counts)
        self._positions = space.scratch(np.uint32 if self._offsets[-1] < 1 << 32 else np.int64)
        self._positions.reserve(int(self._offsets[-1]))

    def sort(self) -> Bars:
        offsets = self._offsets
        tasks = list(groups(self._spill.row_counts, self._space.budget.chunk_rows))
        first, counts = np.zeros((2, len(offsets) - 1), np.int64)
        day_codes, dates = set[int](), set[int]()
        overruled = 0
        results = self._space.run(
            "sort", self._sort, tasks, lambda own: int(offsets[own.stop] - offsets[own.start])
        )
        for own, result in zip(tasks, results, strict=True):
            counts[own.start : own.stop] = result.counts
            first[own.start : own.stop] = offsets[own.start] + offsets_of(result.counts)[:-1]
            day_codes |= result.day_codes
            dates |= result.dates
            overruled += result.overruled
        return Bars(
            spill=self._spill,
            positions=self._positions.mapped(),
            first=first,
            counts=counts,
            days=self._rule.trading_days(day_codes, self._columns.clock),
            day_codes=day_codes,
            dates=dates,
            equal_duplicates=int(offsets[-1] - counts.sum()) - overruled,
            overruled_duplicates=overruled,
        )

    def _sort(self, instruments: range) -> _Sorted:
        result = _Sorted(np.zeros(len(instruments), np.int64))
        for positions, counts in self._slices(instruments):
            times = self._spill.times(positions)
            rises = times[1:] > times[:-1]
            rises[np.cumsum(counts)[:-1] - 1] = True
            if not rises.all():
                owner = np.repeat(np.arange(len(counts)), counts)
                order = key_order(owner, times)
                positions, times = positions[order], times[order]
                keep, overruled = self._settle(owner + instruments.start, times, positions)
                positions, counts = positions[keep], np.bincount(owner[keep])
                result.overruled += overruled
            result.day_codes.update(self._rule.day_codes(local := self._columns.clock.local(times)))
            if self._rule.has_nights:
                result.dates.update((local // DAY)[group_starts(local // DAY)].tolist())
            self._positions.put(self._offsets[instruments.start] + result.counts.sum(), positions)
            result.counts += counts
        return result

    def _slices(self, instruments: range) -> Iterator[tuple[Ints, Ints]]:
        """Positions, and their count per instrument. One that is too long is cut by time."""
        starts, rows = self._spill.fragments(instruments)
        times_at, budget = self._spill.times, self._space.budget
        if rows.sum() <= budget.whole_rows:
            yield ranges(starts, rows), self._spill.row_counts[instruments.start : instruments.stop]
            return
        ends = starts + rows
        if (times_at(starts[1:]) > times_at(ends[:-1] - 1)).all():  # the usual case: no overlap
            for own in groups(rows, budget.chunk_rows):
                positions = ranges(starts[own.start : own.stop], rows[own.start : own.stop])
                yield positions, np.array([len(positions)])
            return
        for _, until in time_slices(times_at, starts, rows, budget.chunk_rows):
            stops = search(times_at, starts, ends, until)
            if len(positions := ranges(starts, stops - starts)):
                yield positions, np.array([len(positions)])
            starts = stops

    def _settle(self, owner: Ints, times: Ints, positions: Ints) -> tuple[NDArray[np.bool_], int]:
        """Which of these sorted rows to keep, and how many of the others differ from theirs."""
        repeats = (times[1:] == times[:-1]) & (owner[1:] == owner[:-1])
        keep = np.ones(len(times), np.bool_)
        keep[slice(None, -1) if self._duplicates == "last" else slice(1, None)] = ~repeats
        losers, kept = np.flatnonzero(~keep), np.flatnonzero(keep)
        winners = kept[np.searchsorted(kept, losers) - (self._duplicates != "last")]
        lost, won = self._spill.take(positions[losers]), self._spill.take(positions[winners])
        differs = np.zeros(len(losers), np.bool_)
        for column, name in enumerate(self._columns.values):
            ours, theirs = won.column(column), lost.column(column)
            differs |= (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
            if self._duplicates == "error" and differs.any():
                at = int(differs.argmax())
                raise self._conflict(
                    self._spill.instruments[owner[losers[at]]],
                    int(times[losers[at]]),
                    positions[[winners[at], losers[at]]],
                    f"{name} {ours[at]} and {theirs[at]}",
                )
        return keep, int(differs.sum())

    def _conflict(self, instrument: str, time: int, positions: Ints, values: str) -> InputError:
        clock = self._columns.clock
        day = int(clock.local(np.array([time]))[0] // DAY)
        paths = {
            name: None
            for piece in map(self._spill.piece_at, positions.tolist())
            if piece and self._scanner
            for name in self._scanner.tables_holding(piece, instrument, time, day)
        }
        return InputError(
            f"{instrument} has conflicting duplicates at {clock.text(time)} ({values}) in "
            f"{' and '.join(paths) or 'market time'}; choose one with --duplicates first or "
            "--duplicates last, or "
            f"check that the time ({self._columns.time}) and the instrument "
            f"({self._columns.instrument}) are taken from the right place"
        )
