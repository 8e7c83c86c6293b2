"""Merge the windows of all instruments into time order."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.windows.find_windows import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, ranges, search, time_order, time_slices
from barstore.store.base.units import Ints
from barstore.store.time.clock import EARLIEST


@dataclass(frozen=True, eq=False)
class IndexSpan:
    """Of all windows, in the store's order."""

    first: int
    places: Ints  # in Survey.windows
    instruments: NDArray[np.int32]  # places in TimeOrder.instruments


class TimeOrder:
    """Merges the instruments' windows, one span of time at a time."""

    def __init__(
        self,
        market: MarketData,
        window_set: WindowSet,
        most: int,
        since: int = EARLIEST,
        others: Iterable[str] = (),
    ) -> None:
        """Only those from the time `since` on. `others` are instruments of earlier windows."""
        self._times, offsets = window_set.windows["time"], offsets_of(window_set.window_counts)
        firsts = search(self._times.__getitem__, offsets[:-1], offsets[1:], since)
        present = np.flatnonzero(firsts < offsets[1:])
        self._firsts, self._stops = firsts[present], offsets[1:][present]
        names = [market.bars.instruments[n] for n in present]
        self.instruments = sorted({*names, *others})
        self._ids = np.array([bisect_left(self.instruments, name) for name in names], np.int32)
        self.count = int((counts := self._stops - self._firsts).sum())
        self.spans = time_slices(self._times.__getitem__, self._firsts, counts, most)

    def stretch(self, span: tuple[int, int]) -> IndexSpan:
        firsts, stops, times_at = self._firsts, self._stops, self._times.__getitem__
        starts = search(times_at, firsts, stops, span[0])
        sizes = search(times_at, starts, stops, span[1]) - starts
        places = ranges(starts, sizes)
        order = time_order(self._times[places]) if len(places) else places
        instruments = np.repeat(self._ids, sizes)
        return IndexSpan(int((starts - firsts).sum()), places[order], instruments[order])
