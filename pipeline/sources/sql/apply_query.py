"""The sources under --sql: staged in market time, so that ORDER BY time is the true order."""

from collections.abc import Callable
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
from barstore.pipeline.sources.sql.bars_view import View
from barstore.pipeline.sources.sql.query import run_query
from barstore.store.base.arrow_numpy import from_numpy, to_numpy
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.time.clock import LATEST, Clock, day_number
from barstore.store.time.trading_days import DayRule


@dataclass(frozen=True)
class Queried:
    """The result, and how it is to be read."""

    table: ParquetTable
    spec: FormatSpec
    zone: str | None
    adjust: str | None
    adjusted: bool  # its prices already
    nights_moved: bool


@dataclass
class _Seen:
    rule: DayRule
    nights: NightDates = field(default_factory=NightDates)
    day_codes: set[int] = field(default_factory=set)
    dates: set[int] = field(default_factory=set)
    last: int = 0

    def watch(self, instruments: pa.Array | None, local: Ints) -> None:
        self.last = max(self.last, int(local.max()))
        if self.rule.has_nights:
            self.day_codes.update(self.rule.day_codes(local))
            self.dates.update((local // DAY).tolist())
        if instruments is not None:
            encoded = instruments.dictionary_encode()
            self.nights.look(
                encoded.dictionary.to_pylist(), to_numpy(encoded.indices, np.int32), local
            )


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
) -> Queried:
    spec, market = settings.form, settings.market
    staged, adjusted, moved = None, False, False
    if tables := [table for table in sources.tables if table.rows]:
        view, seen = View(tables, spec, tz, market.adjust), _Seen(rule)
        view.write(staged := folder / "bars.parquet", seen.watch)
        notes += view.notes
        tz, adjusted = view.zone or tz, view.adjusts
        moved = view.has_keys and not view.zone and seen.nights.need_moving(market)
        dates = np.array(sorted(seen.dates), np.int64)
        stop = LATEST if until is None else until + (market.stamp != "start")
        if (end := settings.read.end) and view.has_keys:
            days = rule.trading_days(
                {2 * day + 1 for day in seen.dates} if moved else seen.day_codes, Clock(None)
            )
            stop = min(stop, days.begins(day_number(end) + 1) + SECOND * (market.stamp == "end"))
        if moved or seen.last >= stop:
            move = (lambda own: true_times(own, rule.start, dates)) if moved else (lambda own: own)
            staged = _restaged(staged, move, stop)
    table = run_query(
        spec.sql or "",
        staged,
        sources.databases,
        folder,
        zone=tz,
        memory_bytes=query_bytes(settings.resources),
        replayed=replayed,
    )
    if staged:
        staged.unlink()
    # The view has had the other settings. These hold again where the query kept their columns.
    given = (spec.time_column, spec.instrument_column, market.adjust)
    time, instrument, factor = (own if own in table.schema.names else None for own in given)
    spec = FormatSpec(time_column=time, instrument_column=instrument, time_format=spec.time_format)
    return Queried(table, spec, tz, factor if adjusted else market.adjust, adjusted, moved)


def _restaged(old: Path, move: Callable[[Ints], Ints], stop: int) -> Path:
    """With its times moved, and without those at or after the local time `stop`."""
    new = old.with_stem("cut")
    with (
        pq.ParquetFile(old, pre_buffer=False) as source,
        pq.ParquetWriter(new, source.schema_arrow, use_dictionary=False) as writer,
    ):
        for group in range(source.num_row_groups):
            bars = source.read_row_group(group, use_threads=False)
            kind = bars.schema.field(0)
            times = move(to_numpy(bars.column(0).combine_chunks(), np.int64))
            bars = bars.set_column(0, kind, from_numpy(times, kind.type))
            writer.write_table(bars.filter(Clock(kind.type.tz).local(times) < stop))
    old.unlink()
    return new
