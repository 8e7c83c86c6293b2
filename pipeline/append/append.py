"""`barstore.append`: run the build's stages on a store's tail joined with new bars."""

import datetime as dt
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from barstore.atomic_write import staging_path
from barstore.errors import InputError, NoWindowError
from barstore.formatting import listed
from barstore.options import StrPath, merge_options
from barstore.pipeline.append import new_bars
from barstore.pipeline.append.changes import Change, revised_labels, revised_tables, side_rows_of
from barstore.pipeline.append.drift import check_new_days, drift_warnings
from barstore.pipeline.append.join_tail import JoinedBars, earlier_features, join_tail
from barstore.pipeline.append.merge_labels import LabelMerger, append_labels
from barstore.pipeline.append.rebuild import rebuild
from barstore.pipeline.append.stored_windows import read_stored_windows, restore_windows
from barstore.pipeline.append.update_index import updated_index
from barstore.pipeline.append.update_manifest import write_updated_manifest
from barstore.pipeline.bars.market_data import MarketData, no_bars_error
from barstore.pipeline.bars.market_time import MarketTimePlan, with_schedule
from barstore.pipeline.builder import checks, stages
from barstore.pipeline.builder.plan import BuildPlan, plan_build
from barstore.pipeline.builder.report import Report, describe_build
from barstore.pipeline.builder.resume import resumable_workspace
from barstore.pipeline.builder.stored_settings import features_needed_by, replay_store
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.extend_files import check_intact, extended, let_go, roll_back
from barstore.pipeline.output.side_digests import SideRows
from barstore.pipeline.output.write_hashes import write_hashes
from barstore.pipeline.output.write_rows import write_rows
from barstore.pipeline.output.write_store import require_files, write_index_and_tail
from barstore.pipeline.settings.build_options import APPEND_GROUPS, ChangeSpec
from barstore.pipeline.settings.keywords import AppendOptions
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.parsing.column_names import folded, is_index
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.side_tables import side_table
from barstore.pipeline.sources.side_tables.label_table import read_labels
from barstore.pipeline.sources.table import without_advice
from barstore.pipeline.windows.window_set import WindowSet
from barstore.staging import StagingFolder, check_free_space, staging_folder
from barstore.store.format.manifest import DATA, HASHES, INDEX, ROW_TYPE
from barstore.store.reader import Store, path_of, unmap
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import day_text

_STILL_OLD = "The store's windows are as they were; --on-change rebuild takes the changes in"


def append(
    store: Store | StrPath,
    source: Source,
    *,
    config: StrPath | None = None,
    **options: Unpack[AppendOptions],
) -> Store:
    """Add the bars of `source` that `store` does not have yet, and open the store again.

    They are read with the store's own settings and statistics. The keywords are the flags of
    `barstore append`, which say how the files are read, and with how much memory. `on_change` says
    what becomes of changed and late bars: "refuse", "keep" or "rebuild".
    """
    return append_bars(store, source, merge_options(APPEND_GROUPS, options, config))[0]


def append_bars(
    store: Store | StrPath, source: Source, given: Mapping[str, Any]
) -> tuple[Store, Report]:
    """Append with the options `given`, and return the store and a report of what was added."""
    on_change = ChangeSpec.pick(given).on_change
    given = {name: value for name, value in given.items() if name != "on_change"}
    if not (path := path_of(store)).exists() and not staging_path(path).exists():
        Store(path)  # its error would otherwise mistake this command's lock for a build's
    with staging_folder(path) as staging:
        roll_back(staging)
        tail = Tail.read(old := Store(path))
        update = rebuild if on_change == "rebuild" else partial(_append, keep=on_change == "keep")
        added, log = update(staging, old, tail, source, given)
        new = Store(path)
    log.issue_warnings(stacklevel=3)
    nothing = {"bars": 0, "windows": 0, "instruments": [], "labels": 0, "ignored": 0, "changes": []}
    return new, nothing | added | vars(log)


