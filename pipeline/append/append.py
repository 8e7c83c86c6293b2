"""`barstore.append`: run the build's stages on a store's tail joined with new bars."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

from barstore.options import StrPath, merge_options
from barstore.pipeline.append import new_bars
from barstore.pipeline.append.drift import drift_warnings
from barstore.pipeline.append.join_tail import JoinedBars, join_tail
from barstore.pipeline.append.stored_windows import read_stored_windows, restore_windows
from barstore.pipeline.append.update_index import updated_index
from barstore.pipeline.append.update_manifest import write_updated_manifest
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.market_time import with_schedule
from barstore.pipeline.builder import checks, stages
from barstore.pipeline.builder.plan import BuildPlan, plan_build
from barstore.pipeline.builder.report import Report, describe_build
from barstore.pipeline.builder.resume import resumable_workspace
from barstore.pipeline.builder.stored_settings import features_needed_by, replay_store
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.extend_files import extended, roll_back
from barstore.pipeline.output.write_hashes import write_hashes
from barstore.pipeline.output.write_rows import write_rows
from barstore.pipeline.output.write_store import require_files, write_index_and_tail
from barstore.pipeline.settings.build_options import APPEND_GROUPS
from barstore.pipeline.settings.keywords import AppendOptions
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.windows.window_set import WindowSet
from barstore.staging import StagingFolder, check_free_space, staging_folder
from barstore.store.format.manifest import DATA, GROWING, HASHES, INDEX, ROW_TYPE
from barstore.store.reader import Store, path_of
from barstore.store.tail import Tail, local_days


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
        with (
            features_needed_by("store", settings),
            plan_build(
                source, settings, staging.folder, replayed=kept, unchanged=unchanged
            ) as plan,
        ):
            added: Report = {"bars": 0, "windows": 0, "instruments": [], "labels": 0}
            if settings.file_format.sql or not all(
                unchanged(t) for t in plan.sources.tables if t.rows
            ):
                plan = new_bars.plan_like_store(plan, old, tail.state)
                with resumable_workspace(plan, staging) as workspace:
                    added |= _Append(plan, workspace, old, tail).run(staging)
        new = Store(path)
    plan.diagnostics.issue_warnings(stacklevel=3)
    return new, added | vars(plan.diagnostics)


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
        require_files(workspace, parts)
        overflows = write_rows(workspace, parts / DATA, joined.market, windows, old.stats)
        report["clipped_cells"] = overflows
        check_unchanged(self.plan.sources.tables)
        old.check_not_replaced(or_appended=True)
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
        offsets = {(day, offset): (a, b, "the store") for day, offset, a, b in state.offsets}
        scanned = stages.scan_bars(plan, workspace, UtcOffsets(offsets), hashed=True)
        new = new_bars.new_bars(workspace, old, self.tail, scanned)
        if not new.whole.bars.counts.any():
            return None
        # New checksums are about to be taken of these files, and would hide any damage.
        old.check_checksums(INDEX)
        old.check_entries()
        for name in GROWING:
            old.check_checksums(name, -1)
        plan.diagnostics.warnings.extend(new_bars.mismatch_warnings(scanned, state))
        stored_bytes = old.manifest.files[HASHES]["bytes"]
        new = write_hashes(workspace, workspace.folder, new, new.bars.counts, stored_bytes)
        if conversion := stages.plan_market_time(plan, scanned):
            new = conversion.apply(workspace, new)
        new = replace(new, interval=plan.interval or new.interval)
        joined = join_tail(workspace, old, self.tail, new, scanned.bars.calendar)
        if plan.exchange:
            return joined._replace(market=with_schedule(joined.market, plan.exchange))
        return joined

    def _find_windows(self, joined: JoinedBars) -> WindowSet:
        found = stages.find_windows(self.plan, self.workspace, joined.market, joined.history)
        stored = read_stored_windows(self.workspace, self.tail, joined.market.bars.instruments)
        return restore_windows(self.workspace, found, stored)

    def _write_index(self, market: MarketData, windows: WindowSet) -> Report:
        workspace, old = self.workspace, self.old
        self.plan.diagnostics.warnings.extend(drift_warnings(workspace, market, windows, old.stats))
        checks.warn_of_withheld_labels(self.plan, windows)
        quality = checks.check_quality(workspace, market, local_days(old).calendar[-1] + 1)
        new_bytes = (windows.rows - old.manifest.rows) * len(old.features) * ROW_TYPE.itemsize
        needed = 2 * new_bytes + old.manifest.files[INDEX]["bytes"]
        check_free_space(workspace.folder, needed, "the append")
        index = updated_index(workspace, old, self.tail.state, market, windows)
        counts = write_index_and_tail(workspace, workspace.folder, market, windows, index)
        counts |= {
            "windows": index.total,
            "quality": quality,
            "missing_cells": windows.missing_cells,
        }
        return describe_build(self.plan, market, windows) | counts
