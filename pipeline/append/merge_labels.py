"""Merge --labels into a store's index: a row overrules, and other windows keep their labels."""

from dataclasses import replace
from functools import partial

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.output.write_index import IndexContent, IndexPart
from barstore.pipeline.settings.build_options import SplitSpec, WindowSpec
from barstore.pipeline.sources.side_tables.label_table import LabelTable
from barstore.pipeline.windows.labels import table_exits
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import NOT_A_TIME, Entries
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import TradingDays


class LabelMerger:
    """Labels `index`, whose first `settled` windows are those of `store`, from `table`.

    `days` are the trading days of the index, which decide the exits. With `has_end`, a label that
    ends after them is left out, as in a build with --end.
    """

    def __init__(
        self,
        store: Store,
        settled: int,
        index: IndexContent,
        table: LabelTable,
        days: TradingDays,
        *,
        has_end: bool = False,
    ) -> None:
        self._store, self._settled, self._index, self._table = store, settled, index, table
        self._days, self._has_end, self._daily = days, has_end, table.daily
        self._ids, split = table.ids(index.instruments), SplitSpec.pick(store.manifest.settings)
        self._horizon = WindowSpec.pick(store.manifest.settings).horizons[0]
        local_days = replace(days, clock=Clock(None))
        self._splitter = Splitter.of(split.boundaries, split.embargo, local_days)
        self._stored_ids = instrument_ids(store.instruments, index.instruments)
        self._open = last = store.entries[settled : len(store)]
        self._open_times = np.unique(last.time)
        keys = self._open_keys(last.instrument.astype(np.int64), last)
        self._open_order, self._sorted_keys = np.argsort(keys), np.sort(keys)

    def merged(self, notes: list[str]) -> tuple[IndexContent, int]:
        """Return the index with its labels, exits and splits, and how many labels are new."""
        with_exit = new = overruled = 0
        for part in self._index.parts:
            first, entries = self._labelled(part)
            labels, before = entries.labels["label"], self._stored_labels(first, entries)
            differs = (labels != before) & ~(np.isnan(labels) & np.isnan(before))
            with_exit += int(np.count_nonzero(~np.isnan(labels)))
            new += int(np.count_nonzero(differs))
            overruled += int(np.count_nonzero(differs & ~np.isnan(before)))
        table = self._table
        if overruled:
            notes.append(f"{table.source} changed {counted(overruled, 'stored label')}")
        if early := table.rows_after(self._days.calendar[-1]):
            notes.append(
                f"{table.source} has {counted(early, 'label')} for days after the store's last; "
                "the store does not keep those, so give them again with the bars of their days"
            )
        parts: list[IndexPart] = [partial(self._labelled, part) for part in self._index.parts]
        return self._index._replace(parts=parts, with_exit=with_exit), new

    def _labelled(self, part: IndexPart) -> tuple[int, Entries]:
        (first, entries), table, days = part(), self._table, self._days
        local, dates = entries.time.view(np.int64), entries.date.astype(np.int64)
        times, ids = dates * DAY if self._daily else local, self._ids[entries.instrument]
        labels = table.values_at(times, ids, self._stored_labels(first, entries))
        exits, beyond = table_exits(days, local, dates, self._horizon)
        labels[beyond & self._has_end] = np.nan
        exits = np.where(np.isnan(labels), NOT_A_TIME, days.clock.local(exits))
        split = self._splitter.split(local, exits)
        return first, replace(
            entries, labels={"label": labels}, exit_time=exits.view("M8[us]"), split=split
        )

    def _stored_labels(self, first: int, entries: Entries) -> Floats:
        """Return the store's labels for the windows from number `first` on, or NaN.

        The label of a date follows the decision when more bars of the last day arrive.
        """
        if first < self._settled:
            return self._store.entries.labels["label"][first : first + len(entries.time)]
        last, ids = self._open, self._stored_ids[entries.instrument]
        if not len(last.time):
            return np.full(len(ids), np.nan)
        before = self._sorted_keys.searchsorted(self._open_keys(ids, entries), "right") - 1
        at = self._open_order[before]
        same = last.date[at] == entries.date if self._daily else last.time[at] == entries.time
        return np.where(same & (last.instrument[at] == ids), last.labels["label"][at], np.nan)

    def _open_keys(self, ids: Ints, entries: Entries) -> Ints:
        """Return numbers that order windows by instrument, then by the last day's decisions."""
        times = self._open_times
        return ids * (len(times) + 1) + times.searchsorted(entries.time, "right")
