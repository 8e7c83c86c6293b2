"""Merge consecutive bars into longer ones, for --resample."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from barstore.formatting import duration, listed
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.bars.rewrite import BarBlock, BarRanges, bar_ranges, rewrite_bars
from barstore.pipeline.bars.sorted_bars import SortedBars
from barstore.pipeline.execution.workspace import Workspace
from barstore.store.base.sorted_arrays import group_starts, ranges
from barstore.store.base.units import Floats, Ints
from barstore.store.format.feature_kinds import is_open_interest, is_size, words
from barstore.store.tail import OpenSpans
from barstore.store.time.clock import EARLIEST
from barstore.store.time.trading_days import TradingDays


def merge_rule(name: str, values: tuple[str, ...]) -> str:
    """Return how the column `name` is merged, given the names of all value columns.

    The rule is "first", "highest", "lowest", "sum", "by volume" (a weighted mean) or "last".
    """
    name_words = words(name)
    if is_open_interest(name) or (is_size(name) and {"bid", "ask"} & set(name_words)):
        return "last"  # a quantity at one moment, so a sum would mean nothing
    if is_size(name) or {"ccy", "amt"} & set(name_words) or name in ("换手率", "成交笔数"):
        return "sum"
    if name_words == ["vwap"] and "volume" in values:
        return "by volume"
    rules = {"open": "first", "high": "highest", "low": "lowest"}
    return next((rules[word] for word in name_words if word in rules), "last")


def merge_note(seconds: int, values: tuple[str, ...]) -> str:
    """Return the summary's sentence on how these columns were merged to bars of `seconds`."""
    rules = listed(f"{name} {merge_rule(name, values)}" for name in values)
    return f"bars were merged to {duration(seconds)}: {rules}"


def merge_bars(
    names: tuple[str, ...],
    columns: list[Floats],
    starts: Ints,
    *,
    skip_missing: bool,
    in_order: bool = False,
) -> list[Floats]:
    """Return the columns with each group of rows, from one of `starts` to the next, merged.

    With `skip_missing`, a merged value is missing only if all its parts are; otherwise, if any is.
    With `in_order`, sums add one row after another, so that later rows can continue them exactly.
    """
    merged_columns, sizes = [], np.diff(starts, append=len(columns[0]))
    group = np.repeat(np.arange(len(starts)), sizes) if in_order else starts
    for name, values in zip(names, columns, strict=True):
        rule, missing = merge_rule(name, names), np.isnan(values)
        with np.errstate(all="ignore"):
            if rule in ("highest", "lowest"):
                result = (np.fmax if rule == "highest" else np.fmin).reduceat(values, starts)
            elif rule == "sum":
                known = np.where(missing, 0, values)
                result = np.bincount(group, known) if in_order else np.add.reduceat(known, starts)
                result[np.logical_and.reduceat(missing, starts)] = np.nan
            else:
                result = _first_or_last(values, starts, first=rule == "first")
            if rule == "by volume":
                weights = np.where(missing, 0, np.nan_to_num(columns[names.index("volume")]))
                total = np.add.reduceat(weights, starts)
                mean = np.add.reduceat(np.where(missing, 0, values) * weights, starts) / total
                result = np.where(total > 0, mean, result)
        if not skip_missing:
            result[np.logical_or.reduceat(missing, starts)] = np.nan
        merged_columns.append(result)
    return merged_columns


def _first_or_last(values: Floats, starts: Ints, *, first: bool) -> Floats:
    """Return each group's first or last value that is not missing, or NaN if it has none."""
    rows = np.where(np.isnan(values), len(values) if first else -1, np.arange(len(values)))
    return np.append(values, np.nan)[(np.minimum if first else np.maximum).reduceat(rows, starts)]


