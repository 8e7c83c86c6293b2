"""Write all sources to one scratch Parquet file, which `--sql` sees as the view `bars`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from barstore.errors import InputError
from barstore.formatting import first_line
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.detect_time_format import time_formats
from barstore.pipeline.sources.parsing.numbers import NumberFormat
from barstore.pipeline.sources.parsing.shared_clock import choose_clock
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan import column_map
from barstore.pipeline.sources.scan.batches import adjust_prices, read_instruments, read_times
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.sql.parse_tree import names_defined, names_used
from barstore.pipeline.sources.sql.query import Query
from barstore.pipeline.sources.table import (
    CellError,
    Remarks,
    Request,
    Table,
    as_text,
    is_number,
    is_text,
)
from barstore.store.base.arrow_numpy import from_numpy
from barstore.store.base.units import HOUR, Floats, Ints
from barstore.store.format.feature_kinds import is_price
from barstore.store.time.clock import AS_WRITTEN, Clock

_VALUES_PER_ROW_GROUP = 1 << 19

BlockObserver = Callable[[pa.Array | None, Ints], None]
"""Is called with each block's instruments, if they are known, and its local times."""


class BarsView:
    """The columns of the view `bars`, with the time and the instrument parsed where possible.

    If the time or the instrument cannot be detected, its column is passed on like any other, and
    the query must name it. Only the columns that the query needs are written.
    """

    def __init__(
        self, tables: Sequence[Table], spec: FormatSpec, tz: str | None, adjust: str | None
    ) -> None:
        self._tables, self._used = tables, names_used(spec.sql or "")
        defines_instrument = names_defined(spec.sql or "") & {*column_names.INSTRUMENT_NAMES}
        self._headers = headers = column_map.headers_of(tables, spec)
        self._numbers = NumberFormat(spec.decimal, spec.na_values or ())
        self._formats: list[TimeFormat] = []  # for each table; empty if no time was detected
        self._instruments: list[str | None] = []  # likewise; None if a column holds it
        with suppress(InputError):
            times = [(table, header.time) for table, header in zip(tables, headers, strict=True)]
            self._formats = time_formats(times, spec.time_format)
            found = column_map.instruments_of(tables, headers, self._formats, spec)
            if found[0][0] is None or not defines_instrument:
                self._instruments = [name for name, _ in found]
        self.has_times, self.notes = bool(self._formats), column_map.format_notes(self._formats)
        examples = dict(zip(self._formats, tables, strict=False))
        self._clock = choose_clock(examples, tz) if self.has_times else Clock(None)
        zone, self._offsets = self._clock.zone, UtcOffsets()
        self.zone = zone if zone and zone != AS_WRITTEN and zone[0] not in "+-" else None
        """The zone of the view's times. DuckDB knows only named zones; None means local times."""
        self._positions = {header: self._values_of(header) for header in dict.fromkeys(headers)}
        self._factor = headers[0].standard_name(adjust) if adjust and self.has_times else None
        self._types = self._choose_types()
        self.adjusts_prices = self._factor in self._types

    def write(self, path: Path, query: Query, observe: BlockObserver) -> None:
        """Write the columns that `query` needs as Parquet. If `has_times`, the time is first."""
        first, fields = self._headers[0], []
        if self.has_times:
            names = (first.names[first.time[-1]], "time", *column_names.PLAIN_TIME_NAMES)
            fields.append((self._name_used(*names), pa.timestamp("us", self.zone)))
        if self._instruments:
            name = "" if first.instrument is None else first.names[first.instrument]
            fields.append((self._name_used(name, *column_names.INSTRUMENT_NAMES[:4]), pa.string()))
        keys, positions = set(range(len(fields))), self._positions[first]
        values = dict(enumerate(self._types, start=len(keys)))
        for name, kind in self._types.items():
            original = first.names[positions[name]] if name in positions else name
            fields.append((self._name_used(original, name), kind))
        always = keys | {n for n, name in values.items() if name == self._factor}
        needed = query.needed_columns(pa.schema(fields), always or {0})
        self._keep_values([values[n] for n in needed if n in values])
        schema, skipped, pending, count = pa.schema(needed.values()), Remarks(), [], 0
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for number in range(len(self._tables)):
                for columns in self._read_table(number, observe, skipped):
                    pending.append(pa.record_batch(columns, schema))
                    if (count := count + len(columns[0]) * len(columns)) >= _VALUES_PER_ROW_GROUP:
                        writer.write_table(pa.Table.from_batches(pending))
                        pending, count = [], 0
            writer.write_table(pa.Table.from_batches(pending, schema))
        self.notes += skipped.sentences("line")
        self._check_no_time_repeats()

    def _check_no_time_repeats(self) -> None:
        """Raise if the clocks went back between two bars, so that their local times overlap."""
        periods = sorted((*span, offset) for (_, offset), span in self._offsets.seen.items())
        for (_, last, _, before), (first, _, table, after) in pairwise(periods):
            if last < first and first + after <= last + before and before - after <= HOUR:
                raise InputError(
                    f"the clocks go back in {table}, at {Clock(None).text(first + after)}, and "
                    "--sql would see two hours as one, because offsets do not name a zone; give "
                    "--tz, such as Europe/London"
                )

    def _name_used(self, original: str, standard: str, *others: str) -> str:
        """Return the name of a column in the view: the one that the query uses, if any."""
        taken = {name.lower() for name in self._types} - {standard.lower()}
        free = [
            name for name in (original, standard, *others) if name and name.lower() not in taken
        ]
        used = (name for name in free if name.lower() in self._used)
        return next(used, standard if standard in free else original)

    def _values_of(self, header: Header) -> dict[str, int]:
        keys: set[int | None] = set(header.time) if self.has_times else set()
        return header.values_but(keys | {header.instrument if self._instruments else None})

    def _choose_types(self) -> dict[str, pa.DataType]:
        """Return all value columns, with types that fit all tables."""
        types: dict[str, pa.DataType] = {}
        for header, positions in self._positions.items():
            for name, n in positions.items():
                kind = self._view_type(name, header.types[n])
                if (earlier := types.setdefault(name, kind)) != kind:
                    numeric = is_number(earlier) or is_number(kind)
                    types[name] = pa.float64() if numeric else pa.string()
        return types

    def _keep_values(self, names: list[str]) -> None:
        """Read only these value columns. Raise if a table lacks one of them."""
        self._types = {name: self._types[name] for name in names}
        for header, positions in self._positions.items():
            if lacking := [name for name in names if name not in positions]:
                advice = "remove it from --sql, or leave the file out"
                raise header.lacks(f"column {lacking[0]!r}", advice)

    def _view_type(self, name: str, kind: pa.DataType) -> pa.DataType:
        """Return the type in the view for one table's column. Prices as text become floats."""
        is_adjusted = self._factor and (name == self._factor or is_price(name))
        is_text_price = name in column_names.SPELLINGS and is_text(kind)
        if is_adjusted or pa.types.is_null(kind) or is_text_price:
            return pa.float64()
        not_in_parquet = pa.types.is_interval(kind) or pa.types.is_union(kind)
        return pa.string() if is_text(kind) or not_in_parquet else kind

    def _read_table(
        self, number: int, observe: BlockObserver, skipped: Remarks
    ) -> Iterator[list[pa.Array]]:
        """Yield the view's columns for each block of one table."""
        table, header = self._tables[number], self._headers[number]
        types = {self._positions[header][name]: kind for name, kind in self._types.items()}
        time_format = self._formats[number] if self.has_times else TimeFormat("native")
        time = header.time if self.has_times else ()
        instrument = header.instrument if self._instruments else None
        layout = column_map.ColumnPositions(0, time, time_format, instrument, tuple(types))
        name = self._instruments[number] if self._instruments else None
        mapped = column_map.MappedTable(table, layout, name)
        numbers = frozenset(n for n, kind in types.items() if kind == pa.float64())
        for block in table.blocks(Request(layout.positions or (0,), numbers, skipped=skipped)):
            columns = block.columns[len(block.columns) - len(types) :]
            for n, (position, kind) in enumerate(types.items()):
                with table.locating_errors(block, [position]):
                    columns[n] = self._convert(columns[n], kind)
            if self._factor and self.adjusts_prices:
                with table.locating_errors(block, [self._positions[header][self._factor]]):
                    self._adjust(columns, list(self._types).index(self._factor))
            if self._instruments:
                columns.insert(0, read_instruments(mapped, block))
            if self.has_times:
                times, offsets = read_times(mapped, block, self._clock)
                local = self._clock.local(times) if offsets is None else times + offsets
                if offsets is not None and not self.zone:
                    self._offsets.add(times, offsets, table.name)
                observe(columns[0] if self._instruments else None, local)
                time_type = pa.timestamp("us", self.zone)
                columns.insert(0, from_numpy(times if self.zone else local, time_type))
            yield columns

    def _adjust(self, columns: list[pa.Array], factor: int) -> None:
        """Multiply the prices among the value columns by the factor, replacing them in the list."""
        prices = [n for n, name in enumerate(self._types) if is_price(name) and n != factor]
        values = [self._numbers.floats(columns[n]) for n in (*prices, factor)]
        adjust_prices(values, range(len(prices)), len(prices), traded=abs(values[0]) > 0)
        for n, adjusted in zip(prices, values, strict=False):
            columns[n] = _with_nulls(adjusted)

    def _convert(self, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if kind == pa.float64():
            return _with_nulls(self._numbers.floats(column))
        try:
            return as_text(column) if kind == pa.string() else column.cast(kind)
        except pa.ArrowException as error:
            raise CellError(0, f"is not {kind} ({first_line(error)}); convert it") from None


def _with_nulls(values: Floats) -> pa.Array:
    """Turn NaN into NULL. SQL's aggregates skip NULL, but one NaN makes their result NaN."""
    return pa.array(values, mask=np.isnan(values))
