"""`barstore.append`: run the build's stages on a store's tail joined with new bars."""

import datetime as dt
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from barstore.errors import InputError, NoWindowError
from barstore.formatting import listed
from barstore.options import StrPath, merge_options
from barstore.pipeline.append import new_bars
from barstore.pipeline.append.drift import check_new_days, drift_warnings
from barstore.pipeline.append.join_tail import JoinedBars, earlier_features, join_tail
from barstore.pipeline.append.merge_labels import LabelMerger
from barstore.pipeline.append.stored_windows import read_stored_windows, restore_windows
from barstore.pipeline.append.update_index import updated_index
from barstore.pipeline.append.update_manifest import write_next_manifest, write_updated_manifest
from barstore.pipeline.bars.market_data import MarketData, no_bars_error
from barstore.pipeline.bars.market_time import MarketTimePlan, with_schedule
from barstore.pipeline.builder import checks, stages
from barstore.pipeline.builder.plan import BuildPlan, plan_build
from barstore.pipeline.builder.report import Report, describe_build
from barstore.pipeline.builder.resume import keyed_workspace, resumable_workspace
from barstore.pipeline.builder.stored_settings import features_needed_by, replay_store
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.memory_budget import plan_budget
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.extend_files import extended, roll_back
from barstore.pipeline.output.write_hashes import write_hashes
from barstore.pipeline.output.write_index import IndexContent, IndexPart, write_index
from barstore.pipeline.output.write_rows import write_rows
from barstore.pipeline.output.write_store import require_files, write_index_and_tail
from barstore.pipeline.settings.build_options import APPEND_GROUPS, BuildSettings
from barstore.pipeline.settings.keywords import AppendOptions
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.parsing.column_names import folded, is_index
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.side_tables import side_table
from barstore.pipeline.sources.side_tables.label_table import LabelTable, read_labels
from barstore.pipeline.sources.side_tables.values import clock_of
from barstore.pipeline.sources.table import without_advice
from barstore.pipeline.windows.window_set import WindowSet
from barstore.staging import StagingFolder, check_free_space, staging_folder
from barstore.store.format.index import Entries
from barstore.store.format.manifest import DATA, GROWING, HASHES, INDEX, ROW_TYPE
from barstore.store.reader import Store, path_of, unmap
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import Clock, day_text


def append(
    store: Store | StrPath,
    source: Source,
    *,
    config: StrPath | None = None,
    **options: Unpack[AppendOptions],
) -> Store:
    """Add the bars of `source` that `store` does not have yet, and open the store again.

    They are read with the store's own settings and statistics. The keywords are the flags of
    `barstore append`, which say only how the files are read, and with how much memory.
    """
    return append_bars(store, source, merge_options(APPEND_GROUPS, options, config))[0]


def append_bars(
    store: Store | StrPath, source: Source, given: Mapping[str, Any]
) -> tuple[Store, Report]:
    """Append with the options `given`, and return the store and a report of what was added."""
    with staging_folder(path := path_of(store)) as staging:
        roll_back(staging)
        old = Store(path)
        tail, unchanged = Tail.read(old), new_bars.unchanged_since(old)
        settings, kept = replay_store(old, given, {"end": None})
        added: Report = {}
        with features_needed_by("store", settings), ExitStack() as stack:
            planning = plan_build(
                source, settings, staging.folder, replayed=kept, unchanged=unchanged
            )
            try:
                plan = stack.enter_context(planning)
            except NoWindowError as error:  # no source has a row
                log, table = Diagnostics([_why_no_bar(error)]), None
            else:
                log, table = plan.diagnostics, plan.given_labels
                if plan.stats_source:  # the store again, of which only the manifest is used
                    unmap(plan.stats_source)
                if settings.file_format.sql or not all(
                    unchanged(t) for t in plan.sources.tables if t.rows
                ):
                    plan = new_bars.plan_like_store(plan, old, tail.state)
                    with resumable_workspace(plan, staging) as workspace:
                        added = _Append(plan, workspace, old, tail).run(staging)
            labels = settings.window.labels
            if labels and not added and (table or side_table.open_file(labels).rows):
                time_format, zone = (
                    settings.file_format.time_format,
                    old.manifest.report.get("zone"),
                )
                reading = read_labels(
                    labels, staging.folder, time_format, settings.market.tz or zone
                )
                table = table or stack.enter_context(reading)
                added = _append_labels(staging, old, tail, settings, table, log)
        new = Store(path)
    log.issue_warnings(stacklevel=3)
    return new, {"bars": 0, "windows": 0, "instruments": [], "labels": 0} | added | vars(log)


