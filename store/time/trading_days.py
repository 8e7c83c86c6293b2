"""Trading days: which one a time belongs to, when a day starts in the evening too."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, HOUR, Ints
from barstore.store.time.clock import EARLIEST, Clock, time_of_day

DAWN = 7 * HOUR
"""Every exchange's night session is over by then."""


@dataclass(frozen=True, eq=False)
class DayRule:
    """Cuts local time into 24-hour turns, each named for the date that most of it lies in."""

    start: int = 0  # the time of day
    closed: bool = False  # a bar at that very time ends the turn before
    known: Ints | None = None  # the trading days, where something other than the bars says

    @property
    def has_nights(self) -> bool:
        return self.start > DAY // 2

    @property
    def shift(self) -> int:
        return DAY * self.has_nights - self.start - self.closed

    def periods(self, local: Ints) -> Ints:
        return (local + self.shift if self.shift else local) // DAY

    def is_night(self, local: Ints) -> NDArray[np.bool_]:
        return ((local + self.shift) % DAY <= DAWN + self.shift) & self.has_nights

    def day_codes(self, local: Ints) -> list[int]:
        """Twice each turn that has one of these times, plus one if that is by day."""
        periods = self.periods(local)
        if not self.has_nights:
            return [2 * turn + 1 for turn in periods[group_starts(periods)].tolist()]
        day_codes = 2 * periods + ~self.is_night(local)
        found: list[int] = day_codes[group_starts(day_codes)].tolist()
        return found

    def trading_days(self, day_codes: set[int], clock: Clock) -> "TradingDays":
        """A night without a day after it, as on Friday or before a holiday, joins the next day."""
        marked = np.array(sorted(day_codes), np.int64)
        periods, days = marked // 2, marked[marked % 2 == 1] // 2
        if self.has_nights:
            days = days if self.known is None else self.known
            beyond = periods[periods > days.max(initial=periods.min(initial=0) - 1)].astype("M8[D]")
            if np.is_busday(days.astype("M8[D]")).all():  # the bars end at night: weekdays stand in
                beyond = np.busday_offset(beyond, 0, "forward")
            days = np.append(days, beyond.astype(np.int64))
        owners = days[days.searchsorted(periods)]
        starts = group_starts(owners)
        return TradingDays(owners[starts], periods[starts], self, clock)


@dataclass(frozen=True, eq=False)
class TradingDays:
    calendar: Ints  # those with a bar
    nights: Ints  # for each, the turn in which its first bars lie
    rule: DayRule
    clock: Clock

    def of_local(self, local: Ints) -> Ints:
        """The trading days of bars."""
        periods = self.rule.periods(local)
        return (
            self.calendar[self.calendar.searchsorted(periods)] if self.rule.has_nights else periods
        )

    def begins(self, day: int) -> int:
        """Bars before this time are of earlier days, and no others are."""
        if self.rule.has_nights:
            if not len(earlier := self.calendar[self.calendar < day]):
                return EARLIEST
            day = int(earlier[-1]) + 1
        return int(self.clock.times(np.array([day * DAY - self.rule.shift - 1]))[0]) + 1

    def deadlines(self, at: Sequence[dt.time] = ()) -> Ints:
        """(days, slots): the last time of each decision slot, and then of the day itself."""
        shift = self.rule.shift
        slots = np.array([*sorted((time_of_day(own) + shift) % DAY for own in at), DAY - 1]) - shift
        periods = np.where(self.rule.is_night(slots), self.nights[:, None], self.calendar[:, None])
        return self.clock.times((periods * DAY + slots).ravel()).reshape(periods.shape)

    def moved(self, local: Ints, days: Ints) -> Ints:
        """The same times of day on other trading days."""
        shift = self.rule.shift
        return self.clock.times(days * DAY + (local + shift) % DAY - shift)
