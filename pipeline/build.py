"""barstore.build: sources to a store."""

import warnings
from pathlib import Path
from typing import Any, Literal, overload

from barstore import __version__
from barstore.errors import BarstoreWarning
from barstore.pipeline.estimate import estimate
from barstore.pipeline.job import Job, prepare
from barstore.pipeline.market import Market, read_market
from barstore.pipeline.settings import BuildSettings
from barstore.pipeline.sources import Source
from barstore.pipeline.survey import Surveyor
from barstore.pipeline.workspace import Workspace, workspace
from barstore.pipeline.write import write_index, write_rows
from barstore.publish import sync, writing
from barstore.settings import StrPath, parsed, path
from barstore.store.files import checksums
from barstore.store.manifest import DATA, INDEX, STORE, Manifest, fingerprint
from barstore.store.reader import Store
from barstore.wording import listed


@overload
def build(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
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
    dry_run: Literal[True],
    **settings: Any,
) -> dict[str, Any]: ...


def build(
    source: Source,
    out: StrPath,
    *,
    config: StrPath | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    **settings: Any,
) -> Store | dict[str, Any]:
    """Build a store in the new folder `out` from Parquet files, folders or globs, and open it.

    The keywords are the flags of `barstore build`, such as `features=["close", "volume"]`,
    `lookback=64`, `valid_from="2025-07-01"` or `memory="512MB"`. With `dry_run`, nothing is
    built, and the result is a dict of what the build would make and need.
    """
    chosen = BuildSettings.of(settings, config)
    target: Path = parsed("--out", out, path)
    with writing(target):
        STORE.check_destination(target, overwrite=overwrite)
    job = prepare(source, chosen)
    result: Store | dict[str, Any]
    if dry_run:
        with writing(target):
            result = estimate(job, target)
    else:
        with (
            STORE.staged(target, overwrite=overwrite) as draft,
            workspace(draft, job.budget) as space,
        ):
            _write_store(job, space).write(draft)
        result = Store(target)
    for warning in job.warnings:
        warnings.warn(warning, BarstoreWarning, stacklevel=2)
    return result


def _write_store(job: Job, space: Workspace) -> Manifest:
    market = read_market(space, job.columns, job.settings)
    if job.default_features:
        _leave_out_empty_columns(job, market)
    window = job.settings.window
    survey = Surveyor(market, job.settings, job.labeller(market), fit=job.stats is None).survey(
        space
    )
    job.check_windows(market, survey)
    job.check_labels(market, survey)
    stats = job.stats or survey.stats.finish(window.features or (), job.warnings)

    report = job.report(market, survey)
    splits = write_index(space, space.folder / INDEX, market, window, survey)
    clipped = write_rows(space, space.folder / DATA, market, window, survey, stats)
    syncs = space.pool.map(sync, [space.folder / name for name in STORE.files])
    files = {name: checksums(space.folder / name) for name in STORE.files}
    job.note_clipped(clipped)
    for split in ("train", *job.settings.split.boundaries):
        if not splits[split]:
            job.warnings.append(f"the {split} split has no windows")
    report |= {
        "splits": dict(splits),
        "missing_cells": {name: survey.missing_cells[name] for name in window.features or ()},
        "clipped_cells": clipped,
        "warnings": job.warnings,
    }
    settings = job.settings.to_json()
    manifest = Manifest(
        format_version=window.layout.format_version,
        barstore_version=__version__,
        fingerprint=fingerprint(settings, stats.to_json(), files),
        windows=len(survey.windows),
        rows=survey.rows,
        settings=settings,
        stats=stats.to_json(),
        report=report,
        files=files,
        sources=[file.to_json() for file in job.files],
    )
    # Freeing gigabytes of scratch takes a while, and can happen as the disk catches up.
    del market, survey
    space.open_files.close()
    list(syncs)
    return manifest


def _leave_out_empty_columns(job: Job, market: Market) -> None:
    spilled, columns = market.bars.spill.row_counts.sum(), job.columns
    empty = [name for n, name in enumerate(columns.features) if market.missing[n] == spilled]
    if 0 < len(empty) < len(columns.features):
        job.notes.append(f"columns without a single value were left out: {listed(empty)}")
        job.use_features(tuple(name for name in columns.features if name not in empty))
