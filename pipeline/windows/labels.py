"""Compute labels, with one class for each kind of label.

To add a kind, subclass `Labeller`, list the class in `_LABELLERS`, and give its name, columns and
description in store/format/label_kinds.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.store.base.sorted_arrays import group_starts, offsets_of, ranges, search
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.value_table import ValueTable

Labels = Iterator[tuple[Floats, Ints]]
"""For each horizon, the labels and their exit times. The exit time of a NaN label is ignored."""


class Decisions(NamedTuple):
    """The decisions of one chunk that need labels."""

    chunk: LoadedChunk
    rows: Ints  # in the chunk
    instruments: Ints
    slots: Ints  # each one's deadline, as a flat index into (days, deadlines of a day)


class Labeller(ABC):
    """Computes one kind of label. `table` holds the user's own labels, if there are any."""

    reads_whole_days = False
    """Whether a label needs every bar of a day, and not only the first and the decision bars."""

    def __init__(self, market: MarketData, table: ValueTable | None = None) -> None:
        self._bars, self._columns, self._window = market.bars, market.columns, market.window
        self._deadlines = market.bars.days.deadlines(self._window.at or ())
        self._table, self._has_end = table, market.settings.read.end is not None
        self._table_ids = table.ids(market.bars.instruments) if table else np.empty(0, np.int64)

    @property
    def required_columns(self) -> list[int]:
        """The positions of the columns that this kind of label cannot do without."""
        return [self._columns.values.index(name) for name in self._window.label_columns]

    @abstractmethod
    def compute(self, decisions: Decisions) -> Labels:
        """Yield the labels of each horizon, with NaN where there is none."""

    def labels(self, decisions: Decisions) -> tuple[Floats, Ints]:
        """Return the labels as (horizons, decisions), and each decision's latest exit time."""
        result = np.full((len(self._window.horizons), len(decisions.rows)), np.nan)
        latest = np.full(len(decisions.rows), NOT_A_TIME)
        for row, (labels, exits) in enumerate(self.compute(decisions) if len(latest) else ()):
            result[row] = labels
            np.maximum(latest, exits, out=latest, where=~np.isnan(labels))
        return result, latest

    def tail_bars_needed(self) -> tuple[Ints, Ints | None]:
        """Say which bars an append needs to complete the labels of recent windows.

        Return each instrument's first bar whose label may still change. Also return the
        deadlines if only the bars next to them are needed, or None if every later bar is.
        """
        bars, days = self._bars, max(self._window.horizons) + 2
        first = bars.first_from(bars.days.begins(int(bars.calendar[-days:][0])))
        needs_all = self._window.every or self.reads_whole_days
        return first, None if needs_all else self._deadlines[-days:].ravel()


class CloseLabeller(Labeller):
    """The return from the decision's close to the close one horizon later."""

    def compute(self, decisions: Decisions) -> Labels:
        """Yield the returns, or nothing if the bars have no close."""
        if (close := self._columns.close) is None:
            return
        entries = decisions.chunk.bars[decisions.rows]
        entry_prices = self._bars.take(entries).column(close)
        stops = self._bars.stops[decisions.instruments]
        for horizon in self._window.horizons:
            if self._window.every:
                exits = np.where(entries + horizon < stops, entries + horizon, entries)
            else:
                exits = self._daily_exits(decisions, entries, stops, horizon)
            exit_bars = self._bars.take(exits)
            labels = _returns(entry_prices, exit_bars.column(close))
            labels[exits == entries] = np.nan
            yield labels, exit_bars.times()

    def _daily_exits(self, decisions: Decisions, entries: Ints, stops: Ints, horizon: int) -> Ints:
        """Return the same decision `horizon` trading days later, or the entry if there is none."""
        deadlines, times_at, exits = self._deadlines, decisions.chunk.times_at, entries.copy()
        days, slots = np.divmod(decisions.slots, deadlines.shape[1])
        known = np.flatnonzero(days + horizon < len(deadlines))
        day = days[known] + horizon
        last = search(times_at, entries[known], stops[known], deadlines[day, slots[known]] + 1) - 1
        exits[known] = np.where(times_at(last) > deadlines[day - 1, -1], last, entries[known])
        return exits

    def tail_bars_needed(self) -> tuple[Ints, Ints | None]:
        """With --every the horizon counts bars, so the last day and one horizon are enough."""
        if not self._window.every:
            return super().tail_bars_needed()
        last_day = self._bars.first_from(self._bars.days.begins(int(self._bars.calendar[-1])))
        return np.minimum(last_day, self._bars.stops - max(self._window.horizons) - 1), None


