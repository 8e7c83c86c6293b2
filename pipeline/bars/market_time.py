"""Market time: from the times that the sources wrote to those at which bars became known."""

from dataclasses import replace

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.formatting import duration, listed
from barstore.pipeline.bars import trading_hours
from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.resample import merge_rule, merged
from barstore.pipeline.bars.rewrite import BarBlock, rewrite_bars
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.settings.build_options import BuildSettings, MarketSpec
from barstore.pipeline.sources.parsing.column_names import BAR_STARTS, folded
from barstore.pipeline.sources.parsing.night_dates import true_times
from barstore.store.base.sorted_arrays import group_starts, search
from barstore.store.base.units import DAY, HOUR, SECOND, Ints
from barstore.store.tail import BarInterval
from barstore.store.time.clock import LATEST, clock_text, day_number
from barstore.store.time.trading_days import DayRule

_PROFILE_BARS = 1 << 16


def with_schedule(market: MarketData, settings: BuildSettings, exchange: Exchange) -> MarketData:
    first, last = market.bars.calendar[[0, -1]].tolist()
    zone = market.columns.clock.zone if not market.columns.clock.changes else None
    last = min(last, day_number(settings.read.end)) if settings.read.end else last
    zone = zone or settings.market.tz or exchange.zone
    return replace(market, schedule=exchange.schedule(min(first, last), last, zone))


def nights_need_moving(market: MarketData, spec: MarketSpec) -> bool:
    named = market.columns.has_trading_dates and market.bars.days.rule.has_nights and spec.day_start
    found = market.night_dates.need_moving(spec) or (named and not spec.night_dates)
    return bool(found) and not market.columns.nights_moved


