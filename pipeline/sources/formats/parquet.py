"""Read Parquet files.

DuckDB scans the files on disk, with `from_clause`. `ParquetTable.blocks` uses Arrow instead, to
read S3 objects, to verify page checksums (DuckDB ignores them), to sample a file's first rows and
to find the row that an error should name.
"""

import base64
import glob
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from barstore.pipeline.sources.formats.duckdb_file import quoted
from barstore.pipeline.sources.table import Block, Bounds, File, Request, Table, numbered
from barstore.store.base.units import DAY

_TICKS_PER_DAY = {"milliseconds": DAY // 1_000, "microseconds": DAY, "nanoseconds": DAY * 1_000}
_PREFETCH_BYTES = 16 << 20
"""A smaller row group is fetched from S3 in one request, if most of its columns are needed."""
_FIRST_PAGE_UNCHECKED = re.compile(rb"PAR1(\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]")
"""The footer does not say if pages have checksums. A page's header has three Thrift integers (its
type and two sizes), and the checksum is a fourth."""
_INT96_NOTE = (
    "INT96 timestamps are read as UTC, as Spark writes them; --tz names the exchange's zone, and "
    "--int96 local reads them as local time"
)


class ParquetTable(Table):
    """A Parquet file on disk or in S3."""

    source: File
    """The file to read. It is also `file`, except for the temporary result of a query."""
    _footer_bytes = 4_096
    """A guess at the size of the footer, until the footer has been read."""

    def __init__(self, file: File, int96: str | None = None) -> None:
        self.source, self.file, self.name = file, file, file.name
        try:
            with file.open() as stream:
                reader = self._read_footer(stream)
                footer, schema = reader.metadata, reader.schema_arrow.remove_metadata()
                start = b"" if file.url else stream.read_at(min(32, file.size), 0)
            self.schema, self.assumptions = with_int96_zones(schema, footer, int96)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise file.read_error(error) from None
        groups = [footer.row_group(n) for n in range(footer.num_row_groups)]
        self._group_rows = [group.num_rows for group in groups]
        self.decoding_bytes = max((group.total_byte_size for group in groups), default=0)
        self.rows = sum(self._group_rows)
        self.may_have_checksums = not _FIRST_PAGE_UNCHECKED.match(start)

    @property
    def in_memory(self) -> bool:
        """Always False: any process can read the file, even the result of a query."""
        return False

    def _read_footer(self, stream: pa.NativeFile) -> Any:
        """Return a reader of the footer. Arrow would fetch 64 kB of an S3 object for it."""
        if self.source.url:
            size = stream.size()
            end = stream.read_at(fetched := min(self._footer_bytes, size), size - fetched)
            self._footer_bytes = needed = min(int.from_bytes(end[-8:-4], "little") + 8, size)
            if needed > fetched and end.endswith(b"PAR1"):
                end = stream.read_at(needed - fetched, size - needed) + end
            stream = pa.BufferReader(b"PAR1" + end)
        (reader := pq.ParquetReader()).open(stream, coerce_int96_timestamp_unit="us")
        return reader

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Split the file between its row groups, into ranges of at least `rows` rows."""
        if self.rows <= rows:
            return [(None, self.rows)]
        spans, start = [], 0
        for stop in accumulate(self._group_rows):
            if stop - start >= rows or start < stop == self.rows:
                spans.append(range(start, stop))
                start = stop
        return [(span, len(span)) for span in spans]

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns, skipping the row groups that `request.bounds` rules out."""
        names, span = [self.schema.names[n] for n in request.positions], request.span
        types = [self.schema.types[n] for n in request.positions]
        try:
            with self.source.open() as stream:
                footer, on_s3 = self._read_footer(stream).metadata, bool(self.source.url)
                for number, start in enumerate([0, *accumulate(self._group_rows)][:-1]):
                    group = footer.row_group(number)
                    if (span and start not in span) or self._is_outside(group, request.bounds):
                        continue
                    needs_most = 2 * len(names) > group.num_columns
                    prefetch = on_s3 and needs_most and group.total_byte_size < _PREFETCH_BYTES
                    buffer_bytes = 0 if prefetch else 1 << (20 if on_s3 else 16)
                    batches = pq.ParquetFile(
                        stream,
                        metadata=footer,
                        read_dictionary=[self.schema.names[n] for n in request.encoded],
                        pre_buffer=prefetch,
                        buffer_size=buffer_bytes,
                        coerce_int96_timestamp_unit="us",  # nanoseconds end in the year 2262
                        page_checksum_verification=True,
                    ).iter_batches(request.batch_rows, [number], names, use_threads=False)
                    columns = (
                        [*map(in_zone, map(batch.column, names), types)] for batch in batches
                    )
                    yield from numbered(columns, replace(request, span=range(start, self.rows)))
        except (OSError, KeyError, pa.ArrowException) as error:
            raise self.source.read_error(error, "damaged") from None

    def verify(self, request: Request) -> None:
        """Raise if a requested page does not match its checksum."""
        if self.may_have_checksums:
            deque(self.blocks(request), maxlen=0)

    def _is_outside(self, group: Any, bounds: Bounds) -> bool:
        """Return whether a row group's statistics show that none of its rows is within `bounds`.

        A group with a null time or instrument is kept, so that the null is reported. So are the
        groups of a file with nested columns, whose positions differ from the schema's.
        """

        def statistics(position: int | None) -> Any:
            if position is None or group.num_columns != len(self.schema):
                return None
            found = group.column(position).statistics
            return found if found and found.has_min_max and found.null_count == 0 else None

        if times := statistics(bounds.time):
            kind = json.loads(times.logical_type.to_json())
            if per_day := 1 if kind["Type"] == "Date" else _TICKS_PER_DAY.get(kind.get("timeUnit")):
                first_day, last_day = times.min_raw // per_day, times.max_raw // per_day
                if last_day < bounds.first_day or first_day >= bounds.stop_day:
                    return True
        names = statistics(bounds.instrument)
        if names and names.logical_type.type == "STRING":
            low, high = names.min_raw, names.max_raw
            return not any(low <= name.encode() <= high for name in bounds.instruments)
        return False


def with_int96_zones(
    schema: pa.Schema, footer: Any, int96: str | None
) -> tuple[pa.Schema, tuple[str, ...]]:
    """Return `schema` with a time zone for its INT96 columns, and a note if UTC was assumed.

    INT96 has no zone. `int96` decides, or else the schema that Arrow stores in its own files.
    """
    columns = pq.ParquetSchema(footer)  # `footer.schema` would keep the footer in a reference cycle
    names = {column.path for column in columns if column.physical_type == "INT96"}
    if not names or int96 == "local":
        return schema, ()
    stored = (footer.metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else []
    zones, notes = {field.name: getattr(field.type, "tz", None) for field in fields}, False
    for n, field in enumerate(schema):
        if field.name in names and pa.types.is_timestamp(field.type) and not field.type.tz:
            is_assumed = not int96 and field.name not in zones
            zone = zones.get(field.name) or ("UTC" if int96 or is_assumed else None)
            schema = schema.set(n, field.with_type(pa.timestamp(field.type.unit, zone)))
            notes |= is_assumed
    return schema, (_INT96_NOTE,) * notes


def in_zone(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Give a column the zone that `with_int96_zones` chose for its type, if any."""
    return column.view(kind) if getattr(kind, "tz", None) else column


def from_clause(tables: Sequence[ParquetTable]) -> str:
    """Return the SQL that reads files of one schema, with their columns named c0, c1 and so on."""
    paths = ", ".join(quoted(glob.escape(str(table.source.path))) for table in tables)
    aliases = ", ".join(f"c{position}" for position in range(len(tables[0].schema)))
    return f"read_parquet([{paths}], hive_partitioning = false) AS bars({aliases})"
