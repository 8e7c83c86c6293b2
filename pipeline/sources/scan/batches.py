"""Turn a table's block into a batch of bars: parse it, filter it and adjust its prices."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from barstore.pipeline.sources.parsing.time_columns import TimesAndOffsets, check_filled
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan.column_map import Columns, MappedTable
from barstore.pipeline.sources.table import Block, CellError, Remarks, Table, as_text
from barstore.store.base.arrow_numpy import from_numpy, repeated, to_numpy
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.time.clock import AS_WRITTEN, Clock


@dataclass(frozen=True)
class RowFilter:
    """The calendar days and the instruments to read. None means no limit."""

    first_day: int | None = None
    stop_day: int | None = None  # the day after the last
    instruments: frozenset[str] | None = None


@dataclass(frozen=True)
class BarBatch:
    """Bars in the order of their source, one array for each column."""

    times: Ints  # in microseconds, on `Columns.clock`
    instruments: pa.Array
    values: list[Floats]  # in the order of `Columns.values`; NaN where missing

    def __len__(self) -> int:
        return len(self.times)

    def where(self, keep: NDArray[np.bool_]) -> "BarBatch":
        """Return the bars for which `keep` is true."""
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        instruments = self.instruments.take(from_numpy(rows, pa.int64()))
        return BarBatch(self.times[rows], instruments, [column[rows] for column in self.values])


@dataclass
class ScanCounts:
    """What a scan collects besides bars: rows and times per table, offsets and skipped lines."""

    rows: Counter[Table] = field(default_factory=Counter)
    offsets: UtcOffsets = field(default_factory=UtcOffsets)
    skipped: Remarks = field(default_factory=Remarks)
    spans: dict[Table, list[int]] = field(default_factory=dict)
    """The first and the last time of each table that is read in full."""

    def add_span(self, table: Table, first: int, last: int) -> None:
        """Widen the range of a table's times."""
        known = self.spans.get(table, [first, last])
        self.spans[table] = [min(known[0], first), max(known[1], last)]

    def update(self, other: "ScanCounts") -> None:
        """Add the counts of another scan task."""
        self.rows.update(other.rows)
        self.offsets.update(other.offsets)
        self.skipped.update(other.skipped)
        for table, span in other.spans.items():
            self.add_span(table, *span)


def read_times(mapped: MappedTable, block: Block, clock: Clock) -> TimesAndOffsets:
    """Return a block's times, and their UTC offsets if the clock is still to be made from them."""
    layout = mapped.layout
    with mapped.table.locating_errors(block, layout.time):
        times, offsets = layout.time_format.read(block.columns[: len(layout.time)], clock)
        if offsets is None or clock.zone == AS_WRITTEN:
            return times, offsets
        if clock.adopted and (differs := clock.local(times) - times != offsets).any():
            problem = f"has another offset than {clock.zone}; name the exchange's zone with --tz"
            raise CellError(int(differs.argmax()), problem)
    return times, None


def read_instruments(mapped: MappedTable, block: Block) -> pa.Array:
    """Return the instrument of each row as text, from its column or from the table's path."""
    key_count = len(block.columns) - len(mapped.layout.values)
    if key_count == len(mapped.layout.time):
        return repeated(str(mapped.instrument), len(block.columns[0]))
    with mapped.table.locating_errors(block, [mapped.layout.instrument or 0]):
        check_filled(instruments := as_text(block.columns[key_count - 1]))
    return instruments


def to_batch(
    mapped: MappedTable, block: Block, columns: Columns, selection: RowFilter, counts: ScanCounts
) -> BarBatch:
    """Return the selected rows of a block as bars.

    `block` has the columns of the table's layout, in order. A block from DuckDB always has an
    instrument column, even if the path names the instrument.
    """
    table, layout, clock = mapped.table, mapped.layout, columns.clock
    times, offsets = read_times(mapped, block, clock)
    values, key_count = [], len(block.columns) - len(layout.values)
    for position, column in zip(layout.values, block.columns[key_count:], strict=True):
        with table.locating_errors(block, [position]):
            values.append(columns.numbers.floats(column))
    instruments = read_instruments(mapped, block)
    keep = np.ones(len(times), np.bool_)
    if selection.instruments is not None:
        encoded = instruments.dictionary_encode()
        wanted = [name in selection.instruments for name in encoded.dictionary.to_pylist()]
        keep = np.array(wanted)[to_numpy(encoded.indices, np.int32)]
    for day, compare in ((selection.first_day, np.greater_equal), (selection.stop_day, np.less)):
        if day is not None:
            keep &= compare(times, clock.midnight(day) if offsets is None else day * DAY - offsets)
    if offsets is not None:
        counts.offsets.add(times[keep], offsets[keep], table.name)
    if columns.factor is not None:
        traded = keep if columns.close is None else keep & (abs(values[columns.close]) > 0)
        with table.locating_errors(block, [layout.values[columns.factor]]):
            adjust_prices(values, columns.prices, columns.factor, traded)
    return BarBatch(times, instruments, values).where(keep)


def adjust_prices(
    values: list[Floats], prices: Sequence[int], factor: int, traded: NDArray[np.bool_]
) -> None:
    """Multiply the price columns in `values` by the factor column, replacing them in the list.

    Raise if a `traded` row has no positive, finite factor. A price of 0 means no trading, so it
    stays 0 whatever its factor.
    """
    factors = values[factor]
    unusable = ~((factors > 0) & (factors < np.inf))
    if (wrong := unusable & traded).any():
        row = int(wrong.argmax())
        raise CellError(
            row,
            f"holds {factors[row]}, which cannot adjust a price; give every bar its cumulative "
            "factor, as --sql can with an ASOF JOIN",
        )
    factors = np.where(unusable, np.nan, factors)
    with np.errstate(all="ignore"):
        for n in prices:
            values[n] = np.where(values[n] == 0, 0, values[n] * factors)


def join_small_batches(batches: Iterable[BarBatch], rows: int) -> Iterator[BarBatch]:
    """Join consecutive batches until each has at least a quarter of `rows` rows.

    Small files give small batches, and a batch costs a few hundred calls whatever its size.
    """
    pending, count = list[BarBatch](), 0
    for batch in filter(len, batches):
        pending.append(batch)
        if 4 * (count := count + len(batch)) >= rows:
            yield _concatenate(pending)
            pending, count = [], 0
    if pending:
        yield _concatenate(pending)


def _concatenate(batches: list[BarBatch]) -> BarBatch:
    if len(batches) == 1:
        return batches[0]
    return BarBatch(
        np.concatenate([batch.times for batch in batches]),
        pa.concat_arrays([batch.instruments for batch in batches]),
        list(map(np.concatenate, zip(*(batch.values for batch in batches), strict=True))),
    )
