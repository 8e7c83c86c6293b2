"""How far new bars lie from the statistics that they are normalised with."""

import numpy as np

from barstore.formatting import listed
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.find_windows import STORED_START, PlacedChunk, WindowSet
from barstore.store.format.manifest import Stats
from barstore.store.stats.moments import RunningStats

MOST_SHIFT = 3
MOST_SPREAD = 5
"""Both in training deviations."""


def drift_warnings(
    space: Workspace, market: MarketData, window: WindowSpec, window_set: WindowSet, stats: Stats
) -> list[str]:
    def of_chunk(placed: PlacedChunk) -> list[RunningStats]:
        loaded = LoadedChunk(market, window, placed.chunk)
        starts = loaded.rows.column(market.columns.values.index(STORED_START))
        if not len(new := np.flatnonzero(np.isnan(starts[loaded.own])) + loaded.own.start):
            return []
        return RunningStats.of_blocks(loaded.values(new), np.ones(len(new)), np.zeros(1, np.int64))

    seen, (mean, std) = RunningStats.empty(len(stats.mean)), stats.moments
    for found in space.run("drift", of_chunk, window_set.chunks, lambda own: own.chunk.rows):
        seen = seen.merge(found[0]) if found else seen
    with np.errstate(all="ignore"):
        shifts = np.where(seen.weight > 0, (seen.mean - mean) / std, 0)
        spreads = np.sqrt(seen.squares / seen.weight) / std
    drifted = [
        f"{name} is {shift:+.1f} deviations from its mean"
        if abs(shift) > MOST_SHIFT
        else f"{name} varies {spread:.1f} times as much"
        for name, shift, spread in zip(window.features or (), shifts, spreads, strict=True)
        if abs(shift) > MOST_SHIFT or spread > MOST_SPREAD
    ]
    advice = "check their units, or fit the statistics again with `barstore refit`"
    return [f"the new bars have drifted: {listed(drifted, 5)}; {advice}"] if drifted else []
