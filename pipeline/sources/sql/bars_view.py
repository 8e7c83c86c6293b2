"""The view `bars` that --sql sees: all sources, tidied into one scratch Parquet file."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from barstore.errors import InputError
from barstore.formatting import first_line
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.detect_time_format import (
    choose_clock,
    describe,
    time_formats,
)
from barstore.pipeline.sources.parsing.numbers import NumberFormat
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.scan.batches import adjust, in_cells, read_instruments, read_times
from barstore.pipeline.sources.scan.column_map import (
    ColumnPositions,
    MappedTable,
    headers_of,
    instruments_of,
)
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.table import (
    Block,
    Remarks,
    Request,
    Table,
    as_text,
    is_number,
    is_text,
)
from barstore.store.base.arrow_numpy import from_numpy
from barstore.store.base.units import Ints
from barstore.store.format.feature_kinds import is_price
from barstore.store.time.clock import AS_WRITTEN, Clock

_GROUP_CELLS = 1 << 19

Watch = Callable[[pa.Array | None, Ints], None]


@dataclass(frozen=True)
class _Keys:
    """Absent where the query has to say which column is the time, or the instrument."""

    forms: list[TimeFormat] | None = None
    instruments: list[str | None] | None = None


class View:
    def __init__(
        self, tables: Sequence[Table], spec: FormatSpec, tz: str | None, adjust: str | None
    ) -> None:
        self._tables, self._headers, self._query = tables, headers_of(tables, spec), spec.sql or ""
        self._numbers = NumberFormat(spec.decimal, spec.na_values or ())
        self._keys, self._clock, headers = _Keys(), Clock(None), self._headers
        with suppress(InputError):
            times = [(own, header.time) for own, header in zip(tables, headers, strict=True)]
            self._keys = _Keys(forms := time_formats(times, spec.time_format))
            named = instruments_of(tables, headers, forms, spec)
            if named[0][0] is None or not self._mentions_as(column_names.INSTRUMENT_NAMES):
                self._keys = _Keys(forms, [name for name, _ in named])
        if self._keys.forms:
            self._clock = choose_clock(dict(zip(self._keys.forms, tables, strict=True)), tz)
        zone = self._clock.zone
        self.zone = zone if zone and zone != AS_WRITTEN and zone[0] not in "+-" else None
        """DuckDB knows only named zones; with any other, the view has local times."""
        self.notes = sorted({said for own in self._keys.forms or () if (said := describe(own))})
        self._places = {own: self._values_of(own) for own in dict.fromkeys(headers)}
        self._factor = (
            self._headers[0].standard_name(adjust) if adjust and self._keys.forms else None
        )
        self._kinds = self._choose_values()
        self.adjusts = self._factor in self._kinds
        self.has_keys = bool(self._keys.forms)

    def write(self, path: Path, watch: Watch) -> None:
        """The time is the first column. `watch` sees each block's instruments and local times."""
        first, keys = self._headers[0], []
        if self._keys.forms:
            own = first.names[first.time[-1]]
            keys.append(
                (
                    self._called(own, "time", *column_names.PLAIN_TIME_NAMES),
                    pa.timestamp("us", self.zone),
                )
            )
        if self._keys.instruments:
            own = "" if first.instrument is None else first.names[first.instrument]
            keys.append((self._called(own, *column_names.INSTRUMENT_NAMES[:4]), pa.string()))
        own_names = {name: first.names[n] for name, n in self._places[first].items()}
        values = [
            (self._called(own_names.get(own, own), own), kind) for own, kind in self._kinds.items()
        ]
        schema, skipped = pa.schema([*keys, *values]), Remarks()
        held, count = [], 0
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for number in range(len(self._tables)):
                for columns in self._columns(number, watch, skipped):
                    held.append(pa.record_batch(columns, schema))
                    count += len(columns[0]) * len(columns)
                    if count >= _GROUP_CELLS:
                        writer.write_table(pa.Table.from_batches(held))
                        held, count = [], 0
            writer.write_table(pa.Table.from_batches(held, schema))
        self.notes += skipped.sentences("line")

    def _mentions(self, name: str) -> bool:
        word = re.escape(name.replace('"', '""'))
        return bool(
            name and re.search(rf"(?i)(?<!\w)(?<!as )(?<!::){word}(?![\w(]| ')", self._query)
        )

    def _mentions_as(self, words: Sequence[str]) -> bool:
        return bool(re.search(rf"(?i)\bas \"?({'|'.join(words)})\b", self._query))

    def _called(self, own: str, standard: str, *others: str) -> str:
        """A column answers to whichever of its names the query uses."""
        taken = {name.lower() for name in self._kinds} - {standard.lower()}
        free = [name for name in (own, standard, *others) if name and name.lower() not in taken]
        return next(filter(self._mentions, free), standard if standard in free else own)

    def _values_of(self, header: Header) -> dict[str, int]:
        keys: set[int | None] = set(header.time) if self._keys.forms else set()
        return header.values_but(keys | {header.instrument if self._keys.instruments else None})

    def _choose_values(self) -> dict[str, pa.DataType]:
        """Those that the query may use, each with a type that holds every table's."""
        everything = re.search(
            r"(?i)(select|,|\.)\s*\*|columns\s*\(|^\s*(from|table)\b", self._query
        )
        found: dict[str, set[pa.DataType]] = {}
        for header, places in self._places.items():
            for name, n in places.items():
                if (
                    everything
                    or name == self._factor
                    or self._mentions(name)
                    or self._mentions(header.names[n])
                ):
                    kind = header.types[n]
                    is_amount = name in column_names.SPELLINGS and is_text(kind)
                    is_amount |= bool(self._factor) and (name == self._factor or is_price(name))
                    untyped = pa.types.is_null(kind)
                    kind = (
                        pa.float64()
                        if is_amount or untyped
                        else pa.string()
                        if is_text(kind)
                        else kind
                    )
                    found.setdefault(name, set()).add(kind)
        for header, places in self._places.items():
            if lacking := [name for name in found if name not in places]:
                raise header.lacks(f"column {lacking[0]!r}", "leave that out of --sql, or the file")
        return {
            name: next(iter(kinds))
            if len(kinds) == 1
            else pa.float64()
            if any(map(is_number, kinds))
            else pa.string()
            for name, kinds in found.items()
        }

    def _columns(self, number: int, watch: Watch, skipped: Remarks) -> Iterator[list[pa.Array]]:
        table, header, keys = self._tables[number], self._headers[number], self._keys
        places = tuple(self._places[header][name] for name in self._kinds)
        layout = ColumnPositions(0, (), TimeFormat("native"), None, places)
        if keys.forms:
            layout = replace(layout, time=header.time, time_format=keys.forms[number])
        if keys.instruments:
            layout = replace(layout, instrument=header.instrument)
        own = MappedTable(table, layout, keys.instruments[number] if keys.instruments else None)
        kinds = list(self._kinds.values())
        numbers = frozenset(
            n for n, kind in zip(places, kinds, strict=True) if kind == pa.float64()
        )
        for block in table.blocks(Request(layout.positions or (0,), numbers, skipped=skipped)):
            cells = block.columns[len(block.columns) - len(places) :]
            columns = [
                self._as(table, block, *each) for each in zip(places, cells, kinds, strict=True)
            ]
            if self.adjusts:
                columns = self._adjusted(table, block, places, columns)
            if keys.instruments:
                columns.insert(0, read_instruments(own, block))
            if keys.forms:
                times, offsets = read_times(own, block, self._clock)
                local = self._clock.local(times) if offsets is None else times + offsets
                columns.insert(
                    0, from_numpy(times if self.zone else local, pa.timestamp("us", self.zone))
                )
                watch(columns[1] if keys.instruments else None, local)
            yield columns

    def _adjusted(
        self, table: Table, block: Block, places: tuple[int, ...], columns: list[pa.Array]
    ) -> list[pa.Array]:
        kinds = list(self._kinds)
        factor = kinds.index(self._factor or "")
        prices = [n for n, name in enumerate(kinds) if is_price(name) and n != factor]
        values = [
            self._numbers.floats(own) if n in (*prices, factor) else np.empty(0)
            for n, own in enumerate(columns)
        ]
        traded = abs(values[prices[0] if prices else factor]) > 0
        in_cells(table, block, [places[factor]], lambda: adjust(values, prices, factor, traded))
        return [
            pa.array(values[n], mask=np.isnan(values[n])) if n in prices else own
            for n, own in enumerate(columns)
        ]

    def _as(
        self, table: Table, block: Block, position: int, column: pa.Array, kind: pa.DataType
    ) -> pa.Array:
        if kind == pa.float64():
            values = in_cells(table, block, [position], lambda: self._numbers.floats(column))
            return pa.array(values, mask=np.isnan(values))  # SQL skips NULL, and spreads NaN
        try:
            return as_text(column) if kind == pa.string() else column.cast(kind)
        except pa.ArrowException as error:
            raise table.refusal(
                block.place(0), [position], f"is not {kind} ({first_line(error)}); convert it"
            ) from None
