"""Check that bars from a period that a store already holds are the bars that it read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.rewrite import BarRanges, bar_ranges
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import DAY_RECORD, HASH_TYPE
from barstore.store.base.sorted_arrays import group_starts, ranges
from barstore.store.base.units import DAY, Ints
from barstore.store.format.manifest import HASH_DAYS, HASHES, STORE
from barstore.store.reader import Store

_RECORDS_AT_ONCE = 1 << 20


def find_unknown_bars(
    workspace: Workspace, store: Store, bars: SortedBars, ids: Ints
) -> tuple[int, int]:
    """Count the bars whose hash the store lacks, and return that and the number of the first.

    `ids` gives each instrument's number in the store's hashes.
    """
    if not bars.counts.any():
        return 0, 0
    hashes, records = _stored_hashes(store, bars, ids)
    keys = _day_keys(records["instrument"], records["day"])

    def compare(task: BarRanges) -> tuple[int, list[int]]:
        instruments, first, counts = task
        rows = bars.take(numbers := ranges(first, counts))
        bar_keys = _day_keys(np.repeat(ids[instruments], counts), rows.times() // DAY)
        days = bar_keys[starts := group_starts(bar_keys)]
        low, high = keys.searchsorted(days), keys.searchsorted(days, "right")
        found, prefixes = records[ranges(low, high - low)], np.arange(len(days)) << 32
        known = np.repeat(np.repeat(prefixes, high - low), found["count"])
        known |= hashes[ranges(found["first"], found["count"].astype(np.int64))]
        wanted = np.repeat(prefixes, np.diff(starts, append=len(bar_keys))) | rows.hashes()
        known = np.sort(np.append(known, np.iinfo(np.int64).max))
        unknown = numbers[known[known.searchsorted(wanted)] != wanted]
        return len(unknown), unknown[:1].tolist()

    tasks = list(bar_ranges(bars, workspace.budget.chunk_rows))
    results = list(workspace.run("compare", compare, tasks, lambda task: int(task[2].sum())))
    return sum(count for count, _ in results), next((first[0] for _, first in results if first), 0)


def _stored_hashes(
    store: Store, bars: SortedBars, ids: Ints
) -> tuple[NDArray[np.uint32], NDArray[np.void]]:
    """Return all stored hashes, and the sorted day records that can concern these bars."""
    store.check_checksums(HASH_DAYS)
    hashes, all_records = _mapped(store, HASHES, HASH_TYPE), _mapped(store, HASH_DAYS, DAY_RECORD)
    ids, first_day = ids[bars.counts > 0], bars.times(bars.first[bars.counts > 0]).min() // DAY
    parts = np.array_split(all_records, len(all_records) // _RECORDS_AT_ONCE + 1)
    records = np.concatenate(
        [part[(part["day"] >= first_day) & np.isin(part["instrument"], ids)] for part in parts]
    )
    inside = (records["first"] >= 0) & (records["first"] <= len(hashes) - records["count"])
    if not (inside & (records["count"] > 0)).all() or records["count"].sum() > len(hashes):
        raise STORE.damaged(store.path, f"{HASH_DAYS} points outside {HASHES}")
    return hashes, records[np.argsort(_day_keys(records["instrument"], records["day"]))]


def _mapped(store: Store, name: str, kind: np.dtype[Any]) -> NDArray[Any]:
    count = store.manifest.files[name]["bytes"] // kind.itemsize
    return np.memmap(store.path / name, kind, "r", shape=count) if count else np.empty(0, kind)


def _day_keys(ids: NDArray[np.integer], days: NDArray[np.integer]) -> Ints:
    keys: Ints = (ids.astype(np.int64) << 32) + days
    return keys
