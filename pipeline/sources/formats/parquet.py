"""Parquet files. DuckDB scans those on disk; these blocks serve objects, samples and messages."""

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

_A_DAY = {"milliseconds": DAY // 1_000, "microseconds": DAY, "nanoseconds": DAY * 1_000}
_AT_ONCE_BYTES = 16 << 20
_FOOTER_GUESS = 4_096


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self.source, self.file, self.name = file, file, file.name
        self._footer_bytes = _FOOTER_GUESS
        try:
            with file.open() as source:
                reader = self._footer(source)
                footer, self.schema = reader.metadata, reader.schema_arrow.remove_metadata()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise file.blame(error) from None
        self._groups = tuple(footer.row_group(n).num_rows for n in range(footer.num_row_groups))
        self.rows = sum(self._groups)

    @property
    def in_memory(self) -> bool:
        return False

    def _footer(self, source: pa.NativeFile) -> Any:
        """Of an object, no more is fetched than that: Arrow would take its last 64 kB."""
        if self.source.url:
            size = source.size()
            end = source.read_at(count := min(self._footer_bytes, size), size - count)
            self._footer_bytes = wanted = min(int.from_bytes(end[-8:-4], "little") + 8, size)
            if wanted > count and end.endswith(b"PAR1"):
                end = source.read_at(wanted - count, size - wanted) + end
            source = pa.BufferReader(b"PAR1" + end)
        (reader := pq.ParquetReader()).open(source)
        return reader

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        if self.rows <= rows:
            return [(None, self.rows)]
        spans, first = [], 0
        for stop in accumulate(self._groups):
            if stop - first >= rows or first < stop == self.rows:
                spans.append(range(first, stop))
                first = stop
        return [(span, len(span)) for span in spans]

    def blocks(self, request: Request) -> Iterator[Block]:
        names, span = [self.schema.names[n] for n in request.positions], request.span
        try:
            with self.source.open() as source:
                footer = self._footer(source).metadata
                for number, first in enumerate([0, *accumulate(self._groups)][:-1]):
                    group = footer.row_group(number)
                    if (span and first not in span) or self._is_outside(group, request.bounds):
                        continue
                    # One request for most of a small group; or else one for each column.
                    most = 2 * len(names) > group.num_columns
                    at_once = (
                        bool(self.source.url) and most and group.total_byte_size < _AT_ONCE_BYTES
                    )
                    buffer = 0 if at_once else 1 << (20 if self.source.url else 16)
                    parquet = pq.ParquetFile(
                        source, metadata=footer, pre_buffer=at_once, buffer_size=buffer
                    )
                    batches = parquet.iter_batches(
                        request.batch_rows, [number], names, use_threads=False
                    )
                    columns = ([own[name] for name in names] for own in batches)
                    yield from numbered(columns, replace(request, span=range(first, self.rows)))
        except (OSError, KeyError, pa.ArrowException) as error:
            raise self.source.blame(error, "damaged") from None

    def _is_outside(self, group: Any, bounds: Bounds) -> bool:
        """A group with a missing key is read, so that it is reported."""

        def statistics(position: int | None) -> Any:
            if position is None or group.num_columns != len(self.schema):  # some are nested
                return None
            found = group.column(position).statistics
            return found if found and found.has_min_max and found.null_count == 0 else None

        if times := statistics(bounds.time):
            kind = json.loads(times.logical_type.to_json())
            day = 1 if kind["Type"] == "Date" else _A_DAY.get(kind.get("timeUnit"))
            if day and (
                times.max_raw // day < bounds.first_day or times.min_raw // day >= bounds.stop_day
            ):
                return True
        names = statistics(bounds.instrument)
        if names and names.logical_type.type == "STRING":
            low, high = names.min_raw, names.max_raw
            return not any(low <= own.encode() <= high for own in bounds.instruments)
        return False


def from_clause(tables: Sequence[ParquetTable]) -> str:
    """Files of one schema, with their columns named c0, c1 and so on."""
    paths = ", ".join(quoted(glob.escape(str(own.source.path))) for own in tables)
    aliases = ", ".join(f"c{position}" for position in range(len(tables[0].schema)))
    return f"read_parquet([{paths}], hive_partitioning = false) AS bars({aliases})"