def _append(
    staging: StagingFolder,
    old: Store,
    tail: Tail,
    source: Source,
    given: Mapping[str, Any],
    *,
    keep: bool,
) -> tuple[Report, Diagnostics]:
    """Add the new bars or, if there are none, the new labels. Report what else has changed."""
    settings, kept = replay_store(old, given, {"end": None})
    unchanged, changes, added = new_bars.unchanged_since(old), list[Change](), Report()
    plan: BuildPlan | None = None
    with features_needed_by("store", settings), ExitStack() as stack:
        planning = plan_build(
            source,
            settings,
            staging.folder,
            replayed=kept,
            unchanged=unchanged,
            instruments=tail.state.instruments,
        )
        try:
            plan = stack.enter_context(planning)
            log, table = plan.diagnostics, plan.given_labels
        except NoWindowError as error:  # no source has a row
            log, table = Diagnostics([_why_no_bar(error)]), None
            if (labels := settings.window.labels) and side_table.open_file(labels).rows:
                zone = settings.market.tz or old.manifest.report.get("zone")
                reading = read_labels(
                    labels, staging.folder, settings.file_format.time_format, zone
                )
                table = stack.enter_context(reading)
        if table and (change := revised_labels(old, table, whole=False)[0]):
            changes.append(change)
            log.notes.append(str(change))
        if plan:
            if plan.stats_source:  # the store again, of which only the manifest is used
                unmap(plan.stats_source)
            side_rows = side_rows_of(plan, old, staging.folder)
            for change in filter(None, revised_tables(old, tail, side_rows)):
                changes.append(change)
                log.warnings.append(f"{change}. {_STILL_OLD}")
            tables = (table for table in plan.sources.tables if table.rows)
            if settings.file_format.sql or not all(map(unchanged, tables)):
                plan = new_bars.plan_like_store(plan, old, tail.state)
                with resumable_workspace(plan, staging) as workspace:
                    steps = _Append(plan, workspace, old, tail, side_rows, keep)
                    added, ignored = steps.run(staging)
                changes.insert(0, ignored)
        if table and not added:
            added = append_labels(staging, old, tail, settings, table, log)
    added["ignored"] = sum(change.count for change in changes if change.what == "bars")
    return added | {"changes": [change.to_json() for change in changes if change]}, log


def _why_no_bar(error: InputError) -> str:
    return without_advice(error).removeprefix("no window: ")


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
    side_rows: SideRows
    keep: bool  # whether to ignore changed and late bars

    def run(self, staging: StagingFolder) -> tuple[Report, Change]:
        """Return what was added, and the bars that were ignored."""
        workspace, old, parts = self.workspace, self.old, self.workspace.folder
        joined, ignored = workspace.step("read_bars", self._read_bars)
        if ignored and not self.keep:  # an interrupted attempt had --on-change keep
            raise new_bars.too_late(old, "bars changed or came late", ignored)
        if joined is None or not (joined.added or joined.new_days):
            return {}, ignored
        windows = workspace.step("find_windows", lambda: self._find_windows(joined))
        report = workspace.step("write_index", lambda: self._write_index(joined.market, windows))
        require_files(workspace, parts, joined.market)
        overflows = write_rows(workspace, parts / DATA, joined.market, windows, old.stats)
        report["clipped_cells"] = overflows
        check_unchanged(self.plan.sources.tables)
        let_go(old, self.tail)
        with extended(staging, old.manifest, parts):
            manifest = write_updated_manifest(
                staging.result, self.plan, old, joined, report, ignored.days
            )
            staging.publish(manifest.fingerprint, manifest.files)
        return {
            "bars": joined.added,
            "windows": manifest.windows - len(old),
            "instruments": sorted(joined.market.last_read.keys() - self.tail.state.instruments),
            "labels": report["labelled"] - old.manifest.report["labelled"],
            "quality": report["quality"],
        }, ignored

    def _read_bars(self) -> tuple[JoinedBars | None, Change]:
        plan, workspace, state, log = (
            self.plan,
            self.workspace,
            self.tail.state,
            self.plan.diagnostics,
        )
        offsets = {(day, offset): (a, b, "the store") for day, offset, a, b in state.offsets}
        scanned = stages.scan_bars(plan, workspace, UtcOffsets(offsets), hashed=True)
        if not scanned.whole.bars.instruments:
            log.notes.append(_why_no_bar(no_bars_error(scanned)))
            return None, Change("bars")
        new, ignored = new_bars.new_bars(workspace, self.old, self.tail, scanned, keep=self.keep)
        if ignored:
            jump = ", so the restated prices jump where the new bars begin" * bool(ignored.restated)
            log.warnings.append(f"{ignored}. These bars were ignored{jump}. {_STILL_OLD}")
        return self._join(scanned, new) if new.whole.bars.counts.any() else None, ignored

    def _join(self, scanned: MarketData, new: MarketData) -> JoinedBars | None:
        """Return the `new` ones of the scanned bars after the store's tail, with their features."""
        plan, workspace, old, state = self.plan, self.workspace, self.old, self.tail.state
        notes = plan.diagnostics.notes
        check_intact(old)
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
        # Only the store's days may show that the market trades at weekends, which dates a night.
        codes = market.bars.day_codes | {*self.tail.state.day_marks}
        days = market.bars.days.rule.trading_days(codes, market.columns.clock)
        if not plan.universe or (last := plan.universe.span[1]) >= days.calendar[-1]:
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
        digests = (
            self.side_rows.digests(market, self.tail.side_digests) if self.tail.side_digests else {}
        )
        counts = write_index_and_tail(workspace, workspace.folder, market, windows, index, digests)
        if unread := _new_columns(market, old.manifest.report.get("columns", counts["columns"])):
            notes.append(f"new columns are left out: {listed(unread)}; only a build adds features")
        counts |= {
            "windows": index.total,
            "quality": quality,
            "missing_cells": windows.missing_cells,
        }
        return describe_build(self.plan, market, windows) | counts
