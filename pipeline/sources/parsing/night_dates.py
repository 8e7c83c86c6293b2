"""Night bars that carry the date of their trading day, as TDX writes them.

Monday's file then runs Monday 21:00, Monday 01:00, Monday 09:00, and the first two were really on
Friday and Saturday. Sorted by their stamps, the night would come after the day that it precedes.
Only the order of the rows shows this, so it is looked for before they are sorted.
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
    """An example of each way to date a night."""

    by_trading_day: tuple[str, int, int] | None = None  # the instrument, and two times in a row
    by_clock: str | None = None
    earliest: int = DAY  # time of day at which such a night starts

    def look(self, names: list[str], codes: NDArray[np.int32], times: Ints) -> None:
        """Rows in the order of their source."""
        if not (times % DAY >= _EVENING).any():
            return
        order = group_order(codes)
        self._look(names, codes[order], times[order])
        self._look(names, codes[order[::-1]], times[order[::-1]])  # for files with the newest first

    def _look(self, names: list[str], codes: NDArray[np.int32], times: Ints) -> None:
        (days, clock), same = np.divmod(times, DAY), codes[1:] == codes[:-1]
        back, same_date = same & (times[1:] < times[:-1]), same & (days[1:] == days[:-1])
        wraps = back & same_date & (clock[:-1] >= _EVENING) & (clock[1:] < _NOON)
        starts = np.flatnonzero(np.append(True, back | ~same_date))
        ends = np.append(starts[1:], len(times)) - 1
        through = (clock[starts] < _NOON) & (clock[ends] >= _EVENING)  # morning, then evening

        def count(owners: NDArray[np.int32]) -> Ints:
            return np.bincount(owners, minlength=len(names))

        wrapped, passed, backs = (
            count(codes[own])
            for own in (np.flatnonzero(wraps), starts[through], np.flatnonzero(back))
        )
        rising = 2 * backs < count(codes)
        if len(
            found := np.flatnonzero(
                wraps & (rising & (passed == 0) & (2 * wrapped >= backs))[codes[1:]]
            )
        ):
            at = found[0]
            self.by_trading_day = self.by_trading_day or (
                names[codes[at]],
                int(times[at]),
                int(times[at + 1]),
            )
            self.earliest = min(self.earliest, int(clock[clock >= _EVENING].min()))
        if len(found := np.flatnonzero((passed > 0) & (backs == 0))):
            self.by_clock = self.by_clock or names[found[0]]

    def update(self, other: "NightDates") -> None:
        self.by_trading_day = self.by_trading_day or other.by_trading_day
        self.by_clock, self.earliest = (
            self.by_clock or other.by_clock,
            min(self.earliest, other.earliest),
        )

    def need_moving(self, spec: MarketSpec) -> bool:
        if spec.night_dates or not self.by_trading_day:
            return spec.night_dates == "trading"
        name, first, second = self.by_trading_day
        seen = (
            f"{name} has {Clock(None).text(first)} and then {clock_text(second % DAY)} of the same "
            "date, so its night bars carry the next trading day's date"
        )
        if not spec.day_start:
            raise InputError(
                f"{seen}, and sorting them would leak the future; give --day-start "
                f"{clock_text(self.earliest // HOUR * HOUR)} to read them in true order "
                "(or --night-dates clock, if the rows are merely out of order)"
            )
        if self.by_clock:
            raise InputError(
                f"{seen}, but those of {self.by_clock} carry their own; build them apart, or say "
                "which holds for all with --night-dates trading or clock"
            )
        return True


def true_times(local: Ints, start: int, days: Ints) -> Ints:
    """Moves each night to the evening of the weekday before, or of a later one among `days`."""
    dates, clock = np.divmod(local, DAY)
    return np.where(
        (clock >= start) | (clock <= DAWN),
        (_eves(dates, days) + (clock < start)) * DAY + clock,
        local,
    )


def _eves(dates: Ints, days: Ints) -> Ints:
    place = days.searchsorted(dates)
    weekday = np.busday_offset((dates - 1).astype("M8[D]"), 0, "backward").astype(np.int64)
    return np.where(place > 0, np.maximum(days[place - 1], weekday), weekday)
