"""The index after an append: the old entries with their new labels and splits, then the new."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.write_store import index_pieces, write_index
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.windows.find_windows import WindowSet
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.store.base.sorted_arrays import offsets_of, search
from barstore.store.base.units import Ints
from barstore.store.format.index import NOT_A_TIME, Entries
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.tail import AppendState
from barstore.store.time.clock import Clock


class Reindexer:
    """The store's last day is indexed afresh, since new bars may have moved its decisions."""

    def __init__(
        self,
        store: Store,
        memory: AppendState,
        settings: BuildSettings,
        market: MarketData,
        window_set: WindowSet,
    ) -> None:
        self._store, self._memory, self._window = store, memory, settings.window
        self._market, self._window_set = market, window_set
        self._days = replace(market.bars.days, clock=Clock(None))
        self._splitter = Splitter.of(settings.split.boundaries, settings.split.embargo, self._days)
        # By the store's instruments: their stretches of the survey that are of earlier days.
        places = {name: place for place, name in enumerate(market.bars.instruments)}
        ends = offsets_of(window_set.window_counts)[[places[own] for own in store.instruments]]
        counts = window_set.window_counts[[places[own] for own in store.instruments]]
        times_at = window_set.windows["time"].__getitem__
        self._low, self._high = ends, search(times_at, ends, ends + counts, memory.open_from)
        self._first_start = np.full(len(ends), np.iinfo(np.int64).max)
        pending = self._low < self._high
        self._first_start[pending] = window_set.windows["start"][self._low[pending]]

    def write(self, space: Workspace, path: Path) -> dict[str, Any]:
        """Returns its counts for the report, and the number of `windows`."""
        market, window_set, settled = self._market, self._window_set, self._memory.settled
        most = space.budget.chunk_rows
        spans = [slice(first, min(first + most, settled)) for first in range(0, settled, most)]
        present, with_exit = np.zeros(len(self._low), np.bool_), 0
        for entries in space.run("labels", self._entries, spans, lambda own: own.stop - own.start):
            present[entries.instrument] = True
            with_exit += int(np.count_nonzero(~np.isnat(entries.exit_time)))
        since, windows = self._memory.open_from, window_set.windows
        for first in range(0, len(windows), most):
            some = windows[first : first + most]
            with_exit += int(np.sum((some["time"] >= since) & (some["exit_time"] != NOT_A_TIME)))
        names = [self._store.instruments[n] for n in np.flatnonzero(present)]
        order = TimeOrder(market, window_set, most, since, names)
        places = {name: place for place, name in enumerate(order.instruments)}
        ids = np.array([places.get(name, -1) for name in self._store.instruments], np.int32)

        def renumbered(span: slice) -> tuple[int, Entries]:
            entries = self._entries(span)
            return span.start, replace(entries, instrument=ids[entries.instrument])

        pieces = index_pieces(market, window_set, order, self._window.layout, settled)
        total = settled + order.count
        return {"windows": total} | write_index(
            space,
            path,
            [*(partial(renumbered, span) for span in spans), *pieces],
            order.instruments,
            self._window,
            total=total,
            with_exit=with_exit,
        )

    def _entries(self, span: slice) -> Entries:
        entries = self._store.entries[span]
        times, exits = entries.time.view(np.int64), entries.exit_time.view(np.int64)
        rows, places = self._pending(entries)
        found = self._window_set.windows[places]
        for name, labels in entries.labels.items():
            labels[rows] = found[name]
        known = found["exit_time"] != NOT_A_TIME
        exits[rows] = NOT_A_TIME
        exits[rows[known]] = self._market.columns.clock.local(found["exit_time"][known])
        # An embargo counts the days before a boundary, and those may only now have come.
        return replace(entries, split=self._splitter.split(times, exits))

    def _pending(self, entries: Entries) -> tuple[Ints, Ints]:
        """Those that the survey has labelled again, and their places in it."""
        rows = np.flatnonzero(entries.start >= self._first_start[entries.instrument])
        owner, starts = entries.instrument[rows], self._window_set.windows["start"]
        high = self._high[owner]
        places = search(starts.__getitem__, self._low[owner], high, entries.start[rows])
        same = starts[np.minimum(places, high - 1)] == entries.start[rows]
        return rows[same], places[same]
