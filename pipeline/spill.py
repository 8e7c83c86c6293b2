"""Scanned bars on disk: runs of packed rows, each grouped by instrument and sorted by time.

A fragment is one instrument's rows in one run. A position is a row's number in the whole spill.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.pipeline.arrays import firsts, group_order, key_order, offsets_of
from barstore.pipeline.clock import Floats, Ints
from barstore.pipeline.packing import Packing
from barstore.pipeline.scan import Batch, Piece
from barstore.pipeline.workspace import Scratch, Workspace
from barstore.store.arrow import to_numpy

_FRAGMENT = np.dtype([("instrument", "i4"), ("rows", "i4")])


@dataclass(frozen=True)
class Run:
    piece: Piece
    packing: Packing
    rows: range  # in its packing's file
    fragments: range


@dataclass
class Spilled:
    """What became of a piece's rows."""

    missing: Ints  # cells, per column
    runs: list[Run] = field(default_factory=list)
    placeholders: int = 0


class SpillWriter:
    def __init__(self, space: Workspace, columns: int, close: int | None) -> None:
        self._space, self._close = space, close
        # Shared by all threads and only ever widened, so that there are few packings.
        self._packing = Packing.narrowest(columns)
        self._files: dict[Packing, Scratch] = {}
        self._fragments = space.scratch(_FRAGMENT)
        self._numbers: dict[str, int] = {}
        self._lock = threading.Lock()

    def write(self, piece: Piece, batches: Iterable[Batch]) -> Spilled:
        spilled = Spilled(np.zeros(len(self._packing.values), np.int64))
        capacity = min(self._space.budget.run_rows, piece.rows)
        packing, records, filled = self._packing, np.empty(0, np.void), 0
        instruments: list[pa.Array] = []
        for batch in batches:
            if self._close is not None:
                spilled.placeholders += len(batch)
                batch = batch.where(batch.values[self._close] != 0)
                spilled.placeholders -= len(batch)
            if not len(batch):
                continue
            needed, fields = self._packing.pack(batch.times, batch.values)
            if needed != packing or filled + len(batch) > len(records):
                if filled:
                    spilled.runs.append(self._flush(piece, packing, records[:filled], instruments))
                with self._lock:
                    self._packing = self._packing.widest(needed)
                del records
                records = np.empty(max(capacity, len(batch)), needed.dtype)
                packing, filled, instruments = needed, 0, []
            for name, packed in fields.items():
                records[name][filled : filled + len(batch)] = packed
                if packed.dtype.kind == "f":
                    spilled.missing[int(name)] += np.count_nonzero(np.isnan(packed))
            instruments.append(batch.instruments)
            filled += len(batch)
        if filled:
            spilled.runs.append(self._flush(piece, packing, records[:filled], instruments))
        return spilled

    def _flush(
        self, piece: Piece, packing: Packing, records: NDArray[np.void], instruments: list[pa.Array]
    ) -> Run:
        encoded = pc.dictionary_encode(pa.chunked_array(instruments)).chunks
        names = encoded[-1].dictionary.to_pylist()
        codes = np.concatenate([to_numpy(part, np.int32) for part in encoded])
        order = _run_order(codes, len(names), records["time"].astype(np.int64))
        fragments = np.empty(len(names), _FRAGMENT)
        if order is None:
            fragments["rows"] = np.diff(firsts(codes), append=len(codes))
        else:
            fragments["rows"], records = np.bincount(codes), records.take(order)
        with self._lock:
            numbers = self._numbers
            fragments["instrument"] = [numbers.setdefault(name, len(numbers)) for name in names]
            if packing not in self._files:
                self._files[packing] = self._space.scratch(packing.dtype)
        row, fragment = self._files[packing].append(records), self._fragments.append(fragments)
        rows = range(row, row + len(records))
        return Run(piece, packing, rows, range(fragment, fragment + len(names)))

    def read(self, runs: Sequence[Run]) -> "Spill":
        """The spill so far. `runs` are in the order of the sources."""
        records = {packing: file.mapped() for packing, file in self._files.items()}
        return Spill(self._space, records, runs, self._fragments.mapped(), self._numbers)


