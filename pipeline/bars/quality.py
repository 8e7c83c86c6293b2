"""Count signs of bad data, such as missing days, frozen prices and unadjusted splits.

For speed, most checks read only a few bars of each day, and read the rest only if those look wrong.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from barstore.formatting import counted, duration
from barstore.pipeline.bars import trading_hours
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.bad_values import FAR_FACTOR, amount_ratios, far_rows
from barstore.store.base.sorted_arrays import groups, offsets_of, ranges, search
from barstore.store.base.units import DAY, HOUR, SECOND, Floats, Ints
from barstore.store.time.clock import clock_text, day_text

KINDS = (
    *("missing_days", "absent_days", "short_days", "high_below_low"),
    *("frozen_days", "mixed_bar_lengths", "price_jumps"),
    *("zero_prices", "negative_volumes", "amount_out_of_range"),
)
_MIN_BARS = 4  # that a day needs before it can be called frozen, or its bar length measured
_SAMPLED_STEPS = 16  # intervals between bars that are measured to find a day's bar length
_JUMP_DOWN, _JUMP_UP = 0.78, 1.8  # beyond any daily limit, but within a 4-for-3 or 1-for-2 split
_CALM_RETURN = 0.1  # the bars on each side of a jump must move by less than this
_SAMPLED_BARS = 1 << 12  # that are read to find the times of day with trading


@dataclass
class _QualityCounts:
    """The number of problems of each kind, and a description of the first."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, kind: str, found: Ints, describe: Callable[[int], str]) -> None:
        if len(found):
            self.counts[kind] += len(found)
            self.examples.setdefault(kind, describe(int(found[0])))


