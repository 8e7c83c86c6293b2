"""Read Feather 2 files and Arrow IPC files and streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from barstore.pipeline.sources.table import (
    UNKNOWN_ROWS,
    Block,
    File,
    Request,
    Table,
    even_parts,
    numbered,
)


class ArrowTable(Table):
    """An Arrow IPC file, read one record batch at a time.

    It is not memory-mapped, because mapped pages would count towards the memory limit. Its row
    count is an estimate, which takes every batch to be as long as the first that has rows.
    """

    file: File
    counted = False

    def __init__(self, file: File, *, is_stream: bool) -> None:
        self.file, self.name, self._is_stream = file, file.name, is_stream
        with self._opened(None) as reader:
            self.schema = reader.schema.remove_metadata()
        with self._opened([0]) as reader:
            self._batch_rows = next(filter(None, map(len, self._batches(reader))), 0)
            rows = UNKNOWN_ROWS if is_stream else self._batch_rows * reader.num_record_batches
        self.rows = rows if self._batch_rows else 0

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Split a file between its record batches. A stream cannot be split."""
        step = self.rows if self._is_stream else self._batch_rows
        return even_parts(self.rows, max(rows // step, 1) * step)

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns. The others are not decompressed."""
        fields = sorted(set(request.positions))
        order = [fields.index(position) for position in request.positions]
        with self._opened(fields) as reader:
            batches = self._batches(reader, request.span)
            yield from numbered(([batch.column(n) for n in order] for batch in batches), request)

    def _batches(self, reader: Any, span: range | None = None) -> Iterator[pa.RecordBatch]:
        if self._is_stream:
            return (batch for batch in reader)
        numbers = span and range(span.start // self._batch_rows, span.stop // self._batch_rows)
        return map(reader.get_batch, numbers or range(reader.num_record_batches))

    @contextmanager
    def _opened(self, fields: list[int] | None) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        try:
            with self.file.open() as source:
                yield open_reader(source, options=options)
        except (OSError, pa.ArrowException) as error:
            raise self.file.read_error(error) from None
