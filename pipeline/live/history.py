"""Start a feed from a history of any size, which passes through it in blocks."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from barstore.errors import InputError, SettingsError
from barstore.formatting import counted, duration
from barstore.pipeline.bars.market_data import MarketData, no_bars_error
from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.builder.feature_checks import lacking_instruments
from barstore.pipeline.builder.plan import BuildPlan
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import plan_market_time, scan_bars
from barstore.pipeline.live.decide import FeedWindows
from barstore.pipeline.live.feed import Feed, Recipe
from barstore.pipeline.live.live_tables import LiveTables, read_tables
from barstore.pipeline.live.market_clock import MarketClock
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.sql.query import uses_history
from barstore.store.base.sorted_arrays import ranges, time_slices
from barstore.store.base.units import SECOND
from barstore.store.format.manifest import Stats
from barstore.store.time.clock import EARLIEST, LATEST, day_text

_VALUES_AT_ONCE = 1 << 22


def start_feed(
    plan: BuildPlan, store: Mapping[str, Any], scratch: Path, *, is_context: bool
) -> Feed:
    """Return a feed that has seen the plan's bars. `store` is the run's record of its store.

    Warnings are added to the plan's diagnostics.
    """
    if uses_history(plan.settings.file_format.sql):
        raise SettingsError(
            "the run's --sql combines several bars, and a scorer keeps no bars for it to read; "
            "build the store with --derive instead, or give bars that have the query's columns "
            "with --sql '*'"
        )
    # The trading day of a night depends on the bars of all instruments.
    reading = plan.only_for(None) if plan.rule.has_nights else plan
    with temporary_workspace(reading, scratch) as workspace:
        market = scan_bars(reading, workspace, UtcOffsets(), hashed=False)
        if not (bars := market.bars).instruments:
            raise no_bars_error(market)
        feed = _empty_feed(plan, market, store, is_context)
        width = len(market.columns.values) + len(feed.recipe.stats.mean)
        limit = max(_VALUES_AT_ONCE // width, len(bars.counts))
        cuts = [start for start, _ in time_slices(bars.times, bars.first, bars.counts, limit)[1:]]
        for first, stop in pairwise(map(bars.first_from, [EARLIEST, *cuts, LATEST])):
            if len(numbers := ranges(first, stop - first)):
                rows, owner = bars.take(numbers), np.repeat(np.arange(len(first)), stop - first)
                values = list(rows.columns(range(len(market.columns.values))))
                feed.receive(BarBlock(owner, rows.times(), values), market.columns)
                feed.advance()
                if feed.market.day_codes:
                    FeedWindows(feed).settle()
        if not feed.market.day_codes:
            raise InputError(
                f"no bar lies in the hours of --calendar {plan.settings.market.calendar}; check "
                "the calendar and --tz"
            )
        plan.diagnostics.warnings += _differences(feed, market, store)
        if usual := store.get("usual_day"):
            plan.diagnostics.warnings += lacking_instruments(plan, market, usual["instruments"])
    return feed


def _empty_feed(
    plan: BuildPlan, market: MarketData, store: Mapping[str, Any], is_context: bool
) -> Feed:
    settings = replace(market.settings, read=plan.settings.read)
    conversion, features = plan_market_time(plan, market), plan.feature_plan
    if conversion:
        settings = replace(settings, market=conversion.spec)
    needed = plan.instruments_to_read
    recipe = Recipe(
        settings=settings,
        values=market.columns.values,
        program=features.program if features else None,
        stats=Stats.of(store["stats"]),
        is_context=is_context,
        bar_seconds=store.get("bar_seconds"),
        members=None if plan.members.names is None else tuple(plan.members.names),
        needed=None if needed is None else tuple(sorted(needed)),
    )
    clock, dates = market.columns.clock, market.bars.days.rule.known
    market_clock = MarketClock(
        settings=settings,
        interval=conversion.interval if conversion else None,
        clock=clock,
        rule=plan.rule,
        dates=frozenset(() if dates is None else dates.tolist()),
    )
    joined = read_tables(features.tables if features else (), settings, clock)
    tables, offsets = LiveTables(joined, plan.universe), market.scan_counts.offsets
    return Feed(recipe, market.bars.instruments, market_clock, tables, offsets)


def _differences(feed: Feed, market: MarketData, store: Mapping[str, Any]) -> list[str]:
    """Return a warning for each way in which the history may give other scores than the store."""
    recipe, calendar, warnings = feed.recipe, feed.market.days.calendar, []
    window, trained = recipe.settings.window, recipe.bar_seconds
    resamples = recipe.settings.market.resample
    if trained and not resamples and market.differs_in_length(round(trained * SECOND)):
        warnings.append(
            f"the run was trained on bars of {duration(trained)}, and these are of "
            f"{duration(market.bars.bar_seconds() or 0)}; check the source"
        )
    if not recipe.program or day_text(calendar[0]) <= (store.get("first_day") or ""):
        return warnings
    rows = int(feed.ring.reached[:, 0].max()) + 1
    bars = market.bars.counts.max() if window.window_of else rows
    reaches = recipe.program.reach.values()
    reach = max(reaches, key=lambda each: each.days + len(calendar) * each.bars / bars)
    days = reach.days + len(calendar) * (reach.bars / bars + (window.lookback - 1) / rows)
    if days >= len(calendar):
        warnings.append(
            f"the run's features have a reach of {reach} before a window, and the history begins "
            f"too late, on {day_text(calendar[0])}, so the first scores may be missing or differ "
            f"from the store's; give at least {counted(int(days) + 1, 'trading day')}"
        )
    return warnings
