"""--dry-run: the build's own first stages, and of large Parquet sources only a few columns."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from barstore.formatting import size
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.output.bar_hashes import DAY_RECORD
from barstore.pipeline.sources.scan.column_map import ColumnPositions, Columns
from barstore.store.base.sorted_arrays import search
from barstore.store.format.index import entry_bytes
from barstore.store.format.manifest import ROW_TYPE

_FEW_ROWS = 1 << 20


def estimate(job: BuildPlan, folder: Path) -> dict[str, Any]:
    """What the build would make and need. Exact, unless missing cells drop windows."""
    with job.workspace(folder) as space:
        market = job.read(space, _for_labels(job))
        window_set = job.window_set(space, market, labels=True, fit=False)
        checks.check_windows(job, market, window_set, needs_fit=job.stats_source is None)
        checks.check_labels(job, market, window_set)
        quality = checks.check_quality(job, space, market, job.first_day)
        report = checks.report(job, market, window_set) | {"quality": quality}
    features = job.settings.window.features or ()
    windows, spilled = len(window_set.windows), int(market.bars.spill.row_counts.sum())
    index_bytes = windows * entry_bytes(job.settings.window.layout)
    store_bytes = window_set.rows * len(features) * ROW_TYPE.itemsize + index_bytes
    store_bytes += _for_appending(job, market)
    # Each cell and time at its widest, and each row's position; packing usually halves this.
    scratch_bytes = spilled * 8 * (len(job.columns.values) + 3) + window_set.windows.nbytes
    free_bytes = shutil.disk_usage(folder).free
    if store_bytes + scratch_bytes > free_bytes:
        job.warnings.append(f"the build may not fit in the {size(free_bytes)} free in {folder}")
    return {
        "windows": windows,
        "rows": window_set.rows,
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


def _for_appending(job: BuildPlan, market: MarketData) -> int:
    """The bytes of the marks and, at most, of the tail."""
    bars, window = market.bars, job.settings.window
    recent = bars.days.begins(int(bars.calendar[-max(window.horizons) - 2 :][0]))
    stops = bars.first + bars.counts
    tails = (
        stops
        - search(bars.times, bars.first, stops, recent)
        + window.lookback
        + len(job.columns.values)
    )
    tail = int(np.minimum(tails, bars.counts).sum()) * 8 * (4 + len(job.columns.values))
    read = (
        int(bars.counts.sum()) + market.drop_counts["merged"] + market.drop_counts["outside_hours"]
    )
    return tail + 4 * read + DAY_RECORD.itemsize * min(read, len(bars.counts) * len(bars.calendar))


def _for_labels(job: BuildPlan) -> Columns | None:
    """None for all columns, where leaving some out would save little."""
    columns, wanted = job.columns, ("close", *job.settings.window.label_columns)
    if not columns.all_parquet or columns.factor is not None or columns.total_rows < _FEW_ROWS:
        return None
    kept = [n for n, name in enumerate(columns.values) if name in wanted]

    @cache
    def narrowed(layout: ColumnPositions) -> ColumnPositions:
        return replace(layout, values=tuple(layout.values[n] for n in kept))

    return replace(
        columns,
        tables=[replace(own, layout=narrowed(own.layout)) for own in columns.tables],
        values=tuple(columns.values[n] for n in kept),
    )
