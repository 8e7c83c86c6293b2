"""The DuckDB scan: pieces of the sources, streamed as Arrow batches."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.errors import InputError, SettingsError
from barstore.pipeline.budget import Budget
from barstore.pipeline.clock import Clock, Floats, Ints, day_text
from barstore.pipeline.columns import MappedFile
from barstore.store.arrow import from_numpy, is_null, to_numpy

_FILES_PER_PIECE = 64
_NANOSECOND_DAYS = range(-106_000, 106_000)  # a later or earlier bound overflows such a column


@dataclass(frozen=True)
class Selection:
    """The rows to read."""

    first_day: int | None = None
    stop_day: int | None = None  # the day after the last
    instruments: frozenset[str] | None = None


@dataclass(frozen=True)
class Piece:
    """What one query reads: whole files of one layout, or some row groups of one file."""

    files: tuple[MappedFile, ...]
    selection: Selection
    row_range: range | None = None

    @property
    def rows(self) -> int:
        return len(self.row_range) if self.row_range else sum(own.file.rows for own in self.files)

    def by_file(self) -> list[Self]:
        return [replace(self, files=(file,)) for file in self.files]


@dataclass(frozen=True)
class Batch:
    times: Ints
    instruments: pa.Array
    values: list[Floats]  # NaN for null

    def __len__(self) -> int:
        return len(self.times)

    def where(self, keep: NDArray[np.bool_]) -> "Batch":
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        instruments = self.instruments.take(from_numpy(rows, pa.int64()))
        return Batch(self.times[rows], instruments, [column[rows] for column in self.values])


def cut_pieces(files: Sequence[MappedFile], selection: Selection, rows: int) -> list[Piece]:
    """Pieces of about `rows` rows, in the order of the files and their rows."""
    pieces: list[Piece] = []
    wanted = selection.instruments
    for own in files:
        if wanted is not None and own.instrument is not None and own.instrument not in wanted:
            continue
        if own.file.rows > rows:
            first = 0
            for stop in accumulate(own.file.row_groups):
                if stop - first >= rows or first < stop == own.file.rows:
                    pieces.append(Piece((own,), selection, range(first, stop)))
                    first = stop
        elif (
            pieces
            and (last := pieces[-1]).row_range is None
            and last.files[0].layout is own.layout
            and last.rows + own.file.rows <= rows
            and len(last.files) < _FILES_PER_PIECE
        ):
            pieces[-1] = Piece((*last.files, own), selection)
        else:
            pieces.append(Piece((own,), selection))
    return pieces


class Scanner:
    """Reads pieces from any thread, each on a single-threaded connection of its own."""

    def __init__(self, clock: Clock, budget: Budget) -> None:
        self._clock, self._budget = clock, budget
        self._idle: SimpleQueue[duckdb.DuckDBPyConnection] = SimpleQueue()

    def batches(self, piece: Piece) -> Iterator[Batch]:
        try:
            with self._connection() as connection:
                # sql() streams, where execute() would hold the whole result.
                query = connection.sql(self._query(piece))
                for batch in query.to_arrow_reader(self._budget.batch_rows):
                    if len(batch):
                        yield self._convert(batch, piece)
        except (duckdb.Error, pa.ArrowException, OSError, InputError) as error:
            if len(piece.files) > 1:
                for single in piece.by_file():  # so that the error names the right file
                    for _ in self.batches(single):
                        pass
            if isinstance(error, InputError):
                raise
            path, reason = piece.files[0].file.path, str(error).splitlines()[0]
            if "Out of Memory" in reason:
                raise SettingsError(
                    f"{path} has pages too large to decode within --memory; raise it, lower "
                    "--threads, or write the file with smaller row groups"
                ) from None
            raise InputError(f"{path} is damaged ({reason}); fetch it again") from None

    def files_holding(self, piece: Piece, instrument: str, time: int, day: int) -> list[Path]:
        narrowed = replace(piece, selection=Selection(day, day + 1, frozenset([instrument])))
        return [
            single.files[0].file.path
            for single in narrowed.by_file()
            if sum(np.count_nonzero(batch.times == time) for batch in self.batches(single))
        ]

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            connection = self._idle.get_nowait()
        except Empty:
            connection = duckdb.connect(
                config={
                    "threads": 1,
                    "async_threads": 0,
                    "memory_limit": f"{self._budget.duckdb_bytes}B",
                    "temp_directory": "",  # a scan has nothing to spill
                    "enable_external_file_cache": False,
                    "autoinstall_known_extensions": False,
                    "autoload_known_extensions": False,
                }
            )
            connection.execute(
                "SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET read_ahead_depth = 0;"
                "SET disable_parquet_prefetching = true; SET streaming_buffer_size = '1MB'"
            )
        yield connection
        self._idle.put(connection)  # not after a failure, which leaves its result open

    def _query(self, piece: Piece) -> str:
        """Selects the time, the instrument and the values."""
        layout, selection = piece.files[0].layout, piece.selection
        time, instrument = f"c{layout.time}", f"c{layout.instrument}::VARCHAR"
        if layout.instrument is None:
            names = ", ".join(_quoted(str(own.instrument)) for own in piece.files)
            instrument = f"[{names}][file_index::BIGINT + 1]" if len(piece.files) > 1 else names
        filters = []
        if rows := piece.row_range:
            filters.append(f"file_row_number >= {rows.start} AND file_row_number < {rows.stop}")
        # Rows without a key pass these filters, to be reported instead of lost.
        if selection.instruments is not None:
            names = ", ".join(map(_quoted, sorted(selection.instruments)))
            filters.append(f"({instrument} IN ({names}) OR {instrument} IS NULL)")
        if layout.time_format.kind == "native":
            for test, day in ((">=", selection.first_day), ("<", selection.stop_day)):
                if day is not None and day in _NANOSECOND_DAYS:
                    bound = day_text(day)
                    if layout.time_format.zone:
                        bound = f"{np.datetime64(self._clock.midnight(day), 'us')}+00"
                    filters.append(f"({time} {test} '{bound}' OR {time} IS NULL)")
        casts = {"native": "", "text": "::VARCHAR", "epoch": "::BIGINT"}
        columns = [time + casts[layout.time_format.kind], instrument]
        columns += [f"c{position}::DOUBLE" for position in layout.values]
        where = " AND ".join(filters) or "true"
        return f"SELECT {', '.join(columns)} FROM {_table(piece.files)} WHERE {where}"

    def _convert(self, batch: pa.RecordBatch, piece: Piece) -> Batch:
        layout, path = piece.files[0].layout, piece.files[0].file.path
        time, instruments, *values = batch.columns
        blank = instruments.null_count or not np.diff(_text_offsets(instruments)).all()
        if time.null_count or blank:
            position = layout.time if time.null_count else layout.instrument or 0
            is_blank = f"coalesce(c{position}::VARCHAR, '') = ''"
            query = f"SELECT min(file_row_number) FROM {_table(piece.files)} WHERE {is_blank}"
            with self._connection() as connection:
                [(row,)] = connection.sql(query).fetchall()
            raise InputError(
                f"{path}, row {row + 1:,}: column {layout.names[position]!r} is empty; "
                "fill or remove that row"
            )
        try:
            times = layout.time_format.read(time, self._clock)
        except ValueError as error:
            raise InputError(f"{path}, column {layout.names[layout.time]!r}: {error}") from None
        converted = Batch(times, instruments, [_floats(column) for column in values])
        if (day := piece.selection.first_day) is not None:
            converted = converted.where(converted.times >= self._clock.midnight(day))
        if (day := piece.selection.stop_day) is not None:
            converted = converted.where(converted.times < self._clock.midnight(day))
        return converted


def _table(files: Sequence[MappedFile]) -> str:
    """Files of one layout, with their columns named c0, c1 and so on."""
    paths = ", ".join(_quoted(glob.escape(str(own.file.path))) for own in files)
    aliases = ", ".join(f"c{position}" for position in range(len(files[0].layout.names)))
    return f"read_parquet([{paths}], hive_partitioning = false) AS bars({aliases})"


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _text_offsets(column: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, 4 * column.offset)


def _floats(column: pa.Array) -> Floats:
    values = to_numpy(column, np.float64)
    return np.where(is_null(column), np.nan, values) if column.null_count else values
