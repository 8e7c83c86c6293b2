"""Merge the windows of all instruments into the store's order: by time, then instrument."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, ranges, search, time_order, time_slices
from barstore.store.base.units import Ints
from barstore.store.time.clock import EARLIEST


class IndexSpan(NamedTuple):
    """Consecutive windows in the store's order."""

    first: int  # the number of windows before these
    positions: Ints  # in `WindowSet.records`
    instruments: NDArray[np.int32]  # positions in `TimeOrder.instruments`


class TimeOrder:
    """Sorts the windows from the time `since` on, in `spans` of about `max_windows` each.

    `names` are the instruments of `windows`, and `earlier_names` those of windows before `since`.
    """

    def __init__(
        self,
        windows: WindowSet,
        names: list[str],
        max_windows: int,
        since: int = EARLIEST,
        earlier_names: Iterable[str] = (),
    ) -> None:
        self._times_at, offsets = windows.times_at, offsets_of(windows.counts)
        firsts = search(self._times_at, offsets[:-1], offsets[1:], since)
        present = np.flatnonzero(firsts < offsets[1:])
        self._firsts, self._stops = firsts[present], offsets[1:][present]
        names = [names[n] for n in present]
        self.instruments = sorted({*names, *earlier_names})
        self._ids = np.array([bisect_left(self.instruments, name) for name in names], np.int32)
        self.count = int((counts := self._stops - self._firsts).sum())
        self.spans = time_slices(self._times_at, self._firsts, counts, max_windows)

    def windows_in(self, span: tuple[int, int]) -> IndexSpan:
        """Return the windows of one of `spans`, in order."""
        starts = search(self._times_at, self._firsts, self._stops, span[0])
        sizes = search(self._times_at, starts, self._stops, span[1]) - starts
        positions, instruments = ranges(starts, sizes), np.repeat(self._ids, sizes)
        order = time_order(self._times_at(positions)) if len(positions) else positions
        return IndexSpan(int((starts - self._firsts).sum()), positions[order], instruments[order])