class NextDayLabeller(Labeller):
    """The return from a price on the next trading day to that price one horizon later."""

    @abstractmethod
    def price(self, first: Ints, counts: Ints) -> tuple[Floats, Ints]:
        """Return the price of each day, given as a range of bars, and when it became known."""

    def compute(self, decisions: Decisions) -> Labels:
        """Yield the returns. Decisions of one instrument and day share theirs."""
        chunk = decisions.chunk
        days = self._deadlines[:, -1].searchsorted(chunk.times[decisions.rows])
        unique = group_starts(decisions.instruments * len(self._deadlines) + days)
        repeats = np.diff(unique, append=len(days))
        days, instruments = days[unique], decisions.instruments[unique]
        entry_prices, _ = self._day_prices(chunk, instruments, days + 1)
        for horizon in self._window.horizons:
            prices, exits = self._day_prices(chunk, instruments, days + 1 + horizon)
            yield np.repeat(_returns(entry_prices, prices), repeats), np.repeat(exits, repeats)

    def _day_prices(self, chunk: LoadedChunk, instruments: Ints, days: Ints) -> tuple[Floats, Ints]:
        day_ends = self._deadlines[:, -1]
        prices, times = np.full(len(days), np.nan), np.full(len(days), NOT_A_TIME)
        known = np.flatnonzero(days < len(day_ends))
        first, stop = self._bars.first[instruments[known]], self._bars.stops[instruments[known]]
        first = search(chunk.times_at, first, stop, day_ends[days[known] - 1] + 1)
        counts = search(chunk.times_at, first, stop, day_ends[days[known]] + 1) - first
        if (traded := counts > 0).any():
            prices[known[traded]], times[known[traded]] = self.price(first[traded], counts[traded])
        return prices, times


class NextOpenLabeller(NextDayLabeller):
    """--label next-open."""

    def price(self, first: Ints, counts: Ints) -> tuple[Floats, Ints]:
        """Return the open and the time of each day's first bar."""
        return self._bars.take(first).column(*self.required_columns), self._bars.times(first)


class VwapLabeller(NextDayLabeller):
    """--label vwap."""

    reads_whole_days = True

    def price(self, first: Ints, counts: Ints) -> tuple[Floats, Ints]:
        """Return each day's amount divided by its volume, and the time of its last bar."""
        rows, starts = self._bars.take(ranges(first, counts)), offsets_of(counts)[:-1]
        amounts, volumes = map(rows.column, self.required_columns)
        with np.errstate(all="ignore"):
            if self._columns.factor is not None:
                amounts *= rows.column(self._columns.factor)
            amount, volume = np.add.reduceat(amounts, starts), np.add.reduceat(volumes, starts)
            prices = np.where(volume > 0, amount / volume, np.nan)
        return prices, self._bars.times(first + counts - 1)


class TableLabeller(Labeller):
    """--labels: the user's own values, which are taken to end one horizon after the decision."""

    def compute(self, decisions: Decisions) -> Labels:
        """Look up the labels. Beyond the last bar, weekdays stand in for the trading days."""
        table, calendar = self._table, self._bars.calendar
        assert table is not None
        local = self._columns.clock.local(decisions.chunk.times[decisions.rows])
        dates = self._bars.days.of_local(local)
        ids = self._table_ids[decisions.instruments]
        found = table.find(dates * DAY if table.daily else local, ids)
        labels = np.where(found < 0, np.nan, table.values[found])
        days = calendar.searchsorted(dates) + self._window.horizons[0]
        beyond = np.maximum(days + 1 - len(calendar), 0)
        exit_days = calendar[days - beyond]
        if self._has_end:
            labels[beyond > 0] = np.nan  # such a label would reveal what happened after --end
        elif beyond.any():
            later = np.busday_offset(exit_days.astype("M8[D]"), beyond.clip(max=10_000), "backward")
            exit_days = np.where(beyond > 0, later.astype(np.int64), exit_days)
        yield labels, self._bars.days.moved(local, exit_days)


_LABELLERS = {"close": CloseLabeller, "next-open": NextOpenLabeller, "vwap": VwapLabeller}


def labeller_class(window: WindowSpec) -> type[Labeller]:
    """Return the class that computes the labels of these settings."""
    return TableLabeller if window.labels else _LABELLERS[window.label]


def _returns(entry: Floats, exit: Floats) -> Floats:
    with np.errstate(all="ignore"):
        labels = exit / entry - 1
    labels[~((entry > 0) & (exit > 0) & np.isfinite(labels))] = np.nan
    return labels
