"""Read the spill: the temporary files that hold the scanned rows.

As in an external sort, rows are written in sorted runs: each `SpillRun` is ordered by instrument
and time, and is stored column by column, so that a pass reads only the columns that it needs. A
fragment is one instrument's rows in one run. A row's position is its number when all fragments are
listed by instrument, and each instrument's in the order of the sources.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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
_PLACE = np.dtype([(name, "i8") for name in ("segment", "base", "stride", "first")])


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
    base: int  # its first byte in the segment
    stride: int  # the rows that it has room for
    fragments: slice


@dataclass(frozen=True, eq=False)
class SpillRows:
    """Some rows of the spill, as `BarRows`. Each call unpacks them into a new array."""

    segments: list[NDArray[np.uint8]]
    fields: Ints  # each segment's `Packing.fields`
    starts: Ints  # each fragment's first position, and then the number of rows
    places: NDArray[np.void]  # where each fragment is stored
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
            kernels.unpack(self.segments, fields, self.places, self._pieces, values)
        return values

    def subset(self, rows: Ints) -> "SpillRows":
        """Return the rows at these positions."""
        return replace(self, positions=self.positions[rows])

    @cached_property
    def _pieces(self) -> Ints:
        pieces = np.empty((len(self.positions), 3), np.int64)
        return pieces[: kernels.locate(self.starts, self.positions, pieces)].copy()

    def _integers(self, field: int) -> Ints:
        if (values := np.empty_like(self.positions)).size:
            fields = self.fields.take([field], axis=1)
            kernels.unpack_whole(self.segments, fields, self.places, self._pieces, values)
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
            stop = run.base + run.stride * run.segment.packing.row_bytes
            sizes[run.segment] = max(sizes[run.segment], stop)
            fragment_totals[run.segment.fragments] = max(
                fragment_totals[run.segment.fragments], run.fragments.stop
            )
        self._numbers = {segment: number for number, segment in enumerate(sizes)}
        self._segments = [segment.file.mapped(size) for segment, size in sizes.items()]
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
        starts, places = workspace.scratch(np.int64), workspace.scratch(_PLACE)
        starts.reserve(int(self._first_fragment[-1]) + 1)
        places.reserve(int(self._first_fragment[-1]))
        self._starts, self._places = starts.mapped(writable=True), places.mapped(writable=True)
        cursor, next_position = self._first_fragment[:-1].copy(), offsets_of(self.row_counts)
        self._starts[-1] = next_position[-1]
        for run in runs:
            owners, rows = fragments(run)
            found = np.empty(len(rows), _PLACE)
            found["segment"], found["base"] = self._numbers[run.segment], run.base
            found["stride"], found["first"] = run.stride, offsets_of(rows)[:-1]
            self._starts[cursor[owners]], self._places[cursor[owners]] = (
                next_position[owners],
                found,
            )
            cursor[owners] += 1
            next_position[owners] += rows

    def fragments(self, instruments: range) -> tuple[Ints, Ints]:
        """Return the first position and the row count of each fragment of these instruments."""
        first, stop = self._first_fragment[[instruments.start, instruments.stop]]
        return self._starts[first:stop], np.diff(self._starts[first : stop + 1])

    def take(self, positions: NDArray[np.integer]) -> SpillRows:
        """Return the rows at these positions."""
        contiguous = np.ascontiguousarray(positions, np.int64)
        return SpillRows(self._segments, self._fields, self._starts, self._places, contiguous)

    def times(self, positions: NDArray[np.integer]) -> Ints:
        """Return the times of the rows at these positions."""
        return self.take(positions).times()

    def scan_task_at(self, position: int) -> ScanTask | None:
        """Return the scan task that read the row at this position."""
        place = self._places[self._starts.searchsorted(position, "right") - 1].item()[:2]
        return next(
            run.task for run in self._runs if (self._numbers[run.segment], run.base) == place
        )

    def discard_before(self, instrument: int | None) -> None:
        """Free the segments that only earlier instruments use, or all. None may be read again."""
        for segment in self._numbers:
            if instrument is None or (
                segment.below is not None and segment.below <= self.instruments[instrument]
            ):
                segment.file.discard()
