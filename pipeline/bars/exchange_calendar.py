"""Look up an exchange's trading days and hours for --calendar.

The exchange_calendars package imports pandas, so it is imported only when a calendar is asked for.
"""

import datetime as dt
import difflib
from dataclasses import dataclass

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.pipeline.bars.trading_hours import TradingHours
from barstore.store.base.units import Ints
from barstore.store.time.clock import Clock, day_number, day_text

_MARGIN_DAYS = 30  # longer than any holiday
_LAST_DATE = dt.datetime(2200, 1, 1)


@dataclass(frozen=True, eq=False)
class Schedule:
    """An exchange's trading days, those of them that open late or close early, and its hours."""

    days: Ints
    short_days: Ints
    hours: TradingHours
    last_known_day: int
    """The day on which the calendar ends. Later days have its usual week, and no new holiday."""


class Exchange:
    """An exchange that exchange_calendars knows. Its name may be in any case."""

    def __init__(self, name: str) -> None:
        import exchange_calendars

        names = {known.upper(): known for known in exchange_calendars.get_calendar_names()}
        if name.upper() not in names:
            similar = difflib.get_close_matches(name.upper(), names, 1)
            raise SettingsError(
                f"--calendar {name!r} is not a calendar of exchange_calendars; use a name such as "
                f"{names[similar[0]] + ', ' if similar else ''}XSHG, XNYS, CMES or 24/7"
            )
        self.name = names[name.upper()]
        self.version = str(exchange_calendars.__version__)
        """The version of exchange_calendars, since its hours and holidays change between them."""
        self._calendar = calendar = exchange_calendars.get_calendar(self.name)
        self.zone = str(calendar.tz)
        self.evening_open = calendar.open_times[-1][1] if calendar.open_offset < 0 else None
        """The time of day at which a trading day opens, if that is on the evening before."""

    def schedule(self, first: int, last: int, zone: str) -> Schedule:
        """Return the schedule from day `first` to day `last`, with a margin, in `zone`'s time.

        Raise InputError if the calendar starts later. Past its end it is continued, so that a
        nightly job does not stop on the first day of a new year.
        """
        earliest = day_number((self._calendar.bound_min() or dt.datetime(1800, 1, 1)).date())
        latest = day_number((self._calendar.bound_max() or _LAST_DATE).date())
        if first < earliest or last > day_number(_LAST_DATE.date()):
            raise InputError(
                f"the bars run from {day_text(first)} to {day_text(last)}, but --calendar "
                f"{self.name} covers only {day_text(earliest)} to {day_text(latest)}; keep to "
                "those days with --start and --end"
            )
        no_end = {"bound_max": classmethod(lambda _: None)}
        span = max(first - _MARGIN_DAYS, earliest), last + _MARGIN_DAYS
        calendar = type(self.name, (type(self._calendar),), no_end)(*map(day_text, span))

        def local_times(*columns: str) -> Ints:
            times = [calendar.schedule[name].dropna().to_numpy("M8[us]") for name in columns]
            return Clock(zone).local(np.sort(np.concatenate(times).view(np.int64)))

        days = calendar.sessions.to_numpy("M8[D]").astype(np.int64)
        short = calendar.early_closes.union(calendar.late_opens).to_numpy("M8[D]").astype(np.int64)
        hours = TradingHours(local_times("open", "break_end"), local_times("break_start", "close"))
        return Schedule(days, short, hours, latest)
