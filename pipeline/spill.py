"""Scanned bars on disk: runs of packed rows, each grouped by instrument and sorted by time.

A fragment is one instrument's rows in one run. A position is a row's number in the whole spill.
A segment is a file of runs that share a packing and a range of instrument names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.packing import Fields, Packing
from barstore.pipeline.reading.scan import Piece
from barstore.pipeline.workspace import Workspace
from barstore.store.arrays import offsets_of
from barstore.store.clock import Floats, Ints
from barstore.store.files import Scratch

FRAGMENT = np.dtype([("instrument", "i4"), ("rows", "i4")])


@dataclass(frozen=True, eq=False)
class Segment:
    file: Scratch
    packing: Packing
    below: str | None  # its instruments' names all sort before this


@dataclass(frozen=True, slots=True)
class Run:
    piece: Piece | None  # None for bars that come from an earlier spill
    segment: Segment
    rows: range  # in its segment
    fragments: slice


Part = tuple[Packing, Fields, NDArray[np.bool_] | None]


class Rows:
    """Rows taken from the spill. Columns are unpacked one at a time, into fresh arrays."""

    def __init__(self, count: int, parts: list[Part]) -> None:
        self._count = count
        self._parts = parts  # each segment's records, and a mask of their places

    def times(self) -> Ints:
        return self._unpack(Packing.times, np.int64)

    def marks(self) -> NDArray[np.uint32]:
        return self._unpack(lambda _, records: np.ascontiguousarray(records["mark"]), np.uint32)

    def column(self, column: int) -> Floats:
        return self._unpack(lambda packing, records: packing.column(records, column), np.float64)

    def log1p(self, column: int) -> Floats:
        return self._unpack(lambda packing, records: packing.log1p(records, column), np.float64)

    def _unpack(
        self, unpack: Callable[[Packing, Fields], NDArray[Any]], dtype: type
    ) -> NDArray[Any]:
        if len(self._parts) == 1:
            return unpack(*self._parts[0][:2])
        values: NDArray[Any] = np.empty(self._count, dtype)
        for packing, records, places in self._parts:
            values[places] = unpack(packing, records)
        return values


class Spill:
    """The spill for reading, with each instrument's fragments in the order of the sources."""

    def __init__(
        self,
        space: Workspace,
        runs: Sequence[Run],
        fragments: NDArray[np.void],
        numbers: dict[str, int],
    ) -> None:
        self._runs = runs
        segments = list({run.segment: None for run in runs})
        bases = offsets_of(np.array([own.file.count for own in segments], np.int64)).tolist()
        self._bases = dict(zip(segments, bases, strict=False))
        self._records = {own: own.file.mapped() for own in segments}
        self.instruments = sorted(numbers)
        rank = np.argsort(np.array([numbers[name] for name in self.instruments], np.int64))
        self.row_counts, fragment_counts = np.zeros((2, len(numbers)), np.int64)
        for run in runs:
            owners = rank[fragments["instrument"][run.fragments]]
            self.row_counts[owners] += fragments["rows"][run.fragments]
            fragment_counts[owners] += 1
        self._first_fragment = offsets_of(fragment_counts)
        # There can be a fragment for every few rows, so this counting sort goes to disk.
        directory = space.scratch([("position", "i8"), ("rows", "i8")])
        directory.reserve(len(fragments))
        self._directory = directory.mapped(writable=True)
        cursor = self._first_fragment[:-1].copy()
        for run in runs:
            owners = rank[fragments["instrument"][run.fragments]]
            rows, first = (
                fragments["rows"][run.fragments],
                self._bases[run.segment] + run.rows.start,
            )
            self._directory["position"][cursor[owners]] = first + offsets_of(rows)[:-1]
            self._directory["rows"][cursor[owners]] = rows
            cursor[owners] += 1

    def fragments(self, instruments: range) -> tuple[Ints, Ints]:
        """The first position and the row count of each fragment of these instruments."""
        first, stop = self._first_fragment[[instruments.start, instruments.stop]]
        return self._directory["position"][first:stop], self._directory["rows"][first:stop]

    def take(self, positions: NDArray[np.integer]) -> Rows:
        parts: list[Part] = []
        low, high = (int(positions.min()), int(positions.max())) if len(positions) else (-1, -1)
        for segment, records in self._records.items():
            first = self._bases[segment]
            last = first + len(records) - 1
            if first <= low and high <= last:
                parts.append((segment.packing, records.take(positions - first), None))
            elif first <= high and low <= last:
                places = (positions >= first) & (positions <= last)
                if places.any():
                    parts.append((segment.packing, records.take(positions[places] - first), places))
        return Rows(len(positions), parts)

    def times(self, positions: NDArray[np.integer]) -> Ints:
        return self.take(positions).times()

    def piece_at(self, position: int) -> Piece | None:
        return next(
            run.piece for run in self._runs if position - self._bases[run.segment] in run.rows
        )

    def discard_before(self, instrument: int | None) -> None:
        """Free the segments that only earlier instruments use, or all. None may be read again."""
        for segment in self._records:
            if instrument is None or (
                segment.below is not None and segment.below <= self.instruments[instrument]
            ):
                segment.file.discard()
