"""Apply `--sql` to the sources: write the view `bars`, cut it at `--end`, and run the query.

Night bars first get their true dates, so that `ORDER BY time` gives the order of trading.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from barstore.pipeline.execution.memory_budget import query_bytes
from barstore.pipeline.settings.build_options import BuildSettings
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.open_sources import Sources
from barstore.pipeline.sources.parsing.night_dates import NightDates, true_times
from barstore.pipeline.sources.sql.bars_view import BarsView
from barstore.pipeline.sources.sql.parse_tree import names_computed
from barstore.pipeline.sources.sql.query import Query
from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.time.clock import LATEST, Clock, day_number
from barstore.store.time.trading_days import DayRule


@dataclass(frozen=True)
class QueryResult:
    """The result of the query, with the settings by which it is read as bars."""

    table: ParquetTable
    spec: FormatSpec
    zone: str | None
    adjust: str | None  # the column of factors, if the scan needs one
    adjusted: bool  # True if the prices are already multiplied by the factor
    nights_moved: bool  # True if night bars already have their true dates


@dataclass
class _TimesSeen:
    """Collects the dates and the last local time of the bars while the view is written."""

    rule: DayRule
    nights: NightDates = field(default_factory=NightDates)
    day_codes: set[int] = field(default_factory=set)
    dates: set[int] = field(default_factory=set)
    last: int = 0

    def observe(self, instruments: pa.Array | None, local: Ints) -> None:
        self.last = max(self.last, int(local.max()))
        if self.rule.has_nights:
            self.day_codes.update(self.rule.day_codes(local))
            self.dates.update((local // DAY).tolist())
        if instruments is not None:
            encoded = instruments.dictionary_encode()
            ids = to_numpy(encoded.indices, np.int32)
            self.nights.observe(encoded.dictionary.to_pylist(), ids, local)


def query_sources(
    sources: Sources,
    settings: BuildSettings,
    folder: Path,
    tz: str | None,
    rule: DayRule,
    notes: list[str],
    *,
    replayed: bool,
    until: int | None,
) -> QueryResult:
    """Run `--sql` over the sources, with scratch files in `folder`.

    The query sees no bar after `--end`, nor after the local time `until`. The view has already
    applied the format options, so only those that name a column of the result, and the time
    format, are returned.
    """
    spec, market = settings.file_format, settings.market
    view_file, adjusted, moved = None, False, False
    memory_bytes = query_bytes(settings.resources)
    query = Query(spec.sql or "", sources.databases, folder, memory_bytes, replayed=replayed)
    if tables := [table for table in sources.tables if table.rows]:
        view, seen = BarsView(tables, spec, tz, market.adjust), _TimesSeen(rule)
        view.write(view_file := folder / "bars.parquet", query, seen.observe)
        notes += view.notes
        tz, adjusted = view.zone or tz, view.adjusts_prices
        moved = view.has_times and not view.zone and seen.nights.need_moving(market)
        dates = np.array(sorted(seen.dates), np.int64)
        stop = LATEST if until is None else until + (market.stamp != "start")
        if (end := settings.read.end) and view.has_times:
            day_codes = {2 * day + 1 for day in seen.dates} if moved else seen.day_codes
            days = rule.trading_days(day_codes, Clock(None))
            stop = min(stop, days.begins(day_number(end) + 1) + SECOND * (market.stamp == "end"))
        if moved or seen.last >= stop:
            view_file = _rewrite_view(view_file, stop, rule, dates if moved else None)
    table = query.run(view_file, tz)
    table.computed = names_computed(query.sql)
    if view_file:
        view_file.unlink()
    given = (spec.time_column, spec.instrument_column, market.adjust)
    time, instrument, factor = (name if name in table.schema.names else None for name in given)
    spec = FormatSpec(time_column=time, instrument_column=instrument, time_format=spec.time_format)
    return QueryResult(table, spec, tz, factor if adjusted else market.adjust, adjusted, moved)


def _rewrite_view(old: Path, stop: int, rule: DayRule, trading_dates: Ints | None) -> Path:
    """Replace the view's file with one that ends before the local time `stop`.

    If `trading_dates` are given, night bars are first moved to their true dates.
    """
    new = old.with_stem("cut")
    with (
        pq.ParquetFile(old, pre_buffer=False) as source,
        pq.ParquetWriter(new, source.schema_arrow, use_dictionary=False) as writer,
    ):
        for group in range(source.num_row_groups):
            bars = source.read_row_group(group, use_threads=False)
            time = bars.schema.field(0)
            times = to_numpy(bars.column(0).combine_chunks(), np.int64)
            if trading_dates is not None:
                times = true_times(times, rule.start, trading_dates)
                bars = bars.set_column(0, time, from_numpy(times, time.type))
            writer.write_table(bars.filter(Clock(time.type.tz).local(times) < stop))
    old.unlink()
    return new
