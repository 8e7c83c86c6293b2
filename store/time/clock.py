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

from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.units import DAY, HOUR, MINUTE, SECOND, Ints

EARLIEST = int(np.datetime64("0001-01-02", "us").astype(np.int64))
LATEST = int(np.datetime64("9999-12-30", "us").astype(np.int64))
AS_WRITTEN = "as written"
"""The zone of text with offsets, until the scan has seen which offsets there are."""


def time_of_day(time: dt.time) -> int:
    return time.hour * HOUR + time.minute * MINUTE + time.second * SECOND


def clock_text(time: int) -> str:
    return f"{time // HOUR:02}:{time % HOUR // MINUTE:02}"


def offset_name(offset: int) -> str:
    return f"{'-' if offset < 0 else '+'}{clock_text(abs(offset))}" if offset else "UTC"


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
    changes: tuple[tuple[int, int], ...] = ()
    """Where no zone is named: each offset from UTC, after the time from which it holds."""
    adopted: bool = False
    """Taken from some of the timestamps, so that the others must agree with it."""

    def local(self, times: Ints) -> Ints:
        if self.zone is None or not len(times):
            return times
        if self.changes:
            since, offsets = np.array(self.changes, np.int64).T
            local: Ints = times + offsets[since[1:].searchsorted(times, "right")]
            return local
        zoned = from_numpy(times, pa.timestamp("us", self.zone))
        return to_numpy(pc.local_timestamp(zoned), np.int64)

    def times(self, local: Ints, *, strict: bool = False) -> Ints:
        """The last time at which the wall clock shows no more than `local`.

        With `strict`, a reading that the clock skips or repeats raises ArrowInvalid.
        """
        if self.zone is None or not len(local):
            return local
        if self.changes:
            since, offsets = np.array(self.changes, np.int64).T
            place = (since + offsets)[1:].searchsorted(local, "right")
            times: Ints = np.minimum(
                local - offsets[place], np.append(since[1:], LATEST)[place] - 1
            )
            return times
        rules = {} if strict else {"ambiguous": "latest", "nonexistent": "earliest"}
        zoned = pc.assume_timezone(from_numpy(local, pa.timestamp("us")), self.zone, **rules)
        return to_numpy(zoned, np.int64)

    def midnight(self, day: int) -> int:
        """The first time of a day."""
        return int(self.times(np.array([day * DAY - 1]))[0]) + 1

    def text(self, time: int) -> str:
        local = int(self.local(np.array([time]))[0])
        return str(dt.datetime(1970, 1, 1) + dt.timedelta(microseconds=local))
