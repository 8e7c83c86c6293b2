"""Parquet files. The scan reads them through DuckDB; these blocks serve samples and messages."""

import glob
from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from barstore.errors import InputError
from barstore.pipeline.reading.database import quoted
from barstore.pipeline.reading.tables import Block, File, Request, Table, numbered
from barstore.wording import first_line


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self.file, self.path, self.name = file, file.path, str(file.path)
        try:
            with pa.OSFile(self.name) as source:
                reader = pq.ParquetReader()
                reader.open(source)
                footer, self.schema = reader.metadata, reader.schema_arrow.remove_metadata()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(
                f"{self.name} is truncated or damaged ({first_line(error)}); fetch it again"
            ) from None
        self._groups = tuple(footer.row_group(n).num_rows for n in range(footer.num_row_groups))
        self.rows = sum(self._groups)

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
        starts = [0, *accumulate(self._groups)][:-1]
        groups = [n for n, first in enumerate(starts) if span is None or first in span]
        try:
            with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 16) as parquet:
                batches = parquet.iter_batches(request.batch_rows, groups, names, use_threads=False)
                yield from numbered(([own[name] for name in names] for own in batches), request)
        except (OSError, KeyError, pa.ArrowException) as error:
            raise InputError(
                f"{self.name} is damaged ({first_line(error)}); fetch it again"
            ) from None


def from_clause(tables: Sequence[ParquetTable]) -> str:
    """Files of one schema, with their columns named c0, c1 and so on."""
    paths = ", ".join(quoted(glob.escape(str(own.path))) for own in tables)
    aliases = ", ".join(f"c{position}" for position in range(len(tables[0].schema)))
    return f"read_parquet([{paths}], hive_partitioning = false) AS bars({aliases})"
