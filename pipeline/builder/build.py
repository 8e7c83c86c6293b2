"""barstore.build: sources to a store."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, Literal, overload

from barstore.atomic_write import nearest_folder, sync, writing
from barstore.errors import BarstoreWarning
from barstore.options import StrPath, parsed, path
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.dry_run import estimate
from barstore.pipeline.builder.plan import BuildPlan, prepared
from barstore.pipeline.builder.resume import attempt_at, check_destination
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.bar_hashes import StoredInstruments, record
from barstore.pipeline.output.new_manifest import manifest_of
from barstore.pipeline.output.write_store import (
    data_checksums,
    index_pieces,
    reserve_rows,
    write_index,
    write_rows,
)
from barstore.pipeline.output.write_tail import keep_tail
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.find_windows import WindowSet
from barstore.pipeline.windows.fit_stats import fit
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.staging import check_free_space, staging_folder
from barstore.store.base.flat_files import checksums
from barstore.store.base.units import SECOND
from barstore.store.format.index import entry_bytes
from barstore.store.format.manifest import (
    DATA,
    HASH_DAYS,
    HASHES,
    INDEX,
    ROW_TYPE,
    STORE,
    TAIL,
    Manifest,
    Stats,
)
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import fitted_until
from barstore.store.tail import BarInterval

_SMALLER_FILES = (INDEX, TAIL, HASHES, HASH_DAYS)


@overload
def build(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
    client: Any = None,
    dry_run: Literal[False] = False,
    **settings: Any,
) -> Store: ...


@overload
def build(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
    client: Any = None,
    dry_run: Literal[True],
    **settings: Any,
) -> dict[str, Any]: ...


def build(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
    client: Any = None,
    dry_run: bool = False,
    **settings: Any,
) -> Store | dict[str, Any]:
    """Build a store in the new folder `out` and open it.

    `source` is a file, a folder or a glob; a pandas or polars frame; an Arrow table, dataset or
    stream; a list of those; or a dict of frames by instrument.

    The keywords are the flags of `barstore build`, such as `features=["close", "volume"]`,
    `lookback=64`, `valid_from="2025-07-01"` or `memory="512MB"`. With `dry_run`, nothing is
    built, and the result is a dict of what the build would make and need. `client` is a Dask
    client, whose workers then do the work.
    """
    chosen = BuildSettings.of(settings | ({"scheduler": client} if client else {}), config)
    target: Path = parsed("--out", out, path)
    result: Store | dict[str, Any]
    if dry_run:
        with writing(target):
            STORE.check_destination(target, overwrite=overwrite)
            with prepared(source, chosen, folder := nearest_folder(target)) as job:
                result = estimate(job, folder)
    else:
        with staging_folder(target) as staging:
            check_destination(staging, target, overwrite=overwrite)
            with prepared(source, chosen, staging.folder) as job, attempt_at(job, staging) as space:
                manifest = write_store(job, space, staging.result)
            check_unchanged(job.tables)
            check_destination(staging, target, overwrite=overwrite)
            staging.publish(manifest.fingerprint, manifest.files)
            result = Store(target)
    for warning in job.warnings:
        warnings.warn(warning, BarstoreWarning, stacklevel=2)
    return result


def write_store(job: BuildPlan, space: Workspace, folder: Path) -> Manifest:
    market, stored_instruments, interval = job.step(space, lambda: _read(job, space, folder))
    window, stats_source = job.settings.window, job.stats_source
    window_set = space.step(
        lambda: job.window_set(space, market, labels=True, fit=stats_source is None)
    )

    def all_but_rows() -> tuple[Stats, dict[str, Any]]:
        checks.check_windows(job, market, window_set, needs_fit=stats_source is None)
        checks.check_labels(job, market, window_set)
        stats = (
            fit(space, market, window, window_set, job.warnings)
            if stats_source is None
            else stats_source.stats
        )
        quality = checks.check_quality(job, space, market, job.first_day)
        total, width = len(window_set.windows), len(stats.mean)
        if not (folder / DATA).exists():
            needed = window_set.rows * width * ROW_TYPE.itemsize + total * entry_bytes(
                window.layout
            )
            check_free_space(folder, needed, "the store")
        reserve_rows(folder / DATA, window_set.rows, width)
        order = TimeOrder(market, window_set, space.budget.chunk_rows)
        pieces = index_pieces(market, window_set, order, window.layout)
        report = checks.report(job, market, window_set) | write_index(
            space,
            folder / INDEX,
            pieces,
            order.instruments,
            window,
            total=total,
            with_exit=window_set.with_exit,
        )
        keep_tail(
            space, folder / TAIL, market, window, window_set, stored_instruments, interval, total
        )
        report |= {"quality": quality, "fitted_until": _fitted_until(job, market, window_set)}
        space.require(*folder.iterdir())
        space.release(window_set.window_file.discard)
        return stats, report

    stats, report = job.step(space, all_but_rows)
    space.require(*(folder / name for name in (DATA, *_SMALLER_FILES)))
    with ThreadPoolExecutor(1) as background:
        entries = background.map(checksums, [folder / name for name in _SMALLER_FILES])
        syncs = background.map(sync, [folder / name for name in _SMALLER_FILES])
        clipped = write_rows(space, folder / DATA, market, window, window_set, stats)
        syncs = chain(syncs, background.map(sync, [folder / DATA]))
        checks.note_clipped(job, clipped)
        checks.note_empty_splits(report["splits"], job.settings.split, job.warnings)
        report |= {
            "missing_cells": {
                name: window_set.missing_cells[name] for name in window.features or ()
            },
            "clipped_cells": clipped,
            "warnings": job.warnings,
        }
        manifest = manifest_of(
            job.settings.to_json(),
            stats,
            {DATA: data_checksums(space, folder / DATA)}
            | dict(zip(_SMALLER_FILES, entries, strict=True)),
            windows=len(window_set.windows),
            rows=window_set.rows,
            report=report,
            sources=checks.sources(job, market),
        )
        manifest.write(folder)
        # Freeing gigabytes of scratch takes a while, and can happen as the disk catches up.
        if space.executor is space.threads:
            market.bars.spill.discard_before(None)
        list(syncs)
    return manifest


def _read(
    job: BuildPlan, space: Workspace, folder: Path
) -> tuple[MarketData, StoredInstruments, BarInterval]:
    read = job.settings.read
    if not (read.start or read.end or read.instruments or any(space.folder.iterdir())):
        rows = sum(own.table.rows for own in job.columns.tables if own.table.counted)
        check_free_space(folder, rows * (16 + 2 * len(job.columns.values)), "reading the bars")
    market = job.scan(space, hashed=True)
    plan = job.plan(market)
    counts = plan.selected_counts() if plan else market.bars.counts
    stored_instruments = record(space, folder, StoredInstruments({}), market.bars, counts)
    interval = (
        plan.interval
        if plan
        else BarInterval(round((market.bars.bar_seconds() or 0) * SECOND), False)
    )
    return job.finish(space, market, plan), stored_instruments, interval


def _fitted_until(job: BuildPlan, market: MarketData, window_set: WindowSet) -> str | None:
    """A local time after which no bar had a part in the statistics."""
    if job.stats_source is not None:
        return fitted_until(job.stats_source)
    bars = market.bars
    last = min([bars.times(bars.first + bars.counts - 1).max(), *(window_set.splitter.starts - 1)])
    return market.columns.clock.text(int(last))
