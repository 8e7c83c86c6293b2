"""Feather and Arrow IPC files, and the minute files of TDX."""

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
    """Read a record batch at a time, and not mapped: mapped pages would count as memory."""

    def __init__(self, file: File, *, is_stream: bool) -> None:
        self.file = self._source = file
        self.name, self._is_stream = file.name, is_stream
        self.counted = False
        with self._opened(None) as reader:
            self.schema = reader.schema.remove_metadata()
        with self._opened([0]) as reader:
            sizes = (len(own) for own in self._batches(reader))
            first = next((size for size in sizes if size), 0)
            self.rows = first and (UNKNOWN_ROWS if is_stream else first * reader.num_record_batches)
            self._batch_count = 0 if is_stream else reader.num_record_batches

    def parts(self, rows: int) -> list[tuple[range | None, int]]:
        """Spans of rows, as if all batches were as long as the first."""
        size = self.rows // self._batch_count if self._batch_count else self.rows
        return even_parts(self.rows, max(rows // size, 1) * size)

    def blocks(self, request: Request) -> Iterator[Block]:
        fields = sorted(set(request.positions))
        places = [fields.index(n) for n in request.positions]
        with self._opened(fields) as reader:
            batches = self._batches(reader, request.span)
            yield from numbered(([own.column(n) for n in places] for own in batches), request)

    def _batches(self, reader: Any, span: range | None = None) -> Iterator[pa.RecordBatch]:
        if self._is_stream:
            return (batch for batch in reader)
        size = self.rows // reader.num_record_batches if span else 1
        numbers = range(span.start // size, span.stop // size) if span else None
        return map(reader.get_batch, numbers or range(reader.num_record_batches))

    @contextmanager
    def _opened(self, fields: list[int] | None) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        try:
            with self._source.open() as source:
                open_it = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
                yield open_it(source, options=options)
        except (OSError, pa.ArrowException) as error:
            raise self._source.blame(error) from None
