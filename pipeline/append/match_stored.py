"""Match bars against the hashes that a store holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.sorted_bars import Bars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.bar_hashes import (
    DAY_RECORD,
    HASH_TYPE,
    StoredInstruments,
    Task,
    slices,
)
from barstore.store.base.sorted_arrays import group_starts, ranges, search
from barstore.store.base.units import DAY, Ints
from barstore.store.format.manifest import HASH_DAYS, HASHES, STORE
from barstore.store.reader import Store
from barstore.store.time.clock import EARLIEST

_RECORDS_AT_ONCE = 1 << 20


class StoredBarMatcher:
    """Which of the bars that are no later than their instrument's last are in the ledger."""

    def __init__(
        self, store: Store, stored_instruments: StoredInstruments, bars: Bars, read_from: int | None
    ) -> None:
        self._bars, self._ids = bars, stored_instruments.ids(bars.instruments)
        stops = bars.first + bars.counts
        self.old_counts = (
            search(bars.times, bars.first, stops, stored_instruments.last_of(bars.instruments) + 1)
            - bars.first
        )
        # What lies before the days that a build with --start read can make no difference.
        unread = EARLIEST if read_from is None else (read_from + 1) * DAY
        self._first = search(bars.times, bars.first, bars.first + self.old_counts, unread)
        self._counts = bars.first + self.old_counts - self._first
        self._store = store

    def strangers(self, space: Workspace) -> Iterator[tuple[Ints, Ints, NDArray[np.bool_]]]:
        """For some bars at a time, in order: instruments, times, and which are not known."""
        if not self._counts.any():
            return iter(())
        hashes, records = self._ledger()
        keys = _keys(records["instrument"], records["day"])

        def work(task: Task) -> tuple[Ints, Ints, NDArray[np.bool_]]:
            instruments, first, sizes = task
            rows, owner = self._bars.take(ranges(first, sizes)), np.repeat(instruments, sizes)
            own = _keys(self._ids[owner], (times := rows.times()) // DAY)
            days = own[starts := group_starts(own)]
            low, high = keys.searchsorted(days), keys.searchsorted(days, "right")
            found = records[ranges(low, high - low)]
            numbers = np.arange(len(days)) << 32
            known = np.repeat(np.repeat(numbers, high - low), found["count"])
            known |= hashes[ranges(found["first"], found["count"].astype(np.int64))]
            wanted = np.repeat(numbers, np.diff(starts, append=len(own))) | rows.hashes()
            known = np.sort(np.append(known, np.iinfo(np.int64).max))
            return owner, times, known[known.searchsorted(wanted)] != wanted

        tasks = list(slices(self._first, self._counts, space.budget.chunk_rows))
        return space.run("compare", work, tasks, lambda task: int(task[2].sum()))

    def _ledger(self) -> tuple[NDArray[np.uint32], NDArray[np.void]]:
        """All marks, and the sorted records of the instruments and days in question."""
        store, asked = self._store, np.flatnonzero(self._counts)
        store.check_whole(HASH_DAYS)
        hashes, every = _mapped(store, HASHES, HASH_TYPE), _mapped(store, HASH_DAYS, DAY_RECORD)
        first_day, parts = self._bars.times(self._first[asked]).min() // DAY, []
        for first in range(0, len(every), _RECORDS_AT_ONCE):
            some = every[first : first + _RECORDS_AT_ONCE]
            parts.append(
                some[(some["day"] >= first_day) & np.isin(some["instrument"], self._ids[asked])]
            )
        records = np.concatenate(parts)
        inside = (records["first"] >= 0) & (records["first"] <= len(hashes) - records["count"])
        if not (inside & (records["count"] > 0)).all() or records["count"].sum() > len(hashes):
            raise STORE.damaged(store.path, f"{HASH_DAYS} points outside {HASHES}")
        return hashes, records[np.argsort(_keys(records["instrument"], records["day"]))]


def _mapped(store: Store, name: str, kind: np.dtype[Any]) -> NDArray[Any]:
    count = store.manifest.files[name]["bytes"] // kind.itemsize
    return np.memmap(store.path / name, kind, "r", shape=count) if count else np.empty(0, kind)


def _keys(ids: NDArray[np.integer], days: NDArray[np.integer]) -> Ints:
    keys: Ints = (ids.astype(np.int64) << 32) + days
    return keys
