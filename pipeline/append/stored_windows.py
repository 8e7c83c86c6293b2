"""Give the decisions that the window search relabelled their stored windows back."""

from typing import NamedTuple

import numpy as np

from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, search
from barstore.store.base.units import Ints
from barstore.store.tail import Tail


class StoredWindows(NamedTuple):
    """The stored windows whose labels may still change, ordered by instrument and time."""

    instrument: Ints
    time: Ints
    start: Ints
    bars: Ints


def read_stored_windows(workspace: Workspace, tail: Tail, names: list[str]) -> StoredWindows:
    """Copy the tail's windows to scratch files, numbering their instruments as in `names`."""
    ids = instrument_ids(names, tail.state.instruments)
    files = [workspace.scratch(np.int64) for _ in StoredWindows._fields]
    for rows in tail.rows():
        columns = ids[rows.instrument], rows.time, rows.start, rows.bars
        for file, column in zip(files, columns, strict=True):
            file.append(column[rows.start >= 0])
    return StoredWindows(*(file.mapped() for file in files))


def restore_windows(workspace: Workspace, found: WindowSet, stored: StoredWindows) -> WindowSet:
    """Keep in `found` the new windows, and the stored ones that are still decisions.

    A window of the store's last day stops being a decision when later bars of that day arrive.
    """
    file, counts = workspace.scratch(found.records.dtype), np.zeros_like(found.counts)
    offsets, bounds = (
        offsets_of(found.counts),
        stored.instrument.searchsorted(range(len(counts) + 1)),
    )
    for first in range(0, len(found), max_rows := workspace.budget.chunk_rows):
        records = found.records[first : first + max_rows].copy()
        owner = offsets.searchsorted(np.arange(first, first + len(records)), "right") - 1
        old = np.flatnonzero(~(keep := records["time"] >= found.history.first_new_time[owner]))
        low, high, times = bounds[owner[old]], bounds[owner[old] + 1], records["time"][old]
        at = search(stored.time.__getitem__, low, high, times)
        same = at < search(stored.time.__getitem__, at, high, times + 1)
        keep[old[same]], records["start"][old[same]] = True, stored.start[at[same]]
        if "bars" in (records.dtype.names or ()):
            records["bars"][old[same]] = stored.bars[at[same]]
        file.append(records[keep])
        counts += np.bincount(owner[keep], minlength=len(counts))
    found.counts, found.records, found.record_file = counts, file.mapped(), file
    return found
