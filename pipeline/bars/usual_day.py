"""Compare new days with a market's usual day, to notice a day that has arrived only in part."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from barstore.formatting import counted
from barstore.pipeline.bars.market_data import MarketData
from barstore.store.base.sorted_arrays import search
from barstore.store.base.units import DAY, HOUR, MINUTE, Ints
from barstore.store.time.clock import EARLIEST, clock_text, day_text

_FEW_ABSENT, _FEW_ABSENT_SHARE = 2, 0.2  # so many instruments may be suspended on any day


def usual_day(market: MarketData, before: int, sample: int = 15) -> dict[str, Any] | None:
    """Describe the median day among the last `sample` before position `before` in the calendar.

    Return the report's `usual_day`, or None if those days have no bar.
    """
    days = [day for day in _measured(market, max(before - sample, 0), before) if day[0]]
    if not days:
        return None
    names, counts, lasts = zip(*days, strict=True)
    per_day, pairs = sorted(map(_median, counts)), np.concatenate(counts)
    bars, is_steady = _median(per_day), len(pairs) > 2 and (pairs == _median(per_day)).mean() > 0.7
    margin = 0 if is_steady else max(0.3 * bars, 3 * math.sqrt(bars / _median(names)))
    recurring = per_day[min(1, len(days) - 1)]  # such as every Friday, in a market that ends early
    return {
        "bars": bars,
        "fewest_bars": max(min(math.ceil(bars - margin), recurring), 0),
        "last_bar": clock_text((_median(lasts) - market.bars.days.rule.shift) % DAY),
        "instruments": _median(names),
    }


def partial_days(
    market: MarketData,
    usual: Mapping[str, Any] | None,
    first: int,
    *,
    by_clock: bool = False,
    stored_day: str | None = None,
) -> list[str]:
    """Describe each day from position `first` in the calendar on that falls short of `usual`.

    With `by_clock`, a day may stop once its decisions are made, as with --at and --every.
    `stored_day` is a day whose first bars are in a store, and so cannot be counted.
    """
    if not usual:
        return []
    found, rule, calendar = [], market.bars.days.rule, market.bars.calendar
    hours, minutes = map(int, usual["last_bar"].split(":"))
    usual_last = (hours * HOUR + minutes * MINUTE + rule.shift) % DAY
    at = [(t.hour * HOUR + t.minute * MINUTE + rule.shift) % DAY for t in market.window.at or ()]
    enough = DAY if not by_clock else 0 if market.window.every else max(at, default=DAY)
    short_days = market.schedule.short_days if market.schedule else ()
    days = _measured(market, first, len(calendar))
    for day, (names, counts, last) in zip(calendar[first:], days, strict=True):
        if not names:
            continue
        problems, bars, ends_early = [], _median(counts), last < usual_last
        share = 1 if ends_early else 0.3 if rule.has_nights else 0.8  # holidays have no night
        is_short = bars < share * usual["fewest_bars"]
        if day_text(day) == stored_day:
            is_short = usual_last - last > HOUR * (usual["fewest_bars"] < usual["bars"])
        if is_short and day not in short_days and not (ends_early and last >= enough):
            if day_text(day) != stored_day:
                count = counted(bars, "bar")
                problems.append(f"{count} per instrument instead of {usual['bars']:,}")
            if ends_early:
                time = clock_text((last - rule.shift) % DAY)
                problems.append(f"its last bar at {time} instead of {usual['last_bar']}")
        absent = usual["instruments"] - names
        if absent > max(_FEW_ABSENT, _FEW_ABSENT_SHARE * usual["instruments"]):
            problems.append(f"{counted(names, 'instrument')} instead of {usual['instruments']:,}")
        if problems:
            found.append(f"{day_text(day)} has {', '.join(problems)}")
    return found


def partial_warning(found: list[str], advice: str) -> list[str]:
    """Return one warning for the days that `partial_days` found, or none."""
    days = "a day looks" if len(found) == 1 else f"{len(found):,} days look"
    return [f"{days} incomplete: {text}; {advice}" for text in found[-1:]]


def _measured(market: MarketData, first: int, stop: int) -> list[tuple[int, Ints, int]]:
    """Return each day's number of instruments, their counts of bars, and their median last time.

    The time counts from the start of the trading day.
    """
    bars, days = market.bars, []
    edges = np.append(EARLIEST, bars.days.deadlines()[:, 0] + 1)[first : stop + 1]
    stops = bars.first_from(int(edges[0]))
    for edge in edges[1:].tolist():
        starts, stops = stops, search(bars.times, stops, bars.stops, edge)
        present = np.flatnonzero(starts < stops)
        local = bars.days.clock.local(bars.times(stops[present] - 1)) if len(present) else present
        last = _median((local + bars.days.rule.shift) % DAY) if len(present) else 0
        days.append((len(present), (stops - starts)[present], last))
    return days


def _median(values: Any) -> int:
    """Return the median, or the higher of the middle two."""
    return int(np.sort(values)[len(values) // 2])
