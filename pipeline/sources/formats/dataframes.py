"""Read Python objects: pandas and polars frames, Arrow tables and datasets, and streams."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from barstore.errors import InputError
from barstore.formatting import first_line
from barstore.pipeline.sources.formats.parquet import in_zone, with_int96_zones
from barstore.pipeline.sources.table import (
    UNKNOWN_ROWS,
    Block,
    Request,
    Table,
    even_parts,
    numbered,
)

_SAMPLE_ROWS = 1 << 12

ColumnReader = Callable[[slice], Any]
"""Returns some rows of one column of a frame, as an Arrow array or chunked array."""


def is_frame(value: Any) -> bool:
    """Return whether `value` is a pandas or polars frame, or an Arrow table or record batch."""
    if _libraries(value) & {"pandas", "polars"}:
        return hasattr(value, "shape") and hasattr(value, "columns")
    return isinstance(value, pa.Table | pa.RecordBatch)


def table_of(value: Any, name: str, int96: str | None = None) -> Table | None:
    """Wrap a frame, an Arrow dataset or a stream as a table. Return None for anything else."""
    if is_frame(value):
        return FrameTable(value, name)
    if (
        "pyarrow" in _libraries(value)
        and hasattr(value, "count_rows")
        and hasattr(value, "scanner")
    ):
        return DatasetTable(value, name, int96)
    if hasattr(value, "collect_batches"):  # a polars LazyFrame
        return StreamTable(value.collect_batches(), name)
    if hasattr(value, "to_reader"):
        return StreamTable(value.to_reader(), name)
    if hasattr(value, "__arrow_c_stream__"):
        with _reading(name):
            return StreamTable(pa.RecordBatchReader.from_stream(value), name)
    return None


def as_one_array(column: Any) -> pa.Array:
    """Return an array or a chunked array as one array. Only several chunks need a copy."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _libraries(value: Any) -> set[str]:
    """Return the packages that define the class of `value` and its bases, importing none."""
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Raise InputError, with the source's `name`, for any error in reading it."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        message = f"cannot read {name} ({first_line(error)}); check where it comes from"
        raise InputError(message) from error


class FrameTable(Table):
    """A frame in memory. It is converted to Arrow one slice at a time, to avoid a full copy."""

    def __init__(self, frame: Any, name: str) -> None:
        self.name, self.rows = name, len(frame)
        if "pandas" in _libraries(frame):
            names, self._readers = self._pandas_columns(frame)
        elif "polars" in _libraries(frame):
            names, self._readers = frame.columns, [partial(_from_polars, c) for c in frame]
        else:
            names, self._readers = frame.schema.names, [c.__getitem__ for c in frame.columns]
        self.schema = pa.schema(zip(names, map(self._column_type, self._readers), strict=True))

    def _pandas_columns(self, frame: Any) -> tuple[list[str], list[ColumnReader]]:
        """Return the name and the reader of each index level, and then of each column."""
        if frame.columns.nlevels > 1:
            raise InputError(
                f"{self.name} has {frame.columns.nlevels} levels of columns; give each instrument "
                "its own rows with .stack()"
            )
        names, index = [str(name) for name in frame.columns], frame.index
        levels = {
            f"__index_level_{n}__" if name is None else str(name): partial(_from_index, index, n)
            for n, name in enumerate(index.names)
            if name not in names and type(index).__name__ != "RangeIndex"
        }
        self.levels = len(levels)
        columns = (partial(_from_series, frame.iloc[:, n]) for n in range(len(names)))
        return [*levels, *names], [*levels.values(), *columns]

    def _column_type(self, read: ColumnReader) -> pa.DataType:
        """Return the type of the first slice that is not all null, within the first few."""
        for start in range(0, max(self.rows, 1), _SAMPLE_ROWS):
            column_type = read(slice(start, start + _SAMPLE_ROWS)).type
            if not pa.types.is_null(column_type) or start >= 16 * _SAMPLE_ROWS:
                break
        return column_type

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Split the frame into ranges of `rows` rows."""
        return even_parts(self.rows, rows)

    def columns(self, positions: Sequence[int], span: range, rows: int) -> Iterator[list[pa.Array]]:
        """Yield the columns at `positions` for the rows in `span`, `rows` rows at a time."""
        for start in span[::rows]:
            part = slice(start, min(start + rows, span.stop))
            yield [as_one_array(self._readers[position](part)) for position in positions]

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns. The others are not converted."""
        span = request.span or range(self.rows)
        return numbered(self.columns(request.positions, span, request.batch_rows), request)


def _from_polars(series: Any, rows: slice) -> pa.Array:
    return series[rows].to_arrow()


def _from_series(series: Any, rows: slice) -> pa.Array:
    return _from_pandas(series.iloc[rows])


def _from_index(index: Any, level: int, rows: slice) -> pa.Array:
    return _from_pandas(index[rows].get_level_values(level))


