"""Compute labels, with one class for each kind of label.

To add a kind, subclass `Labeller`, list the class in `_LABELLERS`, and give its name, columns and
description in store/format/label_kinds.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.sources.side_tables.label_table import LabelTable
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.pipeline.windows.trading_time import TradingTime
from barstore.pipeline.windows.window_set import WithheldLabels
from barstore.store.base.sorted_arrays import group_starts, offsets_of, ranges, search
from barstore.store.base.units import DAY, SECOND, Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.format.label_kinds import horizon_size
from barstore.store.time.clock import day_text
from barstore.store.time.trading_days import TradingDays

Labels = Iterator[tuple[Floats, Ints]]
"""For each horizon, the labels and their exit times.

An exit without a bar has the time at which it was due, or the end of the last trading day if that
time is not known yet.
"""

_MAX_OFFSET = 0.05  # of a day's VWAP from its closes; adjusting for dividends moves them this far
_MAX_SHIFT = 0.01  # of that offset from entry to exit, which would be a false return
_MAX_FIRST_MOVE = 0.12  # from a day's VWAP to its close, if the day has only one bar


class Decisions(NamedTuple):
    """The decisions of one chunk that need labels."""

    chunk: LoadedChunk
    rows: Ints  # in the chunk
    instruments: Ints
    slots: Ints  # each one's deadline, as a flat index into (days, deadlines of a day)
    new_from: Ints  # for each instrument of the market, the time of its first bar not stored yet
    withheld: WithheldLabels  # the labeller adds to this


class DayPrices(NamedTuple):
    """One price for each of some days, and how far it lies from the closes of that day."""

    price: Floats
    time: Ints  # when the price became known
    offset: Floats  # the logarithm of its ratio to the closes, or NaN if unknown
    noise: Floats  # the offset that moves within the bars can explain


class Labeller(ABC):
    """Computes one kind of label. `table` holds the user's own labels, if there are any."""

    reads_whole_days = False
    """Whether a label needs every bar of a day, and not only the first and the decision bars."""

    def __init__(self, market: MarketData, table: LabelTable | None = None) -> None:
        self._bars, self._columns, self._window = market.bars, market.columns, market.window
        self._deadlines = market.bars.days.deadlines(self._window.at or ())
        self._horizons = list(map(horizon_size, self._window.horizons))
        self._table, self._has_end = table, market.settings.read.end is not None
        self._table_ids = table.ids(market.bars.instruments) if table else np.empty(0, np.int64)

    @property
    def required_columns(self) -> list[int]:
        """The positions of the columns that this kind of label cannot do without."""
        return [self._columns.values.index(name) for name in self._window.label_columns]

    @abstractmethod
    def compute(self, decisions: Decisions) -> Labels:
        """Yield the labels of each horizon, with NaN where there is none."""

    def entries(self, decisions: Decisions) -> tuple[Floats, Ints] | None:
        """Return the price and the time at which each label begins, if it has a price."""
        return None

    def each_horizon(self, decisions: Decisions) -> Labels:
        """Yield what `compute` does, less the labels that --same-day leaves out."""
        if not self._window.same_day:
            yield from self.compute(decisions)
            return
        times, day_ends = decisions.chunk.times[decisions.rows], self._deadlines[:, -1]
        closes = day_ends[day_ends.searchsorted(times)]
        for labels, exits in self.compute(decisions):
            labels[exits > closes] = np.nan
            yield labels, np.where(np.isnan(labels), times, exits)

    def labels(self, decisions: Decisions) -> tuple[Floats, Ints]:
        """Return the labels as (horizons, decisions), and each decision's latest exit time.

        The exits of missing labels count too, or a suspension after a split boundary would decide
        which windows are purged. A decision without any label has no exit time.
        """
        result = np.full((len(self._window.horizons), len(decisions.rows)), np.nan)
        latest = np.full(len(decisions.rows), NOT_A_TIME)
        for row, (labels, exits) in enumerate(self.each_horizon(decisions) if len(latest) else ()):
            result[row] = labels
            np.maximum(latest, exits, out=latest)
        latest[np.isnan(result).all(axis=0)] = NOT_A_TIME
        return result, latest

    def tail_bars_needed(self) -> tuple[Ints, Ints | None]:
        """Say which bars an append needs to complete the labels of recent windows.

        Return each instrument's first bar whose label may still change. Also return the
        deadlines if only the bars next to them are needed, or None if every later bar is.
        """
        bars, days = self._bars, max(self._horizons) + 2
        first = bars.first_from(bars.days.begins(int(bars.calendar[-days:][0])))
        needs_all = self._window.every or self.reads_whole_days
        return first, None if needs_all else self._deadlines[-days:].ravel()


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
            labels = _returns(entry_prices, exit_bars.column(close))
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
            yield _returns(entry_prices, prices), times

    def _opens(self, bars: Ints, stops: Ints) -> tuple[Floats, Ints]:
        rows, exists = self._bars.take(np.minimum(bars, stops - 1)), bars < stops
        prices = np.where(exists, rows.column(*self.required_columns), np.nan)
        return prices, np.where(exists, rows.times(), self._deadlines[-1, -1])


