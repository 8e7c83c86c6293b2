"""Merge the windows of all instruments into the store's order: by time, then instrument."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, search, time_slices
from barstore.store.base.units import Ints
from barstore.store.time.clock import EARLIEST


class IndexSpan(NamedTuple):
    """Consecutive windows in the store's order."""

    first: int  # the number of windows before these
    fields: dict[str, NDArray[Any]]  # of their records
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
        self._records = windows.records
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
        kind, names = self._records.dtype, self._records.dtype.names or ()
        merged = np.empty((len(names) + 2, sizes.sum()), np.int64)
        kernels.merge(self._records.view(np.int64).reshape(-1, len(names)), starts, sizes, merged)
        fields = {name: merged[n].view(kind[name]) for n, name in enumerate(names)}
        first = int((starts - self._firsts).sum())
        return IndexSpan(first, fields, merged[-2], self._ids.take(merged[-1]))
