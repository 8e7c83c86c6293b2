"""`barstore.refit`: copy a store with other split boundaries, and statistics fitted to them."""

import datetime as dt
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from barstore.atomic_write import syncing
from barstore.errors import SettingsError
from barstore.options import StrPath, merge_options, parsed, path
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.resume import check_destination, keyed_workspace
from barstore.pipeline.execution.diagnostics import Diagnostics
from barstore.pipeline.execution.memory_budget import plan_budget
from barstore.pipeline.execution.resume_key import resume_key
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.extend_files import copy_start
from barstore.pipeline.output.write_index import IndexContent, IndexPart, write_index
from barstore.pipeline.output.write_rows import data_checksums, reserve_rows
from barstore.pipeline.output.write_store import write_manifest
from barstore.pipeline.settings.build_options import (
    REFIT_GROUPS,
    RefitSpec,
    Resources,
    SplitSpec,
    WindowSpec,
)
from barstore.pipeline.settings.keywords import RefitOptions
from barstore.staging import check_free_space, staging_folder
from barstore.store.base.flat_files import ArrayFile, checksums
from barstore.store.format.index import Entries
from barstore.store.format.manifest import DATA, INDEX, STORE, Manifest, Stats
from barstore.store.reader import Store, path_of
from barstore.store.splits import Splitter
from barstore.store.stats import refit_stats
from barstore.store.tail import local_days
from barstore.store.time.clock import Clock
from barstore.store.verify import verify


def refit(
    store: Store | StrPath,
    out: StrPath,
    *,
    overwrite: bool = False,
    **options: Unpack[RefitOptions],
) -> Store:
    """Write `store` to `out` with other boundaries and their statistics, and open that.

    The keywords are the flags of `barstore refit`: `valid_from`, `test_from` and `embargo` keep
    the store's values unless they are given, and "none" removes a boundary.
    """
    given, diagnostics = merge_options(REFIT_GROUPS, options, None), Diagnostics()
    target: Path = parsed("--out", out, path)
    with staging_folder(target) as staging:
        check_destination(staging, target, overwrite=overwrite)
        old = Store(path_of(store))
        split = _split(old, RefitSpec.pick(given))
        budget = plan_budget(
            Resources.pick(given),
            files=0,
            total_rows=len(old.rows),
            columns=len(old.features),
            lookback=old.lookback,
            with_pandas=False,
        )
        key = resume_key("refit", vars(old.manifest), split)
        with keyed_workspace(staging, budget, diagnostics, key) as workspace:
            manifest = _Refit(workspace, old, split, staging.result).write()
        check_destination(staging, target, overwrite=overwrite)
        staging.publish(manifest.fingerprint, manifest.files)
        new = Store(target)
    diagnostics.issue_warnings()
    return new


def _split(old: Store, wanted: RefitSpec) -> SplitSpec:
    """Return the wanted split settings, taking those that are not given from the store."""
    values = {
        name: getattr(old.settings, name) if value is None else None if value == "none" else value
        for name, value in vars(wanted).items()
    }
    if not (values["valid_from"] or values["test_from"]):
        values["embargo"] = wanted.embargo
    try:
        return SplitSpec.pick(values)
    except SettingsError as error:
        kept = "; a boundary that is not given stays the store's, and `none` removes one"
        raise SettingsError(f"{error}{kept}") from None


def _first_boundary(split: SplitSpec) -> dt.date | None:
    return min(split.boundaries.values(), default=None)


class _CopiedFiles(NamedTuple):
    counts: dict[str, Any]
    entries: dict[str, dict[str, Any]]


