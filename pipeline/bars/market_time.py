"""Convert bars to market time: from the sources' timestamps to when each bar was complete.

This covers night dates, --stamp, --calendar, --resample and the exact cut at --end.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.formatting import duration
from barstore.pipeline.bars.exchange_calendar import Exchange
from barstore.pipeline.bars.infer_time import TimeInference, check_bar_length
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.resample import (
    as_open_spans,
    merge_note,
    merged_by_time,
    with_open_spans,
)
from barstore.pipeline.bars.rewrite import BarBlock, rewrite_bars
from barstore.pipeline.bars.trading_hours import ResampleIntervals, TradingHours
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.parsing.night_dates import true_times
from barstore.store.base.sorted_arrays import ranges, search
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.tail import BarInterval, OpenSpans
from barstore.store.time.clock import LATEST, day_number
from barstore.store.time.trading_days import DayRule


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
    found = market.whole.night_dates.need_moving(spec) or (named and not spec.night_dates)
    return bool(found) and not market.columns.nights_moved


def with_true_nights(workspace: Workspace, market: MarketData, *, hashed: bool) -> MarketData:
    """Return the market with its night bars moved to the dates on which they traded."""
    dates = np.array(sorted(market.whole.bars.dates), np.int64)
    rule = replace(market.bars.days.rule, known=dates)

    def change(bars: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        return replace(bars, times=true_times(bars.times, rule.start, dates)), {}

    moved = market.map(lambda part: rewrite_bars(workspace, part, change, rule, hashed=hashed))
    return moved.with_spec(replace(market.settings.market, night_dates="trading"))


def _check_spans(market: MarketData, step: int) -> None:
    """Raise unless the spans of --every and --horizon are whole numbers of bars within a day."""
    unit = max(int(np.gcd.reduce([*market.whole.bars.steps(), step])), 1)
    if resample := market.settings.market.resample:
        step = unit = round(resample.total_seconds()) * SECOND
    for given, seconds in market.window.spans.items():
        if not 0 < step < DAY:
            raise SettingsError(f"{given} needs several bars a day; give a number instead")
        if seconds * SECOND % unit:
            raise SettingsError(
                f"{given} is not a whole number of these bars, which are "
                f"{duration(step / SECOND)} long; choose a multiple of that"
            )


class MarketTimePlan:
    """Decides how the scanned bars are converted to market time, and converts them.

    `recorded` is the interval of an existing store or run, or None to infer it from the bars.
    Bars after the local time `until` are dropped.
    """

    def __init__(
        self,
        market: MarketData,
        exchange: Exchange | None,
        notes: list[str],
        recorded: BarInterval | None,
        until: int | None,
    ) -> None:
        self._clock, self._schedule, bars = market.columns.clock, market.schedule, market.whole.bars
        last = LATEST if until is None else int(self._clock.times(np.array([until]))[0])
        given = market.settings.market
        if given.merges_days:  # `merge_days` does that afterwards, and needs no stamp or sessions
            market = market.with_spec(replace(given, resample=None))
        inference, rule = TimeInference(market, recorded, last, notes), bars.days.rule
        spec, (step, closed) = inference.spec, inference.interval
        firsts = bars.times(bars.first)
        in_utc = (
            not spec.tz and not (firsts % DAY).any() and (self._clock.local(firsts) % DAY).any()
        )
        if exchange and step >= DAY and in_utc:
            raise InputError(
                f"these daily bars are stamped at midnight in UTC, which is another time in "
                f"{exchange.zone}; keep their dates with --tz UTC"
            )
        self._shift, self._hours, self._intervals = step * (spec.stamp == "start"), None, None
        if self._shift:
            notes.append(f"times were moved on by {duration(step / SECOND)}, to the bars' ends")
        if exchange and market.schedule:
            rule = replace(rule, known=market.schedule.days)
            if step < DAY and (exchange.evening_open or not rule.has_nights):
                self._hours = market.schedule.hours
            elif step < DAY:
                notes.append(f"--calendar {exchange.name} has no night; only its days are used")
        self._source_rule = replace(rule, closed=closed)
        self.rule: DayRule = replace(rule, closed=closed or bool(spec.resample))
        if spec.resample:
            days = np.arange(bars.days.first_periods[0] - 3, bars.calendar[-1] + 4)
            if not (hours := self._hours) and not spec.sessions:
                inference.infer_sessions()
            if not hours or spec.sessions:
                hours = TradingHours.daily(inference.spec.session_times, days)
            span = round(spec.resample.total_seconds())
            notes.append(merge_note(span, market.columns.values))
            starts = days * DAY + rule.start
            self._intervals = ResampleIntervals(hours, starts, span * SECOND, closed=closed)
        if market.window.spans:
            if not recorded:
                _check_spans(market, step)
            if not (self._hours or inference.spec.sessions):
                inference.infer_sessions()
        self.spec, self.interval, self._record = (
            replace(inference.spec, resample=given.resample),
            inference.interval,
            inference.to_json(),
        )
        self._stop = last + 1
        if end := market.settings.read.end:
            trading_days = replace(rule.trading_days(bars.day_codes, self._clock), rule=self.rule)
            self._stop = min(self._stop, trading_days.begins(day_number(end) + 1))

    def apply(self, workspace: Workspace, market: MarketData) -> MarketData:
        """Convert `market`, which holds all or some of the bars that this plan was made for.

        Its `open_spans` are merged with the bars that continue them, and brought up to date.
        """
        spans = self._open_spans(market) if self._intervals else market.open_spans

        def convert(part: MarketData) -> MarketData:
            change = partial(self._convert, part, part is market)
            return rewrite_bars(workspace, part, change, self.rule, self.end_times)

        spec = self.spec
        changes = spec.stamp or spec.resample or self._schedule or self._stop <= LATEST
        converted = (market.map(convert) if changes else market).with_spec(spec)
        return replace(
            converted, interval=self.interval, time_record=self._record, open_spans=spans
        )

    def selected_counts(self, market: MarketData) -> Ints:
        """Return how many bars of each instrument are not after --end."""
        bars = market.bars
        return bars.first_from(self._stop, lambda at: self.end_times(bars.times(at))) - bars.first

    def end_times(self, times: Ints) -> Ints:
        """Return when each bar is complete; with --resample, the merged bar that it goes into."""
        clock, intervals = self._clock, self._intervals
        # A bar that ends just as the clocks change is on the old clock, unless its offset is given.
        before = int(intervals is not None and not self._shift and not clock.changes)
        local = clock.local(times - before) + before
        ends = local + self._shift
        if self._hours and self._shift:
            inside, closes = self._hours.contains(local, self._shift)
            ends = np.where(inside, np.minimum(ends, closes), ends)
        if intervals is None:
            return times + (ends - local)
        ends = intervals.ends(ends)
        result = times + (ends - local)
        last = np.maximum(result - 1, times - before)
        jumps = (clock.local(last) - last) - (local - times)  # of the clocks, within the merged bar
        result[jumps > 0] = clock.times(ends[jumps > 0] - 1) + 1
        if len(back := np.flatnonzero(jumps < 0)):  # end at the first edge that the new clock shows
            offsets = (times - local)[back]
            change = search(lambda t: t - clock.local(t), times[back], result[back], offsets + 1)
            shown = clock.local(change)
            result[back] = change + intervals.ends(shown + bool(before or self._shift)) - shown
        return result

    def _convert(
        self, market: MarketData, check: bool, bars: BarBlock
    ) -> tuple[BarBlock, dict[str, int]]:
        bars, drop_counts = self.retime(market, check, bars)
        if self._intervals is None or not (count := len(bars.times)):
            return bars, drop_counts
        merged = merged_by_time(market, bars)
        return merged, drop_counts | {"merged": count - len(merged.times)}

    def _open_spans(self, market: MarketData) -> OpenSpans:
        """Return the market's open spans, and the last ones here that later bars could continue."""
        bars, counts = market.bars, self.selected_counts(market)
        owner = np.flatnonzero(counts)
        stops = (bars.first + counts)[owner]
        ends = self.end_times(last := bars.times(stops - 1))
        first = search(lambda at: self.end_times(bars.times(at)), bars.first[owner], stops, ends)
        counts = (stops - first) * (self.end_times(last + 1) == ends)
        rows = bars.take(ranges(first, counts))
        values = list(rows.columns(range(len(market.columns.values))))
        block = BarBlock(np.repeat(owner, counts), rows.times(), values)
        block = with_open_spans(market, self.retime(market, False, block)[0])
        closed = {bars.instruments[n] for n in owner[counts == 0]}
        spans = {name: span for name, span in market.open_spans.items() if name not in closed}
        return spans | as_open_spans(market, block)

    def retime(
        self, market: MarketData, check: bool, bars: BarBlock
    ) -> tuple[BarBlock, dict[str, int]]:
        """Return the bars that are kept, with their `end_times`, and count the others."""
        ends = self.end_times(bars.times)
        selected = inside = ends < self._stop
        if self._schedule:
            local, rule = self._clock.local(bars.times), self._source_rule
            if self._hours:
                inside = selected & self._hours.contains(local, self._shift)[0]
            else:
                on_trading_day = np.isin(rule.periods(local + self._shift), self._schedule.days)
                inside = selected & (rule.is_night(local + self._shift) | on_trading_day)
        if check and self._shift and not self.spec.bar_length:
            check_bar_length(market, bars.owner[inside], bars.times[inside], self._shift)
        drop_counts = {"outside_hours": int(np.count_nonzero(selected & ~inside))}
        return replace(bars, times=ends).where(inside), drop_counts
