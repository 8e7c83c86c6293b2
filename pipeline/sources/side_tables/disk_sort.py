"""Sort the rows of a table by instrument and time, with only a part of them in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.flat_files import ScratchArray
from barstore.store.base.sorted_arrays import groups, key_order, offsets_of, search, time_slices
from barstore.store.base.units import Ints
from barstore.store.page_cache import unmap_pages


class RowSorter:
    """Takes records with the fields `instrument` (an id) and `time`, and gives them back sorted.

    Batches of about `rows_at_once` are sorted and appended to `file`, so a range of instruments
    is one slice of each batch. Records with the same instrument and time keep their order.
    """

    def __init__(self, file: ScratchArray, rows_at_once: int) -> None:
        self._file, self._at_once = file, rows_at_once
        self._waiting: list[NDArray[Any]] = []
        self._waiting_rows = 0
        self._offsets: list[Ints] = []  # for each batch, where each instrument begins in the file

    def add(self, records: NDArray[Any]) -> None:
        """Add records, in any order."""
        self._waiting.append(records)
        self._waiting_rows += len(records)
        if self._waiting_rows >= self._at_once:
            self._write_batch()

    def _write_batch(self) -> None:
        if self._waiting_rows:
            records = _sorted(self._waiting)
            first = self._file.append(records)
            self._offsets.append(first + offsets_of(np.bincount(records["instrument"])))
        self._waiting, self._waiting_rows = [], 0

    def parts(self) -> Iterator[NDArray[Any]]:
        """Yield all records in order, then free the file. No part splits an instrument's time."""
        self._write_batch()
        ids = np.arange(max(map(len, self._offsets)))
        offsets = np.array([batch.take(ids, mode="clip") for batch in self._offsets])
        records = self._file.mapped()

        def times_at(rows: Ints) -> Ints:
            times: Ints = records["time"][rows]
            unmap_pages(records)
            return times

        for group in groups(np.diff(offsets).sum(0), self._at_once):
            starts, stops = offsets[:, group.start], offsets[:, group.stop]
            # Only a group of one instrument can be so large that it needs several spans.
            spans = time_slices(times_at, starts, stops - starts, self._at_once)
            cuts = [search(times_at, starts, stops, time) for time, _ in spans[1:]]
            for lows, highs in zip([starts, *cuts], [*cuts, stops], strict=True):
                slices = []
                for low, high in zip(lows, highs, strict=True):
                    slices.append(records[low:high].copy())
                    unmap_pages(records)
                if (highs > lows).any():
                    yield _sorted(slices)
        self._file.discard()


def _sorted(parts: list[NDArray[Any]]) -> NDArray[Any]:
    records = np.concatenate(parts)
    return records.take(key_order(records["instrument"], records["time"]))
