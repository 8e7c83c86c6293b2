"""Read TDX binary bar files."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from barstore.errors import InputError
from barstore.pipeline.sources.table import Block, File, Request, Table, numbered
from barstore.store.base.arrow_numpy import from_numpy
from barstore.store.base.units import SECOND

_VALUES = ("open", "high", "low", "close", "amount", "volume")
_RECORD = np.dtype(
    [("day", "<u2"), ("minute", "<u2"), *((name, "<f4") for name in _VALUES[:5])]  # noqa: RUF005
    + [("volume", "<u4"), ("spare", "<u4")]
)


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
