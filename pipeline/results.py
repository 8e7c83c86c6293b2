"""What a survey found, ready for use: a chunk's normalised rows, and all windows in time order."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.chunks import LoadedChunk
from barstore.pipeline.market import Market
from barstore.pipeline.settings import WindowSpec
from barstore.pipeline.survey import PlacedChunk, Survey
from barstore.store.base.sorted_arrays import offsets_of, ranges, search, time_order, time_slices
from barstore.store.base.units import Ints
from barstore.store.format.manifest import ROW_TYPE, Stats
from barstore.store.time.clock import EARLIEST


def chunk_rows(
    market: Market, window: WindowSpec, survey: Survey, placed: PlacedChunk, stats: Stats
) -> tuple[NDArray[np.float32], int]:
    """Its stretch of the data file, and how many cells were too large for float32."""
    loaded, padding = LoadedChunk(market, window, placed.chunk), placed.padding
    kept = np.unpackbits(survey.kept[placed.first_flag :], count=placed.chunk.rows)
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


@dataclass(frozen=True, eq=False)
class Stretch:
    """Of all windows, in the store's order."""

    first: int
    places: Ints  # in Survey.windows
    instruments: NDArray[np.int32]  # places in TimeOrder.instruments


class TimeOrder:
    """Merges the instruments' windows, one span of time at a time."""

    def __init__(
        self,
        market: Market,
        survey: Survey,
        most: int,
        since: int = EARLIEST,
        others: Iterable[str] = (),
    ) -> None:
        """Only those from the time `since` on. `others` are instruments of earlier windows."""
        self._times, offsets = survey.windows["time"], offsets_of(survey.window_counts)
        firsts = search(self._times.__getitem__, offsets[:-1], offsets[1:], since)
        present = np.flatnonzero(firsts < offsets[1:])
        self._firsts, self._stops = firsts[present], offsets[1:][present]
        names = [market.bars.instruments[n] for n in present]
        self.instruments = sorted({*names, *others})
        self._ids = np.array([bisect_left(self.instruments, name) for name in names], np.int32)
        self.count = int((counts := self._stops - self._firsts).sum())
        self.spans = time_slices(self._times.__getitem__, self._firsts, counts, most)

    def stretch(self, span: tuple[int, int]) -> Stretch:
        firsts, stops, times_at = self._firsts, self._stops, self._times.__getitem__
        starts = search(times_at, firsts, stops, span[0])
        sizes = search(times_at, starts, stops, span[1]) - starts
        places = ranges(starts, sizes)
        order = time_order(self._times[places]) if len(places) else places
        instruments = np.repeat(self._ids, sizes)
        return Stretch(int((starts - firsts).sum()), places[order], instruments[order])
