"""Reduce any source of bars to each day's opens and closes, with the build's own stages."""

import datetime as dt
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from barstore.errors import InputError, NoWindowError, SettingsError
from barstore.pipeline.bars.market_data import MarketData
from barstore.pipeline.builder.plan import plan_build
from barstore.pipeline.builder.resume import temporary_workspace
from barstore.pipeline.builder.stages import read_bars
from barstore.pipeline.settings.build_options import (
    BuildSettings,
    MarketSpec,
    ReadSpec,
    Resources,
)
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.scan.column_roles import MissingFeatureError
from barstore.pipeline.sources.side_tables.read_joined import read_joined
from barstore.store.base.sorted_arrays import groups, ranges, search
from barstore.store.base.units import DAY, HOUR, Floats, Ints
from barstore.store.time.clock import day_number
from barstore.store.value_table import unmatched_names

GROUPS = (ReadSpec, FormatSpec, MarketSpec, Resources)
"""The groups of options that say how the bars are read."""


class PriceDay(NamedTuple):
    """One trading day's prices for a list of instruments, with NaN where there is none."""

    day: int  # counted from 1970
    opens: Floats
    closes: Floats


class DailyPrices:
    """Bars that are read as a build reads them. `stack` keeps their temporary files.

    Creating it checks the sources and the options `given`, and `read` then scans the bars.
    """

    def __init__(self, source: Source, given: Mapping[str, Any], stack: ExitStack) -> None:
        columns = {"features": "open,close", "log1p": "none", "lookback": 1}
        self.settings = BuildSettings.of({**given, **columns}, None)
        # The trading days are those of all instruments, and a benchmark may be any of them.
        read = replace(self.settings.read, instruments=None)
        market = replace(self.settings.market, join=None, join_age=None)  # see `known_at_open`
        settings = replace(self.settings, read=read, market=market)
        self._scratch, self._stack = Path(tempfile.gettempdir()), stack
        try:
            self._plan = plan = stack.enter_context(plan_build(source, settings, self._scratch))
        except MissingFeatureError as error:
            raise InputError(
                f"{error.problem}; a backtest needs open and close, so give the bars (not a store) "
                "after the scores, or name those columns as with --rename last=close"
            ) from None
        self.diagnostics, self.rule = plan.diagnostics, plan.rule
        exchange_zone = plan.exchange.zone if plan.exchange else None
        self.zone = settings.market.tz or exchange_zone or plan.columns.clock.zone

    def read(self, first_day: int) -> None:
        """Scan the bars. Those long before `first_day` may be skipped."""
        settings, start = self._plan.settings, dt.date(1970, 1, 1) + dt.timedelta(first_day)
        read = replace(settings.read, start=min(start, settings.read.end or start))
        try:
            self._scan(replace(settings, read=read))
        except NoWindowError:  # all bars may be earlier, and a message should say when they are
            self._scan(settings)

    def _scan(self, settings: BuildSettings) -> None:
        plan = replace(self._plan, settings=settings)
        self._workspace = self._stack.enter_context(temporary_workspace(plan, self._scratch))
        self._market = read_bars(plan, self._workspace)
        self.calendar, self.instruments = self._market.bars.calendar, self._market.bars.instruments

    def days(self, names: list[str], count: int) -> Iterator[PriceDay]:
        """Yield the prices of these instruments on the first `count` trading days."""
        known = {name: n for n, name in enumerate(self.instruments)}
        ids, rows = np.array([known.get(name, -1) for name in names]), self._plan.budget.chunk_rows
        cuts = [*range(0, count, max(4 * rows // len(names), 1)), count]
        spans = [range(first, stop) for first, stop in pairwise(cuts)]
        work = partial(_prices, self._market, ids, rows)
        for days in self._workspace.run("backtest", work, spans, lambda s: len(s) * len(names)):
            yield from days

    def eligible(self, names: list[str]) -> Callable[[int], NDArray[np.bool_]]:
        """Return a function from a day to the mask of the names that may be held after it."""
        wanted = set(self.settings.read.instruments or names)
        chosen = np.array([name in wanted for name in names])
        if not (universe := self._plan.universe):
            return lambda _: chosen
        warning = unmatched_names("--universe", universe.instrument_ids, names, "the scores")
        self.diagnostics.warnings += filter(None, [warning])
        ids = universe.ids(names)
        return lambda day: chosen & universe.holds(ids, np.full(len(ids), day))

    def known_at_open(self, column: str, names: list[str]) -> Callable[[int], Floats]:
        """Return a function from a day to a column of --join, as it was known at the open."""
        clock, spec = self._market.columns.clock, self.settings.market
        reading = clock, self.settings.file_format, self.settings.read.duplicates
        joined = read_joined(spec.join, *reading, columns=[column], zone=self.zone)
        if column in joined.text:
            raise SettingsError(f"column {column!r} of --join holds text; give it numbers")
        lookup = joined.lookup(names, self.calendar, spec.join_age, rule=self.rule)
        self.diagnostics.notes += joined.notes
        self.diagnostics.warnings += [*joined.warnings, *lookup.warnings]
        ids, ones = np.arange(len(names)), np.ones(len(names), np.int64)
        bars = self._market.bars
        is_daily = not 0 < bars.bar_length() < DAY

        def values(day: int) -> Floats:
            if is_daily:  # the bars do not tell when the market opens
                local = np.array([day * DAY + 12 * HOUR])
            else:
                firsts = bars.first_from(bars.days.begins(day))
                local = clock.local(bars.times(firsts[firsts < bars.stops]).min(keepdims=True))
            return lookup.values([column], ids, local * ones, day * ones)[0]  # type: ignore[no-any-return]

        return values

    @property
    def span(self) -> tuple[float, float]:
        """The days of --start and --end, which are infinite if they are not given."""
        start, end = self.settings.read.start, self.settings.read.end
        return day_number(start) if start else -np.inf, day_number(end) if end else np.inf


def _prices(market: MarketData, ids: Ints, max_rows: int, span: range) -> list[PriceDay]:
    """Return each day's first open and last close that are not missing. An id may be -1."""
    bars, calendar = market.bars, market.bars.calendar[span.start : span.stop]
    ends = bars.days.deadlines()[:, -1]
    wanted = np.flatnonzero(ids >= 0)
    first, stops = bars.first[ids[wanted]], bars.stops[ids[wanted]]
    if span.start:
        first = search(bars.times, first, stops, ends[span.start - 1] + 1)
    ends = ends[span.start : span.stop]
    counts = search(bars.times, first, stops, ends[-1] + 1) - first
    opens, closes = np.full((2, len(span) * len(ids)), np.nan)
    for group in groups(counts, max_rows):
        part = slice(group.start, group.stop)
        rows = bars.take(ranges(first[part], counts[part]))
        cells = ends.searchsorted(rows.times()) * len(ids) + np.repeat(wanted[part], counts[part])
        one_a_day = (cells[1:] != cells[:-1]).all()
        for name, table, order in (("open", opens, -1), ("close", closes, 1)):
            values = rows.column(market.columns.values.index(name))
            if (usable := values > 0).all() and one_a_day:
                table[cells] = values
            else:
                values, at = values[usable][::order], cells[usable][::order]
                is_last = np.diff(at, append=-1) != 0
                table[at[is_last]] = values[is_last]
    tables = (table.reshape(len(span), -1) for table in (opens, closes))
    return list(map(PriceDay, calendar.tolist(), *tables))
