"""Infer the bar length, the stamp and the sessions, from the first trading days only.

Later bars must not change earlier windows, so they have no say. A store records the result, and
every later command uses the record.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.formatting import duration, listed
from barstore.pipeline.bars import trading_hours
from barstore.pipeline.bars.exchange_calendar import Schedule
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.sources.parsing.column_names import BAR_STARTS, folded
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, HOUR, SECOND, Ints
from barstore.store.tail import BarInterval
from barstore.store.time.clock import LATEST, clock_text, day_number

_MAX_DAYS = 10
_SAMPLE_BARS = 1 << 16
_CONVINCING_STEPS = 12  # thin trading hardly ever gives this many equal gaps by chance


class TimeInference:
    """Fills in `spec` and `interval` where neither the user nor a `recorded` interval does.

    It reads all instruments, up to the first day that brings no new time of day.
    """

    def __init__(
        self, market: MarketData, recorded: BarInterval | None, until: int, notes: list[str]
    ) -> None:
        self._market, self._notes, self.spec = market.whole, notes, market.settings.market
        self._inferred, self._last_time = list[str](), self._find_first_days(until)
        given = self.spec.bar_length and round(self.spec.bar_length.total_seconds()) * SECOND
        step = self._step = given or (recorded.step if recorded else self._bars.bar_length())
        if not self.spec.stamp and (self.spec.resample or market.schedule) and 0 < step < DAY:
            self._infer_stamp(market.schedule)
        if self.spec.stamp == "start" and not step:
            raise InputError("--stamp start needs two bars of an instrument, or else --bar-length")
        if self.spec.resample and not recorded:
            self._check_resample(round(self.spec.resample.total_seconds()) * SECOND)
        # A bar at the day's very start is its opening auction, unless trading continued up to it.
        lead = (market.bars.days.rule.start - self._times_of_day) % DAY
        continuous = recorded.closed if recorded else ((lead > 0) & (lead <= max(HOUR, step))).any()
        closed = self.spec.stamp == "start" or (self.spec.stamp == "end" and bool(continuous))
        self.interval = BarInterval(step, closed)

    def infer_sessions(self) -> None:
        """Fill in --sessions: the periods of the day that have bars."""
        stamp = self.spec.stamp
        if not stamp and (periods := trading_hours.active_periods(self._times_of_day, self._step)):
            firsts, lasts = np.array(periods).T
            if (stamp := trading_hours.guess_stamp(firsts, lasts, self._step)) == "start":
                self._notes.append(
                    "these bars seem to have the time of their start; add --stamp start, or a "
                    "decision is made one bar after its time"
                )
        start, shift = self._bars.days.rule.start, self._step * (stamp == "start")
        active = trading_hours.active_periods((self._times_of_day + shift) % DAY, self._step)
        found = trading_hours.sessions_of(active, self._step) or [(start, start)]
        texts = [f"{clock_text(first)}-{clock_text(last)}" for first, last in found]
        self.spec = replace(self.spec, sessions=tuple(texts))
        self._inferred.append("sessions")
        self._notes.append(f"the sessions are taken to be {listed(texts)}; --sessions sets them")

    def to_json(self) -> dict[str, Any]:
        """Return the report's `market_time`."""
        until = self._last_time and self._market.columns.clock.text(self._last_time)
        step, closed = self.interval
        inferred = {"inferred": self._inferred, "inferred_until": until}
        return {"bar_length": step, "closed": closed, **inferred}

    def _find_first_days(self, until: int) -> int | None:
        """Select their bars, and return their last time, or None if the bars end too soon."""
        bars, end, seen = self._market.bars, self._market.settings.read.end, set[int]()
        days = bars.calendar[bars.calendar <= day_number(end)] if end else bars.calendar
        for count, day in enumerate((days if len(days) else bars.calendar).tolist(), 1):
            stop = bars.days.begins(day + 1)
            counts = bars.first_from(min(stop, until + 1)) - bars.first
            self._bars = replace(bars, first=bars.first[counts > 0], counts=counts[counts > 0])
            self._times_of_day = self._bars.times_of_day(_SAMPLE_BARS)
            times = set(self._times_of_day.tolist())
            if count == _MAX_DAYS or (len(seen) > 1 and seen >= times):
                return stop - 1 if count < len(days) else None
            seen |= times
        return None

    def _infer_stamp(self, schedule: Schedule | None) -> None:
        market, step = self._market, self._step
        stamp = "start" if folded(market.columns.time) in BAR_STARTS else None
        if schedule:
            stamp = stamp or schedule.hours.stamp_of(self._times_of_day)
        if active := trading_hours.active_periods(self._times_of_day, step):
            firsts, lasts = np.array(active).T
            stamp = stamp or trading_hours.guess_stamp(firsts, lasts, step)
        elif not stamp and step < HOUR // 2:  # trading never stops, so only the first bar can tell
            first = self._bars.times(self._bars.first).min(keepdims=True)
            times = np.append(first, market.columns.clock.local(first)) % DAY
            stamp = "end" if step in times else "start" if 0 in times % HOUR else None
        if not stamp:
            raise InputError(
                f"nothing shows whether these bars of {duration(step / SECOND)} have the "
                "time of their start or of their end; say which with --stamp"
            )
        self.spec = replace(self.spec, stamp=stamp)
        self._inferred.append("stamp")
        self._notes.append(f"a bar's time is taken to be its {stamp}; --stamp changes that")

    def _check_resample(self, span: int) -> None:
        if span < self._step or span % max(
            int(np.gcd.reduce([*self._bars.steps(), self._step])), 1
        ):
            raise SettingsError(
                f"--resample {duration(span / SECOND)} is not a whole number of these bars, which "
                f"are {duration(self._step / SECOND)} long; choose a multiple of that"
            )


def check_bar_length(market: MarketData, owner: Ints, times: Ints, length: int) -> None:
    """Raise if some of these bars, ordered by instrument and time, have another `length`.

    That shows as a series of days on which half of the steps between bars equal the shortest one.
    """
    if not len(rows := np.flatnonzero(owner[1:] == owner[:-1]) + 1):
        return
    steps, days = times[rows] - times[rows - 1], market.bars.days
    steps[steps % DAY == 0] = max(length, DAY)  # daily bars skip weekends
    periods = days.rule.periods(days.clock.local(times[rows]))
    starts = group_starts(owner[rows] * (LATEST // DAY) + periods)
    shortest, counts = np.minimum.reduceat(steps, starts), np.diff(starts, append=len(steps))
    equal = np.add.reduceat(steps == np.repeat(shortest, counts), starts, dtype=np.int64)
    other = np.where((2 * equal >= counts) & (shortest != length), shortest, 0)
    series = group_starts(other)
    if len(found := series[np.add.reduceat(equal * (other > 0), series) >= _CONVINCING_STEPS]):
        row, lengths = rows[starts[found[0]]], sorted([length, int(other[found[0]])])
        raise InputError(
            f"the bars are taken to be {duration(length / SECOND)} long, but those of "
            f"{market.bars.instruments[owner[row]]} are {duration(other[found[0]] / SECOND)} apart "
            f"at {days.clock.text(int(times[row]))}, so their start times do not show when they "
            "end; say how long they are with --bar-length. If they do differ, give the longest "
            f"(--bar-length {duration(lengths[1] / SECOND).replace(' ', '')}), so that no bar is "
            "used before it ends"
        )
