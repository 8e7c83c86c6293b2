"""Divide the tables into scan tasks, and stream each task as batches of bars."""

import math
from collections.abc import Iterator, Sequence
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
    join_small_batches,
    to_batch,
)
from barstore.pipeline.sources.scan.column_map import ColumnPositions, Columns, MappedTable
from barstore.pipeline.sources.table import Block, Bounds, Request, Table, is_text
from barstore.store.time.clock import day_text

_MAX_TABLES_PER_TASK = 64
_NANOSECOND_DAYS = range(-106_000, 106_000)  # other days overflow a column of nanoseconds


@dataclass(frozen=True)
class ScanTask:
    """What one task reads: complete tables with the same layout, or a span of one table."""

    tables: tuple[MappedTable, ...]
    selection: RowFilter
    rows: int  # an estimate
    span: range | None = None

    @property
    def one_pass(self) -> bool:
        """Whether the rows can be read only once."""
        return self.tables[0].table.one_pass

    @property
    def in_memory(self) -> bool:
        """Whether only this process can read the rows."""
        return self.tables[0].table.in_memory


def plan_scan_tasks(
    tables: Sequence[MappedTable], selection: RowFilter, rows: int
) -> list[ScanTask]:
    """Return tasks of about `rows` rows each, in the order of the tables and their rows."""
    tasks: list[ScanTask] = []
    wanted = selection.instruments
    for mapped in tables:
        table, instrument = mapped.table, mapped.instrument
        if wanted is not None and instrument is not None and instrument not in wanted:
            continue
        if table.rows > rows:
            tasks += [ScanTask((mapped,), selection, n, span) for span, n in table.parts(rows)]
        elif (
            tasks
            and (last := tasks[-1]).span is None
            and last.tables[0].layout is mapped.layout
            and _reader_of(last.tables[0].table) == _reader_of(table)
            and last.rows + table.rows <= rows
            and len(last.tables) < _MAX_TABLES_PER_TASK
        ):
            tasks[-1] = ScanTask((*last.tables, mapped), selection, last.rows + table.rows)
        else:
            tasks.append(ScanTask((mapped,), selection, table.rows))
    return tasks


def _noting_spans(
    task: ScanTask, batches: Iterator[BarBatch], counts: ScanCounts
) -> Iterator[BarBatch]:
    """Pass on all rows of a task, and record the range of times of each of its tables."""
    tables, seen = (mapped.table for mapped in task.tables), 0
    table = next(tables)
    for batch in batches:
        times = batch.times
        while len(times):
            if not (left := (table.rows if table.counted else counts.rows[table]) - seen):
                table, seen = next(tables), 0
                continue
            own, times = times[:left], times[left:]
            counts.add_span(table, int(own.min()), int(own.max()))
            seen += len(own)
        yield batch


def _reader_of(table: Table) -> tuple[type, bool]:
    """Return what decides how a table is read: its format, and whether it is on S3."""
    return type(table), bool(table.file and table.file.url)


def _bounds(layout: ColumnPositions, selection: RowFilter) -> Bounds:
    """Return a selection's bounds. Zoned times are stored in UTC, so they get a day's margin."""
    native, margin = layout.time_format.kind == "native", bool(layout.time_format.zone)
    return Bounds(
        layout.time[0] if native and len(layout.time) == 1 else None,
        -math.inf if selection.first_day is None else selection.first_day - margin,
        math.inf if selection.stop_day is None else selection.stop_day + margin,
        None if selection.instruments is None else layout.instrument,
        selection.instruments or frozenset(),
    )


