"""Exits, labels and splits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.arrays import TimesAt, search
from barstore.pipeline.clock import Clock, Floats, Ints, day_number
from barstore.pipeline.settings import SplitSpec
from barstore.store.index import PURGED, SPLITS

NO_EXIT = -1
NOT_A_TIME = np.iinfo(np.int64).min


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


@dataclass(frozen=True)
class Splitter:
    splits: NDArray[np.int8]  # train, and those that follow it
    starts: Ints  # the first time of each after train
    purge_from: Ints  # for each split, the first exit time that purges one of its windows

    @classmethod
    def of(cls, spec: SplitSpec, calendar: Ints, clock: Clock) -> Self:
        starts, purge_from = [], []
        for first in map(day_number, spec.boundaries.values()):
            starts.append(clock.midnight(first))
            embargoed = calendar[calendar < first][::-1][: spec.embargo]
            purge_from.append(clock.midnight(int(embargoed.min(initial=first))))
        splits = np.array([SPLITS.index(name) for name in ("train", *spec.boundaries)], np.int8)
        never = np.iinfo(np.int64).max
        return cls(splits, np.array(starts, np.int64), np.array([*purge_from, never]))

    def fitted(self, times: Ints) -> NDArray[np.bool_]:
        """Which decisions lie before the first boundary."""
        return times < int(self.starts.min(initial=np.iinfo(np.int64).max))

    def split(self, times: Ints, exit_times: Ints) -> NDArray[np.int8]:
        period = np.searchsorted(self.starts, times, "right")
        return np.where(exit_times >= self.purge_from[period], np.int8(PURGED), self.splits[period])
