"""Warn when new bars are unlike the store's: far from its statistics, or only part of a day."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from barstore.formatting import listed
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.usual_day import partial_warning
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.report import partial_new_days
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.window_set import PlacedChunk, WindowSet
from barstore.store.format.index import bar_mask
from barstore.store.format.manifest import Stats
from barstore.store.reader import Store
from barstore.store.stats.moments import RunningStats

_MAX_SHIFT = 3  # of the mean, in standard deviations of the training data
_MAX_SPREAD = 5  # the new standard deviation over that of the training data
_SAMPLE_VALUES = 1 << 21


def check_new_days(
    plan: BuildPlan, store: Store, market: MarketData, windows: WindowSet
) -> dict[str, dict[str, Any]]:
    """Warn of new days that fall short of the store's usual day, and return them as a finding."""
    found = partial_new_days(store, market, windows)
    advice = "check the source. The bars were added, and an append can still complete the last day"
    plan.diagnostics.warnings.extend(partial_warning(found, advice))
    return {"partial_days": {"count": len(found), "example": found[-1]}} if found else {}


def drift_warnings(
    workspace: Workspace, market: MarketData, windows: WindowSet, stats: Stats
) -> list[str]:
    """Return one warning that names the features that have drifted, or none."""

    def new_moments(placed: PlacedChunk) -> list[RunningStats]:
        loaded = LoadedChunk(market, placed.chunk)
        is_new = loaded.at_or_after(windows.history.first_new_time)[loaded.inner]
        if not len(new := np.flatnonzero(is_new) + loaded.inner.start):
            return []
        return RunningStats.of_blocks(loaded.values(new), np.ones(len(new)), np.zeros(1, np.int64))

    seen = RunningStats.empty(len(stats.mean))
    for found in workspace.run("drift", new_moments, windows.chunks, lambda task: task.chunk.rows):
        seen = seen.merge(found[0]) if found else seen
    return _warnings(seen, market.window.features or (), stats)


def stored_drift_warnings(store: Store, after_day: int) -> list[str]:
    """Like `drift_warnings`, from a sample of a store's windows of later days."""
    first, stats = int(store.entries.date.searchsorted(after_day, "right")), store.stats
    step = (len(store) - first) * store.lookback * len(stats.mean) // _SAMPLE_VALUES + 1
    numbers = np.arange(first, len(store), step)
    rows, bars = store.windows(numbers), store.entries.bars
    rows = rows if bars is None else rows[bar_mask(bars[numbers], store.lookback)]
    if not len(values := rows.reshape(-1, len(stats.mean)) * stats.std + stats.mean):
        return []
    [seen] = RunningStats.of_blocks(
        iter(values.T.copy()), np.ones(len(values)), np.zeros(1, np.int64)
    )
    return _warnings(seen, store.features, stats)


def _warnings(seen: RunningStats, features: Sequence[str], stats: Stats) -> list[str]:
    mean, std = stats.moments
    with np.errstate(all="ignore"):
        shifts = np.where(seen.weight > 0, (seen.mean - mean) / std, 0)
        spreads = np.sqrt(seen.squares / seen.weight) / std
    drifted = [
        f"{name} is {shift:+.1f} deviations from its mean"
        if abs(shift) > _MAX_SHIFT
        else f"{name} varies {spread:.1f} times as much"
        for name, shift, spread in zip(features, shifts, spreads, strict=True)
        if abs(shift) > _MAX_SHIFT or spread > _MAX_SPREAD
    ]
    advice = "check their units, or fit the statistics again with `barstore refit`"
    return [f"the new bars have drifted: {listed(drifted, 5)}; {advice}"] if drifted else []
