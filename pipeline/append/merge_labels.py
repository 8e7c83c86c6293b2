"""Merge --labels into a store's index: a row overrules, and other windows keep their labels."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.append.update_manifest import write_next_manifest
from barstore.pipeline.builder.report import Report
from barstore.pipeline.builder.resume import keyed_workspace
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.memory_budget import plan_budget
from barstore.pipeline.output.extend_files import check_intact, extended, let_go
from barstore.pipeline.output.write_hashes import instrument_ids
from barstore.pipeline.output.write_index import IndexContent, IndexPart, write_index
from barstore.pipeline.settings.build_options import BuildSettings, SplitSpec, WindowSpec
from barstore.pipeline.sources.side_tables.label_table import LabelTable
from barstore.pipeline.sources.side_tables.values import clock_of
from barstore.pipeline.windows.labels.table_labels import table_exits
from barstore.staging import StagingFolder, check_free_space
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import NOT_A_TIME, Entries
from barstore.store.format.manifest import GROWING, INDEX
from barstore.store.reader import Store
from barstore.store.splits import Splitter
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import TradingDays


def append_labels(
    staging: StagingFolder,
    old: Store,
    tail: Tail,
    settings: BuildSettings,
    table: LabelTable,
    log: Diagnostics,
) -> Report:
    """Rewrite the index, if --labels has something new on an evening without a new bar."""
    budget = plan_budget(
        settings.resources, files=0, total_rows=len(old), columns=1, lookback=1, with_pandas=False
    )

    def part(first: int) -> tuple[int, Entries]:
        return first, old.entries[first : first + budget.chunk_rows]

    check_intact(old)
    parts: list[IndexPart] = [partial(part, n) for n in range(0, len(old), budget.chunk_rows)]
    index = IndexContent(parts, list(old.instruments), len(old), 0)
    days = replace(local_days(old), clock=clock_of(old) or Clock(None))
    merger = LabelMerger(old, len(old), index, table, days, has_end=bool(old.settings.end))
    index, new_labels = merger.merged(log.notes)
    if not new_labels:
        return {}
    with keyed_workspace(staging, budget, log, None) as workspace:
        folder, before = workspace.folder, old.manifest
        check_free_space(folder, 2 * before.files[INDEX]["bytes"], "the append")
        report = before.report | write_index(workspace, folder / INDEX, index, settings.window)
        for name in before.files.keys() - {INDEX, *GROWING}:
            shutil.copyfile(old.path / name, folder / name)
        for name in GROWING:
            (folder / name).write_bytes(b"")
        let_go(old, tail)
        with extended(staging, before, folder):
            changed = {"labels": settings.to_json()["labels"]}
            manifest = write_next_manifest(
                staging.result, old, changed, len(old), report, before.sources
            )
            staging.publish(manifest.fingerprint, manifest.files)
    return {"labels": report["labelled"] - before.report["labelled"]}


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
        self._horizon = int(WindowSpec.pick(store.manifest.settings).horizons[0])
        local_days = replace(days, clock=Clock(None))
        self._splitter = Splitter.of(split.boundaries, split.embargo, local_days)
        self._stored_ids = instrument_ids(store.instruments, index.instruments)
        self._open = last = store.entries[settled : len(store)]
        self._open_times = np.unique(last.time)
        keys = self._open_keys(last.instrument.astype(np.int64), last)
        self._open_order, self._sorted_keys = np.argsort(keys), np.sort(keys)

    def merged(self, notes: list[str]) -> tuple[IndexContent, int]:
        """Return the index with its labels, exits and splits, and how many labels are new."""
        with_exit = new = 0
        for part in self._index.parts:
            first, entries = self._labelled(part)
            labels, before = entries.labels["label"], self._stored_labels(first, entries)
            differs = (labels != before) & ~(np.isnan(labels) & np.isnan(before))
            with_exit += int(np.count_nonzero(~np.isnan(labels)))
            new += int(np.count_nonzero(differs))
        table = self._table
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
