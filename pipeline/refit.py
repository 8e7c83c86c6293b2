"""barstore.refit: a store with other split boundaries, and the statistics that go with them."""

import datetime as dt
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from barstore.errors import BarstoreWarning, SettingsError
from barstore.options import StrPath, gather, parsed, path
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.resume import attempt, check_destination
from barstore.pipeline.execution.memory_budget import plan_budget
from barstore.pipeline.execution.resume_key import resume_key
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.extend_files import copy_start
from barstore.pipeline.output.new_manifest import manifest_of
from barstore.pipeline.output.write_store import data_checksums, reserve_rows, write_index
from barstore.pipeline.settings.build_options import (
    REFIT_GROUPS,
    RefitSpec,
    Resources,
    SplitSpec,
    WindowSpec,
)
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
    store: Store | StrPath, out: StrPath, *, overwrite: bool = False, **settings: Any
) -> Store:
    """Write `store` to `out` with other boundaries and their statistics, and open that.

    The keywords are the flags of `barstore refit`: `valid_from`, `test_from` and `embargo` keep
    the store's values unless they are given, and "none" removes a boundary.
    """
    given, said = gather(REFIT_GROUPS, settings, None), list[str]()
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
        with attempt(staging, budget, resume_key("refit", vars(old.manifest), split)) as space:
            manifest = _Refit(space, old, split, staging.result).write(said)
        manifest.write(staging.result)
        check_destination(staging, target, overwrite=overwrite)
        staging.publish(manifest.fingerprint, manifest.files)
        new = Store(target)
    for warning in said:
        warnings.warn(warning, BarstoreWarning, stacklevel=2)
    return new


def _split(old: Store, wanted: RefitSpec) -> SplitSpec:
    values = {
        name: old.manifest.settings[name] if own is None else None if own == "none" else own
        for name, own in vars(wanted).items()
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


class _Refit:
    def __init__(self, space: Workspace, old: Store, split: SplitSpec, folder: Path) -> None:
        self._space, self._old, self._split, self._folder = space, old, split, folder
        self._splitter = Splitter.of(split.boundaries, split.embargo, local_days(old))
        before = SplitSpec.pick(old.manifest.settings)
        self._fitted_already = _first_boundary(before) == _first_boundary(split) and not (
            before.stats_from or old.manifest.report.get("appended_to")
        )

    def write(self, said: list[str]) -> Manifest:
        space, old, folder = self._space, self._old, self._folder
        stats, said[:] = space.step(self._fit)
        counts, files = space.step(self._all_but_rows)
        space.require(*(folder / name for name in old.manifest.files))
        self._write_rows(stats)
        checks.note_empty_splits(counts["splits"], self._split, said)
        report = old.manifest.report | counts | {"warnings": said, "appended_to": []}
        if not self._fitted_already:
            times = old.entries.time.view(np.int64)
            until = self._splitter.starts[0] - 1 if self._split.boundaries else times[-1]
            text = Clock(None).text(int(min(until, times[-1])))
            report |= {"refitted_from": old.fingerprint, "fitted_until": text}
        return manifest_of(
            old.manifest.settings | self._split.to_json(),
            stats,
            {DATA: data_checksums(space, folder / DATA), **files},
            windows=len(old),
            rows=len(old.rows),
            report=report,
            sources=old.manifest.sources,
        )

    def _fit(self) -> tuple[Stats, list[str]]:
        old, said, first = self._old, list[str](), _first_boundary(self._split)
        verify(old)  # new checksums would hide any damage
        if self._fitted_already:
            return old.stats, said
        refit_stats.check_recoverable(old)
        if not (fitted := old.between(None, first and first - dt.timedelta(1))):
            raise SettingsError(
                f"no window of {old.path} is decided before {first}, so there is nothing to fit "
                f"statistics on ({old.day_span}); move the boundary later"
            )
        size = refit_stats.block_rows(old)
        with refit_stats.coverage(old, fitted, self._space.folder) as cover:
            each = partial(self._space.run, "fit", rows=lambda _: size)
            return refit_stats.refitted(old, cover, said, each), said

    def _all_but_rows(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        space, old, folder = self._space, self._old, self._folder
        if not (folder / DATA).exists():
            check_free_space(
                folder, sum(own["bytes"] for own in old.manifest.files.values()), "the store"
            )
        reserve_rows(folder / DATA, *old.rows.shape)

        def piece(first: int) -> tuple[int, Entries]:
            entries = old.entries[first : first + space.budget.chunk_rows]
            times, exits = entries.time.view(np.int64), entries.exit_time.view(np.int64)
            return first, replace(entries, split=self._splitter.split(times, exits))

        counts = write_index(
            space,
            folder / INDEX,
            [partial(piece, first) for first in range(0, len(old), space.budget.chunk_rows)],
            old.instruments,
            WindowSpec.pick(old.manifest.settings),
            total=len(old),
            with_exit=len(old) - old.table["exit_time"].null_count,
        )
        files = {INDEX: checksums(folder / INDEX)}
        for name in (own for own in old.manifest.files if own not in STORE.files):
            copy_start(old.path / name, folder / name, old.manifest.files[name]["bytes"])
            files[name] = checksums(folder / name)
        old.check_not_replaced(or_appended=True)
        space.require(*folder.iterdir())
        return counts, files

    def _write_rows(self, stats: Stats) -> None:
        old, size = self._old, refit_stats.block_rows(self._old)
        renormaliser, cover = refit_stats.Renormaliser.of(old, stats), None

        def write(_: None, first: int) -> None:
            rows = old.rows[first : first + size]
            if not self._fitted_already:
                rows = renormaliser.rows(rows)
            if cover is not None:
                rows = np.where(cover[first : first + size, None] > 0, rows, 0)
            data.write(first * rows[0].nbytes, rows)

        with ExitStack() as stack:
            if old.manifest.layout.padded and not self._fitted_already:  # its padding stays 0
                everything = refit_stats.coverage(old, range(len(old)), self._space.folder)
                cover = stack.enter_context(everything)
            data = ArrayFile(stack.enter_context((self._folder / DATA).open("r+b")))
            stack.enter_context(data.syncing())
            blocks = range(0, len(old.rows), size)
            self._space.fold("write", write, blocks, lambda _: size, None, lambda *_: None)
        old.check_not_overwritten()
