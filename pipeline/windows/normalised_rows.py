"""The second pass over the chunks: compute the normalised rows that windows are made of."""

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.window_set import PlacedChunk, WindowSet
from barstore.store.format.manifest import ROW_TYPE, Stats


def normalised_rows(
    market: MarketData, windows: WindowSet, stats: Stats, placed: PlacedChunk
) -> tuple[NDArray[np.float32], int]:
    """Return a chunk's rows of the data file, and how many values were too large for float32.

    Each value is computed in float64 and rounded once.
    """
    loaded, padding = LoadedChunk(market, placed.chunk), placed.padding
    kept = np.unpackbits(windows.kept[placed.first_kept_byte :], count=placed.chunk.rows)
    wanted = np.flatnonzero(kept.view(np.bool_)) + loaded.inner.start
    # Padded, because columns that lie a power of two apart evict each other from the CPU cache.
    columns, finite = np.empty((len(stats.mean), len(wanted) + 16), ROW_TYPE), True
    for n, values in enumerate(loaded.values(wanted)):
        if stats.fill is not None:
            values[np.isnan(values)] = stats.fill[n]
        limit = np.inf if stats.clip is None else stats.clip[n]
        finite &= kernels.normalise(values, stats.mean[n], stats.std[n], limit, columns[n, :-16])
    rows, overflows = np.empty((len(wanted), len(columns)), ROW_TYPE), 0
    kernels.transpose(columns, rows)
    del columns
    if not finite:
        overflows = int(np.count_nonzero(np.isinf(rows)))
        np.nan_to_num(rows, copy=False)  # only --missing mean leaves a NaN, and its value is 0
    if len(padding.before):
        rows = np.insert(rows, np.repeat(padding.before, np.diff(padding.total)), 0, axis=0)
    return rows, overflows
