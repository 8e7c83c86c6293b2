"""Assign times to trading days, which may start on the evening before."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import distinct, group_starts
from barstore.store.base.units import DAY, HOUR, Ints
from barstore.store.time.clock import EARLIEST, Clock, time_of_day

DAWN = 7 * HOUR
"""The local time of day by which the night session of every exchange has ended."""


@dataclass(frozen=True, eq=False)
class DayRule:
    """Cuts local time into periods of 24 hours that begin at `start`.

    A period has the number of the calendar day in which most of it lies. It is usually a trading
    day, but a period with only a night session belongs to the next trading day.
    """

    start: int = 0  # the local time of day, in microseconds
    closed: bool = False  # whether a bar exactly at `start` belongs to the period before
    known: Ints | None = None  # the trading days, if they are known from more than these bars

    @property
    def has_nights(self) -> bool:
        """Whether a trading day starts on the calendar day before, that is, after noon."""
        return self.start > DAY // 2

    @property
    def shift(self) -> int:
        """The microseconds to add to a local time so that each period starts at midnight."""
        return DAY * self.has_nights - self.start - self.closed

    def periods(self, local: Ints) -> Ints:
        """Return the period of each local time."""
        return (local + self.shift if self.shift else local) // DAY

    def is_night(self, local: Ints) -> NDArray[np.bool_]:
        """Return a mask of the local times in a night session, from `start` until DAWN."""
        return ((local + self.shift) % DAY <= DAWN + self.shift) & self.has_nights

    def day_codes(self, local: Ints) -> list[int]:
        """Return codes for the nights and days in which these local times lie.

        The code is `2 * period` for a night and `2 * period + 1` for a day.
        """
        if not self.has_nights:
            return [2 * period + 1 for period in distinct(self.periods(local))]
        return distinct(2 * self.periods(local) + ~self.is_night(local))

    def trading_days(self, day_codes: set[int], clock: Clock) -> "TradingDays":
        """Return the trading days of bars that have these codes.

        A night with no day session after it, as on a Friday or before a holiday, belongs to the
        next trading day. If the bars end with a night, that day is not known yet. The next weekday
        is then assumed, unless the market also trades at weekends. Several nights at the end
        belong to one day, unless the market trades mostly at night.
        """
        codes = np.array(sorted(day_codes), np.int64)
        periods, days = codes // 2, codes[codes % 2 == 1] // 2
        if self.has_nights:
            has_day_sessions = 2 * len(days) > len(np.unique(periods))
            days = days if self.known is None else self.known
            beyond = periods[periods > days.max(initial=periods.min(initial=0) - 1)].astype("M8[D]")
            beyond = beyond[-1:] if has_day_sessions else beyond
            if np.is_busday(days.astype("M8[D]")).all():
                beyond = np.busday_offset(beyond, 0, "forward")
            days = np.append(days, beyond.astype(np.int64))
        period_days = days[days.searchsorted(periods)]
        starts = group_starts(period_days)
        return TradingDays(period_days[starts], periods[starts], self, clock)


@dataclass(frozen=True, eq=False)
class TradingDays:
    """The trading days of some bars, and the times at which they begin and end."""

    calendar: Ints  # the trading days that have a bar, in order
    first_periods: Ints  # for each of those days, the period of its first bars
    rule: DayRule
    clock: Clock

    def of_local(self, local: Ints) -> Ints:
        """Return the trading day of each bar, from its local time."""
        periods = self.rule.periods(local)
        if not self.rule.has_nights:
            return periods
        return self.calendar[self.calendar.searchsorted(periods)]

    def begins(self, day: int) -> int:
        """Return the bar time that separates the bars of earlier trading days from the rest."""
        if self.rule.has_nights:
            if not len(earlier := self.calendar[self.calendar < day]):
                return EARLIEST
            day = int(earlier[-1]) + 1
        return int(self.clock.times(np.array([day * DAY - self.rule.shift - 1]))[0]) + 1

    def deadlines(self, at: Sequence[dt.time] = ()) -> Ints:
        """Return the latest bar time for each `--at` time of each day, then for the day itself.

        The result has the shape (days, len(at) + 1).
        """
        shift = self.rule.shift
        slots = np.array([*sorted((time_of_day(t) + shift) % DAY for t in at), DAY - 1]) - shift
        periods = np.where(
            self.rule.is_night(slots), self.first_periods[:, None], self.calendar[:, None]
        )
        return self.clock.times((periods * DAY + slots).ravel()).reshape(periods.shape)

    def moved(self, local: Ints, days: Ints) -> Ints:
        """Return the bar times on the trading days `days` with the same time of day as `local`."""
        shift = self.rule.shift
        return self.clock.times(days * DAY + (local + shift) % DAY - shift)
