"""Measure time within the trading sessions, for the spans of --every and --horizon."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.bars.exchange_calendar import Schedule
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.trading_hours import TradingHours
from barstore.pipeline.settings.build_options import MarketSpec
from barstore.store.base.sorted_arrays import offsets_of
from barstore.store.base.units import Ints
from barstore.store.time.clock import LATEST

_MARGIN_DAYS = 30  # a night session may be a long holiday before its trading day


def session_hours(
    spec: MarketSpec, schedule: Schedule | None, first_day: int, last_day: int
) -> TradingHours:
    """Return the sessions around these days: --sessions on every day, or else the calendar's."""
    if schedule and not spec.sessions:
        return schedule.hours
    days = np.arange(first_day - _MARGIN_DAYS, last_day + 2)
    return TradingHours.daily(spec.session_times, days)


def market_hours(market: MarketData) -> TradingHours:
    """Return the `session_hours` for all days of a market."""
    first, last = market.bars.calendar[[0, -1]].tolist()
    return session_hours(market.settings.market, market.schedule, first, last)


def on_the_clock(local: Ints, hours: TradingHours, span: int) -> NDArray[np.bool_]:
    """Return whether each local time is a multiple of `span` after the latest session's open."""
    grid = int(np.gcd.reduce(np.append(hours.opens, span)))
    found: NDArray[np.bool_] = local // grid * grid == local  # quicker than the remainder
    if grid < span:
        times = local[found]
        opens = hours.opens[hours.opens[1:].searchsorted(times, "right")]
        found[found.copy()] = (times - opens) % span == 0
    return found


@dataclass(frozen=True, eq=False)
class TradingTime:
    """Converts bar times to the time for which the market has been open, and back."""

    opens: Ints  # of each session, as bar times
    before: Ints  # the trading time before each session, and then the total

    @classmethod
    def of(cls, market: MarketData) -> Self:
        """Return it for a market. Without a calendar, a day or a night without bars is skipped."""
        hours, days = market_hours(market), market.bars.days
        edges = np.array([hours.opens, hours.closes])
        if market.settings.market.sessions:
            inside = edges + np.array([[1], [-1]])
            codes = 2 * days.rule.periods(inside) + ~days.rule.is_night(inside)
            edges = edges[:, np.isin(codes, list(market.bars.day_codes)).any(axis=0)]
        opens, closes = (days.clock.times(edge - 1) + 1 for edge in edges)
        opens, closes = np.append(opens, LATEST), np.append(closes, LATEST)  # for later times
        return cls(opens, offsets_of(closes - opens))

    def elapsed(self, times: Ints) -> Ints:
        """Return the trading time up to each bar time. It stands still between sessions."""
        session = self.opens[1:].searchsorted(times, "right")
        start, stop = self.before[session], self.before[session + 1]
        return np.clip(start + times - self.opens[session], start, stop)

    def moved(self, times: Ints, span: int) -> Ints:
        """Return the first time at which `span` has passed since each of `times`.

        It is LATEST or later if the known sessions end before that.
        """
        wanted = self.elapsed(times) + span
        session = self.before[1:-1].searchsorted(wanted)
        return np.asarray(self.opens[session] + wanted - self.before[session])
