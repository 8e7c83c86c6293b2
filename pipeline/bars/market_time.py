"""Convert bars to market time: from the sources' timestamps to when each bar was complete.

This covers night dates, --stamp, --calendar, --resample and the exact cut at --end.
"""

from dataclasses import replace

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.formatting import duration, listed
from barstore.pipeline.bars import trading_hours
from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.resample import merge_bars, merge_rule
from barstore.pipeline.bars.rewrite import BarBlock, rewrite_bars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.parsing.column_names import BAR_STARTS, folded
from barstore.pipeline.sources.parsing.night_dates import true_times
from barstore.store.base.sorted_arrays import group_starts
from barstore.store.base.units import DAY, HOUR, SECOND, Ints
from barstore.store.tail import BarInterval
from barstore.store.time.clock import LATEST, clock_text, day_number
from barstore.store.time.trading_days import DayRule

_SAMPLE_BARS = 1 << 16


def with_schedule(market: MarketData, exchange: Exchange) -> MarketData:
    """Return the market with the exchange's trading days and hours for its range of dates."""
    settings, (first, last) = market.settings, market.bars.calendar[[0, -1]].tolist()
    zone = market.columns.clock.zone if not market.columns.clock.changes else None
    last = min(last, day_number(settings.read.end)) if settings.read.end else last
    zone = zone or settings.market.tz or exchange.zone
    return replace(market, schedule=exchange.schedule(min(first, last), last, zone))


def nights_need_moving(market: MarketData) -> bool:
    """Return whether night bars carry their trading day's date instead of their own."""
    spec = market.settings.market
    named = market.columns.has_trading_dates and market.bars.days.rule.has_nights and spec.day_start
    found = market.night_dates.need_moving(spec) or (named and not spec.night_dates)
    return bool(found) and not market.columns.nights_moved


