"""Feather and Arrow IPC files, and the minute files of TDX."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from barstore.errors import InputError
from barstore.pipeline.reading.tables import (
    UNKNOWN_ROWS,
    Block,
    File,
    Request,
    Table,
    even_parts,
    numbered,
)
from barstore.store.base.arrow_numpy import from_numpy
from barstore.store.base.units import SECOND

_VALUES = ("open", "high", "low", "close", "amount", "volume")
_RECORD = np.dtype(
    [("day", "<u2"), ("minute", "<u2"), *((name, "<f4") for name in _VALUES[:5])]  # noqa: RUF005
    + [("volume", "<u4"), ("spare", "<u4")]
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


class TdxTable(Table):
    schema = pa.schema([("time", pa.timestamp("us")), *((name, pa.float64()) for name in _VALUES)])
    assumptions = ("records are read as those of TDX's minute files",)

    def __init__(self, file: File) -> None:
        self.file = self._source = file
        self.name = file.name
        self.rows, extra = divmod(file.size, _RECORD.itemsize)
        if extra:
            raise InputError(
                f"{self.name} is truncated: its {file.size:,} bytes are not a whole number of "
                f"{_RECORD.itemsize}-byte records; fetch it again, or leave it out"
            )

    def blocks(self, request: Request) -> Iterator[Block]:
        return numbered(self._columns(request), request)

    def _columns(self, request: Request) -> Iterator[list[pa.Array]]:
        for first in range(0, self.rows, request.batch_rows):
            try:
                with self._source.open() as file:
                    count = min(request.batch_rows, self.rows - first)
                    data = file.read_at(count * _RECORD.itemsize, first * _RECORD.itemsize)
                records = np.frombuffer(data, _RECORD)
            except (OSError, ValueError) as error:
                raise self._source.blame(error) from None
            year, rest = np.divmod(records["day"].astype(np.int64), 2048)
            month, day = np.divmod(rest, 100)
            months = ((year + 2004 - 1970) * 12 + month - 1).astype("M8[M]")
            days = months.astype("M8[D]") + (day - 1)
            wrong = (days.astype("M8[M]") != months) | (month < 1) | (month > 12)
            if (wrong := wrong | (records["minute"] > 1440)).any():
                raise InputError(
                    f"{self.name}, record {first + int(wrong.argmax()) + 1:,}: its date and minute "
                    "are no time; check that this is a TDX minute file, or fetch it again"
                )
            times = (days.astype(np.int64) * 1440 + records["minute"]) * (60 * SECOND)
            yield [
                from_numpy(_widened(records[_VALUES[n - 1]]), pa.float64())
                if n
                else from_numpy(times, pa.timestamp("us"))
                for n in request.positions
            ]


def _widened(values: "np.ndarray") -> "np.ndarray":
    """A float32 that stands for 10.59 becomes 10.59, as in TDX's own text files."""
    with np.errstate(all="ignore"):
        exact = values.astype(np.float64)
        for decimals in (3, 2):
            rounded = values.astype(np.float64).round(decimals)
            exact = np.where(rounded.astype(values.dtype) == values, rounded, exact)
    return exact
