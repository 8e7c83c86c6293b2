"""Fit each feature's normaliser on the training windows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.window_set import PlacedChunk, WindowSet
from barstore.store.format.manifest import Stats
from barstore.store.stats import normalisers


def fit_stats(workspace: Workspace, market: MarketData, windows: WindowSet) -> Stats:
    """Return the statistics. Only the robust and minmax normalisers read the bars again."""

    def map_chunks(features: tuple[str, ...], work: normalisers.Work) -> Iterator[Any]:
        narrowed = market.with_features(features)

        def on_chunk(placed: PlacedChunk) -> Any:
            coverage = windows.coverage[placed.first_coverage :][: placed.chunk.rows]
            if not len(rows := np.flatnonzero(coverage)):
                return {}
            loaded = LoadedChunk(narrowed, placed.chunk)
            return work(loaded.values(rows + loaded.inner.start), coverage[rows].astype(np.float64))

        return workspace.run("fit", on_chunk, windows.chunks, lambda placed: placed.chunk.rows)

    window, warnings = market.window, workspace.diagnostics.warnings
    return normalisers.fit(
        window.normalisers, window.clip_limits, windows.stats, map_chunks, warnings
    )
