"""One input of a model, made from bars as they arrive.

An update has two steps. `Feed.prepared` makes every check and changes nothing, so a refused update
leaves no trace. `Feed.advance` then changes the state in place.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from barstore.errors import InputError
from barstore.pipeline.bars.resample import merge_bars, merge_rule
from barstore.pipeline.bars.rewrite import BarBlock
from barstore.pipeline.features.expressions.program import Program
from barstore.pipeline.features.feature_maker import State
from barstore.pipeline.live.live_features import LiveFeatures
from barstore.pipeline.live.live_tables import LiveTables
from barstore.pipeline.live.market_clock import MarketClock
from barstore.pipeline.live.read_update import UpdateReader
from barstore.pipeline.live.recent_windows import LiveRows, Ring
from barstore.pipeline.live.seen_bars import SeenBars, take, without_duplicates
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.sources.formats.dataframes import is_frame
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.sources.side_tables.joined import JoinedTables, JoinLookup
from barstore.pipeline.sources.side_tables.universe import Members
from barstore.pipeline.windows.decisions import Mask
from barstore.store.base.arrow_numpy import from_texts, to_numpy
from barstore.store.base.sorted_arrays import group_order, group_starts
from barstore.store.base.units import Ints
from barstore.store.format.manifest import Stats


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """How a run's store made its rows from bars."""

    settings: BuildSettings
    values: tuple[str, ...]  # the columns that are read from the bars
    program: Program | None
    stats: Stats
    is_context: bool
    bar_seconds: float | None  # of the store's bars
    members: tuple[str, ...] | None  # of a cross-section; None for all
    needed: tuple[str, ...] | None  # the instruments whose bars matter; None for all


class _Incoming(NamedTuple):
    """What `Feed.advance` has to do."""

    new: BarBlock  # with the sources' times
    merged: BarBlock  # in market time, with the earlier provisional bars
    is_final: Mask
    is_new: Mask