class Scanner:
    """Runs scan tasks, from any thread.

    DuckDB reads local Parquet files, with a connection for each running task. Every other table
    is read through `Table.blocks`.
    """

    def __init__(self, columns: Columns, budget: Budget) -> None:
        self._columns, self._budget = columns, budget
        self._idle: SimpleQueue[Connection] = SimpleQueue()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scanner, (self._columns, self._budget)

    def batches(self, task: ScanTask, counts: ScanCounts) -> Iterator[BarBatch]:
        """Yield the selected bars of a task in order, and add to `counts` on the way."""
        table, time = task.tables[0].table, task.tables[0].layout.time[-1]
        is_duration = pa.types.is_duration(table.schema.types[time])  # DuckDB would drop its unit
        by_duckdb = isinstance(table, ParquetTable) and not (is_duration or table.source.url)
        read = self._read_with_duckdb if by_duckdb else self._read_blocks
        batches = read(task, counts)
        if task.selection == RowFilter():
            batches = _noting_spans(task, batches, counts)
        return join_small_batches(batches, self._budget.batch_rows)

    def tables_holding(self, task: ScanTask, instrument: str, time: int, day: int) -> list[str]:
        """Return the names of the task's tables that hold one bar, for an error message."""
        if len(task.tables) == 1:
            return [task.tables[0].table.name]
        narrowed = replace(task, selection=RowFilter(day, day + 1, frozenset([instrument])))

        def holds_bar(mapped: MappedTable) -> bool:
            batches = self.batches(replace(narrowed, tables=(mapped,)), ScanCounts())
            return sum(time in batch.times for batch in batches) > 0

        return [mapped.table.name for mapped in task.tables if holds_bar(mapped)]

    def close(self) -> None:
        """Close the idle DuckDB connections."""
        while not self._idle.empty():
            self._idle.get().close()

    def _request(self, task: ScanTask, counts: ScanCounts) -> Request:
        layout = task.tables[0].layout
        return Request(
            layout.positions,
            frozenset(layout.values),
            task.span,
            self._budget.batch_rows,
            self._budget.duckdb_bytes,
            counts.skipped,
            _bounds(layout, task.selection),
        )

    def _read_blocks(self, task: ScanTask, counts: ScanCounts) -> Iterator[BarBatch]:
        request = self._request(task, counts)
        for mapped in task.tables:
            for block in mapped.table.blocks(request):
                counts.rows[mapped.table] += len(block.columns[0])
                yield to_batch(mapped, block, self._columns, task.selection, counts)

    def _read_with_duckdb(self, task: ScanTask, counts: ScanCounts) -> Iterator[BarBatch]:
        selection = replace(task.selection, instruments=None)  # the query filters instruments
        for mapped in task.tables:  # DuckDB ignores page checksums, so Arrow verifies them first
            if isinstance(mapped.table, ParquetTable):
                mapped.table.verify(self._request(task, ScanCounts()))
        try:
            try:
                connection = self._idle.get_nowait()
            except Empty:
                connection = connect(self._budget.duckdb_bytes)
            query = connection.sql(self._query(task))  # execute() would hold the entire result
            for batch in filter(len, query.to_arrow_reader(self._budget.batch_rows)):
                block = Block(batch.columns, lambda _: "in some row")
                yield to_batch(task.tables[0], block, self._columns, selection, counts)
            self._idle.put(connection)  # not after a failure, which leaves its result open
        except (duckdb.Error, pa.ArrowException, OSError, InputError) as error:
            name, reason = task.tables[0].table.name, first_line(error)
            if "Out of Memory" in reason:
                raise SettingsError(
                    f"{name} has pages too large to decode within --memory; raise it, lower "
                    "--threads, or write the file with smaller row groups"
                ) from None
            if "Too many open files" in reason:
                raise SettingsError(
                    f"{name} cannot be opened, because this process has too many open files; "
                    "raise `ulimit -n`, or lower --threads"
                ) from None
            for _ in self._read_blocks(task, ScanCounts()):  # its error names the file and row
                pass
            if isinstance(error, InputError):
                raise
            raise InputError(f"{name} is damaged ({reason}); fetch it again") from None

    def _query(self, task: ScanTask) -> str:
        """Return the SQL that selects the time, the instrument and the values of a task.

        Rows without a time or an instrument pass its filters, so that they are reported.
        """
        layout, selection = task.tables[0].layout, task.selection
        time, instrument = f"c{layout.time[0]}", f"c{layout.instrument}::VARCHAR"
        if layout.instrument is None:
            names = ", ".join(quoted(str(mapped.instrument)) for mapped in task.tables)
            instrument = f"[{names}][file_index::BIGINT + 1]" if len(task.tables) > 1 else names
        filters = []
        if rows := task.span:
            filters.append(f"file_row_number >= {rows.start} AND file_row_number < {rows.stop}")
        if selection.instruments is not None:
            names = ", ".join(map(quoted, sorted(selection.instruments)))
            filters.append(f"({instrument} IN ({names}) OR {instrument} IS NULL)")
        if layout.time_format.kind == "native" and len(layout.time) == 1:
            for operator, day in ((">=", selection.first_day), ("<", selection.stop_day)):
                if day is not None and day in _NANOSECOND_DAYS:
                    bound = day_text(day)
                    if layout.time_format.zone:
                        bound = f"{np.datetime64(self._columns.clock.midnight(day), 'us')}+00"
                    filters.append(f"({time} {operator} '{bound}' OR {time} IS NULL)")
        kinds = task.tables[0].table.schema.types
        columns = [*(f"c{position}" for position in layout.time), instrument]
        columns += [f"c{n}" if is_text(kinds[n]) else f"c{n}::DOUBLE" for n in layout.values]
        files = [mapped.table for mapped in task.tables if isinstance(mapped.table, ParquetTable)]
        where = " AND ".join(filters) or "true"
        return f"SELECT {', '.join(columns)} FROM {from_clause(files)} WHERE {where}"
