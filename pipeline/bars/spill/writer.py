"""Write scanned batches to the spill, from many threads at once."""

import threading
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.pipeline.bars.spill.hashing import hash_bars
from barstore.pipeline.bars.spill.packing import HASH, TIME, PackedRun, Packing
from barstore.pipeline.bars.spill.reader import FRAGMENT, Segment, Spill, SpillRun
from barstore.pipeline.execution.workspace import Workspace
from barstore.pipeline.sources.parsing.night_dates import NightDates
from barstore.pipeline.sources.scan.bad_values import BadValues
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.sources.scan.column_map import Columns
from barstore.pipeline.sources.scan.scanner import ScanTask
from barstore.store.base.arrow_numpy import from_numpy, text_bytes, text_offsets, to_numpy
from barstore.store.base.flat_files import ScratchArray
from barstore.store.base.sorted_arrays import group_order, group_starts, key_order, offsets_of
from barstore.store.base.units import Ints

_NAME_RANGES = 8
"""The spill has separate files for this many ranges of instrument names. The store is written in
name order, so each range is freed once it is done, and the store reuses its disk and page cache."""
_MAX_SEGMENTS = 48  # each takes two file descriptors; beyond this, rows are not packed


@dataclass
class Spilled:
    """The runs that one or more tasks wrote, and what they counted on the way."""

    missing: Ints  # missing values in each column
    runs: list[SpillRun] = field(default_factory=list)
    names: dict[ScratchArray, list[str]] = field(default_factory=dict)  # instruments, by writer
    placeholders: int = 0
    bad_values: BadValues = field(default_factory=BadValues)
    night_dates: NightDates = field(default_factory=NightDates)

    @classmethod
    def of(cls, columns: Columns) -> "Spilled":
        """Return an empty result for these columns."""
        return cls(np.zeros(len(columns.values), np.int64))

    def update(self, other: "Spilled") -> None:
        """Add the result of the next task."""
        self.missing = self.missing + other.missing
        self.runs += other.runs
        self.placeholders += other.placeholders
        self.bad_values.update(other.bad_values)
        self.night_dates.update(other.night_dates)
        for writer, names in other.names.items():
            self.names[writer] = max(self.names.get(writer, []), names, key=len)

    def read(self, workspace: Workspace) -> Spill:
        """Open the spill for reading. The runs must be in the order of the sources."""
        return Spill(workspace, self.runs, self.names)


