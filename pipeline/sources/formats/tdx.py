"""Read the binary minute files (.lc1 and .lc5) of TDX, a Chinese trading terminal."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.sources.table import Block, File, Request, Table, numbered
from barstore.store.base.arrow_numpy import from_numpy
from barstore.store.base.units import MINUTE, Floats

_VALUES = ("open", "high", "low", "close", "amount", "volume")
_FORMATS = ("<u2", "<u2", "<f4", "<f4", "<f4", "<f4", "<f4", "<u4", "<u4")
_RECORD = np.dtype({"names": ("date", "minute", *_VALUES, "unused"), "formats": _FORMATS})
"""One bar. Its date is (year - 2004) * 2048 + month * 100 + day, and its minute is of the day."""


class TdxTable(Table):
    """A TDX minute file, which has no header and one record of 32 bytes for each bar."""

    file: File
    schema = pa.schema([("time", pa.timestamp("us")), *((name, pa.float64()) for name in _VALUES)])
    assumptions = ("the file is read as a TDX minute file",)

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name
        self.rows, extra_bytes = divmod(file.size, _RECORD.itemsize)
        if extra_bytes:
            raise InputError(
                f"{self.name} is truncated: its {file.size:,} bytes are not a whole number of "
                f"{_RECORD.itemsize}-byte records; fetch it again, or leave it out"
            )

    def blocks(self, request: Request) -> Iterator[Block]:
        """Yield the requested columns. Raise InputError at a record with an impossible time."""
        starts = range(0, self.rows, request.batch_rows)
        return numbered((self._read(start, request) for start in starts), request)

    def _read(self, start: int, request: Request) -> list[pa.Array]:
        count = min(request.batch_rows, self.rows - start)
        try:
            with self.file.open() as source:
                data = source.read_at(count * _RECORD.itemsize, start * _RECORD.itemsize)
            records = np.frombuffer(data, _RECORD)
        except (OSError, ValueError) as error:
            raise self.file.read_error(error) from None
        year, month_and_day = np.divmod(records["date"].astype(np.int64), 2048)
        month, day = np.divmod(month_and_day, 100)
        months = ((year + 2004 - 1970) * 12 + month - 1).astype("M8[M]")
        days = months.astype("M8[D]") + (day - 1)
        bad_date = (days.astype("M8[M]") != months) | (month < 1) | (month > 12)
        if (invalid := bad_date | (records["minute"] > 1440)).any():
            raise InputError(
                f"{self.name}, record {start + int(invalid.argmax()) + 1:,}: its date or minute "
                "is not valid; check that this is a TDX minute file, or fetch it again"
            )
        times = (days.astype(np.int64) * 1440 + records["minute"]) * MINUTE
        return [
            from_numpy(_to_float64(records[_VALUES[n - 1]]) if n else times, self.schema.types[n])
            for n in request.positions
        ]


def _to_float64(values: NDArray[Any]) -> Floats:
    """Convert to float64 so that the float32 nearest to 10.59 becomes 10.59, as in TDX's text."""
    with np.errstate(all="ignore"):
        result = values.astype(np.float64)
        for decimals in (3, 2):
            rounded = values.astype(np.float64).round(decimals)
            result = np.where(rounded.astype(values.dtype) == values, rounded, result)
    return result
