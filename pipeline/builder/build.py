"""`barstore.build`: run all stages, from the sources to a published store."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack, overload

from barstore.atomic_write import nearest_folder, syncing, writing
from barstore.options import StrPath, merge_options, parsed, path
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.dry_run import estimate
from barstore.pipeline.builder.feature_checks import note_flat_prices
from barstore.pipeline.builder.like import settings_like
from barstore.pipeline.builder.plan import BuildPlan, plan_build
from barstore.pipeline.builder.report import Report, describe_build, describe_sources
from barstore.pipeline.builder.resume import check_destination, resumable_workspace
from barstore.pipeline.builder.stages import find_windows, read_bars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output import write_store
from barstore.pipeline.output.side_digests import SideRows
from barstore.pipeline.output.write_index import index_of
from barstore.pipeline.output.write_rows import data_checksums, write_rows
from barstore.pipeline.settings.build_options import GROUPS, BuildSettings
from barstore.pipeline.settings.keywords import BuildOptions
from barstore.pipeline.sources.change_check import check_unchanged
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.windows.fit_stats import fit_stats
from barstore.pipeline.windows.time_order import TimeOrder
from barstore.pipeline.windows.window_set import WindowSet
from barstore.staging import check_free_space, staging_folder
from barstore.store.base.flat_files import checksums
from barstore.store.format.manifest import DATA, STORE, Manifest, Stats
from barstore.store.reader import Store
from barstore.store.stats.refit_stats import fitted_until


class BuildKeywords(BuildOptions, total=False):
    """The options of a build, and the keywords of `build` that are not recorded in the store."""

    config: StrPath | None
    like: Store | StrPath | None
    overwrite: bool
    client: Any


@overload
def build(
    source: Source, out: StrPath, *, dry_run: Literal[False] = ..., **options: Unpack[BuildKeywords]
) -> Store: ...
@overload
def build(
    source: Source, out: StrPath, *, dry_run: Literal[True], **options: Unpack[BuildKeywords]
) -> dict[str, Any]: ...
def build(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = None,
    like: Store | StrPath | None = None,
    overwrite: bool = False,
    client: Any = None,
    dry_run: bool = False,
    **options: Unpack[BuildOptions],
) -> Store | dict[str, Any]:
    """Build a store in the new folder `out`, and open it.

    `source` is a file, a folder or a glob; a pandas or polars frame; an Arrow table, dataset or
    stream; a list of those; or a dict of frames by instrument.

    The keywords are the flags of `barstore build`, such as `features=["close", "volume"]`,
    `lookback=64`, `valid_from="2025-07-01"` or `memory="512MB"`. With `dry_run`, nothing is
    built, and the result is a dict of what the build would make and need. `client` is a Dask
    client, whose workers then do the work. `like` is a store whose settings replace the defaults.
    """
    given = merge_options(GROUPS, {**options, **({"scheduler": client} if client else {})}, config)
    if like is None:
        settings, kept, notes = BuildSettings.of(given, None), frozenset[str](), list[str]()
    else:
        settings, kept, *notes = settings_like(like, given)
    target: Path = parsed("--out", out, path)
    result: Store | dict[str, Any]
    if dry_run:
        with writing(target):
            STORE.check_destination(target, overwrite=overwrite)
            folder = nearest_folder(target)
            with plan_build(source, settings, folder, replayed=kept, notes=notes) as plan:
                result = estimate(plan, folder)
    else:
        with staging_folder(target) as staging:
            check_destination(staging, target, overwrite=overwrite)
            with (
                plan_build(source, settings, staging.folder, replayed=kept, notes=notes) as plan,
                resumable_workspace(plan, staging) as workspace,
                syncing(staging.result),
            ):
                manifest = run_build(plan, workspace, staging.result)
            check_unchanged(plan.sources.tables)
            check_destination(staging, target, overwrite=overwrite)
            staging.publish(manifest.fingerprint, manifest.files)
            result = Store(target)
    plan.diagnostics.issue_warnings()
    return result


class _Indexed(NamedTuple):
    stats: Stats
    report: Report


def run_build(plan: BuildPlan, workspace: Workspace, folder: Path) -> Manifest:
    """Run the stages in order, and write a complete store into `folder`."""
    step, fit = workspace.step, plan.stats_source is None
    market = step("read_bars", lambda: _read_bars(plan, workspace, folder))
    windows = step("find_windows", lambda: find_windows(plan, workspace, market, fit=fit))
    stats, report = step("write_index", lambda: _index(plan, workspace, folder, market, windows))
    write_store.require_files(workspace, folder, market)
    small_files = write_store.small_files(market)
    with ThreadPoolExecutor(1) as background:
        entries = background.map(checksums, [folder / name for name in small_files])
        overflows = write_rows(workspace, folder / DATA, market, windows, stats)
        warnings = plan.diagnostics.warnings
        warnings += checks.empty_split_warnings(report["splits"], plan.settings.split)
        note_flat_prices(plan, folder, market, windows, stats)
        missing = {name: windows.missing_cells[name] for name in market.window.features or ()}
        report |= {"missing_cells": missing, "clipped_cells": overflows, "warnings": warnings}
        files = {DATA: data_checksums(workspace, folder / DATA)}
        files |= zip(small_files, entries, strict=True)
        settings, sources = market.settings.to_json(), describe_sources(plan, market)
        manifest = write_store.write_manifest(
            folder, settings, stats, files, len(windows), report, sources
        )
        if workspace.is_local:  # freeing gigabytes takes a while, so do it as the disk catches up
            market.release_before(None)
    return manifest


def _read_bars(plan: BuildPlan, workspace: Workspace, folder: Path) -> MarketData:
    """Read the bars, after checking for free space if the size of the spill is known."""
    read = plan.settings.read
    if not (read.start or read.end or read.instruments or any(workspace.folder.iterdir())):
        rows = sum(mapped.table.rows for mapped in plan.columns.tables if mapped.table.counted)
        check_free_space(folder, rows * (16 + 2 * len(plan.columns.values)), "reading the bars")
    return read_bars(plan, workspace, store=folder)


def _index(
    plan: BuildPlan, workspace: Workspace, folder: Path, market: MarketData, windows: WindowSet
) -> _Indexed:
    """Check the windows, fit the statistics, and write the index and the tail."""
    source = plan.stats_source
    checks.check_windows(plan, market, windows, needs_fit=source is None)
    checks.check_labels(plan, market, windows)
    stats = source.stats if source else fit_stats(workspace, market, windows)
    quality = checks.check_quality(workspace, market)
    if not (folder / DATA).exists():
        check_free_space(folder, write_store.data_and_index_bytes(market, windows), "the store")
    order = TimeOrder(windows, market.bars.instruments, workspace.budget.max_instrument_rows)
    index, report = index_of(market, windows, order, 0), describe_build(plan, market, windows)
    clock, spec = market.columns.clock, market.settings
    side_rows = SideRows(workspace.folder, spec, clock, plan.universe, plan.feature_plan)
    digests = side_rows.digests(market)
    report |= write_store.write_index_and_tail(workspace, folder, market, windows, index, digests)
    last_fitted = min(
        [market.bars.times(market.bars.stops - 1).max(), *(market.splitter().starts - 1)]
    )
    until = fitted_until(source) if source else market.columns.clock.text(int(last_fitted))
    workspace.release(windows.record_file.discard)
    return _Indexed(stats, report | {"quality": quality, "fitted_until": until})
