"""Convert arriving bars to market time, and decide which of them are final.

A bar is provisional while later bars can change it: a --resample span or day that is not over, or
a night session whose trading day only the next day session will show.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.market_time import MarketTimePlan, with_schedule
from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.bars.sorted_bars import BarRows, SortedBars
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.parsing.night_dates import NightDates, true_times
from barstore.pipeline.sources.scan.bad_values import BadValues
from barstore.pipeline.sources.scan.batches import ScanCounts
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.windows.decisions import Mask
from barstore.pipeline.windows.trading_time import on_the_clock, session_hours
from barstore.store.base.units import DAY, Ints
from barstore.store.tail import BarInterval
from barstore.store.time.clock import EARLIEST, Clock
from barstore.store.time.trading_days import DayRule, TradingDays

_PLANNED_AHEAD = 366 * DAY  # an exchange's schedule is slow to compute


@dataclass(frozen=True, kw_only=True, eq=False)
class _TimesOnly(SortedBars):
    """One instrument's bars without values. They tell `MarketTimePlan` which dates to cover."""

    stamps: Ints

    def times(self, bars: Ints) -> Ints:
        return self.stamps[bars]

    def take(self, bars: Ints) -> BarRows:
        raise TypeError("these bars have no values")

    def release_before(self, instrument: int | None) -> None:
        """There is nothing to free."""


@dataclass(frozen=True, eq=False)
class _Conversion:
    """The conversion to market time of the bars up to `until`."""

    plan: MarketTimePlan
    market: MarketData
    rule: DayRule  # with the exchange's earlier days too
    until: int


@dataclass(frozen=True, kw_only=True, eq=False)
class MarketClock:
    """What the bars so far show of the market's time. Its methods return a new one."""

    settings: BuildSettings
    interval: BarInterval | None  # None if the sources' times are market time already
    clock: Clock
    rule: DayRule  # of the bars in market time
    latest: int = EARLIEST  # the last timestamp of the sources
    now: int = EARLIEST  # the last time of a bar in market time
    open_from: int = EARLIEST  # bars that end at this time or later may still be merged with others
    day_codes: frozenset[int] = frozenset()
    dates: frozenset[int] = frozenset()  # with --night-dates trading, the dates that bars carry
    conversion: _Conversion | None = field(default=None, repr=False)

    @cached_property
    def days(self) -> TradingDays:
        """The trading days so far."""
        rule = self.rule
        if self.dates and not self.settings.market.calendar:
            rule = replace(rule, known=np.array(sorted(self.dates)))
        return rule.trading_days(set(self.day_codes), self.clock)

    @property
    def provisional_from(self) -> int:
        """The earliest market time of a bar that is not final."""
        days, periods = self.days, {code // 2 for code in self.day_codes}
        sessions = [code // 2 for code in self.day_codes if code % 2]
        is_unknown = days.rule.known is None and 2 * len(sessions) > len(periods)
        if self.settings.market.merges_days or (is_unknown and max(sessions) < max(periods)):
            return days.begins(int(days.calendar[-1]))
        return self.open_from

    def on_the_clock(self, times: Ints, span: int) -> Mask:
        """Return whether each market time is a multiple of `span` into its session."""
        local, schedule = (
            self.clock.local(times),
            self.conversion.market.schedule if self.conversion else None,
        )
        days = int(local.min()) // DAY, int(local.max()) // DAY
        return on_the_clock(local, session_hours(self.settings.market, schedule, *days), span)

    def with_true_nights(self, times: Ints) -> tuple[Self, Ints]:
        """Give night bars the dates on which they traded, if they carry their trading day's."""
        dates = self.dates.union(np.unique(times // DAY).tolist())
        moved = true_times(times, self.rule.start, np.array(sorted(dates)))
        return replace(self, dates=dates), moved

    def after(self, bars: BarBlock, columns: Columns) -> tuple[Self, BarBlock]:
        """Return the clock after these bars, and those within trading hours, in market time."""
        latest, conversion, rule = int(bars.times.max()), self.conversion, self.rule
        open_from = latest + 1
        if self.interval:
            if not conversion or latest > conversion.until or columns.clock != self.clock:
                conversion = self._conversion(int(bars.times.min()), latest, columns)
            plan, market, rule = conversion.plan, conversion.market, conversion.rule
            bars = plan.retime(market, False, bars)[0]
            if self.settings.market.resample:
                open_from = int(plan.end_times(np.array([latest + 1]))[0])
        now = int(bars.times.max(initial=self.now))
        codes = self.day_codes.union(rule.day_codes(columns.clock.local(np.unique(bars.times))))
        return replace(
            self,
            clock=columns.clock,
            rule=rule,
            latest=latest,
            now=now,
            open_from=open_from if self.settings.market.resample else now + 1,
            day_codes=codes,
            conversion=conversion,
        ), bars

    def _conversion(self, first: int, last: int, columns: Columns) -> _Conversion:
        rule, until = DayRule(self.rule.start), last + _PLANNED_AHEAD
        stamps = np.array([first, until])
        codes = set((2 * rule.periods(columns.clock.local(stamps)) + 1).tolist())
        bars = _TimesOnly(
            stamps=stamps,
            instruments=[""],
            first=np.array([0]),
            counts=np.array([2]),
            days=rule.trading_days(codes, columns.clock),
            day_codes=codes,
            dates=set(),
            equal_duplicates=0,
            overruled_duplicates=0,
        )
        market = MarketData(
            settings=self.settings,
            columns=replace(columns, tables=[]),
            bars=bars,
            interval=self.interval or BarInterval(0, False),
            missing=np.zeros(0, np.int64),
            drop_counts=Counter(),
            scan_counts=ScanCounts(),
            bad_values=BadValues(),
            night_dates=NightDates(),
            read_from=None,
        )
        name = self.settings.market.calendar
        exchange = Exchange(name) if name else None
        market = with_schedule(market, exchange) if exchange else market
        plan = MarketTimePlan(market, exchange, [], self.interval, None)
        if (rule := plan.rule).known is not None and self.rule.known is not None:
            rule = replace(rule, known=np.union1d(rule.known, self.rule.known))
        return _Conversion(plan, market, rule, until - 7 * DAY)
