"""An exchange's calendar, from exchange_calendars. That imports pandas, so only when asked for."""

import datetime as dt
import difflib
from dataclasses import dataclass
from typing import Any

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.pipeline.bars.trading_hours import Hours
from barstore.store.base.units import Ints
from barstore.store.time.clock import Clock, day_number, day_text

_MARGIN_DAYS = 30  # reaches past any holiday


@dataclass(frozen=True, eq=False)
class Schedule:
    days: Ints
    short_days: Ints
    hours: Hours


class Exchange:
    def __init__(self, name: str) -> None:
        import exchange_calendars

        known = {own.upper(): own for own in exchange_calendars.get_calendar_names()}
        if name.upper() not in known:
            close = difflib.get_close_matches(name.upper(), known, 1)
            raise SettingsError(
                f"--calendar {name!r} is not one of exchange_calendars; use a name such as "
                f"{known[close[0]] + ', ' if close else ''}XSHG, XNYS, CMES or 24/7"
            )
        self.name = known[name.upper()]
        self._usual: Any = exchange_calendars.get_calendar(self.name)
        self.zone = str(self._usual.tz)
        self.evening_open: dt.time | None = None
        """Where a session opens on the day before its own."""
        if self._usual.open_offset < 0:
            self.evening_open = self._usual.open_times[-1][1]

    def schedule(self, first: int, last: int, zone: str) -> Schedule:
        """Around these days, in the local time of `zone`."""
        least, most = self._usual.bound_min(), self._usual.bound_max()
        least = day_number(least.date() if least else dt.date(1800, 1, 1))
        most = day_number(most.date() if most else dt.date(2200, 1, 1))
        if first < least or last > most:
            raise InputError(
                f"the bars run from {day_text(first)} to {day_text(last)}, and --calendar "
                f"{self.name} only from {day_text(least)} to {day_text(most)}; upgrade "
                "exchange_calendars, or keep to those days with --start and --end"
            )
        span = max(first - _MARGIN_DAYS, least), min(last + _MARGIN_DAYS, most)
        calendar = type(self._usual)(*map(day_text, span))

        def local(*columns: str) -> Ints:
            times = [calendar.schedule[own].dropna().to_numpy("M8[us]") for own in columns]
            return Clock(zone).local(np.sort(np.concatenate(times).view(np.int64)))

        short = calendar.early_closes.union(calendar.late_opens)
        days, short = (own.to_numpy("M8[D]").astype(np.int64) for own in (calendar.sessions, short))
        return Schedule(
            days, short, Hours(local("open", "break_end"), local("break_start", "close"))
        )