def with_true_nights(workspace: Workspace, market: MarketData, *, hashed: bool) -> MarketData:
    """Return the market with its night bars moved to the dates on which they traded."""
    rule = market.bars.days.rule
    dates = np.array(sorted(market.bars.dates), np.int64)

    def change(bars: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        return replace(bars, times=true_times(bars.times, rule.start, dates)), {}

    moved = rewrite_bars(workspace, market, change, replace(rule, known=dates), hashed=hashed)
    return moved.with_spec(replace(market.settings.market, night_dates="trading"))


class MarketTimePlan:
    """Decides how the scanned bars are converted to market time, and converts them.

    `interval` is that of an existing store, or None to infer it from the bars. Bars after the
    local time `until` are dropped. `spec` has the inferred options filled in, so that `predict`
    and `append` repeat them.
    """

    def __init__(
        self,
        market: MarketData,
        exchange: Exchange | None,
        notes: list[str],
        interval: BarInterval | None,
        until: int | None,
    ) -> None:
        self._market, self._clock, self._notes = market, market.columns.clock, notes
        settings = market.settings
        self.spec, rule, bars = settings.market, market.bars.days.rule, market.bars
        self._step = interval.step if interval else bars.bar_length()
        times_of_day = bars.times_of_day(_SAMPLE_BARS)
        if not self.spec.stamp and (self.spec.resample or exchange) and 0 < self._step < DAY:
            self._guess_stamp(times_of_day)
        at_midnight = not (bars.times(bars.first) % DAY).any()
        if (
            exchange
            and self._step >= DAY
            and not self.spec.tz
            and at_midnight
            and times_of_day.any()
        ):
            raise InputError(
                f"these daily bars are stamped at midnight in UTC, which is another time in "
                f"{exchange.zone}; keep their dates with --tz UTC"
            )
        self._shift = self._step if self.spec.stamp == "start" else 0
        if self.spec.stamp == "start":
            if not self._step:
                raise InputError("--stamp start needs two bars of an instrument; add more bars")
            notes.append(
                f"times were moved on by {duration(self._step / SECOND)}, to the bars' ends"
            )
        # A bar at the day's very start is its opening auction, unless trading continued up to it.
        lead = (rule.start - times_of_day) % DAY
        continuous = bool(((lead > 0) & (lead <= max(HOUR, self._step))).any())
        closed = self.spec.stamp == "start" or (self.spec.stamp == "end" and continuous)
        self.interval = BarInterval(self._step, closed := interval.closed if interval else closed)
        self._hours = None
        if exchange and market.schedule:
            rule = replace(rule, known=market.schedule.days)
            if self._step < DAY and (exchange.evening_open or not rule.has_nights):
                self._hours = market.schedule.hours
            elif self._step < DAY:
                notes.append(
                    f"--calendar {exchange.name} has no night session; only its days are used"
                )
        self._source_rule = replace(rule, closed=closed)
        self.rule: DayRule = replace(rule, closed=closed or bool(self.spec.resample))
        self._buckets = self._plan_buckets(times_of_day, interval) if self.spec.resample else None
        self._stop = LATEST if until is None else int(self._clock.times(np.array([until]))[0]) + 1
        if end := settings.read.end:
            days = replace(rule.trading_days(bars.day_codes, self._clock), rule=self.rule)
            self._stop = min(self._stop, days.begins(day_number(end) + 1))

    def apply(self, workspace: Workspace, market: MarketData) -> MarketData:
        """Convert `market`, which holds all or some of the bars that this plan was made for."""
        market = rewrite_bars(workspace, market, self._convert, self.rule, self._end_times)
        return replace(market.with_spec(self.spec), interval=self.interval)

    def selected_counts(self) -> Ints:
        """Return how many bars of each instrument are not after --end."""
        bars = self._market.bars
        return bars.first_from(self._stop, lambda at: self._end_times(bars.times(at))) - bars.first

    def _guess_stamp(self, times_of_day: Ints) -> None:
        bars = self._market.bars
        if active := trading_hours.active_periods(times_of_day, self._step):
            first, last = np.array(active).T
        else:
            first, last = (self._clock.local(bars.times(at)) for at in (bars.first, bars.stops - 1))
        stamp = self._market.schedule and self._market.schedule.hours.stamp_of(times_of_day)
        stamp = stamp or trading_hours.guess_stamp(first, last, self._step)
        stamp = "start" if folded(self._market.columns.time) in BAR_STARTS else stamp
        if not stamp:
            raise InputError(
                f"nothing shows whether these bars of {duration(self._step / SECOND)} have the "
                "time of their start or of their end; say which with --stamp"
            )
        self.spec = replace(self.spec, stamp=stamp)
        self._notes.append(f"a bar's time is taken to be its {stamp}; --stamp changes that")

    def _plan_buckets(
        self, times_of_day: Ints, interval: BarInterval | None
    ) -> trading_hours.ResampleIntervals:
        spec, bars, rule = self.spec, self._market.bars, self._source_rule
        span = round(spec.resample.total_seconds()) * SECOND if spec.resample else 0
        if not interval and (span < self._step or span % max(int(np.gcd.reduce(bars.steps())), 1)):
            raise SettingsError(
                f"--resample {duration(span / SECOND)} is not a whole number of these bars, which "
                f"are {duration(self._step / SECOND)} long; choose a multiple of that"
            )
        days = np.arange(bars.days.first_periods[0] - 3, bars.calendar[-1] + 4)
        if self._hours is None and not spec.sessions:
            active = trading_hours.active_periods((times_of_day + self._shift) % DAY, self._step)
            found = trading_hours.sessions_of(active, self._step) or [(rule.start, rule.start)]
            texts = [f"{clock_text(first)}-{clock_text(last)}" for first, last in found]
            self.spec = spec = replace(spec, sessions=tuple(texts))
            self._notes.append(
                f"the sessions are taken to be {listed(texts)}; --sessions sets them"
            )
        hours = (
            trading_hours.TradingHours.daily(spec.session_times, days)
            if spec.sessions
            else self._hours
        )
        assert hours is not None
        values = self._market.columns.values
        rules = listed(f"{name} {merge_rule(name, values)}" for name in values)
        self._notes.append(f"bars were merged to {duration(span / SECOND)}: {rules}")
        return trading_hours.ResampleIntervals(
            hours, days * DAY + rule.start, span, closed=rule.closed
        )

    def _end_times(self, times: Ints) -> Ints:
        """Return when each bar is complete; with --resample, the merged bar that it goes into."""
        local = self._clock.local(times)
        ends = local + self._shift
        if self._hours and self._shift:
            inside, closes = self._hours.contains(local, self._shift)
            ends = np.where(inside, np.minimum(ends, closes), ends)
        if self._buckets is None:
            return times + (ends - local)
        ends = self._buckets.ends(ends)
        # The two differ where summer time begins within a merged bar.
        return np.minimum(times + (ends - local), self._clock.times(ends - 1) + 1)

    def _convert(self, bars: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        ends = self._end_times(bars.times)
        selected = inside = ends < self._stop
        if schedule := self._market.schedule:
            local, rule = self._clock.local(bars.times), self._source_rule
            if self._hours:
                inside = selected & self._hours.contains(local, self._shift)[0]
            else:
                local = local + self._shift
                inside = selected & (
                    rule.is_night(local) | np.isin(rule.periods(local), schedule.days)
                )
        drop_counts = {"outside_hours": int(np.count_nonzero(selected & ~inside))}
        bars = replace(bars, times=ends).where(inside)
        if self._buckets is None or not len(bars.times):
            return bars, drop_counts
        starts = np.union1d(group_starts(bars.times), group_starts(bars.owner))
        names, skip_missing = (
            self._market.columns.values,
            self._market.settings.window.skips_missing,
        )
        values = merge_bars(names, bars.values, starts, skip_missing=skip_missing)
        drop_counts["merged"] = len(bars.times) - len(starts)
        return BarBlock(bars.owner[starts], bars.times[starts], values), drop_counts
