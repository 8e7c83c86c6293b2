"""Time in a build.

A bar's time is an int64 of microseconds that only ever moves forward: UTC where the sources
say which instant they mean, and the wall clock itself where they do not. Trading days and
the times that users see are local, and the clock converts between the two.
"""

import datetime as dt
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.store.arrow import from_numpy, to_numpy

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

SECOND = 1_000_000
DAY = 86_400 * SECOND
EARLIEST = int(np.datetime64("0001-01-02", "us").astype(np.int64))
LATEST = int(np.datetime64("9999-12-30", "us").astype(np.int64))


def day_number(day: dt.date) -> int:
    return (day - dt.date(1970, 1, 1)).days


def day_text(number: int) -> str:
    return str(np.datetime64(int(number), "D"))


def is_zone(name: str) -> bool:
    try:
        Clock(name).local(np.zeros(1, np.int64))
    except (pa.ArrowException, ValueError):
        return False
    return True


@dataclass(frozen=True)
class Clock:
    zone: str | None
    """None when every timestamp is local already."""

    def local(self, times: Ints) -> Ints:
        if self.zone is None or not len(times):
            return times
        zoned = from_numpy(times, pa.timestamp("us", self.zone))
        return to_numpy(pc.local_timestamp(zoned), np.int64)

    def times(self, local: Ints, *, strict: bool = False) -> Ints:
        """The last time at which the wall clock shows no more than `local`.

        With `strict`, a reading that the clock skips or repeats raises ArrowInvalid.
        """
        if self.zone is None or not len(local):
            return local
        rules = {} if strict else {"ambiguous": "latest", "nonexistent": "earliest"}
        zoned = pc.assume_timezone(from_numpy(local, pa.timestamp("us")), self.zone, **rules)
        return to_numpy(zoned, np.int64)

    def midnight(self, day: int) -> int:
        """The first time of a day."""
        return int(self.times(np.array([day * DAY - 1]))[0]) + 1

    def text(self, time: int) -> str:
        local = int(self.local(np.array([time]))[0])
        return str(dt.datetime(1970, 1, 1) + dt.timedelta(microseconds=local))
