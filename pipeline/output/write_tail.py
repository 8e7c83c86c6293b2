"""Choosing the bars that a store keeps for its next append.

Those are each instrument's last `lookback`; the bars that give a recent window its label, or
that decide on the last day, since more of that day may come; and those whose values fill gaps.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.output.bar_hashes import StoredInstruments
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.find_windows import WindowSet
from barstore.store.base.sorted_arrays import group_starts, groups, offsets_of, ranges, search
from barstore.store.base.units import Ints
from barstore.store.format.index_layout import counts_bars
from barstore.store.tail import AppendState, BarInterval, TailRows, write_tail


def open_from(market: MarketData) -> int:
    return market.bars.days.begins(int(market.bars.calendar[-1]))


def keep_tail(
    space: Workspace,
    path: Path,
    market: MarketData,
    window: WindowSpec,
    window_set: WindowSet,
    stored_instruments: StoredInstruments,
    interval: BarInterval,
    windows: int,
) -> None:
    """`windows` is the number in the store."""
    bars, columns = market.bars, market.columns
    needed = {*(window.features or ()), "close", *window.label_columns}
    places = [n for n, name in enumerate(columns.values) if name in needed or n == columns.factor]
    totals = bars.counts if market.earlier is None else bars.counts + market.earlier
    by_name, rule = dict(zip(bars.instruments, totals.tolist(), strict=True)), bars.days.rule
    ends, times_at = offsets_of(window_set.window_counts), window_set.windows["time"].__getitem__
    unsettled = ends[1:] - search(times_at, ends[:-1], ends[1:], open_from(market))
    memory = AppendState(
        instruments=list(stored_instruments.last),
        last_read=list(stored_instruments.last.values()),
        totals=[by_name.get(name, 0) for name in stored_instruments.last],
        values=[columns.values[n] for n in places],
        step=interval.step,
        closed=interval.closed,
        zone=columns.clock.zone,
        offsets=sorted([*key, *span[:2]] for key, span in market.tally.offsets.seen.items()),
        day_start=rule.start,
        day_closed=rule.closed,
        day_marks=sorted(bars.day_codes),
        known_days=None if rule.known is None or not rule.has_nights else rule.known.tolist(),
        read_from=market.read_from,
        open_from=open_from(market),
        settled=windows - int(unsettled.sum()),
    )
    ids, chooser = (
        stored_instruments.ids(bars.instruments),
        _Chooser(market, window, space.budget.chunk_rows),
    )

    def batches() -> Iterator[TailRows]:
        for chosen in chooser.bars():
            owner, rows = bars.first.searchsorted(chosen, "right") - 1, bars.take(chosen)
            times, (starts, lengths) = rows.times(), np.full((2, len(chosen)), -1)
            recent = np.flatnonzero(chosen >= chooser.pending[owner])
            low, high = ends[owner[recent]], ends[owner[recent] + 1]
            at = search(times_at, low, high, times[recent])
            recent, at = recent[at < high], at[at < high]
            found = window_set.windows[at]
            decides = found["time"] == times[recent]
            starts[recent[decides]] = found["start"][decides]
            lengths[recent[decides]] = found["bars"][decides] if window.padded else window.lookback
            yield TailRows(ids[owner], times, starts, lengths, list(rows.columns(places)))

    write_tail(path, memory, batches())


class _Chooser:
    def __init__(self, market: MarketData, window: WindowSpec, most: int) -> None:
        self._market, self._window, self._most = market, window, most
        bars, horizon = market.bars, max(window.horizons)
        self._stops = stops = bars.first + bars.counts
        self._deadlines = np.empty(0, np.int64)
        if counts_bars(window.to_json()):
            last_day = search(bars.times, bars.first, stops, open_from(market))
            self.pending = whole = np.minimum(last_day, stops - horizon - 1)
        else:
            first_day = int(bars.calendar[-horizon - 2 :][0])
            self.pending = whole = search(
                bars.times, bars.first, stops, bars.days.begins(first_day)
            )
            if not window.every and window.label != "vwap":  # then a few bars of each day will do
                self._deadlines = bars.days.deadlines(window.at or ())[-horizon - 2 :].ravel()
                whole = stops
        self._unbroken = np.maximum(np.minimum(whole, stops - window.lookback), bars.first)

    def bars(self) -> Iterator[Ints]:
        bars, counts = self._market.bars, self._stops - self._unbroken
        for own in groups(counts + 2 * len(self._deadlines), self._most):
            some = np.arange(own.start, own.stop)
            owner = np.repeat(some, len(self._deadlines))
            wanted = np.tile(self._deadlines + 1, len(some))
            after = search(bars.times, self.pending[owner], self._stops[owner], wanted)
            single = np.concatenate([after - 1, after, self.pending[some]])
            owner = np.concatenate([owner, owner, some])
            single = single[
                (single >= np.maximum(self.pending, bars.first)[owner])
                & (single < self._unbroken[owner])
            ]
            parts = [ranges(self._unbroken[some], counts[some]), single, *self._fillers(some)]
            chosen = np.sort(np.concatenate(parts))
            chosen = chosen[group_starts(chosen)]
            yield from (chosen[n : n + self._most] for n in range(0, len(chosen), self._most))

    def _fillers(self, some: Ints) -> Iterator[Ints]:
        """For each feature, the last bar with a value, at or before the unbroken ones."""
        market, bars = self._market, self._market.bars
        for name in self._window.features or () if self._window.missing == "ffill" else ():
            column = market.columns.values.index(name)
            first, stop, reach = bars.first[some], self._unbroken[some] + 1, 1
            while len(first) and market.missing[column]:
                start = np.maximum(stop - reach, first)
                looked = ranges(start, stop - start)
                known = np.where(np.isnan(bars.take(looked).column(column)), -1, looked)
                found = np.maximum.reduceat(known, offsets_of(stop - start)[:-1])
                yield found[found >= 0]
                further = (found < 0) & (start > first)
                first, stop = first[further], start[further]
                reach = min(4 * reach, self._most // max(len(first), 1) + 1)
