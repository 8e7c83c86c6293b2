"""Scanned bars on disk: runs of packed rows, each grouped by instrument and sorted by time.

A fragment is one instrument's rows in one run. A position is a row's number in the whole spill.
A segment is a file of runs that share a packing and a range of instrument names.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.pipeline.packing import Fields, Packing
from barstore.pipeline.reading.scan import Piece
from barstore.pipeline.workspace import Workspace
from barstore.store.arrays import firsts, offsets_of, ranges
from barstore.store.clock import Floats, Ints
from barstore.store.files import Scratch

FRAGMENT = np.dtype([("instrument", "i4"), ("rows", "i4")])


@dataclass(frozen=True)
class Segment:
    file: Scratch
    packing: Packing
    below: str | None  # its instruments' names all sort before this
    fragments: Scratch  # its writer's, whose numbers for the instruments they have


@dataclass(frozen=True, slots=True)
class Run:
    piece: Piece | None  # None for bars that come from an earlier spill
    segment: Segment
    rows: range  # in its segment
    fragments: slice


Part = tuple[Packing, Fields, Ints | None]


class Rows:
    """Rows taken from the spill. Columns are unpacked one at a time, into fresh arrays."""

    def __init__(self, count: int, parts: list[Part]) -> None:
        self._count = count
        self._parts = parts  # each segment's records, and their places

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
        self, space: Workspace, runs: Sequence[Run], names: Mapping[Scratch, Sequence[str]]
    ) -> None:
        """`names` are each writer's. Whatever else a writer has written, only `runs` are read."""
        self._runs = runs
        sizes, listed = Counter[Segment](), Counter[Scratch]()
        for run in runs:
            sizes[run.segment] = max(sizes[run.segment], run.rows.stop)
            listed[run.segment.fragments] = max(listed[run.segment.fragments], run.fragments.stop)
        self._starts = offsets_of(np.array(list(sizes.values()), np.int64))
        self._bases = dict(zip(sizes, self._starts.tolist(), strict=False))
        self._records = [(own, own.file.mapped(size)) for own, size in sizes.items()]
        self.instruments = sorted(set().union(*names.values()))
        places = {name: place for place, name in enumerate(self.instruments)}
        ranks = {own: np.array([places[name] for name in names[own]], np.int64) for own in listed}
        lists = {own: own.mapped(count) for own, count in listed.items()}

        def fragments(run: Run) -> tuple[Ints, Ints]:
            found = lists[run.segment.fragments][run.fragments]
            return ranks[run.segment.fragments][found["instrument"]], found["rows"]

        row_counts, fragment_counts = np.zeros((2, len(places)), np.int64)
        for owners, rows in map(fragments, runs):
            row_counts[owners] += rows
            fragment_counts[owners] += 1
        if not (present := row_counts > 0).all():  # named by a task whose result was lost
            self.instruments = list(compress(self.instruments, present))
            ranks = {own: (np.cumsum(present) - 1)[rank] for own, rank in ranks.items()}
        self._first_fragment = offsets_of(fragment_counts[present])
        self.row_counts = row_counts[present]
        # There can be a fragment for every few rows, so this counting sort goes to disk.
        directory = space.scratch([("position", "i8"), ("rows", "i8")])
        directory.reserve(int(self._first_fragment[-1]))
        self._directory = directory.mapped(writable=True)
        cursor = self._first_fragment[:-1].copy()
        for run in runs:
            (owners, rows), first = fragments(run), self._bases[run.segment] + run.rows.start
            self._directory["position"][cursor[owners]] = first + offsets_of(rows)[:-1]
            self._directory["rows"][cursor[owners]] = rows
            cursor[owners] += 1

    def fragments(self, instruments: range) -> tuple[Ints, Ints]:
        """The first position and the row count of each fragment of these instruments."""
        first, stop = self._first_fragment[[instruments.start, instruments.stop]]
        return self._directory["position"][first:stop], self._directory["rows"][first:stop]

    def take(self, positions: NDArray[np.integer]) -> Rows:
        if not len(positions):
            return Rows(0, [])
        starts = self._starts
        low, high = starts.searchsorted([positions.min(), positions.max()], "right") - 1
        if low == high:
            segment, records = self._records[low]
            return Rows(
                len(positions), [(segment.packing, records.take(positions - starts[low]), None)]
            )
        # Positions come in long stretches of one segment, so only those are sorted.
        owners = starts[low + 1 : high + 1].searchsorted(positions, "right")
        edges = firsts(owners)
        sizes, owners = np.diff(edges, append=len(positions)), owners[edges] + low
        by_packing: dict[Packing, list[tuple[Ints, NDArray[np.void]]]] = {}
        for number in np.flatnonzero(np.bincount(owners)):
            (segment, records), own = self._records[number], owners == number
            places = ranges(edges[own], sizes[own])
            found = records.take(positions[places] - starts[number])
            by_packing.setdefault(segment.packing, []).append((places, found))
        return Rows(len(positions), [_joined(*own, len(positions)) for own in by_packing.items()])

    def times(self, positions: NDArray[np.integer]) -> Ints:
        return self.take(positions).times()

    def piece_at(self, position: int) -> Piece | None:
        return next(
            run.piece for run in self._runs if position - self._bases[run.segment] in run.rows
        )

    def discard_before(self, instrument: int | None) -> None:
        """Free the segments that only earlier instruments use, or all. None may be read again."""
        for segment in self._bases:
            if instrument is None or (
                segment.below is not None and segment.below <= self.instruments[instrument]
            ):
                segment.file.discard()


def _joined(packing: Packing, parts: list[tuple[Ints, NDArray[np.void]]], count: int) -> Part:
    """Records of one packing are put in order once, which spares each column that work."""
    if sum(len(places) for places, _ in parts) < count:
        places, records = zip(*parts, strict=True)
        return packing, np.concatenate(records), np.concatenate(places)
    whole = np.empty(count, f"V{packing.dtype.itemsize}")
    for own, found in parts:
        whole[own] = found.view(whole.dtype)
    return packing, whole.view(packing.dtype), None