def _from_pandas(values: Any) -> pa.Array:
    """Convert a pandas series or index to Arrow. Objects of mixed types become text."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        pairs = zip(values, values.isna(), strict=True)
        return pa.array([None if is_missing else str(value) for value, is_missing in pairs])


class DatasetTable(Table):
    """A `pyarrow.dataset.Dataset`. Checksums and INT96 times are read as in any Parquet file."""

    def __init__(self, dataset: Any, name: str, int96: str | None) -> None:
        self.name, self._dataset = name, dataset
        with _reading(name):
            self.schema, self.rows = dataset.schema.remove_metadata(), dataset.count_rows()
            footers = (fragment.metadata for fragment in _parquet_fragments(dataset))
            found = {with_int96_zones(self.schema, footer, int96) for footer in footers}
        if len({schema for schema, _ in found}) > 1:
            raise InputError(f"only some files of {name} have INT96 times in UTC; pass their paths")
        self.schema, self.assumptions = max(found, key=lambda f: f[1], default=(self.schema, ()))

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns, with as little read-ahead as possible, to save memory."""
        names = [self.schema.names[n] for n in request.positions]
        types = [self.schema.types[n] for n in request.positions]
        scan = {"batch_size": request.batch_rows, "batch_readahead": 0, "use_threads": False}
        with _reading(self.name):
            try:
                batches = self._dataset.to_batches(
                    columns=list(dict.fromkeys(names)), fragment_readahead=1, **scan
                )
                columns = ([*map(in_zone, map(batch.column, names), types)] for batch in batches)
                yield from numbered(columns, request)
            except OSError:
                for fragment in _parquet_fragments(self._dataset):  # to name the damaged file
                    with _reading(f"{fragment.path} in {self.name}"):
                        deque(fragment.to_batches(**scan), maxlen=0)
                raise


def _parquet_fragments(dataset: Any) -> Iterator[Any]:
    """Yield the Parquet files of a dataset, and make it verify their page checksums from now on.

    The dataset's own options are changed, because a copy would lose its decryption keys.
    """
    for fragment in dataset._get_fragments(None):  # get_fragments() refuses a filtered dataset
        if (form := getattr(fragment, "format", None)) and form.default_extname == "parquet":
            form.default_fragment_scan_options.page_checksum_verification = True
            yield fragment


class StreamTable(Table):
    """A series of frames that can be read only once. The first is kept, to detect the format."""

    counted, one_pass = False, True

    def __init__(self, frames: Iterable[Any], name: str) -> None:
        self.name = name
        self._rest = (table for table in map(self._as_table, frames) if table.rows)
        with _reading(name):
            self._first = next(self._rest, None)
        self.schema = self._first.schema if self._first else pa.schema([])
        self.rows = UNKNOWN_ROWS if self._first else 0
        self._saved: tuple[IO[bytes], int] | None = None  # a file, and the frames in it

    def _as_table(self, frame: Any) -> FrameTable:
        if not is_frame(frame):
            raise InputError(f"{self.name} gave a {type(frame).__name__}; give batches or frames")
        return FrameTable(frame, self.name)

    def head(self, position: int) -> pa.Array:
        """Return the first values of a column, without consuming the stream."""
        return self._first.head(position) if self._first else pa.nulls(1)

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns. This consumes the stream, unless it was saved."""
        batches = chain.from_iterable(self._columns(frame, request) for frame in self._frames())
        with _reading(self.name):
            yield from numbered(batches, request)

    def save(self, request: Request, file: IO[bytes]) -> None:
        """Copy the requested columns to `file`, from which they can be read more than once."""
        names, count = [self.schema.names[n] for n in request.positions], 0
        for block in self.blocks(request):
            batch = pa.RecordBatch.from_pydict(dict(zip(names, block.columns, strict=True)))
            with pa.ipc.new_stream(file, batch.schema) as writer:  # types may differ by batch
                writer.write_batch(batch)
            count += 1
        self._saved = file, count

    def _frames(self) -> Iterator[FrameTable]:
        if self._saved is None:
            first, self._first = self._first, None
            return chain([first] if first else [], self._rest)
        file, count = self._saved
        file.seek(0)
        return (self._as_table(pa.ipc.open_stream(file).read_all()) for _ in range(count))

    def _columns(self, frame: FrameTable, request: Request) -> Iterator[list[pa.Array]]:
        """Find the requested columns by name. Raise if one is absent or changes its time zone."""
        fields = [self.schema.field(n) for n in request.positions]
        positions = [frame.schema.get_field_index(field.name) for field in fields]
        for field, position in zip(fields, positions, strict=True):
            found = frame.schema.types[position] if position >= 0 else None
            if found is None or getattr(found, "tz", "") != getattr(field.type, "tz", ""):
                raise InputError(
                    f"a later batch of {self.name} has no column {field.name!r} of type "
                    f"{field.type}; give every batch the same columns"
                )
        return frame.columns(positions, range(frame.rows), request.batch_rows)
