"""Check that bars from a period that a store already holds are the bars that it read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.rewrite import BarRanges, bar_ranges
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import DAY_RECORD, HASH_TYPE, day_keys, instrument_ids
from barstore.store.base.sorted_arrays import group_starts, ranges
from barstore.store.base.units import DAY, Ints
from barstore.store.format.manifest import HASH_DAYS, HASHES, STORE
from barstore.store.reader import Store
from barstore.store.tail import AppendState
from barstore.store.time.clock import EARLIEST

_RECORDS_AT_ONCE = 1 << 20


@dataclass
class UnknownBars:
    """Bars whose hashes a store lacks. The arrays have one item for each scanned instrument."""

    count: int
    days: set[int]  # their trading days
    first: int  # the number of the first, or -1
    last: Ints  # the number of each instrument's last, or -1
    uneven: NDArray[np.bool_]  # whether such a day has another number of bars than in the store


def stored_parts(state: AppendState, market: MarketData) -> tuple[SortedBars, SortedBars, Ints]:
    """Return the bars up to each instrument's last stored one, the late ones, and the store's ids.

    Late bars follow the last stored one, but are of a day before the store's last. Bars before the
    days that a build with --start read make no difference, and are in neither part.
    """
    bars = market.bars
    ids = instrument_ids(state.instruments, bars.instruments)
    first_new = bars.first_from(np.array([*state.last_read, EARLIEST])[ids] + 1)
    unread = EARLIEST if state.read_from is None else (state.read_from + 1) * DAY
    first_read = bars.first_from(unread)
    first_old, first_late = np.minimum(first_read, first_new), np.maximum(first_read, first_new)
    in_time = bars.first_from(
        state.open_from - state.step * (market.settings.market.stamp == "start")
    )
    old = replace(bars, first=first_old, counts=first_new - first_old)
    return old, replace(bars, first=first_late, counts=np.maximum(in_time - first_late, 0)), ids


def find_unknown_bars(
    workspace: Workspace, store: Store, old: SortedBars, late: SortedBars, ids: Ints
) -> UnknownBars:
    """Return the `late` bars, and those of the `old` whose hash the store lacks.

    The arguments are as `stored_parts` returns them.
    """
    found = UnknownBars(0, set(), -1, np.full(len(ids), -1), np.zeros(len(ids), np.bool_))
    bars = replace(old, first=np.where(old.counts > 0, old.first, late.first))
    bars = replace(bars, counts=np.where(late.counts > 0, late.stops - bars.first, old.counts))
    if not bars.counts.any():
        return found
    hashes, records = _stored_hashes(store, bars, ids)
    keys = day_keys(records["instrument"], records["day"])

    def compare(task: BarRanges) -> tuple[Ints, Ints, Ints, Ints]:
        instruments, first, counts = task
        rows, owner = bars.take(numbers := ranges(first, counts)), np.repeat(instruments, counts)
        starts = group_starts(day_keys(owner, (times := rows.times()) // DAY))
        days, sizes = (
            day_keys(ids[owner[starts]], times[starts] // DAY),
            np.diff(starts, append=len(times)),
        )
        low, high = keys.searchsorted(days), keys.searchsorted(days, "right")
        stored, prefixes = records[ranges(low, high - low)], np.arange(len(days)) << 32
        known = np.repeat(np.repeat(prefixes, high - low), stored["count"])
        stored_sizes = np.bincount(known >> 32, minlength=len(days))
        known |= hashes[ranges(stored["first"], stored["count"].astype(np.int64))]
        wanted = np.repeat(prefixes, sizes) | rows.hashes()
        known = np.sort(np.append(known, np.iinfo(np.int64).max))
        at = np.flatnonzero(known[known.searchsorted(wanted)] != wanted)
        trading_days = np.unique(bars.days.of_local(bars.days.clock.local(times[at])))
        return (
            numbers[at],
            owner[at],
            trading_days,
            owner[at][(sizes != stored_sizes)[wanted[at] >> 32]],
        )

    tasks = list(bar_ranges(bars, workspace.budget.chunk_rows))
    results = workspace.run("compare", compare, tasks, lambda task: int(task[2].sum()))
    for numbers, owner, days, uneven in results:
        found.first = int(numbers[0]) if len(numbers) and not found.count else found.first
        found.count += len(numbers)
        found.days.update(days.tolist())
        found.last[owner], found.uneven[uneven] = numbers, True
    return found


def stored_records(store: Store) -> NDArray[np.void]:
    """Return the records that say where each instrument's hashes of each day are."""
    store.check_checksums(HASH_DAYS)
    return _mapped(store, HASH_DAYS, DAY_RECORD)


def _stored_hashes(
    store: Store, bars: SortedBars, ids: Ints
) -> tuple[NDArray[np.uint32], NDArray[np.void]]:
    """Return all stored hashes, and the sorted day records that can concern these bars."""
    hashes, all_records = _mapped(store, HASHES, HASH_TYPE), stored_records(store)
    ids, first_day = ids[bars.counts > 0], bars.times(bars.first[bars.counts > 0]).min() // DAY
    parts = np.array_split(all_records, len(all_records) // _RECORDS_AT_ONCE + 1)
    records = np.concatenate(
        [part[(part["day"] >= first_day) & np.isin(part["instrument"], ids)] for part in parts]
    )
    inside = (records["first"] >= 0) & (records["first"] <= len(hashes) - records["count"])
    if not (inside & (records["count"] > 0)).all() or records["count"].sum() > len(hashes):
        raise STORE.damaged(store.path, f"{HASH_DAYS} points outside {HASHES}")
    return hashes, records[np.argsort(day_keys(records["instrument"], records["day"]))]


def _mapped(store: Store, name: str, kind: np.dtype[Any]) -> NDArray[Any]:
    count = store.manifest.files[name]["bytes"] // kind.itemsize
    return np.memmap(store.path / name, kind, "r", shape=count) if count else np.empty(0, kind)