class NextDayLabeller(Labeller):
    """The return from a price on the next trading day to that price one horizon later."""

    @abstractmethod
    def price(self, first: Ints, counts: Ints) -> DayPrices:
        """Return the price of each day, which is given as a range of bars."""

    def entries(self, decisions: Decisions) -> tuple[Floats, Ints]:
        """Return the next trading day's price, and when it became known."""
        days = self._deadlines[:, -1].searchsorted(decisions.chunk.times[decisions.rows])
        return self._day_prices(decisions.chunk, decisions.instruments, days + 1)[:2]

    def compute(self, decisions: Decisions) -> Labels:
        """Yield the returns. Decisions of one instrument and day share theirs."""
        chunk = decisions.chunk
        days = self._deadlines[:, -1].searchsorted(chunk.times[decisions.rows])
        unique = group_starts(decisions.instruments * len(self._deadlines) + days)
        repeats = np.diff(unique, append=len(days))
        days, instruments = days[unique], decisions.instruments[unique]
        entry = self._day_prices(chunk, instruments, days + 1)
        for horizon in self._horizons:
            exit = self._day_prices(chunk, instruments, days + 1 + horizon)
            labels = _returns(entry.price, exit.price)
            wrong = _disagree(entry, exit) & ~np.isnan(labels)
            labels[wrong] = np.nan
            if len(new := np.flatnonzero(wrong & (exit.time >= decisions.new_from[instruments]))):
                at, name = new[0], self._bars.instruments[instruments[new[0]]]
                ratios = " and ".join(
                    f"{np.exp(prices.offset[at]):.4g} times the close on {day_text(day)}"
                    for prices, day in zip(
                        (entry, exit), self._bars.calendar[days[at] + 1 :: horizon], strict=False
                    )
                )
                decisions.withheld.add(int(repeats[new].sum()), f"for {name} it is {ratios}")
            yield np.repeat(labels, repeats), np.repeat(exit.time, repeats)

    def _day_prices(self, chunk: LoadedChunk, instruments: Ints, days: Ints) -> DayPrices:
        day_ends, (prices, offsets, noise) = self._deadlines[:, -1], np.full((3, len(days)), np.nan)
        result = DayPrices(prices, day_ends.take(days, mode="clip"), offsets, noise)
        known = np.flatnonzero(days < len(day_ends))
        first, stop = self._bars.first[instruments[known]], self._bars.stops[instruments[known]]
        first = search(chunk.times_at, first, stop, day_ends[days[known] - 1] + 1)
        counts = search(chunk.times_at, first, stop, day_ends[days[known]] + 1) - first
        if (traded := counts > 0).any():
            for whole, part in zip(result, self.price(first[traded], counts[traded]), strict=True):
                whole[known[traded]] = part
        return result


class NextOpenLabeller(NextDayLabeller):
    """--label next-open."""

    def price(self, first: Ints, counts: Ints) -> DayPrices:
        """Return the open and the time of each day's first bar."""
        rows, zeros = self._bars.take(first), np.zeros(len(first))
        return DayPrices(rows.column(*self.required_columns), rows.times(), zeros, zeros)


