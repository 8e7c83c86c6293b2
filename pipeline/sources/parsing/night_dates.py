"""Detect and correct night bars that carry the date of their trading day, as TDX writes them.

In such a file Monday runs 21:00, 01:00, 09:00, although the first two bars really traded on Friday
and Saturday. Sorting by these timestamps would put the night after the day that it precedes. Only
the order of the rows shows the problem, so it is detected before the bars are sorted.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.settings.build_options import MarketSpec
from barstore.store.base.sorted_arrays import group_order
from barstore.store.base.units import DAY, HOUR, Ints
from barstore.store.time.clock import Clock, clock_text
from barstore.store.time.trading_days import DAWN

_EVENING, _NOON = 18 * HOUR, 12 * HOUR


@dataclass
class NightDates:
    """The evidence for how a source dates its night bars, with one example of each way."""

    by_trading_day: tuple[str, int, int] | None = None
    """An instrument, and two consecutive times of one date that go from evening back to morning."""
    by_clock: str | None = None
    """An instrument whose night bars carry their real date."""
    earliest: int = DAY
    """The earliest start of a night that has its trading day's date, in microseconds of the day."""

    def observe(self, names: list[str], codes: NDArray[np.int32], times: Ints) -> None:
        """Gather evidence from rows that are in their source's order. `codes` index `names`.

        The rows are inspected in both directions, because some files have the newest bar first.
        """
        if (times % DAY >= _EVENING).any():
            order = group_order(codes)
            codes, times = codes[order], times[order]
            if _is_shuffled(codes, times):
                return  # an instrument with few rows could look ordered by chance
            self._inspect(names, codes, times)
            self._inspect(names, codes[::-1], times[::-1])

    def _inspect(self, names: list[str], codes: NDArray[np.int32], times: Ints) -> None:
        """Gather evidence from rows that are grouped by instrument.

        A wrap is a step back from evening to morning within one date. Wraps are evidence if the
        instrument's times mostly rise, wraps are at least half of its steps back, and none of its
        dates runs on from morning to evening.
        """
        (days, clock), same_code = np.divmod(times, DAY), codes[1:] == codes[:-1]
        back, same_date = same_code & (times[1:] < times[:-1]), same_code & (days[1:] == days[:-1])
        wraps = back & same_date & (clock[:-1] >= _EVENING) & (clock[1:] < _NOON)
        starts = np.flatnonzero(np.append(True, back | ~same_date))
        ends = np.append(starts[1:], len(times)) - 1
        full_days = starts[(clock[starts] < _NOON) & (clock[ends] >= _EVENING)]
        row_counts, wrap_counts, back_counts, full_day_counts = (
            np.bincount(selected, minlength=len(names))
            for selected in (codes, codes[1:][wraps], codes[1:][back], codes[full_days])
        )
        is_ordered = (2 * back_counts < row_counts) & (2 * wrap_counts >= back_counts)
        if len(rows := np.flatnonzero(wraps & (is_ordered & (full_day_counts == 0))[codes[1:]])):
            example = names[codes[rows[0]]], int(times[rows[0]]), int(times[rows[0] + 1])
            self.update(NightDates(example, earliest=int(clock[clock >= _EVENING].min())))
        if len(found := np.flatnonzero((full_day_counts > 0) & (back_counts == 0))):
            self.by_clock = self.by_clock or names[found[0]]

    def update(self, other: "NightDates") -> None:
        """Add the evidence of `other`."""
        self.by_trading_day = self.by_trading_day or other.by_trading_day
        self.by_clock = self.by_clock or other.by_clock
        self.earliest = min(self.earliest, other.earliest)

    def need_moving(self, spec: MarketSpec) -> bool:
        """Return whether night bars must be moved to their real dates. --night-dates overrides.

        Raise InputError if they must but --day-start is not given, or if instruments disagree.
        """
        if spec.night_dates or not self.by_trading_day:
            return spec.night_dates == "trading"
        name, first, second = self.by_trading_day
        evidence = (
            f"{name} has {Clock(None).text(first)} and then {clock_text(second % DAY)} of the same "
            "date, so its night bars carry the next trading day's date"
        )
        if not spec.day_start:
            raise InputError(
                f"{evidence}, and sorting them would leak the future; give --day-start "
                f"{clock_text(self.earliest // HOUR * HOUR)} to read them in true order "
                "(or --night-dates clock, if the rows are merely out of order)"
            )
        if self.by_clock:
            raise InputError(
                f"{evidence}, but those of {self.by_clock} carry their own date; build separate "
                "stores, or set one rule for all with --night-dates trading or clock"
            )
        return True


def _is_shuffled(codes: NDArray[np.int32], times: Ints) -> bool:
    """Return whether the dates of rows, grouped by instrument, often go both forward and back."""
    steps = np.diff(times // DAY) * (codes[1:] == codes[:-1])
    forward, back = (np.bincount(codes[1:], rows) for rows in (steps > 0, steps < 0))
    return bool(5 * np.minimum(forward, back).sum() > len(times))


def true_times(local: Ints, start: int, days: Ints) -> Ints:
    """Return the `local` times with each night bar moved to the date on which it traded.

    A night starts at the time of day `start`. It moves to the evening of the previous weekday, or
    of the previous date in the sorted `days` if that is later.
    """
    dates, clock = np.divmod(local, DAY)
    position = days.searchsorted(dates)
    weekday = np.busday_offset((dates - 1).astype("M8[D]"), 0, "backward").astype(np.int64)
    previous = np.where(position > 0, np.maximum(days[position - 1], weekday), weekday)
    is_night = (clock >= start) | (clock <= DAWN)
    return np.where(is_night, (previous + (clock < start)) * DAY + clock, local)
