"""What a survey found, ready for use: a chunk's normalised rows, and all windows in time order."""

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.find_windows import PlacedChunk, WindowSet
from barstore.store.base.units import Ints
from barstore.store.format.manifest import ROW_TYPE, Stats


def chunk_rows(
    market: MarketData, window: WindowSpec, window_set: WindowSet, placed: PlacedChunk, stats: Stats
) -> tuple[NDArray[np.float32], int]:
    """Its stretch of the data file, and how many cells were too large for float32."""
    loaded, padding = LoadedChunk(market, window, placed.chunk), placed.padding
    kept = np.unpackbits(window_set.kept[placed.first_flag :], count=placed.chunk.rows)
    rows, clipped = _normalised(
        loaded, np.flatnonzero(kept.view(np.bool_)) + loaded.own.start, stats
    )
    if len(padding.before):
        rows = np.insert(rows, np.repeat(padding.before, np.diff(padding.total)), 0, axis=0)
    return rows, clipped


def _normalised(loaded: LoadedChunk, wanted: Ints, stats: Stats) -> tuple[NDArray[np.float32], int]:
    """The float64 answer rounded once."""
    values, width = loaded.values(wanted), len(stats.mean)
    for own, fill in zip(values, () if stats.fill is None else stats.fill, strict=False):
        own[np.isnan(own)] = fill
    rows = np.empty((len(wanted), width), ROW_TYPE)
    limit = np.full(width, np.inf) if stats.clip is None else stats.clip
    if kernels.normalise(values, stats.mean, stats.std, limit, rows):
        return rows, 0
    clipped = int(np.count_nonzero(np.isinf(rows)))
    return np.nan_to_num(rows, copy=False), clipped  # a NaN is left only by --missing mean
