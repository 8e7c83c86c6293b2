"""Keep computed features in scratch files, for only the bars that windows are made of.

Features are computed in order of time and read in order of instrument. The spill's format serves
both, and so each block of values is written once, straight from the array that it was computed in.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.sorted_bars import BarRows, SortedBars
from barstore.pipeline.bars.spill.packing import Packing
from barstore.pipeline.bars.spill.reader import FRAGMENT, Segment, Spill, SpillRun
from barstore.pipeline.execution.workspace import Workspace
from barstore.store.base.sorted_arrays import group_starts, offsets_of
from barstore.store.base.units import Floats, Ints

_INCOMPLETE, _REJECTED = 1, 2  # the bits of the last column
_NAME_RANGES = 4  # each has its own file, which is freed as soon as the store has its instruments


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureRows(SortedBars):
    """Some of a market's bars, whose columns are the features after --missing ffill.

    Rows have their own numbers, and an instrument may have none.
    """

    features: tuple[str, ...]
    spill: Spill

    def take(self, bars: Ints) -> BarRows:
        """Return the rows with these numbers."""
        return self.spill.take(bars)

    def release_before(self, instrument: int | None) -> None:
        """Free the files that only earlier instruments use."""
        if instrument is None:
            self.spill.discard_before(None)
        elif names := self.spill.instruments:
            self.spill.discard_before(bisect_left(names[:-1], self.instruments[instrument]))

    def bar_numbers(self, rows: BarRows) -> Ints:
        """Return the number that each of these rows has among all bars."""
        return rows.column(len(self.features)).astype(np.int64)

    def incomplete(self, rows: BarRows) -> NDArray[np.bool_]:
        """Return whether each of these rows lacks a feature."""
        return (rows.column(len(self.features) + 1).astype(np.uint8) & _INCOMPLETE) > 0

    def rejected(self, rows: BarRows) -> NDArray[np.bool_]:
        """Return whether --where is false or missing at each of these rows."""
        return rows.column(len(self.features) + 1) >= _REJECTED

    def values_of(self, bars: Ints, rows: Ints) -> Floats:
        """Return the features of these bars as (features, bars), and NaN for any not in `rows`."""
        values = np.full((len(self.features), len(bars)), np.nan)
        taken = self.take(rows)
        _, in_bars, in_rows = np.intersect1d(bars, self.bar_numbers(taken), True, True)
        values[:, in_bars] = taken.subset(in_rows).columns(range(len(self.features)))
        return values


class FeatureRowWriter:
    """Collects the rows of some of `bars`. Each instrument's must come in order of time."""

    def __init__(self, workspace: Workspace, bars: SortedBars, features: tuple[str, ...]) -> None:
        self._workspace, self._bars, self._features = workspace, bars, features
        self._fragments, self._runs = workspace.scratch(FRAGMENT), list[SpillRun]()
        self._counts, names = np.zeros_like(bars.counts), bars.instruments
        self._bounds = np.unique(np.arange(_NAME_RANGES + 1) * len(names) // _NAME_RANGES)
        packing = Packing.narrowest(len(features) + 2).widest()
        self._segments = [
            Segment(workspace.scratch(np.uint8), packing, [*names, None][stop], self._fragments)
            for stop in self._bounds[1:]
        ]

    def add(
        self,
        owner: Ints,
        times: Ints,
        numbers: Ints,
        values: Callable[[int], tuple[Floats, bool]],
        rejected: NDArray[np.bool_] | bool = False,
    ) -> None:
        """Add rows that are ordered by instrument.

        `values` returns one feature, and whether any value may be missing. It runs in any thread.
        """
        runs: list[tuple[slice, SpillRun]] = []
        edges = pairwise(owner.searchsorted(self._bounds).tolist())
        for segment, (first, stop) in zip(self._segments, edges, strict=True):
            if first < stop:
                starts = first + group_starts(owner[first:stop])
                fragments = np.empty(len(starts), FRAGMENT)
                fragments["instrument"] = owner[starts]
                fragments["rows"] = np.diff(starts, append=stop)
                self._counts[owner[starts]] += fragments["rows"]
                listed = slice(self._fragments.append(fragments), self._fragments.count)
                run = SpillRun(None, segment, segment.file.count, stop - first, listed)
                segment.file.count += run.stride * segment.packing.row_bytes
                runs.append((slice(first, stop), run))

        def put(field: int, column: NDArray[Any]) -> None:
            for n in range(len(runs)):  # threads begin with different files, so that none waits
                rows, run = runs[(n + field) % len(runs)]
                run.segment.file.put(run.base + 8 * field * run.stride, column[rows].view(np.uint8))

        def write(features: range) -> NDArray[np.bool_]:
            lacking = np.zeros(len(owner), np.bool_)
            for feature in features:
                column, may_lack = values(feature)
                put(1 + feature, column)
                if may_lack:
                    lacking |= np.isnan(column)
            return lacking

        count, threads = len(self._features), self._workspace.budget.threads
        shares = [range(first, count, threads) for first in range(threads)]
        incomplete = np.any(list(self._workspace.threads.pool.map(write, shares)), axis=0)
        put(0, times)
        put(count + 1, numbers.astype(np.float64))
        put(count + 2, np.add(incomplete * _INCOMPLETE, rejected * _REJECTED, dtype=np.float64))
        self._runs += [run for _, run in runs]

    def finish(self) -> FeatureRows:
        """Return all the rows."""
        names = {self._fragments: self._bars.instruments} if self._runs else {}
        same = {entry.name: getattr(self._bars, entry.name) for entry in fields(SortedBars)}
        same.update(first=offsets_of(self._counts)[:-1], counts=self._counts)
        spill = Spill(self._workspace, self._runs, names)
        return FeatureRows(**same, features=self._features, spill=spill)