def with_true_nights(space: Workspace, market: MarketData, *, hashed: bool) -> MarketData:
    rule = market.bars.days.rule
    dates = np.array(sorted(market.bars.dates), np.int64)

    def change(bars: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        return replace(bars, times=true_times(bars.times, rule.start, dates)), {}

    return rewrite_bars(space, market, change, replace(rule, known=dates), hashed=hashed)


class MarketTimePlan:
    """`spec` has what was guessed filled in, for `predict` and `append` to repeat."""

    def __init__(
        self,
        market: MarketData,
        settings: BuildSettings,
        exchange: Exchange | None,
        notes: list[str],
        interval: BarInterval | None,
        until: int | None,
    ) -> None:
        self._market, self._clock, self._notes = market, market.columns.clock, notes
        self._skip_missing = settings.window.skips_missing
        self.spec, rule, bars = settings.market, market.bars.days.rule, market.bars
        self._step = interval.step if interval else round((bars.bar_seconds() or 0) * SECOND)
        profile = bars.times_of_day(_PROFILE_BARS)
        if not self.spec.stamp and (self.spec.resample or exchange) and 0 < self._step < DAY:
            self._guess_stamp(profile)
        at_midnight = not (bars.times(bars.first) % DAY).any()
        if exchange and self._step >= DAY and not self.spec.tz and at_midnight and profile.any():
            raise InputError(
                f"these daily bars are stamped at midnight in UTC, which is another time in "
                f"{exchange.zone}; keep their dates with --tz UTC"
            )
        self._length = self._step if self.spec.stamp == "start" else 0
        if self.spec.stamp == "start":
            if not self._step:
                raise InputError("--stamp start needs two bars of an instrument; add more bars")
            notes.append(
                f"times were moved on by {duration(self._step / SECOND)}, to the bars' ends"
            )
        # A bar at the day's very start is its opening auction, unless trading ran up to it.
        lead = (rule.start - profile) % DAY
        ran_up = bool(((lead > 0) & (lead <= max(HOUR, self._step))).any())
        closed = self.spec.stamp == "start" or (self.spec.stamp == "end" and ran_up)
        self.interval = BarInterval(self._step, closed := interval.closed if interval else closed)
        self._hours = None
        if exchange and market.schedule:
            rule = replace(rule, known=market.schedule.days)
            if self._step < DAY and (exchange.evening_open or not rule.has_nights):
                self._hours = market.schedule.hours
            elif self._step < DAY:
                notes.append(f"--calendar {exchange.name} has no night, so it gives only the days")
        self._before = replace(rule, closed=closed)
        self.rule: DayRule = replace(rule, closed=closed or bool(self.spec.resample))
        self._buckets = self._plan_buckets(profile, interval) if self.spec.resample else None
        self._stop = LATEST if until is None else int(self._clock.times(np.array([until]))[0]) + 1
        if end := settings.read.end:
            days = replace(rule.trading_days(bars.day_codes, self._clock), rule=self.rule)
            self._stop = min(self._stop, days.begins(day_number(end) + 1))

    def apply(self, space: Workspace) -> MarketData:
        return rewrite_bars(space, self._market, self.change, self.rule, self.ends)

    def selected_counts(self) -> Ints:
        """Of each instrument's bars, how many are not after --end."""
        bars = self._market.bars
        stops = search(
            lambda own: self.ends(bars.times(own)), bars.first, bars.first + bars.counts, self._stop
        )
        return stops - bars.first

    def _guess_stamp(self, profile: Ints) -> None:
        bars = self._market.bars
        if runs := trading_hours.stretches(profile, self._step):
            first, last = np.array(runs).T
        else:
            ends = (bars.first, bars.first + bars.counts - 1)
            first, last = (self._clock.local(bars.times(own)) for own in ends)
        schedule = self._market.schedule
        stamp = (schedule and schedule.hours.stamp_of(profile)) or trading_hours.guess_stamp(
            first, last, self._step
        )
        stamp = "start" if folded(self._market.columns.time) in BAR_STARTS else stamp
        if not stamp:
            raise InputError(
                f"nothing shows whether these bars of {duration(self._step / SECOND)} have the "
                "time of their start or of their end; say which with --stamp"
            )
        self.spec = replace(self.spec, stamp=stamp)
        self._notes.append(f"a bar's time is taken to be its {stamp}; --stamp says otherwise")

    def _plan_buckets(self, profile: Ints, interval: BarInterval | None) -> trading_hours.Buckets:
        spec, bars, rule = self.spec, self._market.bars, self._before
        span = round(spec.resample.total_seconds()) * SECOND if spec.resample else 0
        if not interval and (span < self._step or span % max(int(np.gcd.reduce(bars.steps())), 1)):
            raise SettingsError(
                f"--resample {duration(span / SECOND)} is not a whole number of these bars, which "
                f"are {duration(self._step / SECOND)} long; choose a multiple of that"
            )
        days = np.arange(bars.days.nights[0] - 3, bars.calendar[-1] + 4)
        if self._hours is None and not spec.sessions:
            runs = trading_hours.stretches((profile + self._length) % DAY, self._step)
            found = trading_hours.sessions_of(runs, self._step) or [(rule.start, rule.start)]
            texts = [f"{clock_text(first)}-{clock_text(last)}" for first, last in found]
            self.spec = spec = replace(spec, sessions=tuple(texts))
            self._notes.append(
                f"the sessions are taken to be {listed(texts)}; --sessions sets them"
            )
        own = trading_hours.Hours.daily(spec.session_times, days) if spec.sessions else self._hours
        values = self._market.columns.values
        rules = listed(f"{name} {merge_rule(name, values)}" for name in values)
        self._notes.append(f"bars were merged to {duration(span / SECOND)}: {rules}")
        return trading_hours.Buckets(own, days * DAY + rule.start, span, closed=rule.closed)  # type: ignore[arg-type]

    def ends(self, times: Ints) -> Ints:
        """When the bar that each is, or goes into, is complete."""
        local = self._clock.local(times)
        ends = local + self._length
        if self._hours and self._length:
            inside, closes = self._hours.holds(local, self._length)
            ends = np.where(inside, np.minimum(ends, closes), ends)
        if self._buckets is None:
            return times + (ends - local)
        ends = self._buckets.ends(ends)
        # The second differs where summer time begins within the span.
        return np.minimum(times + (ends - local), self._clock.times(ends - 1) + 1)

    def change(self, bars: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        ends = self.ends(bars.times)
        selected = inside = ends < self._stop
        if schedule := self._market.schedule:
            local, rule = self._clock.local(bars.times), self._before
            if self._hours:
                inside = selected & self._hours.holds(local, self._length)[0]
            else:
                local = local + self._length
                inside = selected & (
                    rule.is_night(local) | np.isin(rule.periods(local), schedule.days)
                )
        drop_counts = {"outside_hours": int(np.count_nonzero(selected & ~inside))}
        bars = replace(bars, times=ends).where(inside)
        if self._buckets is None or not len(bars.times):
            return bars, drop_counts
        starts = np.union1d(group_starts(bars.times), group_starts(bars.owner))
        names = self._market.columns.values
        values = merged(names, bars.values, starts, skip_missing=self._skip_missing)
        drop_counts["merged"] = len(bars.times) - len(starts)
        return BarBlock(bars.owner[starts], bars.times[starts], values), drop_counts
