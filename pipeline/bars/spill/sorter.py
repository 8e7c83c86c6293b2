"""Sort the spill: list the positions of each instrument's rows in time order, once each."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.bars.sorted_bars import BarRows, SortedBars
from barstore.pipeline.bars.spill.reader import Spill
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.sources.scan.scanner import Scanner
from barstore.store.base import sorted_arrays
from barstore.store.base.sorted_arrays import distinct, groups, offsets_of, ranges, search
from barstore.store.base.units import DAY, Ints
from barstore.store.time.trading_days import DayRule


@dataclass(frozen=True, kw_only=True, eq=False)
class SpilledBars(SortedBars):
    """Sorted bars whose rows stay where the scan wrote them in the spill."""

    spill: Spill
    shifts: NDArray[np.integer] | None  # from each bar's number to its position; None if all are 0

    def take(self, bars: Ints) -> BarRows:
        """Return the bars with these numbers, to be unpacked on demand."""
        return self.spill.take(bars if self.shifts is None else bars + self.shifts.take(bars))

    def release_before(self, instrument: int | None) -> None:
        """Free the spill files that only earlier instruments use."""
        self.spill.discard_before(instrument)


@dataclass
class _SortResult:
    counts: Ints  # bars of each instrument
    day_codes: set[int] = field(default_factory=set)
    dates: set[int] = field(default_factory=set)
    overruled: int = 0
    shifted: bool = False  # whether any bar's number differs from its position


@dataclass
class BarSorter:
    """Sorts a spill, and applies the --duplicates policy."""

    workspace: Workspace
    spill: Spill
    columns: Columns
    rule: DayRule
    duplicates: str
    scanner: Scanner | None = None  # finds the files to name when duplicates conflict

    def sort(self) -> SortedBars:
        """Return the sorted bars."""
        offsets = self._offsets = offsets_of(self.spill.row_counts)
        self._shifts = self.workspace.scratch(np.int32 if offsets[-1] < 1 << 31 else np.int64)
        self._shifts.reserve(int(offsets[-1]))  # zeros, which sorted sources never touch
        tasks = list(groups(self.spill.row_counts, self.workspace.budget.chunk_rows))
        first, counts = np.zeros((2, len(offsets) - 1), np.int64)
        day_codes, dates, overruled, shifted = set[int](), set[int](), 0, False
        results = self.workspace.run(
            "sort", self._sort, tasks, lambda task: int(offsets[task.stop] - offsets[task.start])
        )
        for task, result in zip(tasks, results, strict=True):
            counts[task.start : task.stop] = result.counts
            first[task.start : task.stop] = offsets[task.start] + offsets_of(result.counts)[:-1]
            day_codes |= result.day_codes
            dates |= result.dates
            overruled += result.overruled
            shifted |= result.shifted
        return SpilledBars(
            spill=self.spill,
            shifts=self._shifts.mapped() if shifted else None,
            instruments=self.spill.instruments,
            first=first,
            counts=counts,
            days=self.rule.trading_days(day_codes, self.columns.clock),
            day_codes=day_codes,
            dates=dates,
            equal_duplicates=int(offsets[-1] - counts.sum()) - overruled,
            overruled_duplicates=overruled,
        )

    def _sort(self, instruments: range) -> _SortResult:
        result = _SortResult(np.zeros(len(instruments), np.int64))
        for positions, counts in self._slices(instruments):
            times = self.spill.times(positions)
            rises = times[1:] > times[:-1]
            rises[np.cumsum(counts)[:-1] - 1] = True
            if not (in_order := rises.all()):
                owner = np.repeat(np.arange(len(counts)), counts)
                order = sorted_arrays.key_order(owner, times)
                positions, times = positions[order], times[order]
                keep, overruled = self._deduplicate(owner + instruments.start, times, positions)
                positions, counts = positions[keep], np.bincount(owner[keep])
                result.overruled += overruled
            result.day_codes.update(self.rule.day_codes(local := self.columns.clock.local(times)))
            if self.rule.has_nights:
                result.dates.update(distinct(local // DAY))
            first = self._offsets[instruments.start] + result.counts.sum()
            if not in_order or (positions[0], positions[-1]) != (first, first + len(positions) - 1):
                self._shifts.put(first, positions - np.arange(first, first + len(positions)))
                result.shifted = True
            result.counts += counts
        return result

    def _slices(self, instruments: range) -> Iterator[tuple[Ints, Ints]]:
        """Yield spill positions, and their count per instrument.

        An instrument that is too long for the memory budget comes in several ranges of time.
        """
        starts, rows = self.spill.fragments(instruments)
        times_at, budget = self.spill.times, self.workspace.budget
        if rows.sum() <= budget.max_instrument_rows:
            yield ranges(starts, rows), self.spill.row_counts[instruments.start : instruments.stop]
            return
        ends = starts + rows
        if (times_at(starts[1:]) > times_at(ends[:-1] - 1)).all():  # the usual case: no overlap
            for group in groups(rows, budget.chunk_rows):
                positions = ranges(starts[group], rows[group])
                yield positions, np.array([len(positions)])
            return
        for _, until in sorted_arrays.time_slices(times_at, starts, rows, budget.chunk_rows):
            stops = search(times_at, starts, ends, until)
            if len(positions := ranges(starts, stops - starts)):
                yield positions, np.array([len(positions)])
            starts = stops

    def _deduplicate(self, owner: Ints, times: Ints, rows: Ints) -> tuple[NDArray[np.bool_], int]:
        """Return which sorted rows to keep, and how many dropped rows differ from the kept one."""
        repeats = (times[1:] == times[:-1]) & (owner[1:] == owner[:-1])
        keep = np.ones(len(times), np.bool_)
        keep[slice(None, -1) if self.duplicates == "last" else slice(1, None)] = ~repeats
        dropped, kept = np.flatnonzero(~keep), np.flatnonzero(keep)
        kept = kept[np.searchsorted(kept, dropped) - (self.duplicates != "last")]
        dropped_rows, kept_rows = self.spill.take(rows[dropped]), self.spill.take(rows[kept])
        differs = np.zeros(len(dropped), np.bool_)
        for column, name in enumerate(self.columns.values):
            first, second = kept_rows.column(column), dropped_rows.column(column)
            differs |= (first != second) & ~(np.isnan(first) & np.isnan(second))
            if self.duplicates == "error" and differs.any():
                at = int(differs.argmax())
                instrument, time = self.spill.instruments[owner[kept[at]]], int(times[kept[at]])
                values = f"{name} {first[at]} and {second[at]}"
                raise self._conflict(instrument, time, rows[[kept[at], dropped[at]]], values)
        return keep, int(differs.sum())

    def _conflict(self, instrument: str, time: int, positions: Ints, values: str) -> InputError:
        clock = self.columns.clock
        day = int(clock.local(np.array([time]))[0] // DAY)
        paths = {
            name: None
            for task in map(self.spill.scan_task_at, positions.tolist())
            if task and self.scanner
            for name in self.scanner.tables_holding(task, instrument, time, day)
        }
        if not paths:
            return InputError(
                f"two different bars of {instrument} both get the time {clock.text(time)} in "
                f"market time ({values}); check --stamp, --calendar and --tz, merge the bars with "
                "--resample, or remove one"
            )
        return InputError(
            f"{instrument} has conflicting duplicates at {clock.text(time)} ({values}) in "
            f"{' and '.join(paths)}; choose one with --duplicates first or "
            f"--duplicates last, or check that the time ({self.columns.time}) and the instrument "
            f"({self.columns.instrument}) are taken from the right place"
        )
