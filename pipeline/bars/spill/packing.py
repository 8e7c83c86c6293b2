"""Pack each column of the spill into the narrowest type that keeps its values exactly.

Most prices are an integer number of cents and most volumes fit in four bytes, so a packed row is
usually smaller than in float32. A batch that would not unpack to exactly the same values moves to
a wider codec, so packing never changes a result.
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
"""The positions of the time and the hash in `Packing.fields`."""


@dataclass(frozen=True)
class Packing:
    """A codec for the time and one for each value column, as positions in the lists above."""

    time: int
    values: tuple[int, ...]
    hashed: bool = False  # each record also has its bar's hash

    @classmethod
    def narrowest(cls, columns: int, *, hashed: bool = False) -> Self:
        """Return the packing to try first."""
        return cls(0, (0,) * columns, hashed)

    def widest(self) -> "Packing":
        """Return the packing that holds any bars."""
        values = (len(_VALUE_CODECS) - 1,) * len(self.values)
        return Packing(len(_TIME_CODECS) - 1, values, self.hashed)

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        """The type of one packed bar."""
        fields = [("time", _TIME_CODECS[self.time][0])]
        fields += [(str(n), _VALUE_CODECS[codec][0]) for n, codec in enumerate(self.values)]
        return np.dtype(fields + [("hash", "u4")] * self.hashed)

    def widened(self, other: "Packing") -> "Packing":
        """Return the packing with the wider of the two codecs for each column."""
        values = tuple(map(max, self.values, other.values))
        return Packing(max(self.time, other.time), values, self.hashed)

    @cached_property
    def fields(self) -> Ints:
        """The (byte offset, type, scale) of each value column, then the time, then the hash."""
        codecs = [_TIME_CODECS[self.time], *(_VALUE_CODECS[n] for n in self.values), ("I", 1)]
        widths = np.array([np.dtype(kind).itemsize for kind, _ in codecs])
        offsets = (np.cumsum(widths) - widths).tolist()
        time, *values, bar_hash = [
            (offset, ord(kind), scale)
            for offset, (kind, scale) in zip(offsets, codecs, strict=True)
        ]
        return np.array([*values, time, bar_hash], np.int64)

    def pack(
        self, times: Ints, values: list[Floats], records: NDArray[np.void]
    ) -> tuple["Packing", Ints]:
        """Pack bars into `records`, and return this packing and each column's missing count.

        If the bars do not fit, return a wider packing to try next.
        """
        missing, (kind, unit) = np.empty(len(values), np.int64), _TIME_CODECS[self.time]
        kernels.pack(values, self.fields[:TIME], records, missing)
        records["time"] = packed = (times // unit).astype(kind)
        time = self.time + bool((packed * np.int64(unit) != times).any())
        if time == self.time and missing.min(initial=0) == 0:
            return self, missing
        return Packing(time, tuple((self.values + (missing < 0)).tolist()), self.hashed), missing

    def times(self, records: NDArray[np.void]) -> Ints:
        """Return the times of packed bars, in microseconds."""
        return records["time"].astype(np.int64) * _TIME_CODECS[self.time][1]
