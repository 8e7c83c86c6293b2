"""Represent trading hours, and infer them from the times of the bars.

A session is a period of trading without a break. All times and durations here are in microseconds
of local time.
"""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import DAY, HOUR, MINUTE, Ints
from barstore.store.time.clock import time_of_day

Session = tuple[int, int]
"""The first and last time of day. It runs through midnight if the last is not after the first."""

_GRID = 5 * MINUTE  # sessions open and close on multiples of this; an opening auction is no longer
_MIN_BREAK = 10 * MINUTE
_ROUND_UNITS = np.array([DAY, HOUR, 30 * MINUTE, 15 * MINUTE, _GRID, MINUTE])


@dataclass(frozen=True, eq=False)
class TradingHours:
    """The opening and closing time of every session over a range of days, in order."""

    opens: Ints
    closes: Ints

    @classmethod
    def daily(cls, sessions: Sequence[tuple[dt.time, dt.time]], days: Ints) -> Self:
        """Return the hours of a market that has the same sessions on each of `days`."""
        midnights = days[:, None] * DAY
        opens, closes = np.array([list(map(time_of_day, session)) for session in sessions]).T
        closes = np.where(closes > opens, closes, closes + DAY)
        return cls(np.sort(midnights + opens, None), np.sort(midnights + closes, None))

    def stamp_of(self, times_of_day: Ints) -> str | None:
        """Return whether bars at these times are stamped at their "start" or their "end".

        Start times include a usual open and no usual close, and end times the reverse. Return None
        if the times include both or neither.
        """

        def includes_usual(edges: Ints) -> bool:
            times, counts = np.unique(edges % DAY, return_counts=True)
            return bool(np.isin(times[2 * counts > counts.max()], times_of_day).any())

        has_open, has_close = includes_usual(self.opens), includes_usual(self.closes)
        return None if has_open == has_close else "start" if has_open else "end"

    def contains(self, local: Ints, length: int) -> tuple[NDArray[np.bool_], Ints]:
        """Return whether each bar lies in a session, and the time at which that session closes.

        `local` holds the start times of bars of this `length`, or their end times if it is 0.
        """
        session = np.minimum(self.closes.searchsorted(local + bool(length)), len(self.closes) - 1)
        opens, closes = self.opens[session], self.closes[session]
        return (local + max(length - 1, 0) >= opens) & (local + bool(length) <= closes), closes


class ResampleIntervals:
    """The intervals that --resample merges bars into.

    They are `span` long, are counted from each open, and are cut short at each close and at the end
    of each trading day. With `closed`, a bar that ends exactly at a day's start belongs to the day
    before; otherwise it is an opening auction.
    """

    def __init__(self, hours: TradingHours, day_starts: Ints, span: int, *, closed: bool) -> None:
        self._span = span
        self._edges = np.unique(np.concatenate([hours.opens, hours.closes, day_starts]))
        self._is_open = np.isin(self._edges, hours.opens) & ~np.isin(self._edges, hours.closes)
        self._is_open[np.isin(self._edges, day_starts)] = not closed

    def ends(self, local: Ints) -> Ints:
        """Return the end of the interval of each bar that ends at `local`.

        An opening auction joins the first interval of its session.
        """
        next_edge = self._edges.searchsorted(local)
        is_auction = self._is_open[next_edge] & (local >= self._edges[next_edge] - _GRID)
        local = np.where(is_auction, self._edges[next_edge] + 1, local)
        next_edge += is_auction
        start = self._edges[next_edge - 1]
        return np.asarray(np.minimum(local + (start - local) % self._span, self._edges[next_edge]))


def active_periods(times_of_day: Ints, step: int) -> list[Session]:
    """Return the first and last time of each period in which bars `step` apart have no break.

    The list is empty if trading never pauses.
    """
    times = np.sort(times_of_day)
    lasts = np.flatnonzero(np.diff(times, append=times[0] + DAY) >= step + _MIN_BREAK)
    firsts = (np.roll(lasts, 1) + 1) % len(times)
    return sorted(zip(times[firsts].tolist(), times[lasts].tolist(), strict=True))


def sessions_of(periods: Sequence[Session], step: int) -> list[Session]:
    """Infer each session's open and close from the end times of its first and last bar."""
    sessions = []
    for first, last in periods:
        nearby = np.arange((first - step) // _GRID, first // _GRID + 2) * _GRID
        nearby = nearby[nearby <= first + _GRID * (first % _GRID == 0) * (step < _GRID)]
        opens = first - step if step > _GRID else int(nearby[_roundness(nearby).argmax()])
        sessions.append((opens % DAY, (last + -last % _GRID) % DAY))
    return sessions


def guess_stamp(firsts: Ints, lasts: Ints, step: int) -> str | None:
    """Guess from each session's first and last bar whether times mark a bar's "start" or "end".

    Trading starts and stops at round times, so 09:30 to 15:59 are starts and 09:31 to 16:00 are
    ends. Return None for bars of half an hour or more, where both readings are round.
    """
    if step >= 30 * MINUTE:
        return None
    votes = np.sign(_roundness(lasts + step) - _roundness(lasts)).sum()
    votes += np.sign(_roundness(firsts) - _roundness(firsts - step)).sum()
    return "start" if votes > 0 else "end"


def _roundness(times: Ints) -> Ints:
    """Return how many of `_ROUND_UNITS` divide each time."""
    return np.asarray((times[:, None] % _ROUND_UNITS == 0).sum(axis=1))
