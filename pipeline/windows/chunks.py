"""Divide the bars into chunks that fit in memory, and load the feature values of a chunk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.sorted_bars import BarRows
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.features.log1p import signed_log1p
from barstore.pipeline.windows.decisions import Mask, fill_forward
from barstore.store.base.sorted_arrays import groups, offsets_of, ranges
from barstore.store.base.units import Floats, Ints


@dataclass(frozen=True, eq=False)
class Chunk:
    """The bars of one task: several complete instruments, or a part of one long instrument.

    A part is loaded with `margin` more bars on each side, so that every window that touches it is
    complete. Bars are numbered within their instrument, from 0.
    """

    instruments: range
    rows: int  # without the margins
    first_bar: int = 0
    margin: int = 0
    carried: dict[int, float] | None = None  # by column, the last value before the loaded bars

    @property
    def first_loaded(self) -> int:
        """The first bar of the leading margin."""
        return max(self.first_bar - self.margin, 0)


def cut_chunks(market: MarketData, budget: Budget) -> Iterator[Chunk]:
    """Yield chunks that cover all bars, in order of instrument and time."""
    window, counts, max_rows = market.window, market.window_bars.counts, budget.chunk_rows
    max_instruments = budget.chunk_instruments or len(counts)
    if window.padded:  # each instrument may add a window of zeros
        max_instruments = min(max_instruments, max_rows // window.lookback + 1)
    for group in groups(counts, max_rows, max_instruments):
        if not (total := int(counts[group.start : group.stop].sum())):
            continue
        present = group.start + np.flatnonzero(counts[group.start : group.stop])
        group = range(present[0], present[-1] + 1)
        if total <= budget.max_instrument_rows:
            yield Chunk(group, total)
            continue
        parts = [
            Chunk(group, min(max_rows, total - first), first, window.lookback)
            for first in range(0, total, max_rows)
        ]
        fills = window.missing == "ffill" and market.missing.any() and not market.rows
        yield from _with_carried_values(market, parts) if fills else parts


def _with_carried_values(market: MarketData, parts: list[Chunk]) -> Iterator[Chunk]:
    """Give each part the values that fill its leading gaps, so that it needs no other part."""
    first = int(market.bars.first[parts[0].instruments.start])
    carried, seen = dict[int, float](), 0
    for chunk in parts:
        rows = market.bars.take(np.arange(first + seen, first + chunk.first_loaded))
        for column in np.flatnonzero(market.missing).tolist():
            values = rows.column(column)
            if len(values := values[~np.isnan(values)]):
                carried[column] = float(values[-1])
        seen = chunk.first_loaded
        yield replace(chunk, carried=dict(carried))


class LoadedChunk:
    """A chunk's bars and margins as flat rows. `inner` selects the rows without the margins."""

    def __init__(self, market: MarketData, chunk: Chunk) -> None:
        self._market, self.chunk = market, chunk
        self.instruments = slice(chunk.instruments.start, chunk.instruments.stop)
        source = market.window_bars
        first, counts = source.first[self.instruments], source.counts[self.instruments]
        stop = chunk.first_bar + chunk.rows + chunk.margin
        loaded = np.minimum(counts, stop) - chunk.first_loaded
        self.offsets, self._numbers = offsets_of(loaded), ranges(first + chunk.first_loaded, loaded)
        lead = chunk.first_bar - chunk.first_loaded
        self.inner = slice(lead, lead + chunk.rows)
        self._names = market.rows.features if market.rows else market.columns.values
        self.features = [self._names.index(name) for name in market.window.features or ()]

    @cached_property
    def rows(self) -> BarRows:
        """The loaded bars."""
        return self._market.window_bars.take(self._numbers)

    @cached_property
    def bars(self) -> Ints:
        """The number of each row among all bars of the market."""
        return self._market.rows.bar_numbers(self.rows) if self._market.rows else self._numbers

    @cached_property
    def times(self) -> Ints:
        """The time of each row."""
        return self.rows.times()

    def times_at(self, bars: Ints) -> Ints:
        """Return the times of any bars of these instruments, loaded or not."""
        if self.chunk.margin or self._market.rows:
            return self._market.bars.times(bars)
        if self.bars[-1] - self.bars[0] == len(self.bars) - 1:  # no numbers are skipped
            return self.times[bars - int(self.bars[0])]
        return self.times[np.searchsorted(self.bars, bars)]

    def at_or_after(self, times: Ints) -> Mask:
        """Return whether each row has reached its instrument's entry in `times`."""
        return self.times >= np.repeat(times[self.instruments], np.diff(self.offsets))

    def filled(self, column: int, values: Floats) -> Floats:
        """Return a column's values, filled forward if --missing is ffill."""
        if self._market.window.missing != "ffill":
            return values
        return fill_forward(values, self.offsets, (self.chunk.carried or {}).get(column, np.nan))

    def values(self, wanted: Ints) -> Iterator[Floats]:
        """Yield each feature at these rows, after filling and log1p.

        One feature of a chunk fits in the CPU cache, so use each before taking the next.
        """
        rows = self.rows if len(wanted) == len(self._numbers) else self.rows.subset(wanted)
        market = self._market
        for column in self.features:
            values = rows.column(column)
            if not market.rows and market.missing[column] and np.isnan(values).any():
                values = self.filled(column, self.rows.column(column))[wanted]
            if self._names[column] in (market.window.log1p or ()):
                signed_log1p(values)
            yield values
