"""Lossless narrowing of spilled bars.

Most prices are a whole number of cents and most volumes fit four bytes, so a row of float64
usually packs into less than its float32 would take. Every batch is checked to unpack to exactly
what it was, and moves on to a wider codec if it does not: packing never affects a result.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.store.base.units import SECOND, Floats, Ints

_TIME_CODECS = (("i", 60 * SECOND), ("q", 1))  # `struct` type, and microseconds in its unit
_VALUE_CODECS = (
    ("H", 1), ("H", 100), ("i", 1), ("i", 100), ("i", 1_000), ("i", 10_000), ("i", 100_000),
    ("f", 1), ("d", 1),
)  # fmt: skip
TIME, HASH = -2, -1
"""Their places in `Packing.fields`."""


@dataclass(frozen=True)
class Packing:
    """A codec for the time and one for each value column, as places in the lists above."""

    time: int
    values: tuple[int, ...]
    hashed: bool = False  # each record also has its row's mark

    @classmethod
    def narrowest(cls, columns: int, *, hashed: bool = False) -> Self:
        return cls(0, (0,) * columns, hashed)

    def widest(self) -> "Packing":
        values = (len(_VALUE_CODECS) - 1,) * len(self.values)
        return Packing(len(_TIME_CODECS) - 1, values, self.hashed)

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        fields = [("time", _TIME_CODECS[self.time][0])]
        fields += [(str(n), _VALUE_CODECS[codec][0]) for n, codec in enumerate(self.values)]
        return np.dtype(fields + [("mark", "u4")] * self.hashed)

    def widened(self, other: "Packing") -> "Packing":
        return Packing(
            max(self.time, other.time), tuple(map(max, self.values, other.values)), self.hashed
        )

    @cached_property
    def fields(self) -> Ints:
        """For the kernels: of each value column, the time and the mark."""
        codecs = [_TIME_CODECS[self.time], *(_VALUE_CODECS[own] for own in self.values), ("I", 1)]
        widths = np.array([np.dtype(kind).itemsize for kind, _ in codecs])
        offsets = (np.cumsum(widths) - widths).tolist()
        time, *values, mark = [
            (offset, ord(kind), scale)
            for offset, (kind, scale) in zip(offsets, codecs, strict=True)
        ]
        return np.array([*values, time, mark], np.int64)

    def pack(
        self, times: Ints, values: list[Floats], records: NDArray[np.void]
    ) -> tuple["Packing", Ints]:
        """Itself and each column's missing cells; or, if these bars do not fit, one to try next."""
        missing, (kind, unit) = np.empty(len(values), np.int64), _TIME_CODECS[self.time]
        kernels.pack(values, self.fields[:TIME], records, missing)
        records["time"] = packed = (times // unit).astype(kind)
        time = self.time + bool((packed * np.int64(unit) != times).any())
        if time == self.time and missing.min(initial=0) == 0:
            return self, missing
        return Packing(time, tuple((self.values + (missing < 0)).tolist()), self.hashed), missing

    def times(self, records: NDArray[np.void]) -> Ints:
        return records["time"].astype(np.int64) * _TIME_CODECS[self.time][1]