class Feed:
    """The state of one input: its instruments, its clock, its features and its recent rows."""

    def __init__(
        self,
        recipe: Recipe,
        instruments: list[str],
        market: MarketClock,
        tables: LiveTables,
        offsets: UtcOffsets,
        features: State | None = None,
    ) -> None:
        self.recipe, self.market, self.tables, self.offsets = recipe, market, tables, offsets
        self._reader, window = UpdateReader(recipe.settings, recipe.values), recipe.settings.window
        self.seen = SeenBars(len(instruments))
        self.ring = Ring(
            len(instruments), window.lookback, len(recipe.stats.mean), recipe.is_context
        )
        self.rows = LiveRows.empty(len(recipe.stats.mean))
        """The rows that are not in the ring."""
        none = np.zeros(0, np.int64)
        self.pending = BarBlock(none, none, [np.zeros(0) for _ in recipe.values])
        """The bars that provisional rows are made of."""
        self._incoming: _Incoming | None = None
        self._use(instruments, features)

    def _use(self, instruments: list[str], state: State | None) -> None:
        """Match the tables and the features' state with these instruments."""
        recipe, self.instruments, self.names = self.recipe, instruments, from_texts(instruments)
        self._is_needed = self.among(recipe.needed)
        self.is_chosen = self.among(recipe.settings.read.instruments)
        universe, max_age = self.tables.universe, recipe.settings.market.join_age
        self.universe_ids = universe.ids(instruments) if universe else None
        self._lookup: JoinLookup | None = None
        if self.tables.joined:
            joined = JoinedTables(self.tables.joined, self.market.clock)
            self._lookup = joined.lookup(instruments, np.zeros(0, np.int64), max_age, strict=False)
        self.maker = LiveFeatures(
            recipe.settings.window.features or (),
            instruments,
            self.market.days,
            program=recipe.program,
            lookup=None,
            members=Members(universe, recipe.members),
            max_age=max_age,
            state=state,
        )

    def among(self, names: tuple[str, ...] | None) -> Mask:
        """Return whether each instrument is one of `names`. None stands for all."""
        return np.isin(self.instruments, self.instruments if names is None else names)

    def describe(self, owner: int, time: int) -> str:
        """Return an instrument and a time, for a message."""
        return f"{self.instruments[owner]} at {self.market.clock.text(int(time))}"

    def prepared(self, source: Source | None, tables: LiveTables) -> Self:
        """Return a feed that `advance` will take past these bars. Raise if they are refused."""
        other, spec = copy(self), self.recipe.settings.market
        if tables is not self.tables:
            other.tables = tables
            other._use(self.instruments, self.maker.state())
        if source is None or not (
            read := self._reader.read(source, self.market.clock, self.offsets)
        ):
            return other
        batch, columns, other.offsets = read
        if (
            (name := columns.tables[0].instrument)
            and is_frame(source)
            and [name] != self.instruments
        ):
            raise InputError("the frame has no column that names the instrument; add one")
        if self.recipe.needed and not self.market.rule.has_nights:  # any bar can show a night's day
            is_needed = pc.is_in(batch.instruments, from_texts(self.recipe.needed))
            batch = batch.where(to_numpy(is_needed.cast(pa.uint8()), np.uint8) > 0)
        times = batch.times
        if spec.night_dates == "trading" and not columns.nights_moved:
            other.market, times = self.market.with_true_nights(times)
        bars = BarBlock(other._numbers(batch.instruments), times, batch.values)
        if len(times):
            bars = without_duplicates(bars, self.recipe.settings.read.duplicates, other.describe)
        if (is_old := bars.times <= self.market.latest).any():
            latest = self.market.clock.text(self.market.latest)
            other.seen.check_repeated(bars.where(is_old), other.describe, latest)
        if not is_old.all():
            other.receive(bars.where(~is_old), columns)
            other._check_complete()
        return other

    def _numbers(self, names: pa.Array) -> Ints:
        """Return each name's position among the instruments, after adding the unknown ones."""
        if (found := pc.index_in(names, self.names)).null_count:
            instruments = sorted({*self.instruments, *names.filter(found.is_null()).to_pylist()})
            places = to_numpy(pc.index_in(self.names, from_texts(instruments)), np.int32)
            places, count = places.astype(np.int64), len(instruments)
            self.seen = self.seen.renumbered(places, count)
            self.ring = self.ring.renumbered(places, count)
            self.rows = replace(self.rows, owner=places[self.rows.owner])
            self.pending = replace(self.pending, owner=places[self.pending.owner])
            self._use(instruments, self.maker.state())
            found = pc.index_in(names, self.names)
        return to_numpy(found, np.int32).astype(np.int64)

    def receive(self, new: BarBlock, columns: Columns) -> None:
        """Convert sorted bars that are later than all before them, ready for `advance`."""
        settings, before = self.recipe.settings, self.market
        self.market, bars = before.after(new, columns)
        bars = bars.where(self._is_needed[bars.owner])
        if len(bars.times) and before.interval and not settings.market.resample:
            bars = without_duplicates(bars, settings.read.duplicates, self.describe)
            if bars.times[row := bars.times.argmin()] <= before.now:
                raise InputError(
                    f"the bar of {self.describe(bars.owner[row], bars.times[row])} ends no later "
                    "than bars that have been scored; check --stamp and --calendar, or leave it out"
                )
        is_new = np.ones(len(bars.times), np.bool_)
        if len(self.pending.times):
            owner = np.append(self.pending.owner, bars.owner)
            values = [*map(np.append, self.pending.values, bars.values)]
            both = BarBlock(owner, np.append(self.pending.times, bars.times), values)
            bars, is_new = take(both, order := group_order(owner)), order >= len(self.pending.times)
        merged, is_final = bars, np.zeros(0, np.bool_)
        if len(bars.times):
            if settings.market.resample:
                merged, is_new = self._merged(bars, is_new)
            is_final = merged.times < (provisional_from := self.market.provisional_from)
            # A merged bar can stand for its parts, unless it has a weighted mean or may change day.
            rules = [merge_rule(name, self.recipe.values) for name in self.recipe.values]
            parts = bars if "by volume" in rules or self.market.rule.has_nights else merged
            self.pending = parts.where(parts.times >= provisional_from)
        days, lookup = self.market.days, self._lookup
        if lookup:
            joined = replace(lookup.joined, clock=days.clock)
            lookup = replace(lookup, joined=joined, calendar=days.calendar, rule=days.rule)
        self.maker = self.maker.on_days(days, lookup)
        self._incoming = _Incoming(new, merged, is_final, is_new)

    def _merged(self, bars: BarBlock, is_new: Mask) -> tuple[BarBlock, Mask]:
        """Apply --resample, and return whether the new bars can have changed each merged one."""
        recipe, times = self.recipe, bars.times
        if is_daily := recipe.settings.market.merges_days:
            distinct, days = np.unique(times), self.market.days
            day_of = days.of_local(days.clock.local(distinct))
            times = distinct[day_of.searchsorted(day_of, "right") - 1][distinct.searchsorted(times)]
        starts = np.union1d(group_starts(times), group_starts(bars.owner))
        skips = recipe.settings.window.skips_missing
        values = merge_bars(recipe.values, bars.values, starts, skip_missing=skips, in_order=True)
        merged = BarBlock(bars.owner[starts], times[starts], values)
        if is_daily or (recipe.program and recipe.program.crosses):
            return merged, np.isin(merged.times, times[is_new])
        return merged, np.logical_or.reduceat(is_new, starts)

    def _check_complete(self) -> None:
        """With --missing error, raise if a new bar lacks a feature."""
        window = self.recipe.settings.window
        if window.missing == "error" and self._incoming and len(self._incoming.merged.times):
            rows = self._rows(self.maker.preview(), self._incoming.merged)
            if (lacks := (rows.lacking > 0) & self._incoming.is_new).any():
                row = lacks.argmax()
                raise InputError(
                    f"{self.describe(rows.owner[row], rows.times[row])} has no "
                    f"{(window.features or ())[rows.lacking[row] - 1]}, and the run's --missing is "
                    "error; correct that bar, or leave it out"
                )

    def _rows(self, maker: LiveFeatures, bars: BarBlock) -> LiveRows:
        recipe = self.recipe
        rows = maker.rows(bars, recipe.values, recipe.settings.window, recipe.stats)
        if span := recipe.settings.window.every_span:
            return replace(
                rows, is_wanted=rows.is_wanted & self.market.on_the_clock(rows.times, span)
            )
        return rows

    def advance(self) -> None:
        """Take in the received bars. `rows` then has their rows, after the earlier final ones."""
        incoming, self._incoming = self._incoming, None
        self.rows = replace(self.rows, is_new=np.zeros_like(self.rows.is_new))
        if not incoming:
            return
        self.seen.add(incoming.new)
        parts = [self.rows.take(np.flatnonzero(self.rows.is_final))]
        for is_final in (True, False):
            if (chosen := incoming.is_final == is_final).any():
                maker = self.maker if is_final else self.maker.preview()
                rows = self._rows(maker, incoming.merged.where(chosen))
                flags = {"is_final": incoming.is_final[chosen], "is_new": incoming.is_new[chosen]}
                parts.append(replace(rows, **flags))
        self.rows = LiveRows.joined(parts)
