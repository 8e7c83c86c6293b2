"""Labels and their exits."""

from collections.abc import Iterator

import numpy as np

from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.windows.chunks import LoadedChunk
from barstore.store.base.sorted_arrays import TimesAt, group_starts, offsets_of, ranges, search
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.index import NOT_A_TIME
from barstore.store.value_table import ValueTable

NO_EXIT = -1

Labels = Iterator[tuple[Floats, Ints]]
"""For each horizon, the labels and their exit times. An exit without a label means nothing."""


def bar_exits(decisions: Ints, stops: Ints, horizon: int) -> Ints:
    """The bar `horizon` bars after each decision, if that is before its instrument's stop."""
    return np.where(decisions + horizon < stops, decisions + horizon, NO_EXIT)


def daily_exits(
    times_at: TimesAt, decisions: Ints, stops: Ints, slots: Ints, deadlines: Ints, horizon: int
) -> Ints:
    """The bar that decides the same slot `horizon` trading days later, on that very day."""
    days, slot = np.divmod(slots, deadlines.shape[1])
    known = np.flatnonzero(days + horizon < len(deadlines))
    day = days[known] + horizon
    found = search(times_at, decisions[known], stops[known], deadlines[day, slot[known]] + 1) - 1
    exits = np.full(len(decisions), NO_EXIT)
    exits[known] = np.where(times_at(found) > deadlines[day - 1, -1], found, NO_EXIT)
    return exits


def returns(entry: Floats, exit: Floats) -> Floats:
    with np.errstate(all="ignore"):
        labels = exit / entry - 1
    labels[~((entry > 0) & (exit > 0) & np.isfinite(labels))] = np.nan
    return labels


class Labeller:
    def __init__(
        self, market: MarketData, settings: BuildSettings, given: ValueTable | None
    ) -> None:
        self._bars, self._columns, self._window = market.bars, market.columns, settings.window
        self._deadlines = market.bars.days.deadlines(self._window.at or ())
        self._given, self._has_end = given, settings.read.end is not None
        self._given_ids = given.ids(market.bars.instruments) if given else np.empty(0, np.int64)

    def labels(
        self, loaded: LoadedChunk, ends: Ints, owner: Ints, slots: Ints
    ) -> tuple[Floats, Ints]:
        """(horizons, windows) labels of the decisions at these rows, and each one's latest exit."""
        found = np.full((len(self._window.horizons), len(ends)), np.nan)
        latest = np.full(len(ends), NOT_A_TIME)
        instruments = loaded.instruments.start + owner
        if not len(ends):
            return found, latest
        if self._given is not None:
            each = self._from_file(self._given, loaded.times[ends], instruments)
        elif self._window.label == "close":
            each = self._between_closes(loaded, loaded.bars[ends], loaded.stops[owner], slots)
        else:
            each = self._between_days(loaded, loaded.times[ends], instruments)
        for row, (labels, exits) in enumerate(each):
            found[row] = labels
            np.maximum(latest, exits, out=latest, where=~np.isnan(labels))
        return found, latest

    def _between_closes(
        self, loaded: LoadedChunk, decisions: Ints, stops: Ints, slots: Ints
    ) -> Labels:
        if (close := self._columns.close) is None:
            return
        entry = self._bars.take(decisions).column(close)
        for horizon in self._window.horizons:
            if self._window.every:
                exits = bar_exits(decisions, stops, horizon)
            else:
                exits = daily_exits(
                    loaded.times_at, decisions, stops, slots, self._deadlines, horizon
                )
            absent = exits == NO_EXIT
            at_exit = self._bars.take(np.where(absent, decisions, exits))
            labels = returns(entry, at_exit.column(close))
            labels[absent] = np.nan
            yield labels, at_exit.times()

    def _between_days(self, loaded: LoadedChunk, times: Ints, instruments: Ints) -> Labels:
        """Bought on the trading day after the decision, and sold `horizon` days after that."""
        days = self._deadlines[:, -1].searchsorted(times)
        once = group_starts(instruments * len(self._deadlines) + days)
        repeats, days, instruments = np.diff(once, append=len(days)), days[once], instruments[once]
        entry, _ = self._day_prices(loaded, instruments, days + 1)
        for horizon in self._window.horizons:
            prices, exits = self._day_prices(loaded, instruments, days + 1 + horizon)
            yield np.repeat(returns(entry, prices), repeats), np.repeat(exits, repeats)

    def _day_prices(
        self, loaded: LoadedChunk, instruments: Ints, days: Ints
    ) -> tuple[Floats, Ints]:
        """The open or the VWAP on these trading days, and when each became known."""
        bars, day_ends = self._bars, self._deadlines[:, -1]
        prices, times = np.full(len(days), np.nan), np.full(len(days), NOT_A_TIME)
        known = np.flatnonzero(days < len(day_ends))
        first = bars.first[instruments[known]]
        stop = first + bars.counts[instruments[known]]
        first = search(loaded.times_at, first, stop, day_ends[days[known] - 1] + 1)
        counts = search(loaded.times_at, first, stop, day_ends[days[known]] + 1) - first
        known, first, counts = known[counts > 0], first[counts > 0], counts[counts > 0]
        if not len(known):
            return prices, times
        columns = [self._columns.values.index(name) for name in self._window.label_columns]
        if self._window.label == "next-open":
            prices[known], times[known] = bars.take(first).column(columns[0]), bars.times(first)
        else:
            rows, starts = bars.take(ranges(first, counts)), offsets_of(counts)[:-1]
            with np.errstate(all="ignore"):
                amounts, volumes = map(rows.column, columns)
                if self._columns.factor is not None:
                    amounts *= rows.column(self._columns.factor)
                amount, volume = (np.add.reduceat(own, starts) for own in (amounts, volumes))
                prices[known] = np.where(volume > 0, amount / volume, np.nan)
            times[known] = bars.times(first + counts - 1)
        return prices, times

    def _from_file(self, given: ValueTable, times: Ints, instruments: Ints) -> Labels:
        clock, calendar = self._columns.clock, self._bars.calendar
        local = clock.local(times)
        dates = self._bars.days.of_local(local)
        places = given.find(dates * DAY if given.daily else local, self._given_ids[instruments])
        labels = np.where(places < 0, np.nan, given.values[places])
        days = calendar.searchsorted(dates) + self._window.horizons[0]
        beyond = np.maximum(days + 1 - len(calendar), 0)
        exit_days = calendar[days - beyond]
        if self._has_end:
            labels[beyond > 0] = np.nan  # it would tell of what happened after --end
        elif beyond.any():  # the calendar is not known that far, so weekdays stand in
            later = np.busday_offset(
                exit_days.astype("M8[D]"), np.minimum(beyond, 10_000), "backward"
            )
            exit_days = np.where(beyond > 0, later.astype(np.int64), exit_days)
        yield labels, self._bars.days.moved(local, exit_days)
