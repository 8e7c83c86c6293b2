"""marks.u32 and marks.days: every bar that a store has read, at four bytes each."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.sorted_bars import Bars
from barstore.pipeline.execution.workspace import Workspace
from barstore.store.base.flat_files import ArrayFile
from barstore.store.base.sorted_arrays import group_starts, groups, offsets_of, ranges
from barstore.store.base.units import DAY, Ints
from barstore.store.format.manifest import HASH_DAYS, HASHES
from barstore.store.tail import AppendState
from barstore.store.time.clock import EARLIEST

DAY_RECORD = np.dtype([("instrument", "<i4"), ("day", "<i4"), ("first", "<i8"), ("count", "<i4")])
HASH_TYPE = np.dtype("<u4")

Task = tuple[Ints, Ints, Ints]
"""Instruments, and the first bar and the count of each."""


@dataclass(frozen=True)
class StoredInstruments:
    """The instruments in the order in which they first came, and each one's last time."""

    last: dict[str, int]

    @classmethod
    def of(cls, memory: AppendState) -> Self:
        return cls(dict(zip(memory.instruments, memory.last_read, strict=True)))

    def ids(self, instruments: list[str]) -> Ints:
        places = {name: place for place, name in enumerate(self.last)}
        return np.array([places.get(name, -1) for name in instruments], np.int64)

    def last_of(self, instruments: list[str]) -> Ints:
        return np.array([self.last.get(name, EARLIEST) for name in instruments], np.int64)


def slices(first: Ints, counts: Ints, most: int) -> Iterator[Task]:
    for own in groups(counts, most):
        instruments = np.arange(own.start, own.stop)
        if (total := int(counts[instruments].sum())) > most:
            for done in range(0, total, most):
                yield instruments, first[instruments] + done, np.array([min(most, total - done)])
        elif total:
            yield instruments, first[instruments], counts[instruments]


def record(
    space: Workspace,
    folder: Path,
    stored_instruments: StoredInstruments,
    bars: Bars,
    counts: Ints,
    before: int = 0,
) -> StoredInstruments:
    """Writes the first `counts` bars of each instrument, to follow `before` bytes of marks."""
    present = np.flatnonzero(counts)
    lasts = bars.times((bars.first + counts - 1)[present]).tolist()
    stored_instruments = StoredInstruments(
        stored_instruments.last
        | dict(zip((bars.instruments[n] for n in present), lasts, strict=True))
    )
    ids = stored_instruments.ids(bars.instruments)

    def work(placed: tuple[int, Task]) -> NDArray[np.void]:
        place, (instruments, first, sizes) = placed
        rows, offsets = bars.take(ranges(first, sizes)), offsets_of(sizes)
        days = rows.times() // DAY
        starts = np.sort(np.append(group_starts(days), offsets[:-1][sizes > 0]))
        starts = starts[group_starts(starts)]
        records = np.empty(len(starts), DAY_RECORD)
        records["instrument"] = ids[instruments[offsets.searchsorted(starts, "right") - 1]]
        records["day"], records["first"] = (
            days[starts],
            starts + place + before // HASH_TYPE.itemsize,
        )
        records["count"] = np.diff(starts, append=len(days))
        hashes.write(place * HASH_TYPE.itemsize, rows.hashes().astype(HASH_TYPE, copy=False))
        return records

    tasks = list(slices(bars.first, counts, space.budget.chunk_rows))
    *places, total = offsets_of(np.array([own[2].sum() for own in tasks], np.int64)).tolist()
    placed = list(zip(places, tasks, strict=True))
    with (folder / HASHES).open("wb") as file, (folder / HASH_DAYS).open("wb") as directory:
        (hashes := ArrayFile(file)).reserve(total * HASH_TYPE.itemsize)
        for records in space.run("marks", work, placed, lambda own: int(own[1][2].sum())):
            directory.write(records.view(np.uint8).data)
    space.require(folder / HASHES, folder / HASH_DAYS)
    return stored_instruments
