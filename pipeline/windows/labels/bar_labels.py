"""Labels that are measured between two bars: `--label close` and `--label next-bar`."""

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.sources.side_tables.label_table import LabelTable
from barstore.pipeline.windows.labels.labeller import Decisions, Labeller, Labels, returns_between
from barstore.pipeline.windows.trading_time import TradingTime
from barstore.store.base.sorted_arrays import search
from barstore.store.base.units import SECOND, Floats, Ints


class BarLabeller(Labeller):
    """The return between the prices of two bars. Its horizon may be bars or trading time."""

    def __init__(self, market: MarketData, table: LabelTable | None = None) -> None:
        super().__init__(market, table)
        self._last_day = market.last_day_begins
        self._time = TradingTime.of(market) if isinstance(self._window.horizons[0], str) else None

    def tail_bars_needed(self) -> tuple[Ints, Ints | None]:
        """Unless the horizon counts days, the last day and one horizon are enough."""
        bars, longest = self._bars, max(self._horizons)
        last_day = bars.first_from(self._last_day)
        if time := self._time:
            settled = np.minimum(bars.times(bars.stops - 1), self._last_day)
            first = bars.first_from(time.moved(settled, -longest * SECOND)) - 2
        elif self._window.horizon_in_bars:
            first = bars.stops - longest - 1
        else:
            return super().tail_bars_needed()
        return np.minimum(last_day, first), None


class CloseLabeller(BarLabeller):
    """The return from the decision's close to the close one horizon later."""

    def entries(self, decisions: Decisions) -> tuple[Floats, Ints] | None:
        """Return the close and the time of the decision bars."""
        if (close := self._columns.close) is None:
            return None
        rows = self._bars.take(decisions.chunk.bars[decisions.rows])
        return rows.column(close), decisions.chunk.times[decisions.rows]

    def compute(self, decisions: Decisions) -> Labels:
        """Yield the returns, or nothing if the bars have no close."""
        if (close := self._columns.close) is None:
            return
        entries = decisions.chunk.bars[decisions.rows]
        entry_prices = self._bars.take(entries).column(close)
        stops = self._bars.stops[decisions.instruments]
        for horizon in self._horizons:
            if self._time:
                due = self._time.moved(decisions.chunk.times[decisions.rows], horizon * SECOND)
                exits, due = self._timed_exits(decisions, entries, stops, due)
            elif self._window.every:
                exits = np.where(entries + horizon < stops, entries + horizon, entries)
                due = self._deadlines[-1, -1]
            else:
                exits, due = self._daily_exits(decisions, entries, stops, horizon)
            exit_bars = self._bars.take(exits)
            labels = returns_between(entry_prices, exit_bars.column(close))
            labels[absent := exits == entries] = np.nan
            yield labels, np.where(absent, due, exit_bars.times())

    def _timed_exits(
        self, decisions: Decisions, entries: Ints, stops: Ints, due: Ints
    ) -> tuple[Ints, Ints]:
        """Return the last bar by the time `due` on that time's day (or the entry), and that time.

        On the last day more bars may come, so there the instrument must have reached that time.
        """
        times_at, day_ends = decisions.chunk.times_at, self._deadlines[:, -1]
        last = search(times_at, entries, stops, due + 1) - 1
        times, days = times_at(last), day_ends.searchsorted(due)
        is_reached = (due < self._last_day) | (times == due) | (last + 1 < stops)
        is_exit = is_reached & (day_ends.searchsorted(times) == days)
        return np.where(is_exit, last, entries), np.minimum(due, day_ends[-1])

    def _daily_exits(
        self, decisions: Decisions, entries: Ints, stops: Ints, horizon: int
    ) -> tuple[Ints, Ints]:
        """Return the same decision `horizon` days later (or the entry), and when it is due."""
        deadlines, times_at, exits = self._deadlines, decisions.chunk.times_at, entries.copy()
        days = decisions.slots // deadlines.shape[1]
        known = np.flatnonzero(days + horizon < len(deadlines))
        day = days[known] + horizon
        due = deadlines.take(decisions.slots + horizon * deadlines.shape[1], mode="clip")
        last = search(times_at, entries[known], stops[known], due[known] + 1) - 1
        exits[known] = np.where(times_at(last) > deadlines[day - 1, -1], last, entries[known])
        return exits, due


class NextBarLabeller(BarLabeller):
    """The return from the next bar's open to the first open that is at least one horizon later."""

    def entries(self, decisions: Decisions) -> tuple[Floats, Ints]:
        """Return the open and the time of each next bar. The price is NaN if there is none."""
        bars, stops = decisions.chunk.bars[decisions.rows], self._bars.stops[decisions.instruments]
        return self._opens(bars + 1, stops)

    def compute(self, decisions: Decisions) -> Labels:
        """Yield the returns."""
        bars, stops = decisions.chunk.bars[decisions.rows], self._bars.stops[decisions.instruments]
        entry_prices, entry_times = self.entries(decisions)
        for horizon in self._horizons:
            if self._time:
                due = self._time.moved(entry_times, horizon * SECOND)
                exits = search(decisions.chunk.times_at, bars + 1, stops, due)
            else:
                exits = bars + 1 + horizon
            prices, times = self._opens(exits, stops)
            yield returns_between(entry_prices, prices), times

    def _opens(self, bars: Ints, stops: Ints) -> tuple[Floats, Ints]:
        rows, exists = self._bars.take(np.minimum(bars, stops - 1)), bars < stops
        prices = np.where(exists, rows.column(*self.required_columns), np.nan)
        return prices, np.where(exists, rows.times(), self._deadlines[-1, -1])
