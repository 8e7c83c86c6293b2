"""How all tables are read as one: their keys, their clock and the values wanted of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np
import pyarrow as pa

from barstore.errors import InputError, SettingsError
from barstore.formatting import listed
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.column_names import SPELLINGS
from barstore.pipeline.sources.parsing.detect_time_format import (
    choose_clock,
    day_pattern,
    describe,
    time_formats,
)
from barstore.pipeline.sources.parsing.numbers import NumberFormat
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.scan.instrument_from_path import InstrumentNamer
from barstore.pipeline.sources.table import CellError, Table, is_number
from barstore.store.format.feature_kinds import is_price, is_size
from barstore.store.time.clock import Clock


@dataclass(frozen=True)
class ColumnPositions:
    """Where a table keeps what is read, by position: DuckDB folds the case of names."""

    schema_id: int
    time: tuple[int, ...]
    time_format: TimeFormat
    instrument: int | None  # None when the path names the instrument
    values: tuple[int, ...]

    @property
    def positions(self) -> tuple[int, ...]:
        return (*self.time, *([] if self.instrument is None else [self.instrument]), *self.values)


@dataclass(frozen=True, slots=True)
class MappedTable:
    table: Table
    layout: ColumnPositions
    instrument: str | None  # from the path


@dataclass(frozen=True, kw_only=True)
class Columns:
    tables: list[MappedTable]
    clock: Clock
    numbers: NumberFormat
    features: tuple[str, ...]
    log1p: tuple[str, ...]
    values: tuple[str, ...]  # the features, then what only labels and --adjust need
    factor: int | None  # among the values
    prices: tuple[int, ...]  # those that the factor is still to multiply
    day_pattern: str | None
    nights_moved: bool = False  # by the view of --sql
    unhashed: frozenset[str] = frozenset()  # values that vary with how much history --sql is given
    time: str  # as the first table names it
    instrument: str

    @property
    def total_rows(self) -> int:
        """An estimate, unless every table is `counted`."""
        return sum(own.table.rows for own in self.tables)

    @property
    def all_parquet(self) -> bool:
        """Then leaving out columns or days saves time."""
        return all(isinstance(own.table, ParquetTable) for own in self.tables)

    @property
    def has_trading_dates(self) -> bool:
        """The date beside the time of day is called the trading day."""
        date, joined, _ = self.time.partition(" and ")
        return bool(joined) and column_names.folded(date) in column_names.TRADING_DAY_NAMES

    @property
    def close(self) -> int | None:
        return self.place("close")

    def place(self, name: str) -> int | None:
        return self.values.index(name) if name in self.values else None


def headers_of(tables: Sequence[Table], spec: FormatSpec) -> list[Header]:
    """One for each table, shared by those of one schema."""
    known: dict[tuple[int, bool], Header] = {}
    for table in tables:
        if (key := (id(table.schema), table.instrument is None)) not in known:
            known[key] = Header(table, spec)
    return [known[id(table.schema), table.instrument is None] for table in tables]


def instruments_of(
    tables: Sequence[Table],
    headers: Sequence[Header],
    forms: Sequence[TimeFormat],
    spec: FormatSpec,
) -> list[tuple[str | None, str]]:
    """Each table's instrument unless a column holds it, and where that is."""
    namer = InstrumentNamer(spec, tables, by_folder=all(own.instrument is None for own in headers))
    return [
        namer.name(table, partial(_first_year, table, header, form))
        if header.instrument is None
        else (None, header.names[header.instrument])
        for table, header, form in zip(tables, headers, forms, strict=True)
    ]


def _first_year(table: Table, header: Header, form: TimeFormat) -> int:
    try:
        times, _ = form.read([table.head(n)[:1] for n in header.time], Clock(None))
    except CellError:
        return 0  # the scan will say where
    return int(times.astype("M8[us]").astype("M8[Y]").astype(np.int64)[0]) + 1970


