"""--dry-run: the build's own first stages, over times, instruments and labels alone."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from barstore.pipeline.columns import Columns, Layout
from barstore.pipeline.job import Job
from barstore.pipeline.market import read_market
from barstore.pipeline.survey import Surveyor
from barstore.pipeline.workspace import workspace
from barstore.store.index import entry_bytes
from barstore.store.manifest import ROW_TYPE
from barstore.wording import size


def estimate(job: Job, out: Path) -> dict[str, Any]:
    """What the build would make and need. Exact, unless missing cells drop windows."""
    folder = next(parent for parent in out.absolute().parents if parent.is_dir())
    features = job.columns.features
    keys_only = replace(job.settings, window=replace(job.settings.window, features=None))
    with workspace(folder, job.budget) as space:
        market = read_market(space, _for_labels(job), keys_only)
        survey = Surveyor(market, keys_only, job.labeller(market), fit=False).survey(space)
        job.check_windows(market, survey)
        job.check_labels(market, survey)
        report = job.report(market, survey)
    windows, spilled = len(survey.windows), int(market.bars.spill.row_counts.sum())
    index_bytes = windows * entry_bytes(job.settings.window.layout)
    store_bytes = survey.rows * len(features) * ROW_TYPE.itemsize + index_bytes
    # Each cell and time at its widest, and each row's position; packing usually halves this.
    scratch_bytes = spilled * 8 * (len(job.columns.values) + 2) + survey.windows.nbytes
    free_bytes = shutil.disk_usage(folder).free
    if store_bytes + scratch_bytes > free_bytes:
        job.warnings.append(f"the build may not fit in the {size(free_bytes)} free in {folder}")
    return {
        "windows": windows,
        "rows": survey.rows,
        "lookback": job.settings.window.lookback,
        "features": list(features),
        "settings": job.settings.to_json(),
        **report,
        "warnings": job.warnings,
        "store_bytes": store_bytes,
        "scratch_bytes": scratch_bytes,
        "free_bytes": free_bytes,
        "memory_bytes": job.budget.peak_bytes,
        "threads": job.budget.threads,
    }


def _for_labels(job: Job) -> Columns:
    columns, wanted = job.columns, ("close", *job.settings.window.label_columns)
    kept = [n for n, name in enumerate(columns.values) if name in wanted]

    @cache
    def narrowed(layout: Layout) -> Layout:
        return replace(layout, values=tuple(layout.values[n] for n in kept))

    return replace(
        columns,
        files=[replace(own, layout=narrowed(own.layout)) for own in columns.files],
        values=tuple(columns.values[n] for n in kept),
    )
