"""Write an old store's earlier windows and new later ones, in a fresh build's order."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.copy_rows import Runs, copy_runs
from barstore.pipeline.output.write_hashes import day_keys, instrument_ids
from barstore.pipeline.output.write_index import index_of, write_index
from barstore.pipeline.output.write_rows import reserve_rows, write_rows
from barstore.pipeline.output.write_tail import write_tail_file
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.pipeline.windows.window_set import WindowSet
from barstore.staging import check_free_space
from barstore.store.base.sorted_arrays import group_order, offsets_of, search
from barstore.store.base.units import Ints
from barstore.store.format.index import Entries
from barstore.store.format.manifest import DATA, INDEX, ROW_TYPE, TAIL
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.tail import SideDigests
from barstore.store.time.clock import EARLIEST, Clock


@dataclass(frozen=True)
class SplicedWriter:
    """Keeps the windows of `old` before `first_day`, and puts new ones after them."""

    workspace: Workspace
    old: Store
    instruments: list[str]  # as the hashes of `old` number them
    day_records: NDArray[np.void] | None  # of those hashes, if an append has added rows
    first_day: int

    def write(
        self, folder: Path, market: MarketData, windows: WindowSet, digests: SideDigests
    ) -> dict[str, Any]:
        """Write the data file, the index and the tail, and return the index's counts."""
        old, workspace, bars, lookback = self.old, self.workspace, market.bars, self.old.lookback
        entries, clock = old.entries, market.columns.clock
        order, added = self._kept_windows(count := int(entries.date.searchsorted(self.first_day)))
        owner = instrument_ids(bars.instruments, old.instruments)[entries.instrument[order]]

        # An instrument's first new window may share rows with its last kept one.
        found, offsets = np.array(windows.records), offsets_of(windows.counts)
        new_owner = np.repeat(np.arange(len(windows.counts)), windows.counts)
        new_added = np.minimum(np.diff(found["start"], prepend=0), lookback)
        last_kept = np.full(len(bars.instruments), EARLIEST)
        last_kept[owner] = clock.times(entries.time[order].view(np.int64))
        firsts = offsets[present := np.flatnonzero(windows.counts)]
        low, high = bars.first_from(last_kept + 1)[present], bars.stops[present]
        between = search(bars.times, low, high, found["time"][firsts] + 1) - low
        shares = last_kept[present] > EARLIEST
        new_added[firsts] = np.where(shares, np.minimum(between, lookback), lookback)

        merged = group_order(np.append(owner, new_owner))
        sizes, starts = np.append(added, new_added)[merged], np.empty(len(merged), np.int64)
        ends = np.append(entries.start[order], found["start"])[merged] + lookback
        starts[merged] = np.cumsum(sizes) - lookback
        kept_starts, found["start"] = np.empty(count, np.int64), starts[count:]
        kept_starts[order] = starts[:count]
        row_bytes = len(old.features) * ROW_TYPE.itemsize
        needed = (
            int(sizes.sum() + windows.rows) * row_bytes + 2 * old.manifest.files[INDEX]["bytes"]
        )
        check_free_space(folder, needed, "the rebuilt store")

        as_found, windows.records = windows.records, found
        counts = self._write_index(folder, market, windows, kept_starts)
        max_rows = workspace.budget.chunk_rows
        write_tail_file(folder / TAIL, market, windows, len(merged), max_rows, digests)
        windows.records, new_rows = as_found, workspace.folder / DATA
        reserve_rows(new_rows, windows.rows, len(old.features))
        write_rows(workspace, new_rows, market, windows, old.stats)
        runs = Runs((merged >= count).astype(np.int64), ends - sizes, sizes)
        copy_runs(folder / DATA, [old.path / DATA, new_rows], runs, row_bytes)
        return counts | {"windows": len(merged)}

    def _kept_windows(self, count: int) -> tuple[Ints, Ints]:
        """Return the first `count` windows by instrument and time, and the rows that each adds.

        In a fresh build, a window shares rows with the one before it. After an append it may have
        its own copy, and then the hashes tell how many bars lie between the two days' decisions.
        """
        old, entries = self.old, self.old.entries
        order = group_order(entries.instrument[:count])
        owner, ends = entries.instrument[order], entries.start[order]
        if (records := self.day_records) is not None:
            records = records[np.argsort(keys := day_keys(records["instrument"], records["day"]))]
            ids = instrument_ids(self.instruments, old.instruments)
            at = np.sort(keys).searchsorted(day_keys(ids[owner], entries.date[order]), "right")
            ends = offsets_of(records["count"])[at]
        added = np.minimum(np.diff(ends, prepend=0), old.lookback)
        return order, np.where(np.diff(owner, prepend=-1) > 0, old.lookback, added)

    def _write_index(
        self, folder: Path, market: MarketData, windows: WindowSet, kept_starts: Ints
    ) -> dict[str, Any]:
        old, count, step = self.old, len(kept_starts), self.workspace.budget.chunk_rows
        names = [old.instruments[n] for n in np.unique(old.entries.instrument[:count])]
        order = TimeOrder(windows, market.bars.instruments, step, earlier_names=names)
        ids, split = instrument_ids(order.instruments, old.instruments), market.settings.split
        days = replace(market.bars.days, clock=Clock(None))
        splitter = Splitter.of(split.boundaries, split.embargo, days)

        def kept(first: int) -> tuple[int, Entries]:
            entries = old.entries[span := slice(first, min(first + step, count))]
            return first, replace(
                entries,
                start=kept_starts[span],
                instrument=ids[entries.instrument].astype(np.int32),
                split=splitter.split(entries.time.view(np.int64), entries.exit_time.view(np.int64)),
            )

        index = index_of(market, windows, order, count)
        index.parts[:0] = [partial(kept, first) for first in range(0, count, step)]
        with_exit = index.with_exit + int(np.sum(~np.isnat(old.entries.exit_time[:count])))
        index = index._replace(with_exit=with_exit)
        return write_index(self.workspace, folder / INDEX, index, market.window)
