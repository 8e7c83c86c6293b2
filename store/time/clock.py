"""Convert between the times of bars and local time.

A bar's time is an int64 of microseconds since 1970. It is UTC if the sources give a zone or an
offset, so that it never runs backwards when summer time ends. Otherwise it is the local time as
written. Trading days and all times shown to users are local. Days are counted from 1970.
"""

import datetime as dt
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.errors import BarstoreError
from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.units import DAY, HOUR, MINUTE, SECOND, Ints

EARLIEST = int(np.datetime64("0001-01-02", "us").astype(np.int64))
LATEST = int(np.datetime64("9999-12-30", "us").astype(np.int64))
AS_WRITTEN = "as written"
"""The placeholder zone of timestamps with UTC offsets, until the scan has seen all offsets."""


def time_of_day(time: dt.time) -> int:
    """Return a time of day in microseconds since midnight."""
    return time.hour * HOUR + time.minute * MINUTE + time.second * SECOND


def clock_text(time: int) -> str:
    """Return microseconds since midnight as HH:MM."""
    return f"{time // HOUR:02}:{time % HOUR // MINUTE:02}"


def offset_name(offset: int) -> str:
    """Return a UTC offset in microseconds as text, such as "+08:00", or "UTC" for 0."""
    return f"{'-' if offset < 0 else '+'}{clock_text(abs(offset))}" if offset else "UTC"


def day_number(day: dt.date) -> int:
    """Return a date as days since 1970."""
    return (day - dt.date(1970, 1, 1)).days


def day_text(number: int) -> str:
    """Return days since 1970 as YYYY-MM-DD."""
    return str(np.datetime64(int(number), "D"))


def is_zone(name: str) -> bool:
    """Return whether this is the name of a time zone. Raise if the machine lacks its rules."""
    try:
        Clock(name).local(np.zeros(1, np.int64))
    except (pa.ArrowException, ValueError):
        return False
    return True


@contextmanager
def _needing_rules(zone: str) -> Iterator[None]:
    """Where Arrow cannot find a zone, raise if the machine's database is at fault, not the name."""
    try:
        yield
    except pa.ArrowInvalid as error:
        if "Cannot locate" not in str(error):
            raise
        import zoneinfo

        try:
            pc.local_timestamp(
                from_numpy(np.zeros(1, np.int64), pa.timestamp("us", "Europe/Paris"))
            )
        except pa.ArrowInvalid:
            raise BarstoreError(
                f"this machine has no time zone database, which {zone} needs; install the system's "
                "tzdata package, or on Windows run pyarrow.util.download_tzdata_on_windows()"
            ) from None
        if zone in zoneinfo.available_timezones():  # Python has a database of its own, from pip
            raise BarstoreError(
                f"this machine's time zone database lacks {zone}; update the system's tzdata "
                "package, and install tzdata-legacy for older names such as US/Eastern"
            ) from None
        raise


@dataclass(frozen=True)
class Clock:
    """A time zone, which converts the times of bars to local time and back."""

    zone: str | None
    """The zone's name, or None if the timestamps are already local."""
    changes: tuple[tuple[int, int], ...] = ()
    """If the sources give only UTC offsets: pairs of a time and the offset that applies from it."""
    adopted: bool = False
    """Whether the zone was taken from some of the timestamps, so that the others must match it."""

    def local(self, times: Ints) -> Ints:
        """Return the local time of each bar time."""
        if self.zone is None or self.zone == "UTC" or not len(times):
            return times
        if self.changes:
            since, offsets = np.array(self.changes, np.int64).T
            local: Ints = times + offsets[since[1:].searchsorted(times, "right")]
            return local
        zoned = from_numpy(times, pa.timestamp("us", self.zone))
        with _needing_rules(self.zone):
            return to_numpy(pc.local_timestamp(zoned), np.int64)

    def times(self, local: Ints, *, strict: bool = False) -> Ints:
        """Return the latest bar time whose local time is at most `local`, for each value.

        With `strict`, raise ArrowInvalid for a local time that summer time skips or repeats.
        """
        if self.zone is None or self.zone == "UTC" or not len(local):
            return local
        if self.changes:
            since, offsets = np.array(self.changes, np.int64).T
            span = (since + offsets)[1:].searchsorted(local, "right")
            span_ends = np.append(since[1:], LATEST)
            times: Ints = np.minimum(local - offsets[span], span_ends[span] - 1)
            return times
        rules = {} if strict else {"ambiguous": "latest", "nonexistent": "earliest"}
        with _needing_rules(self.zone):
            zoned = pc.assume_timezone(from_numpy(local, pa.timestamp("us")), self.zone, **rules)
        return to_numpy(zoned, np.int64)

    def is_repeated(self, local: Ints) -> NDArray[np.bool_]:
        """Return a mask of the local times in the hour that happens twice when summer time ends."""
        return self.times(local) - self.times(local - HOUR) > HOUR

    def midnight(self, day: int) -> int:
        """Return the bar time at which a local calendar day starts."""
        return int(self.times(np.array([day * DAY - 1]))[0]) + 1

    def text(self, time: int) -> str:
        """Return a bar time as a local date and time, for messages."""
        local = int(self.local(np.array([time]))[0])
        return str(dt.datetime(1970, 1, 1) + dt.timedelta(microseconds=local))
