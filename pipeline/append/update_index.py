"""Make the index after an append: the old entries with new labels and splits, then the new ones."""

from dataclasses import replace
from functools import partial

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.output.write_index import IndexContent, index_of
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import offsets_of, search
from barstore.store.format.index import NOT_A_TIME, Entries
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.tail import AppendState
from barstore.store.time.clock import Clock


def updated_index(
    workspace: Workspace, store: Store, state: AppendState, market: MarketData, windows: WindowSet
) -> IndexContent:
    """Return the whole index. The store's last day is indexed again: its decisions may move."""
    max_rows, records, split = workspace.budget.chunk_rows, windows.records, market.settings.split
    local_days = replace(market.bars.days, clock=Clock(None))
    splitter = Splitter.of(split.boundaries, split.embargo, local_days)

    # For each stored instrument, records[low:high] are its relabelled windows of earlier days.
    ids, offsets = (
        instrument_ids(market.bars.instruments, store.instruments),
        offsets_of(windows.counts),
    )
    low, starts = offsets[ids], records["start"]
    high = search(windows.times_at, low, offsets[ids + 1], state.open_from)
    first_start = np.full(len(low), np.iinfo(np.int64).max)
    first_start[low < high] = starts[low[low < high]]

    def relabelled(span: slice) -> Entries:
        entries = store.entries[span]
        rows = np.flatnonzero(entries.start >= first_start[entries.instrument])
        owner = entries.instrument[rows]
        at = search(starts.__getitem__, low[owner], high[owner], entries.start[rows])
        same = starts[np.minimum(at, high[owner] - 1)] == entries.start[rows]
        rows, found = rows[same], records[at[same]]
        for name, labels in entries.labels.items():
            labels[rows] = found[name]
        exits, known = entries.exit_time.view(np.int64), found["exit_time"] != NOT_A_TIME
        exits[rows] = NOT_A_TIME
        exits[rows[known]] = market.columns.clock.local(found["exit_time"][known])
        # An embargo counts the days before a boundary, and those may only now have arrived.
        return replace(entries, split=splitter.split(entries.time.view(np.int64), exits))

    spans = [slice(n, min(n + max_rows, state.settled)) for n in range(0, state.settled, max_rows)]
    present, with_exit = np.zeros(len(low), np.bool_), 0
    for entries in workspace.run("labels", relabelled, spans, lambda span: span.stop - span.start):
        present[entries.instrument] = True
        with_exit += int(np.count_nonzero(~np.isnat(entries.exit_time)))
    for part in np.array_split(records, len(records) // max_rows + 1):
        with_exit += int(
            np.sum((part["time"] >= state.open_from) & (part["exit_time"] != NOT_A_TIME))
        )
    names = [store.instruments[n] for n in np.flatnonzero(present)]
    order = TimeOrder(windows, market.bars.instruments, max_rows, state.open_from, names)
    new_ids = instrument_ids(order.instruments, store.instruments).astype(np.int32)

    def old_part(span: slice) -> tuple[int, Entries]:
        entries = relabelled(span)
        return span.start, replace(entries, instrument=new_ids[entries.instrument])

    new = index_of(market, windows, order, state.settled)
    new.parts[:0] = [partial(old_part, span) for span in spans]
    return new._replace(with_exit=with_exit)
