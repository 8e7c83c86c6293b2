"""Read the bars of one update, with the build's own readers and cleaning."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from barstore.errors import InputError, NoWindowError
from barstore.pipeline.builder.plan import plan_build
from barstore.pipeline.builder.stored_settings import features_needed_by
from barstore.pipeline.settings.build_options import BuildSettings, ClusterSpec, WindowSpec
from barstore.pipeline.sources.formats.dataframes import FrameTable, is_frame
from barstore.pipeline.sources.open_sources import Source
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan.bad_values import BadValues
from barstore.pipeline.sources.scan.batches import (
    BarBatch,
    RowFilter,
    ScanCounts,
    join_small_batches,
    to_batch,
)
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.sources.table import UNKNOWN_ROWS, Request
from barstore.store.time.clock import AS_WRITTEN, Clock


class UpdateBars(NamedTuple):
    """The clean bars of an update, in the order of their source."""

    batch: BarBatch
    columns: Columns  # with the clock that the bars are on
    offsets: UtcOffsets  # of these bars and all earlier ones


class UpdateReader:
    """Reads the columns `values` of any source. Frames with one schema are planned only once."""

    def __init__(self, settings: BuildSettings, values: tuple[str, ...]) -> None:
        unused: dict[str, Any] = dict.fromkeys(
            ("join", "join_age", "universe", "resample", "sessions")
        )
        self._settings = replace(
            settings,
            window=WindowSpec(features=values, log1p=()),
            market=replace(settings.market, **unused),
            cluster=ClusterSpec(),
        )
        self._width = len(values)
        self._known: tuple[pa.Schema, Columns] | None = None

    def read(self, source: Source, clock: Clock, offsets: UtcOffsets) -> UpdateBars | None:
        """Return the bars without placeholders, or None if there are none.

        `clock` and `offsets` are those of the earlier bars.
        """
        with suppress(NoWindowError), self._columns(source) as found:  # raised for no rows
            zone, counts = found.clock.zone, ScanCounts(offsets=UtcOffsets(dict(offsets.seen)))
            if zone and not clock.zone and not self._settings.market.tz:
                raise InputError(
                    "these bars have a time zone, and the history had local times; remove the "
                    "zone, or give the scorer the exchange's zone with --tz"
                )
            as_written = zone == AS_WRITTEN and bool(offsets.seen)
            columns = found if as_written or not clock.zone else replace(found, clock=clock)
            if batch := next(join_small_batches(_batches(columns, counts), UNKNOWN_ROWS**2), None):
                times = batch.times if clock.zone else columns.clock.local(batch.times)
                columns = replace(columns, clock=counts.offsets.clock() if as_written else clock)
                values = BadValues().clean(batch, columns)[: self._width]
                values = [np.where(np.isinf(column), np.nan, column) for column in values]
                clean = BarBatch(times, batch.instruments, values)
                return UpdateBars(clean, columns, counts.offsets)
        return None

    @contextmanager
    def _columns(self, source: Source) -> Iterator[Columns]:
        is_plain = is_frame(source) and not self._settings.file_format.sql
        table = FrameTable(source, "the frame") if is_plain else None
        if table and self._known and table.schema.equals(self._known[0]):
            columns = self._known[1]
            yield replace(columns, tables=[replace(columns.tables[0], table=table)])
            return
        scratch, replayed = Path(tempfile.gettempdir()), frozenset(["features", "sql"])
        with (
            features_needed_by("run", self._settings),
            plan_build(source, self._settings, scratch, replayed=replayed) as plan,
        ):
            yield plan.columns
        self._known = (table.schema, plan.columns) if table else self._known


def _batches(columns: Columns, counts: ScanCounts) -> Iterator[BarBatch]:
    for mapped in columns.tables:
        request = Request(mapped.layout.positions, frozenset(mapped.layout.values))
        for block in mapped.table.blocks(request):
            batch = to_batch(mapped, block, columns, RowFilter(), counts)
            yield batch if columns.close is None else batch.where(batch.values[columns.close] != 0)
