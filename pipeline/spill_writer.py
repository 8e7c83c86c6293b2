"""From scanned batches to the spill, from many threads at once."""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.pipeline.arrays import firsts, group_order, key_order, offsets_of
from barstore.pipeline.clock import Ints
from barstore.pipeline.packing import Packing
from barstore.pipeline.scan import Batch, Piece
from barstore.pipeline.spill import FRAGMENT, Run, Segment, Spill
from barstore.pipeline.workspace import Workspace
from barstore.store.arrow import to_numpy

# The store is written in name order, so each range of names can be freed as it is passed, and
# the store grows into the disk and page cache that the spill leaves.
_NAME_RANGES = 8
_MOST_SEGMENTS = 48  # each holds two descriptors; from here on, rows are left unpacked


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
        self._bounds: list[str] | None = None  # between the ranges of names
        self._segments: dict[tuple[int, Packing], Segment] = {}
        self._fragments = space.scratch(FRAGMENT)
        self._numbers: dict[str, int] = {}
        self._lock = threading.Lock()

    def write(self, piece: Piece, batches: Iterable[Batch]) -> Spilled:
        spilled = Spilled(np.zeros(len(self._packing.values), np.int64))
        capacity = min(self._space.budget.run_rows, piece.rows)
        packing, records, filled = self._packing, np.empty(0, self._packing.dtype), 0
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
                    spilled.runs += self._flush(piece, packing, records[:filled], instruments)
                with self._lock:
                    self._packing = self._packing.widened(needed)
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
            spilled.runs += self._flush(piece, packing, records[:filled], instruments)
        return spilled

    def read(self, runs: Sequence[Run]) -> Spill:
        """The spill so far. `runs` are in the order of the sources."""
        return Spill(self._space, runs, self._fragments.mapped(), self._numbers)

    def _flush(
        self, piece: Piece, packing: Packing, records: NDArray[np.void], instruments: list[pa.Array]
    ) -> list[Run]:
        names, codes = _encode(instruments)
        if (order := _run_order(codes, records["time"].astype(np.int64))) is not None:
            records, codes = records.take(order), codes[order]
        fragments = np.empty(len(names), FRAGMENT)
        fragments["rows"] = np.diff(firsts(codes), append=len(codes))
        with self._lock:
            numbers = self._numbers
            fragments["instrument"] = [numbers.setdefault(name, len(numbers)) for name in names]
            if self._bounds is None:
                self._bounds = names[len(names) // _NAME_RANGES :: len(names) // _NAME_RANGES + 1]
            bounds = self._bounds
        base, offsets = self._fragments.append(fragments), offsets_of(fragments["rows"])
        cuts = [0, *(bisect_left(names, bound) for bound in bounds), len(names)]
        runs = []
        for number, (first, stop) in enumerate(pairwise(cuts)):
            if len(own := records[offsets[first] : offsets[stop]]):
                segment = self._segment(number, packing, [*bounds, None][number])
                row = segment.file.append(own)
                rows = range(row, row + len(own))
                runs.append(Run(piece, segment, rows, slice(base + first, base + stop)))
        return runs

    def _segment(self, name_range: int, packing: Packing, below: str | None) -> Segment:
        with self._lock:
            if (name_range, packing) not in self._segments:
                file = self._space.scratch(packing.dtype)
                self._segments[name_range, packing] = Segment(file, packing, below)
                if len(self._segments) >= _MOST_SEGMENTS:
                    self._packing = Packing.widest(len(packing.values))
            return self._segments[name_range, packing]


def _encode(instruments: list[pa.Array]) -> tuple[list[str], NDArray[np.int32]]:
    """The sorted names, and each row's place among them."""
    encoded = pc.dictionary_encode(pa.chunked_array(instruments)).chunks
    found = encoded[-1].dictionary.to_pylist()
    codes = np.concatenate([to_numpy(part, np.int32) for part in encoded])
    if (names := sorted(found)) != found:
        places = np.argsort(sorted(range(len(found)), key=found.__getitem__))
        codes = places.astype(np.int32)[codes]
    return names, codes


def _run_order(codes: NDArray[np.int32], times: Ints) -> Ints | None:
    """The order by instrument and time, or None if the rows are in it already."""

    def in_time_order(codes: NDArray[np.int32], times: Ints) -> bool:
        return not ((times[1:] < times[:-1]) & (codes[1:] == codes[:-1])).any()

    if (codes[1:] >= codes[:-1]).all():
        if in_time_order(codes, times):
            return None
    else:
        order = group_order(codes)
        if in_time_order(codes[order], times[order]):
            return order
    return key_order(codes, times)
