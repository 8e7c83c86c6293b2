"""Apply --at or --every to the bars of a chunk, and notice decisions that drift apart."""

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.windows import decisions
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.trading_time import market_hours, on_the_clock
from barstore.pipeline.windows.window_set import WindowSet
from barstore.store.base.sorted_arrays import TimesAt, offsets_of, search
from barstore.store.base.units import DAY, Ints

_SAMPLED_TIMES, _SAMPLED_INSTRUMENTS = 15, 64


class DecisionRule:
    """Finds a market's decision bars."""

    def __init__(self, market: MarketData) -> None:
        self._window, self._clock = market.window, market.bars.days.clock
        self._deadlines = market.bars.days.deadlines(market.window.at or ())
        self._hours = market_hours(market) if market.window.every_span else None

    def find(self, loaded: LoadedChunk, omitted_bars: Ints | int = 0) -> tuple[Ints, Ints]:
        """Return the rows of the decision bars, and their slots as `Decisions` defines them.

        `omitted_bars` are the stored bars of each instrument that are not among those at hand.
        """
        window = self._window
        if self._hours and (span := window.every_span):
            ends = np.flatnonzero(on_the_clock(self._clock.local(loaded.times), self._hours, span))
        elif every := window.every_bars:
            first = loaded.chunk.first_loaded + omitted_bars
            ends = decisions.every_decisions(loaded.offsets, first, window.lookback, every)
        else:
            return decisions.daily_decisions(loaded.times, loaded.offsets, self._deadlines)
        return ends, np.zeros_like(ends)


def drifting_decisions(market: MarketData, windows: WindowSet) -> list[str]:
    """Return a note if a typical decision is shared by few of the instruments that trade then."""
    rng, bars, offsets = np.random.default_rng(0), market.bars, offsets_of(windows.counts)
    if len(ids := np.flatnonzero(windows.counts)) < 2:
        return []
    ids = rng.permutation(ids)[:_SAMPLED_INSTRUMENTS]
    owners = np.resize(ids, _SAMPLED_TIMES)
    times = np.repeat(
        windows.times_at(rng.integers(offsets[owners], offsets[owners + 1])), len(ids)
    )
    ids = np.tile(ids, _SAMPLED_TIMES)

    def present(times_at: TimesAt, first: Ints, stops: Ints) -> Mask:
        at = search(times_at, first, stops, times)
        return np.asarray(times_at(np.minimum(at, stops - 1)) == times).reshape(_SAMPLED_TIMES, -1)

    deciding = present(windows.times_at, offsets[ids], offsets[ids + 1])
    first, last = windows.times_at(offsets[ids]), windows.times_at(offsets[ids + 1] - 1)
    trading = present(bars.times, bars.first[ids], bars.stops[ids])
    trading &= ((first <= times) & (times <= last)).reshape(trading.shape)
    shares = deciding.sum(axis=1) / trading.sum(axis=1)
    if (share := np.sort(shares)[_SAMPLED_TIMES // 2]) > 0.75:
        return []
    instead = "a span such as --every 30m" if bars.bar_length() < DAY else "--every 1"
    return [
        f"--every {market.window.every} counts each instrument's own bars, and their decisions "
        f"have drifted apart: about {share:.0%} of the instruments with a bar at a decision time "
        f"decide then; for cross-sections, use {instead}"
    ]
