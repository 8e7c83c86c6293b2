"""Read Parquet files.

DuckDB scans the files on disk, with `from_clause`. `ParquetTable.blocks` uses Arrow instead, to
read S3 objects, to sample a file's first rows and to find the row that an error should name.
"""

import glob
import json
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


class ParquetTable(Table):
    """A Parquet file on disk or in S3."""

    source: File
    """The file to read. It is also `file`, except for the temporary result of a query."""
    _footer_bytes = 4_096
    """A guess at the size of the footer, until the footer has been read."""

    def __init__(self, file: File) -> None:
        self.source, self.file, self.name = file, file, file.name
        try:
            with file.open() as stream:
                reader = self._read_footer(stream)
                footer, self.schema = reader.metadata, reader.schema_arrow.remove_metadata()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise file.read_error(error) from None
        self._group_rows = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
        self.rows = sum(self._group_rows)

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
        (reader := pq.ParquetReader()).open(stream)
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
                        stream, metadata=footer, pre_buffer=prefetch, buffer_size=buffer_bytes
                    ).iter_batches(request.batch_rows, [number], names, use_threads=False)
                    columns = ([batch[name] for name in names] for batch in batches)
                    yield from numbered(columns, replace(request, span=range(start, self.rows)))
        except (OSError, KeyError, pa.ArrowException) as error:
            raise self.source.read_error(error, "damaged") from None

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


def from_clause(tables: Sequence[ParquetTable]) -> str:
    """Return the SQL that reads files of one schema, with their columns named c0, c1 and so on."""
    paths = ", ".join(quoted(glob.escape(str(table.source.path))) for table in tables)
    aliases = ", ".join(f"c{position}" for position in range(len(tables[0].schema)))
    return f"read_parquet([{paths}], hive_partitioning = false) AS bars({aliases})"