class SpillWriter:
    """Drops placeholder rows, then packs, sorts and writes the others."""

    def __init__(
        self,
        workspace: Workspace,
        columns: Columns,
        *,
        has_nights: bool = False,
        hashed: bool = False,
    ) -> None:
        self._workspace, self._columns, self._has_nights = workspace, columns, has_nights
        # Shared by all threads and only ever widened, so that there are few packings.
        self._packing = Packing.narrowest(len(columns.values), hashed=hashed)
        self._bounds: list[str] | None = None  # between the ranges of names
        self._segments: dict[tuple[int, Packing], Segment] = {}
        self._fragments = workspace.scratch(FRAGMENT)
        self._numbers: dict[str, int] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new writer, so that each Dask worker writes its own files."""
        make = partial(SpillWriter, has_nights=self._has_nights, hashed=self._packing.hashed)
        return make, (self._workspace, self._columns)

    def write(self, task: ScanTask | None, rows: int, batches: Iterable[BarBatch]) -> Spilled:
        """Write the batches of one task, which hold about `rows` rows."""
        spilled, capacity = Spilled.of(self._columns), min(self._workspace.budget.run_rows, rows)
        close, run = self._columns.close, PackedRun(self._packing, 0)
        instruments: list[pa.Array] = []
        for batch in batches:
            if close is not None and not batch.values[close].min(initial=1) > 0:
                spilled.placeholders += len(batch)
                batch = batch.where(batch.values[close] != 0)
                spilled.placeholders -= len(batch)
            if not len(batch):
                continue
            values = spilled.bad_values.clean(batch, self._columns) if task else batch.values
            needed, fits = self._packing, False
            while not fits:
                if needed != run.packing or run.filled + len(batch) > run.stride:
                    self._flush(task, run, instruments, spilled)
                    del run
                    run, instruments = PackedRun(needed, max(capacity, len(batch))), []
                needed, missing = run.append(batch.times, values)
                fits = needed == run.packing
            if needed != self._packing:
                with self._lock:
                    self._packing = self._packing.widened(needed)
            if needed.hashed:
                hash_bars(batch, self._columns, run.column(HASH)[: run.filled][-len(batch) :])
            spilled.missing += missing
            instruments.append(batch.instruments)
        self._flush(task, run, instruments, spilled)
        return spilled

    def _flush(
        self, task: ScanTask | None, run: PackedRun, instruments: list[pa.Array], spilled: Spilled
    ) -> None:
        if not run.filled:
            return
        names, codes = _encode(instruments)
        order, rising = _run_order(codes, run.column(TIME)[: run.filled])
        if task and self._columns.clock.zone is None and (self._has_nights or not rising):
            spilled.night_dates.observe(names, codes, run.times())
        starts = group_starts(codes if order is None else codes[order])
        fragments = np.empty(len(names), FRAGMENT)
        fragments["rows"] = np.diff(starts, append=len(codes))
        with self._lock:
            numbers = self._numbers
            fragments["instrument"] = [numbers.setdefault(name, len(numbers)) for name in names]
            if self._bounds is None:
                self._bounds = names[len(names) // _NAME_RANGES :: len(names) // _NAME_RANGES + 1]
            bounds = [] if self._workspace.is_dask_worker else self._bounds
            spilled.names[self._fragments] = list(numbers)
        base, offsets = self._fragments.append(fragments), offsets_of(fragments["rows"])
        cuts = [0, *(bisect_left(names, bound) for bound in bounds), len(names)]
        for number, (first, stop) in enumerate(pairwise(cuts)):
            rows = slice(offsets[first], offsets[stop])
            if count := int(rows.stop - rows.start):
                part = run.select(rows if order is None else order[rows], count)
                segment = self._segment(number, run.packing, [*bounds, None][number])
                place = segment.file.append(part.data), part.stride
                spilled.runs.append(
                    SpillRun(task, segment, *place, slice(base + first, base + stop))
                )

    def _segment(self, name_range: int, packing: Packing, below: str | None) -> Segment:
        with self._lock:
            if (name_range, packing) not in self._segments:
                file = self._workspace.scratch(np.uint8)
                self._segments[name_range, packing] = Segment(file, packing, below, self._fragments)
                if len(self._segments) >= _MAX_SEGMENTS:
                    self._packing = packing.widest()
            return self._segments[name_range, packing]


def _encode(instruments: list[pa.Array]) -> tuple[list[str], NDArray[np.int32]]:
    """Return the sorted instrument names, and each row's index into them."""
    parts, repeats = zip(*map(_without_repeats, instruments), strict=True)
    encoded = pc.dictionary_encode(pa.chunked_array(parts)).chunks
    found = encoded[-1].dictionary.to_pylist()
    numbers = [to_numpy(part, np.int32) for part in encoded]
    if (names := sorted(found)) != found:
        ranks = np.argsort(sorted(range(len(found)), key=found.__getitem__))
        numbers = [ranks.astype(np.int32)[ids] for ids in numbers]
    codes = [
        ids if n is None else np.repeat(ids, n) for ids, n in zip(numbers, repeats, strict=True)
    ]
    return names, np.concatenate(codes)


def _without_repeats(names: pa.Array) -> tuple[pa.Array, Ints | None]:
    """Collapse consecutive equal names, and return them with their repeat counts.

    The counts are None if nothing was collapsed. Comparing bytes is quicker than hashing.
    """
    offsets, letters = text_offsets(names), text_bytes(names)
    width = int(offsets[1] - offsets[0])
    if len(names) < 64 or names[0] != names[1] or (np.diff(offsets) != width).any():
        return names, None
    changes = np.flatnonzero(letters[width:] != letters[:-width]) // width + 1
    starts = np.append(0, changes[group_starts(changes)])
    return names.take(from_numpy(starts, pa.int64())), np.diff(starts, append=len(names))


def _run_order(codes: NDArray[np.int32], times: NDArray[np.integer]) -> tuple[Ints | None, bool]:
    """Return the order by instrument and time, and whether each instrument's times were rising.

    The order is None if the rows are sorted already.
    """

    def in_time_order(codes: NDArray[np.int32], times: NDArray[np.integer]) -> bool:
        return not ((times[1:] < times[:-1]) & (codes[1:] == codes[:-1])).any()

    if (codes[1:] >= codes[:-1]).all():
        if in_time_order(codes, times):
            return None, True
    else:
        order = group_order(codes)
        if in_time_order(codes[order], times[order]):
            return order, True
    return key_order(codes, times.astype(np.int64)), False
