"""Chunks: whole instruments, or a stretch of one that is too long, and the values in them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.spill.reader import SpillRows
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.features.log1p import compress
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.decisions import fill_forward
from barstore.store.base.sorted_arrays import groups, offsets_of, ranges
from barstore.store.base.units import Floats, Ints


@dataclass(frozen=True, eq=False)
class Chunk:
    """Bars are numbered within their instrument, from 0."""

    instruments: range
    rows: int  # bars that it owns
    first_bar: int = 0  # the first that it owns
    margin: int = 0  # bars to load on either side: every window that touches its own is then whole
    carried: dict[int, float] | None = None  # by column, the last value before what is loaded

    @property
    def first_loaded(self) -> int:
        return max(self.first_bar - self.margin, 0)


def cut_chunks(space: Workspace, market: MarketData, window: WindowSpec) -> list[Chunk]:
    counts, most = market.bars.counts, space.budget.chunk_rows
    chunks = []
    members = space.budget.chunk_instruments or len(counts)
    if window.padded:  # each may bring a window of zeros
        members = min(members, most // window.lookback + 1)
    for own in groups(counts, most, members):
        total = int(counts[own.start : own.stop].sum())
        if total <= space.budget.whole_rows:
            chunks.append(Chunk(own, total))
            continue
        stretches = [
            Chunk(own, min(most, total - first), first, window.lookback)
            for first in range(0, total, most)
        ]
        chunks += _carry(market, stretches) if window.missing == "ffill" else stretches
    return chunks


def _carry(market: MarketData, stretches: list[Chunk]) -> Iterator[Chunk]:
    """Hand each stretch the values that fill its leading gaps, so that it needs no other."""
    first = int(market.bars.first[stretches[0].instruments.start])
    carried: dict[int, float] = {}
    seen = 0
    for chunk in stretches:
        if market.missing.any():
            rows = market.bars.take(np.arange(first + seen, first + chunk.first_loaded))
            for column in np.flatnonzero(market.missing).tolist():
                values = rows.column(column)
                if len(values := values[~np.isnan(values)]):
                    carried[column] = float(values[-1])
        seen = chunk.first_loaded
        yield replace(chunk, carried=dict(carried))


class LoadedChunk:
    """A chunk's bars with their margins, as flat rows."""

    def __init__(self, market: MarketData, window: WindowSpec, chunk: Chunk) -> None:
        self._market, self._window, self._chunk = market, window, chunk
        own = slice(chunk.instruments.start, chunk.instruments.stop)
        first, counts = market.bars.first[own], market.bars.counts[own]
        stop = chunk.first_bar + chunk.rows + chunk.margin
        loaded = np.minimum(counts, stop) - chunk.first_loaded
        self.instruments, self.offsets = chunk.instruments, offsets_of(loaded)
        self.bars = ranges(first + chunk.first_loaded, loaded)
        self.stops = first + counts  # per instrument, the end of all its bars
        lead = chunk.first_bar - chunk.first_loaded
        self.own = slice(lead, lead + chunk.rows)
        self.features = [market.columns.values.index(name) for name in window.features or ()]

    @cached_property
    def rows(self) -> SpillRows:
        return self._market.bars.take(self.bars)

    @cached_property
    def times(self) -> Ints:
        return self.rows.times()

    def times_at(self, bars: Ints) -> Ints:
        """The times of any bars of these instruments, loaded or not."""
        if self._chunk.margin:
            return self._market.bars.times(bars)
        return self.times[np.searchsorted(self.bars, bars)]

    def filled(self, column: int, values: Floats) -> Floats:
        if self._window.missing != "ffill":
            return values
        return fill_forward(values, self.offsets, (self._chunk.carried or {}).get(column, np.nan))

    def values(self, wanted: Ints) -> Floats:
        """(features, wanted): the values at these rows, filled and compressed, in a fresh array."""
        everything = len(wanted) == len(self.bars)
        rows = (
            self.rows if everything else replace(self.rows, positions=self.rows.positions[wanted])
        )
        found = rows.columns(self.features)
        for column, values in zip(self.features, found, strict=True):
            if self._market.missing[column] and np.isnan(values).any():
                values[:] = self.filled(column, self.rows.column(column))[wanted]
            if self._market.columns.values[column] in (self._window.log1p or ()):
                compress(values)
        return found
