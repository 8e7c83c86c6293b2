"""Assign windows to train, valid or test, and purge those whose labels cross a boundary."""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Ints
from barstore.store.format.index import PURGED, SPLITS
from barstore.store.time.clock import day_number
from barstore.store.time.trading_days import TradingDays


@dataclass(frozen=True)
class Splitter:
    """The split boundaries as times."""

    splits: NDArray[np.int8]  # the splits in use, from train on, as indices into SPLITS
    starts: Ints  # the first time of each split after train
    purge_from: Ints  # for each split, the earliest exit time at which a window is purged

    @classmethod
    def of(cls, boundaries: Mapping[str, dt.date], embargo: int, days: TradingDays) -> Self:
        """Return the splitter for the first day of each split after train.

        `embargo` is the number of extra trading days to purge before each boundary.
        """
        starts, purge_from = [], []
        for first in map(day_number, boundaries.values()):
            starts.append(days.begins(first))
            embargoed = days.calendar[days.calendar < first][::-1][:embargo]
            purge_from.append(days.begins(int(embargoed.min(initial=first))))
        splits = np.array([SPLITS.index(name) for name in ("train", *boundaries)], np.int8)
        never = np.iinfo(np.int64).max
        return cls(splits, np.array(starts, np.int64), np.array([*purge_from, never]))

    def fitted(self, times: Ints) -> NDArray[np.bool_]:
        """Return a mask of the decisions before the first boundary, which the statistics use."""
        return times < int(self.starts.min(initial=np.iinfo(np.int64).max))

    def split(self, times: Ints, exit_times: Ints) -> NDArray[np.int8]:
        """Return each window's split as an index into SPLITS, from its decision and exit times."""
        found = np.empty(len(times), np.int8)
        starts = [np.iinfo(np.int64).min, *self.starts]  # each split overwrites the one before it
        for start, split, purge_from in zip(starts, self.splits, self.purge_from, strict=True):
            splits = np.where(exit_times >= purge_from, np.int8(PURGED), split)
            np.copyto(found, splits, where=times >= start)
        return found
