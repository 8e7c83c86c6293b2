"""Read the spill: the temporary files that hold the scanned rows.

As in an external sort, rows are written in sorted runs: each `SpillRun` is ordered by instrument
and time. A fragment is one instrument's rows in one run, and a position is a row's number in the
whole spill.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.bars.spill.packing import HASH, TIME, Packing
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.scan.scanner import ScanTask
from barstore.store.base.flat_files import ScratchArray
from barstore.store.base.sorted_arrays import offsets_of
from barstore.store.base.units import Floats, Ints

FRAGMENT = np.dtype([("instrument", "i4"), ("rows", "i4")])


@dataclass(frozen=True)
class Segment:
    """A spill file, whose runs share a packing and a range of instrument names."""

    file: ScratchArray
    packing: Packing
    below: str | None  # its instruments' names all sort before this
    fragments: ScratchArray  # the fragment list of the writer that made this file


@dataclass(frozen=True, slots=True)
class SpillRun:
    """Rows that were sorted and written together."""

    task: ScanTask | None  # None for bars that come from an earlier spill
    segment: Segment
    rows: range  # in its segment
    fragments: slice


@dataclass(frozen=True, eq=False)
class SpillRows:
    """Some rows of the spill, as `BarRows`. Each call unpacks them into a new array."""

    segments: list[NDArray[np.void]]
    starts: Ints  # each segment's first position
    fields: Ints  # each segment's `Packing.fields`
    positions: Ints

    def times(self) -> Ints:
        """Unpack the times."""
        return self._integers(TIME)

    def hashes(self) -> NDArray[np.uint32]:
        """Unpack the hashes."""
        return self._integers(HASH).astype(np.uint32)

    def column(self, column: int) -> Floats:
        """Unpack one value column."""
        return self.columns([column]).ravel()

    def columns(self, columns: Sequence[int]) -> Floats:
        """Unpack several value columns, in the shape (columns, rows)."""
        values = np.empty((len(columns), len(self.positions)))
        if values.size:
            fields = self.fields.take(columns, axis=1)
            kernels.unpack(self.segments, self.starts, fields, self.positions, values)
        return values

    def subset(self, rows: Ints) -> "SpillRows":
        """Return the rows at these positions."""
        return replace(self, positions=self.positions[rows])

    def _integers(self, field: int) -> Ints:
        if (values := np.empty_like(self.positions)).size:
            fields = self.fields.take([field], axis=1)
            kernels.unpack_whole(self.segments, self.starts, fields, self.positions, values)
        return values


class Spill:
    """Reads the spill, with each instrument's fragments in the order of the sources.

    `names` has each writer's instrument names. Rows outside `runs` are ignored: they come from
    tasks whose results were lost.
    """

    def __init__(
        self,
        workspace: Workspace,
        runs: Sequence[SpillRun],
        names: Mapping[ScratchArray, Sequence[str]],
    ) -> None:
        self._runs = runs
        sizes, fragment_totals = Counter[Segment](), Counter[ScratchArray]()
        for run in runs:
            sizes[run.segment] = max(sizes[run.segment], run.rows.stop)
            fragment_totals[run.segment.fragments] = max(
                fragment_totals[run.segment.fragments], run.fragments.stop
            )
        self._starts = offsets_of(np.array(list(sizes.values()), np.int64))
        self._bases = dict(zip(sizes, self._starts.tolist(), strict=False))
        self._records = [segment.file.mapped(size) for segment, size in sizes.items()]
        self._fields = np.array([segment.packing.fields for segment in sizes], np.int64)
        self.instruments = sorted(set().union(*names.values()))
        ids = {name: number for number, name in enumerate(self.instruments)}
        ranks = {
            file: np.array([ids[name] for name in names[file]], np.int64)
            for file in fragment_totals
        }
        lists = {file: file.mapped(count) for file, count in fragment_totals.items()}

        def fragments(run: SpillRun) -> tuple[Ints, Ints]:
            found = lists[run.segment.fragments][run.fragments]
            return ranks[run.segment.fragments][found["instrument"]], found["rows"]

        row_counts, fragment_counts = np.zeros((2, len(ids)), np.int64)
        for owners, rows in map(fragments, runs):
            row_counts[owners] += rows
            fragment_counts[owners] += 1
        if not (present := row_counts > 0).all():  # named by a task whose result was lost
            self.instruments = list(compress(self.instruments, present))
            ranks = {file: (np.cumsum(present) - 1)[rank] for file, rank in ranks.items()}
        self._first_fragment = offsets_of(fragment_counts[present])
        self.row_counts = row_counts[present]
        # There can be a fragment for every few rows, so this counting sort goes to disk.
        directory = workspace.scratch([("position", "i8"), ("rows", "i8")])
        directory.reserve(int(self._first_fragment[-1]))
        self._directory = directory.mapped(writable=True)
        cursor = self._first_fragment[:-1].copy()
        for run in runs:
            (owners, rows), first = fragments(run), self._bases[run.segment] + run.rows.start
            self._directory["position"][cursor[owners]] = first + offsets_of(rows)[:-1]
            self._directory["rows"][cursor[owners]] = rows
            cursor[owners] += 1

    def fragments(self, instruments: range) -> tuple[Ints, Ints]:
        """Return the first position and the row count of each fragment of these instruments."""
        first, stop = self._first_fragment[[instruments.start, instruments.stop]]
        return self._directory["position"][first:stop], self._directory["rows"][first:stop]

    def take(self, positions: NDArray[np.integer]) -> SpillRows:
        """Return the rows at these positions."""
        contiguous = np.ascontiguousarray(positions, np.int64)
        return SpillRows(self._records, self._starts, self._fields, contiguous)

    def times(self, positions: NDArray[np.integer]) -> Ints:
        """Return the times of the rows at these positions."""
        return self.take(positions).times()

    def scan_task_at(self, position: int) -> ScanTask | None:
        """Return the scan task that read the row at this position."""
        return next(
            run.task for run in self._runs if position - self._bases[run.segment] in run.rows
        )

    def discard_before(self, instrument: int | None) -> None:
        """Free the segments that only earlier instruments use, or all. None may be read again."""
        for segment in self._bases:
            if instrument is None or (
                segment.below is not None and segment.below <= self.instruments[instrument]
            ):
                segment.file.discard()