def merge_days(
    workspace: Workspace, market: MarketData, days: TradingDays, last_stored: int = EARLIEST
) -> MarketData:
    """Return one bar for each instrument and trading day, at the time of the day's last bar.

    In an append, `days` has the store's days too, and `last_stored` is the time of its last bars.
    Their `open_spans` are merged with the bars that continue that day.
    """
    bars, names, day_ends = market.bars, market.columns.values, days.deadlines()[:, 0]
    last_times = np.full(len(day_ends), EARLIEST)
    last_times[day_ends.searchsorted(last_stored)] = last_stored

    def latest(task: BarRanges) -> Ints:
        times, found = bars.times(ranges(*task[1:])), np.full(len(day_ends), EARLIEST)
        np.maximum.at(found, day_ends.searchsorted(times), times)
        return found

    tasks = list(bar_ranges(bars, workspace.budget.chunk_rows))
    for found in workspace.run("days", latest, tasks, lambda task: int(task[2].sum())):
        np.maximum(last_times, found, out=last_times)

    def day_times(times: Ints) -> Ints:
        return last_times[day_ends.searchsorted(times)]

    def change(block: BarBlock) -> tuple[BarBlock, dict[str, int]]:
        merged = merged_by_time(continued, replace(block, times=day_times(block.times)))
        return merged, {"merged": len(block.times) - len(merged.times)}

    stored_time = int(last_times[day_ends.searchsorted(last_stored)])
    spans = {name: (stored_time, values) for name, (_, values) in market.open_spans.items()}
    continued = replace(market, open_spans=spans)

    def last_day(source: SortedBars) -> BarBlock:
        first = source.first_from(days.begins(int(days.calendar[-1])))
        rows = source.take(ranges(first, counts := source.stops - first))
        owner, values = np.repeat(np.arange(len(counts)), counts), rows.columns(range(len(names)))
        return BarBlock(owner, day_times(rows.times()), list(values))

    # A merged bar can stand for its parts when more of its day arrives, but for a weighted mean.
    if needs_parts := "by volume" in (merge_rule(name, names) for name in names):
        spans = spans | as_open_spans(market, with_open_spans(continued, last_day(bars)))
    merged = rewrite_bars(workspace, continued, change, days.rule, day_times)
    if not needs_parts:
        spans = spans | as_open_spans(merged, last_day(merged.bars))
    # The days stay those of the source bars, which also show the nights and other instruments.
    daily = replace(merged.bars, days=bars.days, day_codes=bars.day_codes)
    return replace(merged, bars=daily, open_spans=spans)


def merged_by_time(market: MarketData, bars: BarBlock) -> BarBlock:
    """Merge the bars of each instrument and time, after adding those of the open spans."""
    bars, names = with_open_spans(market, bars), market.columns.values
    starts = np.union1d(group_starts(bars.times), group_starts(bars.owner))
    skips, is_daily = market.window.skips_missing, market.settings.market.merges_days
    values = merge_bars(names, bars.values, starts, skip_missing=skips, in_order=is_daily)
    return BarBlock(bars.owner[starts], bars.times[starts], values)


def as_open_spans(market: MarketData, bars: BarBlock) -> OpenSpans:
    """Return each instrument's bars as its open span. They all have the time of its end."""
    spans = {}
    for a, b in pairwise([*group_starts(bars.owner), len(bars.owner)]):
        part = np.array([column[a:b] for column in bars.values])
        spans[market.bars.instruments[bars.owner[a]]] = int(bars.times[a]), part
    return spans


def with_open_spans(market: MarketData, bars: BarBlock) -> BarBlock:
    """Insert the source bars of each open span before the bars that have the same end time."""
    names, found = market.bars.instruments, {}
    for row in group_starts(bars.owner).tolist() if market.open_spans else ():
        if (span := market.open_spans.get(names[bars.owner[row]])) and span[0] == bars.times[row]:
            found[row] = span[1]
    if not found:
        return bars
    at = np.repeat(list(found), [values.shape[1] for values in found.values()])
    owner, times = (np.insert(keys, at, keys[at]) for keys in (bars.owner, bars.times))
    pairs = zip(bars.values, np.hstack(list(found.values())), strict=True)
    return BarBlock(owner, times, [np.insert(column, at, earlier) for column, earlier in pairs])
