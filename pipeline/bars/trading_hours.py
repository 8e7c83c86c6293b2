"""Trading hours: stretches of local time without a break, and what bars show of them."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import DAY, HOUR, MINUTE, Ints
from barstore.store.time.clock import time_of_day

Session = tuple[int, int]
"""Two times of day. It runs through midnight if the second is not after the first."""

_GRID = 5 * MINUTE  # sessions open and close on it, and an opening auction lies within it
_LONG = 30 * MINUTE
_LEAST_BREAK = 10 * MINUTE
_ROUND = np.array([DAY, HOUR, 30 * MINUTE, 15 * MINUTE, _GRID, MINUTE])


@dataclass(frozen=True, eq=False)
class Hours:
    opens: Ints
    closes: Ints

    @classmethod
    def daily(cls, sessions: Sequence[tuple[dt.time, dt.time]], days: Ints) -> Self:
        midnights = days[:, None] * DAY
        opens, closes = np.array([list(map(time_of_day, own)) for own in sessions]).T
        closes = np.where(closes > opens, closes, closes + DAY)
        return cls(np.sort(midnights + opens, None), np.sort(midnights + closes, None))

    def stamp_of(self, clock: Ints) -> str | None:
        """If these times of day have the usual opens and not the closes, or the other way round."""

        def has(edges: Ints) -> bool:
            usual, counts = np.unique(edges % DAY, return_counts=True)
            return bool(np.isin(usual[2 * counts > counts.max()], clock).any())

        opens, closes = has(self.opens), has(self.closes)
        return None if opens == closes else "start" if opens else "end"

    def holds(self, local: Ints, length: int) -> tuple[NDArray[np.bool_], Ints]:
        """Which bars lie in a stretch, and its close. With a `length`, `local` is their start."""
        place = np.minimum(self.closes.searchsorted(local + bool(length)), len(self.closes) - 1)
        opens, closes = self.opens[place], self.closes[place]
        return (local + max(length - 1, 0) >= opens) & (local + bool(length) <= closes), closes


class Buckets:
    """Spans counted from each open, and cut short at each close and at the end of each day."""

    def __init__(self, hours: Hours, day_starts: Ints, span: int, *, closed: bool) -> None:
        self._span = span
        self._edges = np.unique(np.concatenate([hours.opens, hours.closes, day_starts]))
        self._opens = np.isin(self._edges, hours.opens) & ~np.isin(self._edges, hours.closes)
        self._opens[np.isin(self._edges, day_starts)] = not closed

    def ends(self, local: Ints) -> Ints:
        """For bars that end at these times. An opening auction joins the first span."""
        after = self._edges.searchsorted(local)
        auction = self._opens[after] & (local >= self._edges[after] - _GRID)
        local = np.where(auction, self._edges[after] + 1, local)
        after += auction
        start = self._edges[after - 1]
        ends: Ints = np.minimum(local + (start - local) % self._span, self._edges[after])
        return ends


def stretches(clock: Ints, step: int) -> list[Session]:
    """The first and last of each unbroken run among these times of day. None if they never stop."""
    clock = np.sort(clock)
    lasts = np.flatnonzero(np.diff(clock, append=clock[0] + DAY) >= step + _LEAST_BREAK)
    firsts = (np.roll(lasts, 1) + 1) % len(clock)
    return sorted(zip(clock[firsts].tolist(), clock[lasts].tolist(), strict=True))


def sessions_of(runs: Sequence[Session], step: int) -> list[Session]:
    """From runs of the times at which bars end."""
    sessions = []
    for first, last in runs:
        near = np.arange((first - step) // _GRID, first // _GRID + 2) * _GRID
        near = near[near <= first + _GRID * (first % _GRID == 0) * (step < _GRID)]
        opens = first - step if step > _GRID else int(near[_roundness(near).argmax()])
        sessions.append((opens % DAY, (last + -last % _GRID) % DAY))
    return sessions


def guess_stamp(firsts: Ints, lasts: Ints, step: int) -> str | None:
    """Trading starts and stops at round times: 09:30 to 15:59 are starts, 09:31 to 16:00 ends.

    Both are round for bars of half an hour or more, so those get no guess.
    """
    if step >= _LONG:
        return None
    votes = np.sign(_roundness(lasts + step) - _roundness(lasts)).sum()
    votes += np.sign(_roundness(firsts) - _roundness(firsts - step)).sum()
    return "start" if votes > 0 else "end"


def _roundness(times: Ints) -> Ints:
    found: Ints = (times[:, None] % _ROUND == 0).sum(axis=1)
    return found