class _Refit:
    """The steps of a refit. If the first boundary stays, so do the statistics and the rows."""

    def __init__(self, workspace: Workspace, old: Store, split: SplitSpec, folder: Path) -> None:
        self._workspace, self._old, self._split, self._folder = workspace, old, split, folder
        self._splitter = Splitter.of(split.boundaries, split.embargo, local_days(old))
        before = SplitSpec.pick(old.manifest.settings)
        self._fitted_already = _first_boundary(before) == _first_boundary(split) and not (
            before.stats_from or old.manifest.report.get("appended_to")
        )

    def write(self) -> Manifest:
        workspace, old, folder = self._workspace, self._old, self._folder
        stats, warnings = workspace.step("fit_stats", self._fit), workspace.diagnostics.warnings
        counts, files = workspace.step("write_index", self._write_small_files)
        workspace.require(*(folder / name for name in old.manifest.files))
        self._write_rows(stats)
        warnings += checks.empty_split_warnings(counts["splits"], self._split)
        report = old.manifest.report | counts | {"warnings": warnings, "appended_to": []}
        if not self._fitted_already:
            times = old.entries.time.view(np.int64)
            until = self._splitter.starts[0] - 1 if self._split.boundaries else times[-1]
            text = Clock(None).text(int(min(until, times[-1])))
            report |= {"refitted_from": old.fingerprint, "fitted_until": text}
        settings, sources = old.manifest.settings | self._split.to_json(), old.manifest.sources
        files = {DATA: data_checksums(workspace, folder / DATA), **files}
        return write_manifest(folder, settings, stats, files, len(old), report, sources)

    def _fit(self) -> Stats:
        old, first = self._old, _first_boundary(self._split)
        verify(old)  # new checksums would hide any damage
        if self._fitted_already:
            return old.stats
        refit_stats.check_recoverable(old)
        if not (fitted := old.between(None, first and first - dt.timedelta(1))):
            raise SettingsError(
                f"no window of {old.path} is decided before {first}, so there is nothing to fit "
                f"statistics on ({old.day_span}); move the boundary later"
            )
        size = refit_stats.block_rows(old)
        with refit_stats.coverage(old, fitted, self._workspace.folder) as coverage:
            map_blocks = partial(self._workspace.run, "fit", rows=lambda _: size)
            return refit_stats.fit_from_rows(
                old, coverage, self._workspace.diagnostics.warnings, map_blocks
            )

    def _write_small_files(self) -> _CopiedFiles:
        workspace, old, folder = self._workspace, self._old, self._folder
        if not (folder / DATA).exists():
            total = sum(entry["bytes"] for entry in old.manifest.files.values())
            check_free_space(folder, total, "the store")
        reserve_rows(folder / DATA, *old.rows.shape)

        def part(first: int) -> tuple[int, Entries]:
            entries = old.entries[first : first + workspace.budget.chunk_rows]
            times, exits = entries.time.view(np.int64), entries.exit_time.view(np.int64)
            return first, replace(entries, split=self._splitter.split(times, exits))

        firsts = range(0, len(old), workspace.budget.chunk_rows)
        parts: list[IndexPart] = [partial(part, first) for first in firsts]
        with_exit = len(old) - old.table["exit_time"].null_count
        index = IndexContent(parts, old.instruments, len(old), with_exit)
        window = WindowSpec.pick(old.manifest.settings)
        counts = write_index(workspace, folder / INDEX, index, window)
        files = {INDEX: checksums(folder / INDEX)}
        for name in (name for name in old.manifest.files if name not in STORE.files):
            copy_start(old.path / name, folder / name, old.manifest.files[name]["bytes"])
            files[name] = checksums(folder / name)
        old.check_not_replaced(or_appended=True)
        workspace.require(*folder.iterdir())
        return _CopiedFiles(counts, files)

    def _write_rows(self, stats: Stats) -> None:
        old, size = self._old, refit_stats.block_rows(self._old)
        renormaliser, coverage = refit_stats.Renormaliser.of(old, stats), None

        def write(first: int) -> None:
            rows = old.rows[first : first + size]
            if not self._fitted_already:
                rows = renormaliser.rows(rows)
            if coverage is not None:
                rows = np.where(coverage[first : first + size, None] > 0, rows, 0)
            data.write(first * rows[0].nbytes, rows)

        with ExitStack() as stack:
            if old.manifest.layout.padded and not self._fitted_already:  # its padding stays 0
                everything = refit_stats.coverage(old, range(len(old)), self._workspace.folder)
                coverage = stack.enter_context(everything)
            data = ArrayFile(stack.enter_context((self._folder / DATA).open("r+b")))
            stack.enter_context(syncing(self._folder))
            blocks = range(0, len(old.rows), size)
            self._workspace.fold("write", write, blocks, lambda _: size, None, lambda *_: None)
        old.check_not_overwritten()