def assess_quality(
    workspace: Workspace, market: MarketData, first_day: int | None
) -> dict[str, dict[str, Any]]:
    """Return the "count" and the first "example" of each of `KINDS`, from `first_day` on."""
    bars, total, chunk_rows = market.bars, _QualityCounts(), workspace.budget.chunk_rows
    first_day, missing = first_day or bars.calendar[0], _missing_days(market)
    total.add("missing_days", missing[missing >= first_day], day_text)
    _count_zero_prices(market, first_day, total)
    day_ends, step = bars.days.deadlines()[:, 0], bars.bar_length()
    skipped_days = len(day_ends) - np.count_nonzero(bars.calendar >= first_day)
    first_days = np.maximum(day_ends.searchsorted(bars.times(bars.first)), skipped_days)
    last_days = day_ends.searchsorted(bars.times(bars.stops - 1))
    day_counts = np.maximum(last_days + 1 - first_days, 0)

    def check(group: slice) -> _QualityCounts:
        instruments = np.repeat(np.arange(group.start, group.stop), day_counts[group])
        days = ranges(first_days[group], day_counts[group])
        return _InstrumentDays(market, instruments, days, day_ends, chunk_rows).check(step)

    tasks = [slice(group.start, group.stop) for group in groups(day_counts, chunk_rows // 4)]
    for part in workspace.run("quality", check, tasks, lambda task: int(bars.counts[task].sum())):
        total.counts.update(part.counts)
        total.examples = part.examples | total.examples
    return {k: {"count": total.counts[k], "example": total.examples.get(k)} for k in KINDS}


def _count_zero_prices(market: MarketData, first_day: int, total: _QualityCounts) -> None:
    """Count the prices that the scan made missing. Later they look like any missing value."""
    found, last_day = market.bad_values, market.bars.calendar[-1]
    if days := [day for day in found.zero_prices if first_day <= day <= last_day]:
        instrument, time, column = min(map(found.first_zero_prices.__getitem__, days))
        total.counts["zero_prices"] = sum(map(found.zero_prices.__getitem__, days))
        when = market.columns.clock.text(time)
        total.examples["zero_prices"] = f"the {column} of {instrument} at {when}"


def _missing_days(market: MarketData) -> Ints:
    """Return the days on which trading is expected, but no instrument has a bar.

    Without --calendar, trading is expected on weekdays, or on every day if Saturdays are common.
    """
    calendar = market.bars.calendar
    expected = np.arange(calendar[0], calendar[-1] + 1)
    if schedule := market.schedule:
        expected = np.intersect1d(expected[expected <= schedule.last_known_day], schedule.days)
    elif 10 * np.count_nonzero((calendar + 3) % 7 == 5) < len(calendar):
        expected = expected[np.is_busday(expected.astype("M8[D]"))]
    return np.compress(calendar[calendar.searchsorted(expected)] != expected, expected)


class _InstrumentDays:
    """The checks of one task, on pairs of an instrument and a trading day.

    The pairs cover each instrument from its first day to its last. Those without bars are counted
    as absent and dropped. In the methods, a "day" is the position of one of the remaining pairs.
    """

    def __init__(
        self, market: MarketData, instruments: Ints, days: Ints, day_ends: Ints, max_rows: int
    ) -> None:
        self._market, self._bars, self._max_rows = market, market.bars, max_rows
        self._found, bars = _QualityCounts(), market.bars
        first_rows, stop_rows = bars.first[instruments], bars.stops[instruments]
        stops = search(bars.times, first_rows, stop_rows, day_ends[days] + 1)
        starts = np.roll(stops, 1)
        new = np.flatnonzero(np.diff(instruments, prepend=-1))  # the first pair of each instrument
        day_starts = np.where(days[new] > 0, day_ends[days[new] - 1] + 1, np.iinfo(np.int64).min)
        starts[new] = search(bars.times, first_rows[new], stops[new], day_starts)
        self._instruments, self._days = instruments, bars.calendar[days]
        self._found.add("absent_days", np.flatnonzero(starts == stops), self._describe)
        has_bars = starts < stops
        self._instruments, self._days = instruments[has_bars], self._days[has_bars]
        self._starts, self._counts = starts[has_bars], (stops - starts)[has_bars]

    def check(self, step: int) -> _QualityCounts:
        """Run every check that applies. `step` is the usual bar length in microseconds."""
        if len(self._days):
            self._find_short_days()
            self._find_mixed_bar_lengths(step)
            if self._market.bad_values.high_below_low:
                self._find_bars("high_below_low", ("high", "low"), np.less)
            if self._market.bad_values.negative_volume:
                self._find_bars("negative_volumes", ("volume",), lambda volume: volume < 0)
            if self._market.bad_values.far_amounts:
                self._find_amounts_out_of_range()
            if (close := self._market.columns.close) is not None:
                self._find_frozen_days(lambda rows: self._bars.take(rows).column(close))
                self._find_price_jumps(lambda rows: self._bars.take(rows).column(close))
        return self._found

    def _describe(self, day: int) -> str:
        return f"{self._bars.instruments[self._instruments[day]]} on {day_text(self._days[day])}"

    def _all_rows(self, days: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield groups of `days` that fit in memory, with their rows and each day's offset."""
        for group in groups(self._counts[days], self._max_rows):
            counts = self._counts[part := days[group.start : group.stop]]
            yield part, ranges(self._starts[part], counts), offsets_of(counts)[:-1]

    def _find_short_days(self) -> None:
        """Count days with fewer bars than the instrument's median day.

        If under half of an instrument's days have exactly the median, its count varies by nature,
        and only days with under half the median are short.
        """
        instrument, counts = self._instruments - self._instruments[0], self._counts
        sizes = np.bincount(instrument)
        middles = offsets_of(sizes)[:-1] + sizes // 2
        usual = counts[np.lexsort((counts, instrument))][middles[instrument]]
        is_steady = (2 * np.bincount(instrument, counts == usual) >= sizes)[instrument]
        is_short = np.where(is_steady, counts < usual, 2 * counts < usual)
        if schedule := self._market.schedule:
            is_short &= ~np.isin(self._days, schedule.short_days)

        def describe(day: int) -> str:
            return f"{self._describe(day)}, with {counted(counts[day], 'bar')} of {usual[day]:,}"

        self._found.add("short_days", np.flatnonzero(is_short), describe)

    def _find_mixed_bar_lengths(self, step: int) -> None:
        """Count days on which at least two thirds of the bars have one length other than `step`."""
        times_at, days = self._bars.times, np.flatnonzero(self._counts >= _MIN_BARS)
        middle = self._starts[days] + self._counts[days] // 2
        days = days[times_at(middle + 1) - times_at(middle) != step]

        def describe(day: int) -> str:
            seconds = int(shortest[part.searchsorted(day)]) / SECOND
            return f"{self._describe(day)}, with bars of {duration(seconds)}"

        for part in np.array_split(days, len(days) * _SAMPLED_STEPS // self._max_rows + 1):
            spread = (self._counts[part, None] - 1) * np.arange(_SAMPLED_STEPS) // _SAMPLED_STEPS
            rows = (self._starts[part, None] + spread).ravel()
            steps = (times_at(rows + 1) - times_at(rows)).reshape(-1, _SAMPLED_STEPS)
            shortest = steps.min(axis=1)
            is_regular = 3 * (steps == shortest[:, None]).sum(axis=1) >= 2 * _SAMPLED_STEPS
            self._found.add("mixed_bar_lengths", part[is_regular & (shortest != step)], describe)

    def _find_bars(self, kind: str, names: tuple[str, ...], is_bad: Callable[..., Any]) -> None:
        """Count the bars whose values of `names` are bad. This reads every bar."""
        if not set(names) <= set(values := self._market.columns.values):
            return

        def describe(row: int) -> str:
            return " at ".join(self._market.describe_bar(row))

        for _, rows, _ in self._all_rows(np.arange(len(self._days))):
            columns = self._bars.take(rows).columns([*map(values.index, names)])
            self._found.add(kind, rows[is_bad(*columns)], describe)

    def _find_amounts_out_of_range(self) -> None:
        """Count days on which amount / volume is far outside the range of some bar.

        The scan has named the instruments to look at. A wrong unit shows in a day's middle bar,
        so only the other days are read in full.
        """
        columns, suspects = self._market.columns, self._market.bad_values.far_amounts
        if not {"amount", "volume", "close"} <= set(columns.values):
            return
        ratios = np.full(len(self._days), np.nan)  # to the close, on the days that are found
        wanted = [*map(columns.values.index, ("amount", "volume", "close"))]

        def examine(days: Ints, rows: Ints, offsets: Ints) -> None:
            amount, volume, close = (bars := self._bars.take(rows)).columns(wanted)
            factor = None if columns.factor is None else bars.column(columns.factor)
            far = far_rows(found := amount_ratios(amount, volume, close, factor))
            far = far[(close[far] > 0) & (volume[far] > 0)]
            places, price = map(columns.place, ("low", "high")), found[far] * close[far]
            low, high = (close[far] if n is None else bars.subset(far).column(n) for n in places)
            far = far[~(price >= low / FAR_FACTOR) | ~(price <= high * FAR_FACTOR)]
            hit, first = np.unique(offsets.searchsorted(far, "right") - 1, return_index=True)
            ratios[days[hit]] = found[far[first]]

        days, first = np.arange(len(self._days)), self._instruments[0]
        if None not in suspects:
            names = self._bars.instruments[first : self._instruments[-1] + 1]
            days = days[np.array([name in suspects for name in names])[self._instruments - first]]
        if len(days):
            examine(days, self._starts[days] + self._counts[days] // 2, np.arange(len(days)))
        for part in self._all_rows(days[np.isnan(ratios[days]) & (self._counts[days] > 1)]):
            examine(*part)

        def describe(day: int) -> str:
            return f"{self._describe(day)}, where it is {ratios[day]:.3g} times the close"

        self._found.add("amount_out_of_range", np.flatnonzero(~np.isnan(ratios)), describe)

    def _find_frozen_days(self, close_at: Callable[[Ints], Floats]) -> None:
        """Count days whose close never changes. Three comparisons rule out most days first."""
        days = np.flatnonzero(self._counts >= _MIN_BARS)
        for divisor in (1, 2, 3):
            later = self._starts[days] + (self._counts[days] - 1) // divisor
            days = days[close_at(self._starts[days]) == close_at(later)]
        for part, rows, starts in self._all_rows(days):
            closes = close_at(rows)
            is_frozen = np.fmax.reduceat(closes, starts) == np.fmin.reduceat(closes, starts)
            self._found.add("frozen_days", part[is_frozen], self._describe)

    def _find_price_jumps(self, close_at: Callable[[Ints], Floats]) -> None:
        """Count overnight moves as large as a split, where the bars before and after are calm."""
        starts, first_rows = self._starts, self._bars.first[self._instruments]

        def ratios(rows: Ints) -> Floats:
            with np.errstate(all="ignore"):
                return close_at(rows) / close_at(rows - 1)

        def describe(day: int) -> str:
            before, after = close_at(starts[day] + np.array([-1, 0]))
            return f"{self._describe(day)}, from {before:g} to {after:g}"

        last_rows = self._bars.stops[self._instruments] - 1
        days = np.flatnonzero((starts > first_rows + 1) & (starts < last_rows))
        ratio = ratios(starts[days])
        days = days[(ratio > 0) & ((ratio <= _JUMP_DOWN) | (ratio >= _JUMP_UP))]
        for neighbour in (-1, 1):
            days = days[abs(ratios(starts[days] + neighbour) - 1) < _CALM_RETURN]
        self._found.add("price_jumps", days, describe)


def night_warning(market: MarketData) -> str | None:
    """Return a warning if there seems to be a night session that --day-start does not cover."""
    start, step = market.bars.days.rule.start, market.bars.bar_length()
    if not 0 < step <= HOUR:
        return None
    periods = trading_hours.active_periods(market.bars.times_of_day(_SAMPLED_BARS), step + 2 * HOUR)
    has_day_session = any(7 * HOUR < last <= 17 * HOUR for _, last in periods)
    for first, _ in periods:
        if has_day_session and first >= 17 * HOUR and not DAY // 2 < start <= first:
            opens = clock_text((first - step * (step == HOUR)) // HOUR * HOUR)
            return (
                f"bars resume at {clock_text(first)} after a break, and are counted as the same "
                f"trading day; if they open the next trading day, give --day-start {opens}"
                + (", and check --tz" if market.columns.clock.zone else "")
            )
    return None