class VwapLabeller(NextDayLabeller):
    """--label vwap."""

    reads_whole_days = True

    def price(self, first: Ints, counts: Ints) -> DayPrices:
        """Return each day's amount divided by its volume, and the time of its last bar.

        The offset compares it with the closes, weighted by volume. A bar trades at about the prices
        between the previous close and its own, which gives the noise. The day's first bar has no
        previous close, so its noise follows from its share of the volume.
        """
        rows, starts = self._bars.take(ranges(first, counts)), offsets_of(counts)[:-1]
        amounts, volumes = map(rows.column, self.required_columns)
        close = self._columns.close
        closes = np.full(len(amounts), np.nan) if close is None else rows.column(close)

        def total(values: Floats) -> Floats:
            return np.add.reduceat(np.where(closes > 0, values, 0), starts)

        with np.errstate(all="ignore"):
            if self._columns.factor is not None:
                amounts *= rows.column(self._columns.factor)
            amount, volume = np.add.reduceat(amounts, starts), np.add.reduceat(volumes, starts)
            prices = np.where(volume > 0, amount / volume, np.nan)
            moves = np.nan_to_num(abs(np.diff(closes, prepend=0)))
            moves[starts] = _MAX_FIRST_MOVE * closes[starts] * volumes[starts] / volume
            at_closes = total(closes * volumes)
            offsets, noise = np.log(total(amounts) / at_closes), total(moves * volumes) / at_closes
        return DayPrices(prices, self._bars.times(first + counts - 1), offsets, abs(noise))


class TableLabeller(Labeller):
    """--labels: the user's own values, which are taken to end one horizon after the decision."""

    def compute(self, decisions: Decisions) -> Labels:
        """Look up the labels."""
        table = self._table
        assert table is not None
        local = self._columns.clock.local(decisions.chunk.times[decisions.rows])
        dates = self._bars.days.of_local(local)
        ids = self._table_ids[decisions.instruments]
        labels = table.values_at(dates * DAY if table.daily else local, ids)
        exits, beyond = table_exits(self._bars.days, local, dates, self._horizons[0])
        labels[beyond & self._has_end] = np.nan  # it would reveal what happened after --end
        yield labels, exits


def table_exits(
    days: TradingDays, local: Ints, dates: Ints, horizon: int
) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the exits of the user's own labels, and which of them are after the last bar.

    Beyond the last bar, weekdays stand in for the trading days.
    """
    positions = days.calendar.searchsorted(dates) + horizon
    beyond = np.maximum(positions + 1 - len(days.calendar), 0)
    exit_days = days.calendar[positions - beyond]
    if beyond.any():
        later = np.busday_offset(exit_days.astype("M8[D]"), beyond.clip(max=10_000), "backward")
        exit_days = np.where(beyond > 0, later.astype(np.int64), exit_days)
    return days.moved(local, exit_days), beyond > 0


_LABELLERS = {
    "close": CloseLabeller,
    "next-bar": NextBarLabeller,
    "next-open": NextOpenLabeller,
    "vwap": VwapLabeller,
}


def labeller_class(window: WindowSpec) -> type[Labeller]:
    """Return the class that computes the labels of these settings."""
    return TableLabeller if window.labels else _LABELLERS[window.label]


def _disagree(entry: DayPrices, exit: DayPrices) -> NDArray[np.bool_]:
    """Return where a price is far from its day's closes, or the two are on different scales."""
    with np.errstate(invalid="ignore"):
        far = np.fmax(abs(entry.offset) - entry.noise, abs(exit.offset) - exit.noise) > _MAX_OFFSET
        shift = abs(exit.offset - entry.offset)
        return far | (shift > _MAX_SHIFT + np.hypot(entry.noise, exit.noise))


def _returns(entry: Floats, exit: Floats) -> Floats:
    with np.errstate(all="ignore"):
        labels = exit / entry - 1
    labels[~((entry > 0) & (exit > 0) & np.isfinite(labels))] = np.nan
    return labels
