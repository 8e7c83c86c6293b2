"""Map the columns of all tables to one set of features, on one clock."""

import datetime as dt
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import pyarrow as pa

from barstore.errors import InputError, SettingsError
from barstore.formatting import listed
from barstore.pipeline.settings.build_options import WindowSpec
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.parsing import column_names, detect_time_format
from barstore.pipeline.sources.parsing.column_names import SPELLINGS, folded
from barstore.pipeline.sources.parsing.numbers import NumberFormat
from barstore.pipeline.sources.parsing.path_dates import FirstDate
from barstore.pipeline.sources.parsing.shared_clock import choose_clock
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.scan.instrument_from_path import InstrumentNamer, download_notes
from barstore.pipeline.sources.table import CellError, Table, is_number
from barstore.store.base.arrow_numpy import from_texts
from barstore.store.format.feature_kinds import is_price, is_size
from barstore.store.time.clock import Clock


@dataclass(frozen=True)
class ColumnPositions:
    """The columns to read from a table. Positions are used because DuckDB ignores case."""

    schema_id: int
    time: tuple[int, ...]  # one column, or a date and a time of day
    time_format: TimeFormat
    instrument: int | None  # None when the path names the instrument
    values: tuple[int, ...]  # in the order of `Columns.values`

    @property
    def positions(self) -> tuple[int, ...]:
        """All of the positions: the time, the instrument if it has a column, then the values."""
        return (*self.time, *([] if self.instrument is None else [self.instrument]), *self.values)


@dataclass(frozen=True, slots=True)
class MappedTable:
    """A table, with the columns to read from it."""

    table: Table
    layout: ColumnPositions
    instrument: str | None  # of every row, if no column holds it


@dataclass(frozen=True, kw_only=True)
class Columns:
    """All that a scan needs to read every table as bars with the same values."""

    tables: list[MappedTable]
    clock: Clock
    numbers: NumberFormat
    features: tuple[str, ...]
    log1p: tuple[str, ...]
    values: tuple[str, ...]  # the features, then the columns that only labels and --adjust need
    factor: int | None  # the position of the --adjust column in `values`
    prices: tuple[int, ...]  # the positions in `values` that the scan multiplies by the factor
    day_pattern: str | None  # a --time-format that records the detected order of day and month
    nights_moved: bool = False  # True if --sql has already given night bars their true dates
    unhashed: frozenset[str] = frozenset()  # values that vary with how much history --sql is given
    computed: frozenset[str] = frozenset()  # values that --sql defines, which may not be prices
    time: str  # the name of the time column in the first table, for the summary
    instrument: str  # where the first table's instrument was found, for the summary

    @property
    def total_rows(self) -> int:
        """The number of rows in all tables. It is an estimate unless each table is `counted`."""
        return sum(mapped.table.rows for mapped in self.tables)

    @property
    def all_parquet(self) -> bool:
        """Whether every table is Parquet, so that reading fewer columns or days saves time."""
        return all(isinstance(mapped.table, ParquetTable) for mapped in self.tables)

    @property
    def has_trading_dates(self) -> bool:
        """Whether the time is in two columns, of which the date is named as the trading day."""
        date, joined, _ = self.time.partition(" and ")
        return bool(joined) and folded(date) in column_names.TRADING_DAY_NAMES

    @property
    def close(self) -> int | None:
        """The position of the close in `values`, or None if the bars have none."""
        return self.place("close")

    def place(self, name: str) -> int | None:
        """Return the position of a column in `values`, or None if it is not read."""
        return self.values.index(name) if name in self.values else None

    def like_store(self, values: Collection[str]) -> "Columns":
        """Return these columns without a close such as `AAPL.close`, if a store's `values` lack it.

        Earlier releases did not take that column for the close, so their stores have none.
        """
        close = self.close
        if close is None or "close" in {*values, *self.features}:
            return self
        if not column_names.affixes(self.tables[0].table.schema.names):
            return self

        @cache
        def narrowed(layout: ColumnPositions) -> ColumnPositions:
            return replace(layout, values=layout.values[:close] + layout.values[close + 1 :])

        return replace(
            self,
            tables=[replace(mapped, layout=narrowed(mapped.layout)) for mapped in self.tables],
            values=self.values[:close] + self.values[close + 1 :],
            factor=None if self.factor is None else self.factor - (self.factor > close),
            prices=tuple(n - (n > close) for n in self.prices if n != close),
        )


