"""Scanned bars on disk: runs of packed rows, each grouped by instrument and sorted by time.

A fragment is one instrument's rows in one run. A position is a row's number in the whole spill.
A segment is a file of runs that share a packing and a range of instrument names.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.bars.spill.packing import HASH, TIME, Packing
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.scanner import ScanTask
from barstore.store.base.flat_files import Scratch
from barstore.store.base.sorted_arrays import offsets_of
from barstore.store.base.units import Floats, Ints

FRAGMENT = np.dtype([("instrument", "i4"), ("rows", "i4")])


@dataclass(frozen=True)
class Segment:
    file: Scratch
    packing: Packing
    below: str | None  # its instruments' names all sort before this
    fragments: Scratch  # its writer's, whose numbers for the instruments they have


@dataclass(frozen=True, slots=True)
class SpillRun:
    piece: ScanTask | None  # None for bars that come from an earlier spill
    segment: Segment
    rows: range  # in its segment
    fragments: slice


@dataclass(frozen=True, eq=False)
class SpillRows:
    """Some rows of the spill. Each call unpacks them anew, into a fresh array."""

    segments: list[NDArray[np.void]]
    starts: Ints  # each segment's first position
    fields: Ints  # each segment's
    positions: Ints

    def times(self) -> Ints:
        return self._whole(TIME)

    def hashes(self) -> NDArray[np.uint32]:
        return self._whole(HASH).astype(np.uint32)

    def column(self, column: int) -> Floats:
        return self.columns([column]).ravel()

    def columns(self, columns: Sequence[int]) -> Floats:
        """(columns, rows)"""
        values = np.empty((len(columns), len(self.positions)))
        if values.size:
            fields = self.fields.take(columns, axis=1)
            kernels.unpack(self.segments, self.starts, fields, self.positions, values)
        return values

    def _whole(self, field: int) -> Ints:
        if (values := np.empty_like(self.positions)).size:
            fields = self.fields.take([field], axis=1)
            kernels.unpack_whole(self.segments, self.starts, fields, self.positions, values)
        return values


class Spill:
    """The spill for reading, with each instrument's fragments in the order of the sources."""

    def __init__(
        self, space: Workspace, runs: Sequence[SpillRun], names: Mapping[Scratch, Sequence[str]]
    ) -> None:
        """`names` are each writer's. Whatever else a writer has written, only `runs` are read."""
        self._runs = runs
        sizes, listed = Counter[Segment](), Counter[Scratch]()
        for run in runs:
            sizes[run.segment] = max(sizes[run.segment], run.rows.stop)
            listed[run.segment.fragments] = max(listed[run.segment.fragments], run.fragments.stop)
        self._starts = offsets_of(np.array(list(sizes.values()), np.int64))
        self._bases = dict(zip(sizes, self._starts.tolist(), strict=False))
        self._records = [own.file.mapped(size) for own, size in sizes.items()]
        self._fields = np.array([own.packing.fields for own in sizes], np.int64)
        self.instruments = sorted(set().union(*names.values()))
        places = {name: place for place, name in enumerate(self.instruments)}
        ranks = {own: np.array([places[name] for name in names[own]], np.int64) for own in listed}
        lists = {own: own.mapped(count) for own, count in listed.items()}

        def fragments(run: SpillRun) -> tuple[Ints, Ints]:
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

    def take(self, positions: NDArray[np.integer]) -> SpillRows:
        return SpillRows(
            self._records, self._starts, self._fields, np.ascontiguousarray(positions, np.int64)
        )

    def times(self, positions: NDArray[np.integer]) -> Ints:
        return self.take(positions).times()

    def piece_at(self, position: int) -> ScanTask | None:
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
