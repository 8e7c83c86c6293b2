"""Lossless narrowing of spilled bars.

Most prices are a whole number of cents and most volumes fit four bytes, so a row of float64
usually packs into less than its float32 would take. Every batch is checked to unpack to exactly
what it was, and moves on to a wider codec if it does not: packing never affects a result.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.log1p import signed_log1p, whole_log1p
from barstore.store.clock import SECOND, Floats, Ints

Fields = NDArray[np.void] | dict[str, NDArray[Any]]

_TIME_CODECS = (("i4", 60 * SECOND), ("i8", 1))  # type, and microseconds in its unit
_VALUE_CODECS = (
    ("u2", 1), ("u2", 100), ("i4", 1), ("i4", 100), ("i4", 1_000), ("i4", 10_000),
    ("i4", 100_000), ("f4", 1), ("f8", 1),
)  # fmt: skip


@dataclass(frozen=True)
class Packing:
    """A codec for the time and one for each value column, as places in the lists above."""

    time: int
    values: tuple[int, ...]
    marked: bool = False  # each record also has its row's mark

    @classmethod
    def narrowest(cls, columns: int, *, marked: bool = False) -> Self:
        return cls(0, (0,) * columns, marked)

    def widest(self) -> "Packing":
        values = (len(_VALUE_CODECS) - 1,) * len(self.values)
        return Packing(len(_TIME_CODECS) - 1, values, self.marked)

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        fields = [("time", _TIME_CODECS[self.time][0])]
        fields += [(str(n), _VALUE_CODECS[codec][0]) for n, codec in enumerate(self.values)]
        return np.dtype(fields + [("mark", "u4")] * self.marked)

    def widened(self, other: "Packing") -> "Packing":
        return Packing(
            max(self.time, other.time), tuple(map(max, self.values, other.values)), self.marked
        )

    def pack(self, times: Ints, values: list[Floats]) -> tuple["Packing", dict[str, NDArray[Any]]]:
        """The first packing from this one on that fits, and the fields that it makes."""
        fields, codecs, time = {}, [], self.time
        while (packed := _pack_times(times, time)) is None:
            time += 1
        fields["time"] = packed
        with np.errstate(all="ignore"):
            for column, codec in enumerate(self.values):
                while (packed := _pack_values(values[column], codec)) is None:
                    codec += 1
                fields[str(column)] = packed
                codecs.append(codec)
        return Packing(time, tuple(codecs), self.marked), fields

    def times(self, records: Fields) -> Ints:
        times = records["time"].astype(np.int64)
        times *= _TIME_CODECS[self.time][1]
        return times

    def column(self, records: Fields, column: int) -> Floats:
        values = records[str(column)].astype(np.float64)
        if (scale := _VALUE_CODECS[self.values[column]][1]) != 1:
            values /= scale
        return values

    def log1p(self, records: Fields, column: int) -> Floats:
        if _VALUE_CODECS[self.values[column]] in (("u2", 1), ("i4", 1)):
            return whole_log1p(records[str(column)])
        return signed_log1p(self.column(records, column))


def _pack_times(times: Ints, codec: int) -> NDArray[Any] | None:
    dtype, unit = _TIME_CODECS[codec]
    packed = (times // unit).astype(dtype)
    return packed if (packed * np.int64(unit) == times).all() else None


def _pack_values(values: Floats, codec: int) -> NDArray[Any] | None:
    dtype, scale = _VALUE_CODECS[codec]
    if dtype[0] == "f":
        values = values + 0.0  # -0.0 becomes 0.0, as it does through an integer
        missing = ~np.isfinite(values)
        values[missing] = np.nan
        packed = values.astype(dtype, copy=False)
        return packed if packed is values or ((packed == values) | missing).all() else None
    if scale == 1:
        packed = values.astype(dtype)
        return packed if (packed == values).all() else None
    scaled = values * scale
    packed = np.rint(scaled, out=scaled).astype(dtype)
    return packed if (np.divide(packed, scale, out=scaled) == values).all() else None