def _append_labels(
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

    _check_intact(old)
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
        _let_go(old, tail)
        with extended(staging, before, folder):
            changed = {"labels": settings.to_json()["labels"]}
            manifest = write_next_manifest(
                staging.result, old, changed, len(old), report, before.sources
            )
            staging.publish(manifest.fingerprint, manifest.files)
    return {"labels": report["labelled"] - before.report["labelled"]}


def _let_go(store: Store, tail: Tail) -> None:
    """Unmap the old store, which Windows cannot replace and NFS cannot delete while it is open."""
    store.check_not_replaced(or_appended=True)
    unmap(store)
    tail.unmap()


def _why_no_bar(error: InputError) -> str:
    return without_advice(error).removeprefix("no window: ")


def _check_intact(store: Store) -> None:
    """Raise if the files that an append takes new checksums of are damaged: those would hide it."""
    store.check_checksums(INDEX)
    store.check_entries()
    for name in GROWING:
        store.check_checksums(name, -1)


def _new_columns(market: MarketData, known: list[str]) -> list[str]:
    """Return the columns that are not read, and that the store's earlier sources did not have."""
    schemas = {mapped.layout: mapped.table.schema for mapped in market.columns.tables}
    unread = {
        name
        for layout, schema in schemas.items()
        for n, name in enumerate(schema.names)
        if n not in layout.positions and not is_index(name)
    }
    seen = set(map(folded, known))
    return sorted(name for name in unread if folded(name) not in seen)


@dataclass(frozen=True)
class _Append:
    """The steps of an append. They write the new ends and files into the workspace's folder."""

    plan: BuildPlan
    workspace: Workspace
    old: Store
    tail: Tail

    def run(self, staging: StagingFolder) -> Report:
        workspace, old, parts = self.workspace, self.old, self.workspace.folder
        joined = workspace.step("read_bars", self._read_bars)
        if joined is None or not (joined.added or joined.new_days):
            return {}
        windows = workspace.step("find_windows", lambda: self._find_windows(joined))
        report = workspace.step("write_index", lambda: self._write_index(joined.market, windows))
        require_files(workspace, parts, joined.market)
        overflows = write_rows(workspace, parts / DATA, joined.market, windows, old.stats)
        report["clipped_cells"] = overflows
        check_unchanged(self.plan.sources.tables)
        _let_go(old, self.tail)
        with extended(staging, old.manifest, parts):
            manifest = write_updated_manifest(staging.result, self.plan, old, joined, report)
            staging.publish(manifest.fingerprint, manifest.files)
        return {
            "bars": joined.added,
            "windows": manifest.windows - len(old),
            "instruments": sorted(joined.market.last_read.keys() - self.tail.state.instruments),
            "labels": report["labelled"] - old.manifest.report["labelled"],
            "quality": report["quality"],
        }

    def _read_bars(self) -> JoinedBars | None:
        plan, workspace, old, state = self.plan, self.workspace, self.old, self.tail.state
        notes = plan.diagnostics.notes
        offsets = {(day, offset): (a, b, "the store") for day, offset, a, b in state.offsets}
        scanned = stages.scan_bars(plan, workspace, UtcOffsets(offsets), hashed=True)
        if not scanned.whole.bars.instruments:
            notes.append(_why_no_bar(no_bars_error(scanned)))
            return None
        new = new_bars.new_bars(workspace, old, self.tail, scanned)
        if not new.whole.bars.counts.any():
            return None
        _check_intact(old)
        plan.diagnostics.warnings.extend(new_bars.mismatch_warnings(scanned, state))
        built_with = old.manifest.report.get("calendar_version")
        if plan.exchange and built_with not in (None, plan.exchange.version):
            plan.diagnostics.warnings.append(
                f"the store was built with exchange_calendars {built_with} and this is "
                f"{plan.exchange.version}, whose hours or holidays may differ; if they do, build "
                "the store again"
            )
        stored_bytes = old.manifest.files[HASHES]["bytes"]
        conversion, whole = self._plan_conversion(scanned)
        counts = conversion.selected_counts(new) if conversion else new.bars.counts
        new = write_hashes(workspace, workspace.folder, new, counts, stored_bytes)
        new = replace(new, open_spans=self.tail.open_spans(new.columns.values))
        new = conversion.apply(workspace, new) if conversion else new
        if not new.whole.bars.counts.any():
            if new.drop_counts["outside_hours"]:
                notes.append("no new bar lies in the hours of --calendar")
            return None
        new = replace(new, interval=plan.interval or new.interval)
        crosses = bool(plan.feature_plan and plan.feature_plan.crosses)
        joined = join_tail(workspace, old, self.tail, new, scanned.bars.calendar, crosses)
        if universe := plan.universe:
            first_new, first_day = joined.history.first_new_time, universe.span[0]
            start = joined.market.bars.days.begins(first_day)
            if ((first_new >= state.open_from) & (first_new < start)).any():
                self._warn_of_universe(f"starts on {day_text(first_day)}", "no bar was added")
                return None
        market = with_schedule(joined.market, plan.exchange) if plan.exchange else joined.market
        if plan.feature_plan:
            earlier = earlier_features(old, self.tail, joined)
            market = stages.add_features(plan, workspace, market, workspace.folder, earlier)
        return joined._replace(market=market, whole=whole)

    def _plan_conversion(self, scanned: MarketData) -> tuple[MarketTimePlan | None, bool]:
        """Return the conversion to market time, and whether it takes all of the bars.

        It stops where --universe ends, because later bars could never get their windows.
        """
        plan, settings, market = self.plan, scanned.settings, scanned.whole
        if not plan.universe or (last := plan.universe.span[1]) >= market.bars.calendar[-1]:
            return stages.plan_market_time(plan, scanned), True
        read = replace(settings.read, end=dt.date.fromisoformat(day_text(last)))
        ended = replace(scanned, settings=replace(settings, read=read))
        conversion = MarketTimePlan(
            ended, plan.exchange, plan.diagnostics.notes, plan.interval, None
        )
        if not (whole := np.array_equal(conversion.selected_counts(market), market.bars.counts)):
            self._warn_of_universe(f"ends on {day_text(last)}", "no later bar was added")
        return conversion, whole

    def _warn_of_universe(self, problem: str, result: str) -> None:
        self.plan.diagnostics.warnings.append(
            f"--universe {self.plan.settings.market.universe} {problem}, so {result}; add the "
            "members of all the new days to it, and append these bars again before any later ones"
        )

    def _find_windows(self, joined: JoinedBars) -> WindowSet:
        found = stages.find_windows(self.plan, self.workspace, joined.market, joined.history)
        stored = read_stored_windows(self.workspace, self.tail, joined.market.bars.instruments)
        return restore_windows(self.workspace, found, stored)

    def _write_index(self, market: MarketData, windows: WindowSet) -> Report:
        workspace, old = self.workspace, self.old
        self.plan.diagnostics.warnings.extend(drift_warnings(workspace, market, windows, old.stats))
        checks.warn_of_withheld_labels(self.plan, windows)
        quality = checks.check_quality(workspace, market, local_days(old).calendar[-1] + 1)
        quality |= check_new_days(self.plan, old, market, windows)
        new_bytes = (windows.rows - old.manifest.rows) * len(old.features) * ROW_TYPE.itemsize
        needed = 2 * new_bytes + old.manifest.files[INDEX]["bytes"]
        check_free_space(workspace.folder, needed, "the append")
        index = updated_index(workspace, old, self.tail.state, market, windows)
        notes, days = self.plan.diagnostics.notes, market.bars.days
        if table := self.plan.given_labels:
            index, _ = LabelMerger(old, self.tail.state.settled, index, table, days).merged(notes)
        new_days = days.calendar[days.calendar > local_days(old).calendar[-1]]
        checks.warn_of_days_without_members(self.plan, new_days)
        counts = write_index_and_tail(workspace, workspace.folder, market, windows, index)
        if unread := _new_columns(market, old.manifest.report.get("columns", counts["columns"])):
            notes.append(f"new columns are left out: {listed(unread)}; only a build adds features")
        counts |= {
            "windows": index.total,
            "quality": quality,
            "missing_cells": windows.missing_cells,
        }
        return describe_build(self.plan, market, windows) | counts