def _run_order(codes: NDArray[np.int32], instruments: int, times: Ints) -> Ints | None:
    """The order by instrument and time, or None if the rows are in it already."""

    def in_time_order(codes: NDArray[np.int32], times: Ints) -> bool:
        return not ((times[1:] < times[:-1]) & (codes[1:] == codes[:-1])).any()

    if len(firsts(codes)) == instruments:
        if in_time_order(codes, times):
            return None
    else:
        order = group_order(codes)
        if in_time_order(codes[order], times[order]):
            return order
    return key_order(codes, times)


class Rows:
    """Rows taken from the spill. Columns are unpacked one at a time, into fresh arrays."""

    def __init__(self, count: int, parts: list[tuple[Packing, NDArray[np.void], Any]]) -> None:
        self._count = count
        self._parts = parts  # each packing's records, and a mask of their places

    def times(self) -> Ints:
        return self._unpack(Packing.times, np.int64)

    def column(self, column: int) -> Floats:
        return self._unpack(lambda packing, records: packing.column(records, column), np.float64)

    def _unpack(
        self, unpack: Callable[[Packing, NDArray[np.void]], NDArray[Any]], dtype: type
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
        records: dict[Packing, NDArray[np.void]],
        runs: Sequence[Run],
        fragments: NDArray[np.void],
        numbers: dict[str, int],
    ) -> None:
        self._records, self._runs = records, runs
        bases = offsets_of(np.array([len(own) for own in records.values()], np.int64))
        self._bases = dict(zip(records, bases.tolist(), strict=False))
        self.instruments = sorted(numbers)
        rank = np.argsort(np.array([numbers[name] for name in self.instruments], np.int64))
        self.row_counts = np.zeros(len(numbers), np.int64)
        fragment_counts = np.zeros(len(numbers), np.int64)
        for run in runs:
            own = fragments[run.fragments.start : run.fragments.stop]
            self.row_counts[rank[own["instrument"]]] += own["rows"]
            fragment_counts[rank[own["instrument"]]] += 1
        self._first_fragment = offsets_of(fragment_counts)
        # There can be a fragment for every few rows, so this counting sort goes to disk.
        directory = space.scratch([("position", "i8"), ("rows", "i8")])
        directory.reserve(len(fragments))
        self._directory = directory.mapped(writable=True)
        cursor = self._first_fragment[:-1].copy()
        for run in runs:
            own = fragments[run.fragments.start : run.fragments.stop]
            places = cursor[rank[own["instrument"]]]
            first = self._bases[run.packing] + run.rows.start
            self._directory["position"][places] = first + offsets_of(own["rows"])[:-1]
            self._directory["rows"][places] = own["rows"]
            cursor[rank[own["instrument"]]] += 1

    def fragments(self, instruments: range) -> tuple[Ints, Ints]:
        """The first position and the row count of each fragment of these instruments."""
        first, stop = self._first_fragment[[instruments.start, instruments.stop]]
        return self._directory["position"][first:stop], self._directory["rows"][first:stop]

    def take(self, positions: NDArray[np.integer]) -> Rows:
        parts: list[tuple[Packing, NDArray[np.void], Any]] = []
        low, high = (int(positions.min()), int(positions.max())) if len(positions) else (-1, -1)
        for packing, records in self._records.items():
            first = self._bases[packing]
            last = first + len(records) - 1
            if first <= low and high <= last:
                parts.append((packing, records.take(positions - first), None))
            elif first <= high and low <= last:
                places = (positions >= first) & (positions <= last)
                if places.any():
                    parts.append((packing, records.take(positions[places] - first), places))
        return Rows(len(positions), parts)

    def times(self, positions: NDArray[np.integer]) -> Ints:
        return self.take(positions).times()

    def piece_at(self, position: int) -> Piece:
        return next(
            run.piece for run in self._runs if position - self._bases[run.packing] in run.rows
        )
