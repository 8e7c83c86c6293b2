"""--dry-run: run the first stages of a build, and estimate the disk and memory it would need."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from barstore.formatting import size
from barstore.pipeline.bars.market_data import MarketData, only_columns
from barstore.pipeline.builder import checks
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.report import Report, describe_build
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import add_features, find_windows, read_clean_bars
from barstore.pipeline.output.write_hashes import DAY_RECORD, HASH_TYPE
from barstore.pipeline.output.write_store import data_and_index_bytes
from barstore.pipeline.windows.labels.kinds import labeller_class

_SMALL_SOURCE_ROWS = 1 << 20


def estimate(plan: BuildPlan, folder: Path) -> Report:
    """Return what the build would make and need. It is exact unless missing values drop windows."""
    reading = _with_label_columns_only(plan)
    with temporary_workspace(plan, folder) as workspace:
        market = read_clean_bars(reading, workspace)
        has_features = set(market.columns.values) >= set(market.window.features or ())
        searched = market if has_features and not plan.feature_plan else market.with_features(())
        searched = add_features(plan, workspace, searched)
        windows = find_windows(plan, workspace, searched)
        market = replace(market, rows=searched.rows)
        checks.check_windows(plan, market, windows, needs_fit=plan.stats_source is None)
        checks.check_labels(plan, market, windows)
        quality = checks.check_quality(workspace, market)
        report = describe_build(plan, market, windows) | {"quality": quality}
    width, warnings = len(plan.columns.values), plan.diagnostics.warnings
    store_bytes = data_and_index_bytes(market, windows) + _tail_and_hash_bytes(market, width)
    # Each value and time at its widest, and each row's position; packing usually halves this.
    scratch_bytes = market.bars.rows_read * 8 * (width + 3) + windows.records.nbytes
    if market.rows:  # the features of its rows, in scratch files and in the tail
        row_bytes, counts = 8 * (len(market.window.features or ()) + 3), market.rows.counts
        scratch_bytes += int(counts.sum()) * row_bytes
        store_bytes += len(counts) * (market.window.lookback + market.bars_per_day) * row_bytes
    if store_bytes + scratch_bytes > (free_bytes := shutil.disk_usage(folder).free):
        warnings.append(f"the build may not fit in the {size(free_bytes)} free in {folder}")
    derives = plan.feature_plan and plan.feature_plan.program  # that stage uses what it is given
    return {
        "windows": len(windows),
        "rows": windows.rows,
        "lookback": market.window.lookback,
        "features": list(market.window.features or ()),
        "settings": market.settings.to_json(),
        **report,
        "warnings": warnings,
        "store_bytes": store_bytes,
        "scratch_bytes": scratch_bytes,
        "free_bytes": free_bytes,
        "memory_bytes": plan.settings.resources.memory if derives else plan.budget.peak_bytes,
        "threads": plan.budget.threads,
    }


def _tail_and_hash_bytes(market: MarketData, width: int) -> int:
    """Return an upper bound for the files that a store keeps for its next append."""
    bars, window, dropped = market.bars, market.window, market.drop_counts
    pending, _ = labeller_class(window)(market).tail_bars_needed()
    tail_bars = bars.stops - pending + window.lookback + width
    tail = int(np.minimum(tail_bars, bars.counts).sum()) * 8 * (4 + width)
    hashed = int(bars.counts.sum()) + dropped["merged"] + dropped["outside_hours"]
    days = min(hashed, len(bars.counts) * len(bars.calendar))
    return tail + HASH_TYPE.itemsize * hashed + DAY_RECORD.itemsize * days


def _with_label_columns_only(plan: BuildPlan) -> BuildPlan:
    """Leave out the other value columns where that saves time: in large Parquet sources."""
    columns = plan.columns
    fewer = only_columns(columns, ("close", *plan.settings.window.label_columns))
    is_large = columns.all_parquet and columns.total_rows >= _SMALL_SOURCE_ROWS
    needs_all = columns.factor is not None or plan.settings.window.where
    if not is_large or needs_all or fewer.values == columns.values:
        return plan
    return replace(plan, columns=fewer, default_features=False)