def headers_of(tables: Sequence[Table], spec: FormatSpec) -> list[Header]:
    """Return the header of each table. Tables with the same schema share one."""
    known: dict[tuple[int, bool], Header] = {}
    for table in tables:
        if (key := (id(table.schema), table.instrument is None)) not in known:
            known[key] = Header(table, spec)
    return [known[id(table.schema), table.instrument is None] for table in tables]


def instruments_of(
    tables: Sequence[Table],
    headers: list[Header],
    formats: list[TimeFormat],
    spec: FormatSpec,
    known: Collection[str] = (),
) -> list[tuple[str | None, str]]:
    """Return each table's instrument (None if a column holds it), and where it was found."""
    by_folder = all(header.instrument is None for header in headers)
    clues: dict[Table, tuple[FirstDate, str | None]] = {
        table: (cache(partial(_first_date, table, header, time_format)), header.affix_instrument)
        for table, header, time_format in zip(tables, headers, formats, strict=True)
        if header.instrument is None
    }
    named = InstrumentNamer(spec, tables, known, by_folder=by_folder).names(clues)
    return [
        named[table] if header.instrument is None else (None, header.names[header.instrument])
        for table, header in zip(tables, headers, strict=True)
    ]


def _first_date(table: Table, header: Header, time_format: TimeFormat) -> dt.date:
    cells = [
        table.head(n)[:1] if table.typed else from_texts([table.first(n)]) for n in header.time
    ]
    try:
        times, offsets = time_format.read(cells, Clock(None))
    except CellError:
        return dt.date(1, 1, 1)  # the scan will report the bad value with its row
    day: dt.date = (times if offsets is None else times + offsets).astype("M8[us]")[0].item().date()
    return day


def format_notes(formats: Sequence[TimeFormat]) -> list[str]:
    """Return a note for each assumption that these time formats make."""
    return sorted(set(filter(None, map(detect_time_format.describe, set(formats)))))


def map_columns(
    tables: Sequence[Table],
    spec: FormatSpec,
    window: WindowSpec,
    *,
    tz: str | None,
    adjust: str | None,
    keep_names: bool,
    notes: list[str],
    known: Collection[str] = (),
) -> Columns:
    """Choose the features, and find their columns, the time and the instrument in each table.

    With `keep_names`, the features keep the names in `window`, as an earlier store has them.
    Otherwise they get their standard names. Assumptions are added to `notes`. `known` are the
    instruments of the store that the bars are for, if there is one.
    """
    headers = headers_of(tables, spec)
    distinct, first = list(dict.fromkeys(headers)), headers[0]
    time_columns = [(table, header.time) for table, header in zip(tables, headers, strict=True)]
    formats = detect_time_format.time_formats(time_columns, spec.time_format)
    if adjust and (adjust := first.standard_name(adjust)) not in first.positions:
        raise first.lacks(f"column {adjust!r}", "give --adjust the column of factors")
    if (features := window.features) is None:
        features = _default_features(distinct, adjust, notes)
    else:
        features = features if keep_names else tuple(map(first.standard_name, features))
        if repeated := {name for name in features if features.count(name) > 1}:
            raise SettingsError(f"--features names {listed(repeated)} twice; name each once")
    replace(window, features=features)  # raises if there are too many, before any work on each
    has_close = any("close" in header.positions for header in distinct)
    for header, name in product(distinct, window.label_columns):
        if name not in header.positions:
            raise header.lacks(f"column {name!r}", f"--label {window.label} needs it")
    extras = [*["close"] * has_close, *window.label_columns, *([adjust] if adjust else [])]
    values = tuple(dict.fromkeys([*features, *extras]))
    prices = [name for name in values if adjust and name != adjust and is_price(name)]

    @cache
    def layout(header: Header, time_format: TimeFormat) -> ColumnPositions:
        schema_id, positions = id(header.table.schema), tuple(map(header.value_position, values))
        return ColumnPositions(schema_id, header.time, time_format, header.instrument, positions)

    layouts = list(map(layout, headers, formats))
    instruments, origins = zip(*instruments_of(tables, headers, formats, spec, known), strict=True)
    mapped = list(map(MappedTable, tables, layouts, instruments))
    notes += _column_notes(distinct, values, spec, adjust) + format_notes(formats)
    if example := next((each for each in mapped if each.instrument), None):
        notes.append(f"the instrument of {example.table.short_name} is {example.instrument}")
        notes += download_notes({name for name in instruments if name})
    return Columns(
        tables=mapped,
        clock=choose_clock(dict(zip(formats, tables, strict=True)), tz),
        numbers=NumberFormat(spec.decimal, spec.na_values or ()),
        features=features,
        log1p=_choose_log1p(window.log1p, features, first),
        values=values,
        factor=values.index(adjust) if adjust else None,
        prices=tuple(map(values.index, prices)),
        day_pattern=detect_time_format.day_pattern(time_columns, formats),
        computed=tables[0].computed,
        time=" and ".join(first.names[n] or "the first column" for n in first.time),
        instrument=origins[0],
    )


