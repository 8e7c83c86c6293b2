"""From a table's block to a batch of bars: the one place where cells become keys and floats."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.sources.parsing.time_columns import Reading, check_filled
from barstore.pipeline.sources.parsing.utc_offsets import Offsets
from barstore.pipeline.sources.scan.column_map import Columns, MappedTable
from barstore.pipeline.sources.table import Block, CellError, Remarks, Table, as_text
from barstore.store.base.arrow_numpy import from_numpy, repeated, to_numpy
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.time.clock import AS_WRITTEN, Clock

Result = TypeVar("Result")


@dataclass(frozen=True)
class RowFilter:
    """The rows to read, by calendar day."""

    first_day: int | None = None
    stop_day: int | None = None  # the day after the last
    instruments: frozenset[str] | None = None


@dataclass(frozen=True)
class BarBatch:
    times: Ints
    instruments: pa.Array
    values: list[Floats]  # NaN for null

    def __len__(self) -> int:
        return len(self.times)

    def where(self, keep: NDArray[np.bool_]) -> "BarBatch":
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        instruments = self.instruments.take(from_numpy(rows, pa.int64()))
        return BarBatch(self.times[rows], instruments, [column[rows] for column in self.values])


@dataclass
class ScanCounts:
    """What a scan learns beside the bars."""

    rows: Counter[Table] = field(default_factory=Counter)
    offsets: Offsets = field(default_factory=Offsets)
    skipped: Remarks = field(default_factory=Remarks)

    def update(self, other: "ScanCounts") -> None:
        self.rows.update(other.rows)
        self.offsets.update(other.offsets)
        self.skipped.update(other.skipped)


def in_cells(
    table: Table, block: Block, positions: Sequence[int], read: Callable[[], Result]
) -> Result:
    try:
        return read()
    except CellError as error:
        raise table.refusal(block.place(error.row), positions, error.problem) from None


def read_times(own: MappedTable, block: Block, clock: Clock) -> Reading:
    """With offsets only where the clock is still to be made from them."""
    form, columns = own.layout.time_format, block.columns[: len(own.layout.time)]

    def read() -> Reading:
        times, offsets = form.read(columns, clock)
        if offsets is None or clock.zone == AS_WRITTEN:
            return times, offsets
        if clock.adopted and (differs := clock.local(times) - times != offsets).any():
            problem = f"has another offset than {clock.zone}; name the exchange's zone with --tz"
            raise CellError(int(differs.argmax()), problem)
        return times, None

    return in_cells(own.table, block, own.layout.time, read)


def read_instruments(own: MappedTable, block: Block) -> pa.Array:
    keys = len(block.columns) - len(own.layout.values)
    if keys == len(own.layout.time):
        return repeated(str(own.instrument), len(block.columns[0]))
    instruments = as_text(block.columns[keys - 1])
    in_cells(own.table, block, [own.layout.instrument or 0], lambda: check_filled(instruments))
    return instruments


def to_batch(
    own: MappedTable, block: Block, columns: Columns, selection: RowFilter, tally: ScanCounts
) -> BarBatch:
    """`block` has the layout's columns in order; DuckDB adds the path's instrument to them."""
    table, layout, clock = own.table, own.layout, columns.clock
    times, offsets = read_times(own, block, clock)
    cells = block.columns[len(block.columns) - len(layout.values) :]
    values = [
        in_cells(table, block, [position], lambda: columns.numbers.floats(column))  # noqa: B023
        for position, column in zip(layout.values, cells, strict=True)
    ]
    batch = BarBatch(times, read_instruments(own, block), values)
    keep = np.ones(len(batch), np.bool_)
    if selection.instruments is not None:
        encoded = batch.instruments.dictionary_encode()
        wanted = np.array(
            [name in selection.instruments for name in encoded.dictionary.to_pylist()]
        )
        keep = wanted[to_numpy(encoded.indices, np.int32)]
    for day, test in ((selection.first_day, np.greater_equal), (selection.stop_day, np.less)):
        if day is not None:
            keep &= (
                test(times, clock.midnight(day))
                if offsets is None
                else test(times + offsets, day * DAY)
            )
    if offsets is not None:
        tally.offsets.add(times[keep], offsets[keep], table.name)
    if (factor := columns.factor) is not None:
        close = None if columns.close is None else values[columns.close]
        adjusting = partial(
            adjust,
            values,
            columns.prices,
            factor,
            keep if close is None else keep & (abs(close) > 0),
        )
        in_cells(table, block, [layout.values[factor]], adjusting)
    return batch.where(keep)


def adjust(
    values: list[Floats], prices: Sequence[int], factor: int, traded: NDArray[np.bool_]
) -> None:
    """In the list. Every row that `traded` must have a factor."""
    factors = values[factor]
    unusable = ~((factors > 0) & (factors < np.inf))
    if (wrong := unusable & traded).any():
        row = int(wrong.argmax())
        raise CellError(
            row,
            f"holds {factors[row]}, which cannot adjust a price; give every bar its cumulative "
            "factor, as --sql can with an ASOF JOIN",
        )
    with np.errstate(all="ignore"):
        for place in prices:  # a placeholder stays 0, whatever its factor
            adjusted = values[place] * np.where(unusable, np.nan, factors)
            values[place] = np.where(values[place] == 0, 0, adjusted)


def coalesced(batches: Iterable[BarBatch], rows: int) -> Iterator[BarBatch]:
    """Small files give small batches, and each batch costs the same few hundred calls."""
    held: list[BarBatch] = []
    count = 0
    for batch in filter(len, batches):
        held.append(batch)
        count += len(batch)
        if 4 * count >= rows:
            yield _joined(held)
            held, count = [], 0
    if held:
        yield _joined(held)


def _joined(batches: list[BarBatch]) -> BarBatch:
    if len(batches) == 1:
        return batches[0]
    return BarBatch(
        np.concatenate([own.times for own in batches]),
        pa.concat_arrays([own.instruments for own in batches]),
        [np.concatenate(column) for column in zip(*(own.values for own in batches), strict=True)],
    )