def map_columns(
    tables: Sequence[Table],
    spec: FormatSpec,
    window: WindowSpec,
    *,
    tz: str | None,
    adjust: str | None,
    keep_names: bool,
    notes: list[str],
) -> Columns:
    """With `keep_names`, features are called what an earlier store called them."""
    headers = headers_of(tables, spec)
    distinct = list(dict.fromkeys(headers))
    first = distinct[0]
    times = [(own, header.time) for own, header in zip(tables, headers, strict=True)]
    forms = time_formats(times, spec.time_format)
    if adjust and (adjust := first.standard_name(adjust)) not in first.positions:
        raise first.lacks(f"column {adjust!r}", "give --adjust the column of factors")
    if window.features is None:
        features = _default_features(distinct, adjust, notes)
    else:
        features = tuple(own if keep_names else first.standard_name(own) for own in window.features)
        if repeated := {name for name in features if features.count(name) > 1}:
            raise SettingsError(f"--features names {listed(repeated)} twice; name each once")
    replace(window, features=features)  # refuses too many, before any work is done for each
    has_close = any("close" in header.positions for header in distinct)
    for header, name in product(distinct, window.label_columns):
        if name not in header.positions:
            raise header.lacks(f"column {name!r}", f"--label {window.label} needs it")
    extras = [*["close"] * has_close, *window.label_columns, *([adjust] if adjust else [])]
    values = tuple(dict.fromkeys([*features, *extras]))

    @cache
    def layout(header: Header, form: TimeFormat) -> ColumnPositions:
        positions = tuple(header.value_position(name) for name in values)
        return ColumnPositions(
            id(header.table.schema), header.time, form, header.instrument, positions
        )

    layouts = [layout(header, form) for header, form in zip(headers, forms, strict=True)]
    named = instruments_of(tables, headers, forms, spec)
    notes += _notes(distinct, values, spec, adjust)
    notes += sorted({said for form in set(forms) if (said := describe(form))})
    if examples := [(own, name) for own, (name, _) in zip(tables, named, strict=True) if name]:
        notes.append(f"the instrument of {examples[0][0].short_name} is {examples[0][1]}")
    return Columns(
        tables=[
            MappedTable(table, own, name)
            for table, own, (name, _) in zip(tables, layouts, named, strict=True)
        ],
        clock=choose_clock(dict(zip(forms, tables, strict=True)), tz),
        numbers=NumberFormat(spec.decimal, spec.na_values or ()),
        features=features,
        log1p=_choose_log1p(window.log1p, features, first),
        values=values,
        factor=values.index(adjust) if adjust else None,
        prices=tuple(
            n for n, own in enumerate(values) if adjust and own != adjust and is_price(own)
        ),
        day_pattern=day_pattern(times, forms),
        time=" and ".join(first.names[n] or "the first column" for n in first.time),
        instrument=named[0][1],
    )


def _notes(
    headers: Sequence[Header], values: Sequence[str], spec: FormatSpec, adjust: str | None
) -> list[str]:
    renamed = {
        f"{header.table.schema.names[position]!r} as {name}": None
        for header in headers
        for name, position in header.positions.items()
        if name in values
        and column_names.folded(name) != column_names.folded(header.table.schema.names[position])
    }
    notes = [f"columns are read under other names: {listed(renamed)}"] if renamed else []
    wanted = {pair.rpartition("=")[0] for pair in spec.rename or ()}
    if unused := sorted(wanted.difference(*(own.renamed for own in headers))):
        notes.append(f"--rename names columns that no source has: {listed(unused)}")
    factors = [
        name
        for name in headers[0].positions
        if column_names.folded(name) in column_names.FACTOR_NAMES
    ]
    if adjust:
        notes.append(f"{adjust} multiplies {listed(own for own in values if is_price(own))}")
    elif factors:
        notes.append(f"prices are as written; if they are raw, --adjust {factors[0]} adjusts them")
    return notes


def _default_features(
    headers: Sequence[Header], adjust: str | None, notes: list[str]
) -> tuple[str, ...]:
    """Numeric anywhere, or a price or size: a table in which such a column is not is an error."""
    chosen: dict[str, bool] = {}
    spelled: dict[str, str] = {}
    for header in headers:
        for name, position in header.positions.items():
            kind = header.types[position]
            if (
                name not in chosen
                and spelled.get(column_names.folded(name), name) not in header.positions
            ):
                name = spelled.get(column_names.folded(name), name)
            spelled.setdefault(column_names.folded(name), name)
            if pa.types.is_null(kind):  # in text, only so far
                wanted = not header.table.typed
            else:
                wanted = is_number(kind) or name in SPELLINGS
            wanted = wanted and column_names.is_value(name) and name != adjust
            chosen[name] = chosen.get(name, False) or wanted
    if not any(chosen.values()):
        raise InputError(
            f"{headers[0].table.name} has no numeric column to make windows from "
            f"(it has {listed(headers[0].names)}); convert the prices to numbers"
        )
    if others := [name for name, wanted in chosen.items() if not wanted and name != adjust]:
        notes.append(f"columns that are not numeric values were left out: {listed(others)}")
    return tuple(name for name, wanted in chosen.items() if wanted)


def _choose_log1p(
    wanted: Sequence[str] | None, features: Sequence[str], header: Header
) -> tuple[str, ...]:
    if wanted is None:
        return tuple(filter(is_size, features))
    chosen = [name if name in features else header.standard_name(name) for name in wanted]
    if unknown := [name for name in chosen if name not in features]:
        raise SettingsError(
            f"--log1p names {listed(unknown)}, but the features are {listed(features)}; "
            "choose among those"
        )
    return tuple(name for name in features if name in chosen)