def _column_notes(
    headers: Sequence[Header], values: Sequence[str], spec: FormatSpec, adjust: str | None
) -> list[str]:
    """Return notes on renamed columns, unused `--rename` pairs and price adjustment."""
    renamed = {
        f"{header.table.schema.names[position]!r} as {name}": None
        for header in headers
        for name, position in header.positions.items()
        if name in values and folded(name) != folded(header.table.schema.names[position])
    }
    notes = [f"columns are read under other names: {listed(renamed)}"] if renamed else []
    if len(affixes := column_names.affixes(headers[0].names)) > 1 and "close" not in values:
        close = next(n for n in headers[0].names if re.search("(?i)close|收盘", n))
        notes.append(
            f"the columns hold {len(affixes)} sets of prices; give each instrument its own rows, "
            f"or choose the close for the labels, as with --rename {shlex.quote(f'{close}=close')}"
        )
    wanted = {pair.rpartition("=")[0] for pair in spec.rename or ()}
    if unused := sorted(wanted.difference(*(header.renamed for header in headers))):
        notes.append(f"--rename names columns that no source has: {listed(unused)}")
    factors = [name for name in headers[0].positions if folded(name) in column_names.FACTOR_NAMES]
    if adjust:
        notes.append(f"{adjust} multiplies {listed(name for name in values if is_price(name))}")
    elif factors:
        notes.append(f"prices are as written; if they are raw, --adjust {factors[0]} adjusts them")
    return notes


def _default_features(
    headers: Sequence[Header], adjust: str | None, notes: list[str]
) -> tuple[str, ...]:
    """Return the columns that are numeric in any table, or are named as a price or volume.

    If another table holds something else in such a column, the scan raises an error.
    """
    chosen: dict[str, bool] = {}
    first_spelling: dict[str, str] = {}
    for header in headers:
        for name, position in header.positions.items():
            earlier = first_spelling.setdefault(folded(name), name)
            if name not in chosen and earlier not in header.positions:
                name = earlier
            if pa.types.is_null(kind := header.types[position]):
                wanted = not header.table.typed  # in a text file, later rows may have values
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
    """Return the features that `--log1p` names, or by default those that are sizes."""
    if wanted is None:
        return tuple(filter(is_size, features))
    chosen = [name if name in features else header.standard_name(name) for name in wanted]
    if unknown := [name for name in chosen if name not in features]:
        raise SettingsError(
            f"--log1p names {listed(unknown)}, but the features are {listed(features)}; "
            "choose among those"
        )
    return tuple(name for name in features if name in chosen)
