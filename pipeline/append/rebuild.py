"""`append --on-change rebuild`: replace a store by a fresh build with the same statistics."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from barstore.atomic_write import syncing
from barstore.errors import InputError
from barstore.formatting import counted, listed
from barstore.pipeline.append import splice
from barstore.pipeline.append.changes import (
    Change,
    changed_bars,
    revised_labels,
    revised_tables,
    side_rows_of,
)
from barstore.pipeline.append.drift import stored_drift_warnings
from barstore.pipeline.append.match_stored import (
    find_unknown_bars,
    stored_parts,
    stored_records,
)
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.build import run_build
from barstore.pipeline.builder.plan import plan_build
from barstore.pipeline.builder.report import Report
from barstore.pipeline.builder.resume import keyed_workspace
from barstore.pipeline.builder.stored_settings import features_needed_by, replay_store
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.extend_files import copy_other_files, let_go
from barstore.pipeline.output.write_hashes import day_keys, instrument_ids
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.staging import StagingFolder
from barstore.store.reader import Store, unmap
from barstore.store.tail import Tail, local_days
from barstore.store.time.clock import day_text


def rebuild(
    staging: StagingFolder, old: Store, tail: Tail, source: Source, given: Mapping[str, Any]
) -> tuple[Report, Diagnostics]:
    """Publish the store of a fresh build of `source`, and report how it differs from `old`."""
    settings, kept = replay_store(old, given, {"end": None})
    with (
        features_needed_by("store", settings),
        plan_build(
            source, settings, staging.folder, replayed=kept, instruments=tail.state.instruments
        ) as plan,
        keyed_workspace(staging, plan.budget, plan.diagnostics, None) as workspace,
    ):
        side_rows = side_rows_of(plan, old, staging.folder)
        changes = list(revised_tables(old, tail, side_rows))
        revised_days = {day for change in changes for day in change.days}
        if plan.given_labels:
            labels, days = revised_labels(old, plan.given_labels, whole=True)
            changes, revised_days = [*changes, labels], revised_days | days
        for change in changes:
            _check_days(old, change.source, change.lacking & set(local_days(old).calendar.tolist()))
            revised_days |= change.lacking
        reuse = splice.Splice(plan, workspace, old, tail, side_rows)
        if not revised_days and reuse.is_up_to_date():
            return {}, plan.diagnostics
        comparison = _Comparison(workspace, old, tail)
        plan = replace(plan, on_scan=comparison.compare)
        with syncing(staging.result):
            manifest = reuse.write(staging.result, revised_days, comparison.compare_part)
            manifest = manifest or run_build(plan, workspace, staging.result)
        if not reuse.first_day:
            last_day = int(local_days(old).calendar[-1])
            plan.diagnostics.warnings += stored_drift_warnings(Store(staging.result), last_day)
        lineage = [*old.manifest.report.get("appended_to", ()), old.fingerprint]
        added = _compare_stores(old, tail, staging.result, [comparison.change, *changes])
        report = {
            "appended_to": lineage,
            "rebuilt_from": old.fingerprint,
            "changes": added["changes"],
        }
        replace(manifest, report=manifest.report | report).write(staging.result)
        copy_other_files(old.path, staging.result, old.manifest)
        check_unchanged(plan.sources.tables)
        let_go(old, tail)
        unmap(plan.stats_source or old)
        staging.publish(manifest.fingerprint, manifest.files)
    added["rebuilt_since"] = reuse.first_day or manifest.report["first_day"]
    return added, plan.diagnostics


class _Comparison:
    """Compares the scanned bars with a store's hashes, before the stages that follow free them."""

    def __init__(self, workspace: Workspace, store: Store, tail: Tail) -> None:
        self._workspace, self._store, self._tail = workspace, store, tail
        self.change = Change("bars")

    def compare(self, market: MarketData) -> None:
        """Compare all bars, and stop early if it is clear already that days are lacking."""
        lacking = _lacking_days(self._store, self._tail, market.whole.bars.day_codes)
        if not market.settings.market.may_change_day or 2 * len(lacking) > len(
            market.bars.calendar
        ):
            _check_days(self._store, "the sources", lacking)
        self.compare_part(market)

    def compare_part(self, market: MarketData) -> None:
        """Compare the bars of some of the sources."""
        old, late, ids = stored_parts(self._tail.state, market)
        unknown = find_unknown_bars(self._workspace, self._store, old, late, ids)
        self.change = changed_bars(self._store, self._tail, market, unknown)


def _lacking_days(store: Store, tail: Tail, day_codes: set[int]) -> set[int]:
    days = {code // 2 for code in tail.state.day_marks} - {code // 2 for code in day_codes}
    start = store.settings.start
    return {day for day in days if not start or day_text(day) >= start}


def _check_days(store: Store, source: str, lacking: set[int]) -> None:
    if lacking:
        raise InputError(
            f"{store.path} has {counted(len(lacking), 'day')} that would be lost in a rebuild from "
            f"{source}: {listed(map(day_text, sorted(lacking)), 3)}; nothing was changed. Give all "
            "days, or use `barstore build --stats-from` to drop some on purpose"
        )


def _compare_stores(old: Store, tail: Tail, folder: Path, changes: list[Change]) -> Report:
    """Raise if the store in `folder` lacks days of the old one, or else say what it adds."""
    state = Tail.read(new := Store(folder)).state
    _check_days(old, "the sources", _lacking_days(old, tail, set(state.day_marks)))
    before, after = stored_records(old), stored_records(new)
    ids = instrument_ids(tail.state.instruments, state.instruments)[after["instrument"]]
    keys, which = np.unique(day_keys(before["instrument"], before["day"]), return_inverse=True)
    excess, new_keys = np.bincount(which, before["count"]), day_keys(ids, after["day"])
    at = np.minimum(keys.searchsorted(new_keys), len(keys) - 1)
    excess -= np.bincount(at, after["count"] * (keys[at] == new_keys), len(keys))
    lost = before[excess[which] > 0]
    names = {tail.state.instruments[n] for n in np.unique(lost["instrument"])}
    count, days = int(excess[excess > 0].sum()), set(lost["day"].tolist())
    changes.insert(1, Change("removed bars", "", count, names, days))
    report, was = new.manifest.report, old.manifest.report
    return {
        "bars": report["source_rows"]["bars"] - was["source_rows"]["bars"],
        "windows": len(new) - len(old),
        "labels": report["labelled"] - was["labelled"],
        "instruments": sorted({*state.instruments} - {*tail.state.instruments}),
        "changes": [change.to_json() for change in changes if change],
    }
