"""The scan: pieces of the sources, streamed as batches of bars."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from barstore.errors import InputError, SettingsError
from barstore.formatting import first_line
from barstore.pipeline.execution.memory_budget import Budget
from barstore.pipeline.sources.formats.duckdb_file import Connection, connect, quoted
from barstore.pipeline.sources.formats.parquet import ParquetTable, from_clause
from barstore.pipeline.sources.scan.batches import (
    BarBatch,
    RowFilter,
    ScanCounts,
    coalesced,
    to_batch,
)
from barstore.pipeline.sources.scan.column_map import ColumnPositions, Columns, MappedTable
from barstore.pipeline.sources.table import Block, Bounds, Request, Table, is_text
from barstore.store.time.clock import day_text

_TABLES_PER_PIECE = 64
_NANOSECOND_DAYS = range(-106_000, 106_000)  # a later or earlier bound overflows such a column


@dataclass(frozen=True)
class ScanTask:
    """What one task reads: whole tables of one layout, or a part of one table."""

    tables: tuple[MappedTable, ...]
    selection: RowFilter
    rows: int  # about
    span: range | None = None

    @property
    def one_pass(self) -> bool:
        return self.tables[0].table.one_pass

    @property
    def in_memory(self) -> bool:
        return self.tables[0].table.in_memory


def plan_scan_tasks(
    tables: Sequence[MappedTable], selection: RowFilter, rows: int
) -> list[ScanTask]:
    """Pieces of about `rows` rows, in the order of the tables and their rows."""
    pieces: list[ScanTask] = []
    wanted = selection.instruments
    for own in tables:
        if wanted is not None and own.instrument is not None and own.instrument not in wanted:
            continue
        if own.table.rows > rows:
            pieces += [
                ScanTask((own,), selection, size, span) for span, size in own.table.parts(rows)
            ]
        elif (
            pieces
            and (last := pieces[-1]).span is None
            and last.tables[0].layout is own.layout
            and _reader_of(last.tables[0].table) == _reader_of(own.table)
            and last.rows + own.table.rows <= rows
            and len(last.tables) < _TABLES_PER_PIECE
        ):
            pieces[-1] = ScanTask((*last.tables, own), selection, last.rows + own.table.rows)
        else:
            pieces.append(ScanTask((own,), selection, own.table.rows))
    return pieces


def _reader_of(table: Table) -> tuple[type, bool]:
    return type(table), bool(table.file and table.file.url)


def _bounds(layout: ColumnPositions, selection: RowFilter) -> Bounds:
    """A day wider on each side for times in UTC, which may be of another day."""
    native, margin = layout.time_format.kind == "native", bool(layout.time_format.zone)
    first, stop = selection.first_day, selection.stop_day
    return Bounds(
        layout.time[0] if native and len(layout.time) == 1 else None,
        -math.inf if first is None else first - margin,
        math.inf if stop is None else stop + margin,
        None if selection.instruments is None else layout.instrument,
        selection.instruments or frozenset(),
    )


class Scanner:
    """Reads pieces from any thread. Each has a DuckDB connection of its own for Parquet."""

    def __init__(self, columns: Columns, budget: Budget) -> None:
        self._columns, self._budget = columns, budget
        self._idle: SimpleQueue[Connection] = SimpleQueue()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scanner, (self._columns, self._budget)

    def batches(self, piece: ScanTask, tally: ScanCounts) -> Iterator[BarBatch]:
        table, time = piece.tables[0].table, piece.tables[0].layout.time[-1]
        is_duration = pa.types.is_duration(table.schema.types[time])  # to DuckDB, a bare number
        by_duckdb = isinstance(table, ParquetTable) and not (is_duration or table.source.url)
        read = self._by_duckdb if by_duckdb else self._by_table
        return coalesced(read(piece, tally), self._budget.batch_rows)

    def tables_holding(self, piece: ScanTask, instrument: str, time: int, day: int) -> list[str]:
        if len(piece.tables) == 1:
            return [piece.tables[0].table.name]
        narrowed = replace(piece, selection=RowFilter(day, day + 1, frozenset([instrument])))
        return [
            own.table.name
            for own in piece.tables
            if sum(
                np.count_nonzero(batch.times == time)
                for batch in self.batches(replace(narrowed, tables=(own,)), ScanCounts())
            )
        ]

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def _by_table(self, piece: ScanTask, tally: ScanCounts) -> Iterator[BarBatch]:
        layout, budget = piece.tables[0].layout, self._budget
        request = Request(
            layout.positions,
            frozenset(layout.values),
            piece.span,
            budget.batch_rows,
            budget.duckdb_bytes,
            tally.skipped,
            _bounds(layout, piece.selection),
        )
        for own in piece.tables:
            for block in own.table.blocks(request):
                tally.rows[own.table] += len(block.columns[0])
                yield to_batch(own, block, self._columns, piece.selection, tally)

    def _by_duckdb(self, piece: ScanTask, tally: ScanCounts) -> Iterator[BarBatch]:
        selection = replace(piece.selection, instruments=None)  # the query has seen to those
        try:
            with self._connection() as connection:
                # sql() streams, where execute() would hold the whole result.
                query = connection.sql(self._query(piece))
                for batch in filter(len, query.to_arrow_reader(self._budget.batch_rows)):
                    block = Block(batch.columns, lambda _: "in some row")
                    yield to_batch(piece.tables[0], block, self._columns, selection, tally)
        except (duckdb.Error, pa.ArrowException, OSError, InputError) as error:
            name, reason = piece.tables[0].table.name, first_line(error)
            if "Out of Memory" in reason:
                raise SettingsError(
                    f"{name} has pages too large to decode within --memory; raise it, lower "
                    "--threads, or write the file with smaller row groups"
                ) from None
            if "Too many open files" in reason:
                raise SettingsError(
                    f"{name} cannot be opened beside the files that this process has open; "
                    "raise `ulimit -n`, or lower --threads"
                ) from None
            for _ in self._by_table(piece, ScanCounts()):  # which knows the file and the row
                pass
            if isinstance(error, InputError):
                raise
            raise InputError(f"{name} is damaged ({reason}); fetch it again") from None

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            connection = self._idle.get_nowait()
        except Empty:
            connection = connect(self._budget.duckdb_bytes)
        yield connection
        self._idle.put(connection)  # not after a failure, which leaves its result open

    def _query(self, piece: ScanTask) -> str:
        """Selects the time, the instrument and the values."""
        layout, selection = piece.tables[0].layout, piece.selection
        time, instrument = f"c{layout.time[0]}", f"c{layout.instrument}::VARCHAR"
        if layout.instrument is None:
            names = ", ".join(quoted(str(own.instrument)) for own in piece.tables)
            instrument = f"[{names}][file_index::BIGINT + 1]" if len(piece.tables) > 1 else names
        filters = []
        if rows := piece.span:
            filters.append(f"file_row_number >= {rows.start} AND file_row_number < {rows.stop}")
        # Rows without a key pass these filters, to be reported instead of lost.
        if selection.instruments is not None:
            names = ", ".join(map(quoted, sorted(selection.instruments)))
            filters.append(f"({instrument} IN ({names}) OR {instrument} IS NULL)")
        if layout.time_format.kind == "native" and len(layout.time) == 1:
            for test, day in ((">=", selection.first_day), ("<", selection.stop_day)):
                if day is not None and day in _NANOSECOND_DAYS:
                    bound = day_text(day)
                    if layout.time_format.zone:
                        bound = f"{np.datetime64(self._columns.clock.midnight(day), 'us')}+00"
                    filters.append(f"({time} {test} '{bound}' OR {time} IS NULL)")
        kinds = piece.tables[0].table.schema.types
        columns = [*(f"c{position}" for position in layout.time), instrument]
        columns += [f"c{n}" if is_text(kinds[n]) else f"c{n}::DOUBLE" for n in layout.values]
        files = [own.table for own in piece.tables if isinstance(own.table, ParquetTable)]
        where = " AND ".join(filters) or "true"
        return f"SELECT {', '.join(columns)} FROM {from_clause(files)} WHERE {where}"
