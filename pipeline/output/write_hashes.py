"""Write marks.u32 and marks.days: the hash of every bar that a store has read, listed by day."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.rewrite import BarRanges, bar_ranges
from barstore.pipeline.execution.workspace import Workspace
from barstore.store.base.flat_files import ArrayFile
from barstore.store.base.sorted_arrays import group_starts, offsets_of, ranges
from barstore.store.base.units import DAY, Ints
from barstore.store.format.manifest import HASH_DAYS, HASHES

DAY_RECORD = np.dtype([("instrument", "<i4"), ("day", "<i4"), ("first", "<i8"), ("count", "<i4")])
HASH_TYPE = np.dtype("<u4")


def instrument_ids(stored: Iterable[str], names: Iterable[str]) -> Ints:
    """Return the position of each name among the `stored` instruments, or -1."""
    ids = {name: number for number, name in enumerate(stored)}
    return np.array([ids.get(name, -1) for name in names], np.int64)


def day_keys(ids: NDArray[np.integer], days: NDArray[np.integer]) -> Ints:
    """Return numbers that order pairs by instrument, and then by day."""
    keys: Ints = (ids.astype(np.int64) << 32) + days
    return keys


def write_hashes(
    workspace: Workspace, folder: Path, market: MarketData, counts: Ints, stored_bytes: int = 0
) -> MarketData:
    """Write the hashes of each instrument's first `counts` bars, to follow `stored_bytes`.

    Return the market with `last_read` brought up to date: the time of each instrument's last
    hashed bar, with the instruments in the order in which they entered the store.
    """
    bars, present = replace(market.bars, counts=counts), np.flatnonzero(counts)
    names, lasts = [bars.instruments[n] for n in present], bars.times(bars.stops[present] - 1)
    last_read = market.last_read | dict(zip(names, lasts.tolist(), strict=True))
    ids, stored = instrument_ids(last_read, bars.instruments), stored_bytes // HASH_TYPE.itemsize

    def write(task: tuple[int, BarRanges]) -> NDArray[np.void]:
        position, (instruments, first, sizes) = task
        rows, offsets = bars.take(ranges(first, sizes)), offsets_of(sizes)
        days = rows.times() // DAY
        starts = np.sort(np.append(group_starts(days), offsets[:-1][sizes > 0]))
        starts = starts[group_starts(starts)]
        records = np.empty(len(starts), DAY_RECORD)
        records["instrument"] = ids[instruments[offsets.searchsorted(starts, "right") - 1]]
        records["day"], records["first"] = days[starts], stored + position + starts
        records["count"] = np.diff(starts, append=len(days))
        hashes.write(position * HASH_TYPE.itemsize, rows.hashes().astype(HASH_TYPE, copy=False))
        return records

    parts = list(bar_ranges(bars, workspace.budget.chunk_rows))
    *positions, total = offsets_of(np.array([part[2].sum() for part in parts], np.int64)).tolist()
    tasks = list(zip(positions, parts, strict=True))
    with (folder / HASHES).open("wb") as file, (folder / HASH_DAYS).open("wb") as days_file:
        (hashes := ArrayFile(file)).reserve(total * HASH_TYPE.itemsize)
        for records in workspace.run("hashes", write, tasks, lambda task: int(task[1][2].sum())):
            days_file.write(records.view(np.uint8).data)
    workspace.require(folder / HASHES, folder / HASH_DAYS)
    return replace(market, last_read=last_read)
