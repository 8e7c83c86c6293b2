"""barstore.build: sources to a store."""

import warnings
from pathlib import Path
from typing import Any, Literal, overload

from barstore import __version__
from barstore.errors import BarstoreWarning
from barstore.pipeline import normalisers, outcome
from barstore.pipeline.estimate import estimate
from barstore.pipeline.job import Job, prepared
from barstore.pipeline.reading.sources import Source
from barstore.pipeline.settings import BuildSettings
from barstore.pipeline.workspace import Workspace, workspace
from barstore.pipeline.write import write_index, write_rows
from barstore.publish import nearest_folder, sync, writing
from barstore.settings import StrPath, parsed, path
from barstore.store.files import checksums
from barstore.store.manifest import DATA, INDEX, STORE, Manifest, fingerprint
from barstore.store.reader import Store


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
    """Build a store in the new folder `out` and open it.

    `source` is a file, a folder or a glob; a pandas or polars frame; an Arrow table, dataset or
    stream; a list of those; or a dict of frames by instrument.

    The keywords are the flags of `barstore build`, such as `features=["close", "volume"]`,
    `lookback=64`, `valid_from="2025-07-01"` or `memory="512MB"`. With `dry_run`, nothing is
    built, and the result is a dict of what the build would make and need.
    """
    chosen = BuildSettings.of(settings, config)
    target: Path = parsed("--out", out, path)
    with writing(target):
        STORE.check_destination(target, overwrite=overwrite)
    result: Store | dict[str, Any]
    if dry_run:
        folder = nearest_folder(target)
        with writing(target), prepared(source, chosen, folder) as job:
            result = estimate(job, folder)
    else:
        with (
            STORE.staged(target, overwrite=overwrite) as draft,
            prepared(source, chosen, draft) as job,
            workspace(draft, job.budget) as space,
        ):
            _write_store(job, space).write(draft)
        result = Store(target)
    for warning in job.warnings:
        warnings.warn(warning, BarstoreWarning, stacklevel=2)
    return result


def _write_store(job: Job, space: Workspace) -> Manifest:
    market = job.read(space)
    window = job.settings.window
    survey = job.survey(space, market, labels=True, fit=job.stats is None)
    outcome.check_windows(job, market, survey)
    outcome.check_labels(job, market, survey)
    stats = job.stats or normalisers.fit(space, market, window, survey, job.warnings)
    quality = outcome.check_quality(job, space, market)

    report = outcome.report(job, market, survey) | {"quality": quality}
    splits = write_index(space, space.folder / INDEX, market, window, survey)
    clipped = write_rows(space, space.folder / DATA, market, window, survey, stats)
    syncs = space.pool.map(sync, [space.folder / name for name in STORE.files])
    files = {name: checksums(space.folder / name) for name in STORE.files}
    outcome.note_clipped(job, clipped)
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
        sources=[table.to_json(market.rows_of(table)) for table in job.tables],
    )
    # Freeing gigabytes of scratch takes a while, and can happen as the disk catches up.
    del market, survey
    space.open_files.close()
    list(syncs)
    return manifest
