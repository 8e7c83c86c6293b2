"""Pack each column of the spill into the narrowest type that keeps its values exactly.

Most prices are an integer number of cents and most volumes fit in four bytes, so a packed row is
usually smaller than in float32. A batch that would not unpack to exactly the same values moves to
a wider codec, so packing never changes a result.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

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
    hashed: bool = False  # each row also has its bar's hash

    @classmethod
    def narrowest(cls, columns: int, *, hashed: bool = False) -> Self:
        """Return the packing to try first."""
        return cls(0, (0,) * columns, hashed)

    def widest(self) -> "Packing":
        """Return the packing that holds any bars."""
        values = (len(_VALUE_CODECS) - 1,) * len(self.values)
        return Packing(len(_TIME_CODECS) - 1, values, self.hashed)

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

    @cached_property
    def row_bytes(self) -> int:
        """The size of one packed bar."""
        return int(self.fields[HASH, 0]) + 4 * self.hashed


class PackedRun:
    """Room for `rows` packed bars, laid out column by column as the kernels describe it."""

    def __init__(self, packing: Packing, rows: int) -> None:
        self.packing, self.stride, self.filled = packing, -(-rows // 8) * 8, 0
        self.data = np.empty(self.stride * packing.row_bytes, np.uint8)

    def column(self, field: int) -> NDArray[Any]:
        """Return the packed items of one field, those that are not filled yet included."""
        offset, kind, _ = self.packing.fields[field].tolist()
        return np.ndarray(self.stride, chr(kind), self.data, offset * self.stride)

    def append(self, times: Ints, values: list[Floats]) -> tuple[Packing, Ints]:
        """Add bars, and return this run's packing and each column's missing count.

        If the packing cannot hold the bars exactly, add nothing and return a wider one to try next.
        """
        packing, missing = self.packing, np.empty(len(values), np.int64)
        kernels.pack(values, packing.fields[:TIME], self.data, self.stride, self.filled, missing)
        packed, unit = self.column(TIME)[self.filled :][: len(times)], packing.fields[TIME, 2]
        packed[:] = times // unit
        time = packing.time + bool((packed * unit != times).any())
        if time == packing.time and missing.min(initial=0) == 0:
            self.filled += len(times)
            return packing, missing
        wider = tuple((packing.values + (missing < 0)).tolist())
        return Packing(time, wider, packing.hashed), missing

    def times(self) -> Ints:
        """Return the times of the bars, in microseconds."""
        times: Ints = self.column(TIME)[: self.filled] * self.packing.fields[TIME, 2]
        return times

    def select(self, rows: slice | Ints, count: int) -> "PackedRun":
        """Return a run that holds `count` of the bars, in the order of `rows`."""
        part = PackedRun(self.packing, count)
        for field in (TIME, *range(len(self.packing.values)), *[HASH] * self.packing.hashed):
            part.column(field)[:count] = self.column(field)[rows]
        part.filled = count
        return part
