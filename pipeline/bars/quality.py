"""What is odd about the bars. It looks up a few bars of each day, and reads on only in doubt."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.formatting import counted, duration
from barstore.pipeline.bars import trading_hours
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.execution.workspace import Workspace
from barstore.store.base.sorted_arrays import groups, offsets_of, ranges, search
from barstore.store.base.units import DAY, HOUR, SECOND, Floats, Ints
from barstore.store.time.clock import clock_text, day_text

KINDS = (
    *("missing_days", "absent_days", "short_days", "high_below_low"),
    *("frozen_days", "mixed_bar_lengths", "price_jumps"),
)
_FEWEST_BARS = 4  # in a day, to call it frozen or to tell its bar length
_STEPS = 16
_JUMP = (0.78, 1.8)  # past any daily limit, and short of a split of 4 for 3 or 1 for 2
_CALM = 0.1
_PROFILE_BARS = 1 << 12


@dataclass
class _Findings:
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, kind: str, found: Ints, example: Callable[[int], str], count: int = 0) -> None:
        if len(found):
            self.counts[kind] += count or len(found)
            self.examples.setdefault(kind, example(int(found[0])))


def assess(
    space: Workspace, market: MarketData, first_day: int | None
) -> dict[str, dict[str, Any]]:
    """A count and an example of each kind, from `first_day` on."""
    bars, findings = market.bars, _Findings()
    calendar = bars.calendar[bars.calendar >= (first_day or bars.calendar[0])]
    missing = _missing_days(market, bars.calendar)
    findings.add("missing_days", missing[missing >= (first_day or bars.calendar[0])], day_text)
    day_ends, step = bars.days.deadlines()[:, 0], round((bars.bar_seconds() or 0) * SECOND)
    first = np.maximum(day_ends.searchsorted(bars.times(bars.first)), len(day_ends) - len(calendar))
    spans = np.maximum(
        day_ends.searchsorted(bars.times(bars.first + bars.counts - 1)) + 1 - first, 0
    )

    def work(own: range) -> _Findings:
        owner = np.repeat(np.arange(own.start, own.stop), spans[own.start : own.stop])
        days = ranges(first[own.start : own.stop], spans[own.start : own.stop])
        return _Days(market, owner, days, day_ends, space.budget.chunk_rows).findings(step)

    tasks = list(groups(spans, space.budget.chunk_rows // 4))
    for own in space.run(
        "quality", work, tasks, lambda own: int(bars.counts[own.start : own.stop].sum())
    ):
        findings.counts.update(own.counts)
        findings.examples = own.examples | findings.examples
    return {
        kind: {"count": findings.counts[kind], "example": findings.examples.get(kind)}
        for kind in KINDS
    }


def _missing_days(market: MarketData, calendar: Ints) -> Ints:
    if market.schedule:
        expected = market.schedule.days
    else:
        expected = np.arange(calendar[0], calendar[-1] + 1)
        if 10 * np.count_nonzero((calendar + 3) % 7 == 5) < len(calendar):  # hardly a Saturday
            expected = expected[np.is_busday(expected.astype("M8[D]"))]
    expected = expected[(expected >= calendar[0]) & (expected <= calendar[-1])]
    missing: Ints = expected[calendar[calendar.searchsorted(expected)] != expected]
    return missing


class _Days:
    """The days of some instruments, from each one's first to its last."""

    def __init__(
        self, market: MarketData, owner: Ints, days: Ints, day_ends: Ints, most: int
    ) -> None:
        self._market, self._bars, self._most = market, market.bars, most
        self._found, bars = _Findings(), market.bars
        stops = search(
            bars.times, bars.first[owner], (bars.first + bars.counts)[owner], day_ends[days] + 1
        )
        starts = np.roll(stops, 1)
        new = np.flatnonzero(np.diff(owner, prepend=-1))
        eves = np.where(days[new] > 0, day_ends[days[new] - 1] + 1, np.iinfo(np.int64).min)
        starts[new] = search(bars.times, bars.first[owner[new]], stops[new], eves)
        self._owner, self._days = owner, bars.calendar[days]
        self._found.add("absent_days", np.flatnonzero(starts == stops), self._name)
        own = starts < stops
        self._owner, self._days = owner[own], self._days[own]
        self._starts, self._counts = starts[own], (stops - starts)[own]

    def findings(self, step: int) -> _Findings:
        if len(self._days):
            self._short()
            self._other_lengths(step)
            if self._market.inverted:
                self._inverted()
            if (close := self._market.columns.close) is not None:
                self._frozen(lambda bars: self._bars.take(bars).column(close))
                self._jumps(lambda bars: self._bars.take(bars).column(close))
        return self._found

    def _name(self, day: int) -> str:
        return f"{self._bars.instruments[self._owner[day]]} on {day_text(self._days[day])}"

    def _whole(self, days: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Some of these days at a time, all their bars, and where each day's begin among those."""
        for own in groups(self._counts[days], self._most):
            some = days[own.start : own.stop]
            counts = self._counts[some]
            yield some, ranges(self._starts[some], counts), offsets_of(counts)[:-1]

    def _short(self) -> None:
        """Fewer bars than usual; or under half, for an instrument whose days all differ."""
        owner, counts = self._owner - self._owner[0], self._counts
        sizes = np.bincount(owner)
        usual = counts[np.lexsort((counts, owner))][(offsets_of(sizes)[:-1] + sizes // 2)[owner]]
        steady = (2 * np.bincount(owner, counts == usual) >= sizes)[owner]
        short = np.where(steady, counts < usual, 2 * counts < usual)
        if schedule := self._market.schedule:
            short &= ~np.isin(self._days, schedule.short_days)
        self._found.add(
            "short_days",
            np.flatnonzero(short),
            lambda day: f"{self._name(day)}, with {counted(counts[day], 'bar')} of {usual[day]:,}",
        )

    def _other_lengths(self, step: int) -> None:
        times_at, days = self._bars.times, np.flatnonzero(self._counts >= _FEWEST_BARS)
        middle = self._starts[days] + self._counts[days] // 2
        days = days[times_at(middle + 1) - times_at(middle) != step]
        for some in np.array_split(days, len(days) * _STEPS // self._most + 1):
            spread = (self._counts[some, None] - 1) * np.arange(_STEPS) // _STEPS
            earlier = (self._starts[some, None] + spread).ravel()
            steps = (times_at(earlier + 1) - times_at(earlier)).reshape(-1, _STEPS)
            least = steps.min(axis=1)
            regular = 3 * (steps == least[:, None]).sum(axis=1) >= 2 * _STEPS
            lengths = dict(zip(some.tolist(), least.tolist(), strict=True))
            self._found.add(
                "mixed_bar_lengths",
                some[regular & (least != step)],
                lambda day: f"{self._name(day)}, with bars of {duration(lengths[day] / SECOND)}",  # noqa: B023
            )

    def _inverted(self) -> None:
        high, low = (self._market.columns.values.index(name) for name in ("high", "low"))
        clock = self._market.columns.clock

        def example(bar: int) -> str:
            name = self._bars.instruments[self._bars.first.searchsorted(bar, "right") - 1]
            return f"{name} at {clock.text(int(self._bars.times(np.array([bar]))[0]))}"

        for _, bars, _ in self._whole(np.arange(len(self._days))):
            rows = self._bars.take(bars)
            self._found.add("high_below_low", bars[rows.column(high) < rows.column(low)], example)

    def _frozen(self, close_at: Callable[[Ints], Floats]) -> None:
        days = np.flatnonzero(self._counts >= _FEWEST_BARS)
        for share in (1, 2, 3):
            other = self._starts[days] + (self._counts[days] - 1) // share
            days = days[close_at(self._starts[days]) == close_at(other)]
        for some, bars, starts in self._whole(days):
            closes = close_at(bars)
            still = np.fmax.reduceat(closes, starts) == np.fmin.reduceat(closes, starts)
            self._found.add("frozen_days", some[still], self._name)

    def _jumps(self, close_at: Callable[[Ints], Floats]) -> None:
        """From one day's last bar to the next day's first, where the bars around are calm."""
        first, owner = self._starts, self._owner

        def ratios(bars: Ints) -> Floats:
            with np.errstate(all="ignore"):
                return close_at(bars) / close_at(bars - 1)

        def calm(bars: Ints) -> NDArray[np.bool_]:
            return abs(ratios(bars) - 1) < _CALM

        low, high = self._bars.first[owner] + 1, (self._bars.first + self._bars.counts)[owner] - 1
        days = np.flatnonzero((first > low) & (first < high))
        ratio = ratios(first[days])
        days = days[(ratio > 0) & ((ratio <= _JUMP[0]) | (ratio >= _JUMP[1]))]
        self._found.add(
            "price_jumps",
            days[calm(first[days] - 1) & calm(first[days] + 1)],
            lambda day: "{}, from {:g} to {:g}".format(
                self._name(day), *close_at(first[day] + np.array([-1, 0]))
            ),
        )


def night_warning(market: MarketData) -> str | None:
    """Where an evening session, after a long break, counts for the day that is over."""
    start, step = market.bars.days.rule.start, round((market.bars.bar_seconds() or 0) * SECOND)
    if not 0 < step <= HOUR:
        return None
    runs = trading_hours.stretches(market.bars.times_of_day(_PROFILE_BARS), step + 2 * HOUR)
    by_day = any(7 * HOUR < last <= 17 * HOUR for _, last in runs)
    for first, _ in runs:
        if by_day and first >= 17 * HOUR and not DAY // 2 < start <= first:
            opens = clock_text((first - step * (step == HOUR)) // HOUR * HOUR)
            zone = market.columns.clock.zone
            return (
                f"bars resume at {clock_text(first)} after a break, and count for the day that is "
                f"over; if that night opens the next trading day, give --day-start {opens}"
                + (", and check --tz" if zone else "")
            )
    return None
