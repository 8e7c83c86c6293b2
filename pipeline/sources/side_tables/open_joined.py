"""Open the side tables of `--join`, and find their time, instrument and value columns."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from barstore.errors import InputError, SettingsError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.settings.join_options import JoinSpec
from barstore.pipeline.sources.open_sources import open_sources
from barstore.pipeline.sources.parsing import column_names
from barstore.pipeline.sources.parsing.detect_time_format import time_formats
from barstore.pipeline.sources.parsing.time_columns import TimeFormat
from barstore.pipeline.sources.scan.column_map import format_notes, instruments_of
from barstore.pipeline.sources.scan.column_roles import Header
from barstore.pipeline.sources.side_tables.side_table import find_columns
from barstore.pipeline.sources.table import Table, is_number, is_text, without_advice

_ANNOUNCEMENT_NAMES = ("anndate", "announcedate", "pubdate", "publishdate", "knownat", "公告日期")
"""Names of the day on which a figure became public, as opposed to the period that it is for."""
_OTHER_DATE_NAMES = ("asof", "asofdate", "effectivedate", *column_names.FIRST_DAY_NAMES)


@dataclass(frozen=True)
class SideFile:
    """One file or frame of a side table, with the positions of its columns."""

    table: Table
    time: tuple[int, ...]  # empty if the table has no date
    time_format: TimeFormat | None
    instrument: int | str | None  # a column, the instrument of every row, or None for all
    values: Mapping[str, int]


@dataclass(frozen=True)
class SideSource:
    """A side table whose rows have not been read yet."""

    spec: JoinSpec
    name: str  # with the flag, for messages
    files: list[SideFile]
    columns: tuple[str, ...]
    text: frozenset[str]  # those of the columns that hold groups
    na_values: tuple[str, ...]
    notes: tuple[str, ...]
    doubtful_date: str | None  # the time column, if its name may not mean when a row was known

    def only(self, columns: Collection[str]) -> Self:
        """Return the table with only those of its columns."""
        kept = tuple(name for name in self.columns if name in columns)
        return replace(self, columns=kept, text=self.text.intersection(kept))


def open_side_table(spec: JoinSpec, bars: FormatSpec, option: str = "--join") -> SideSource:
    """Open one side table. Options of the `bars` that name columns apply if it has them."""
    name, notes = f"{option} {spec.name}", list[str]()
    if spec.source is None:
        raise SettingsError(
            f"the side table with {listed(spec.columns or ())} was a frame, which is not "
            f"recorded; give it again with {option}"
        )
    form = FormatSpec(na_values=bars.na_values, int96=bars.int96)
    try:
        opened = open_sources(spec.source, form, (), notes, notes, text_rows=True).tables
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    if not (tables := [table for table in opened if table.rows]):
        raise InputError(f"{name} has no rows; check what wrote it")
    by_schema = {id(table.schema): table for table in reversed(tables)}
    known = {key: _header(table, bars, option) for key, table in by_schema.items()}
    headers = [known[id(table.schema)] for table in tables]
    formats = _time_formats(tables, headers, bars.time_format, name)
    if spec.at is not None and not formats:
        raise SettingsError(f"{name} has no date for @{spec.at:%H:%M} to apply to; drop the time")
    instruments = _instruments(tables, headers, formats, name)
    positions = {header: _value_positions(header, spec.prefix) for header in known.values()}
    files = [
        SideFile(table, header.time, formats[n] if formats else None, instrument, positions[header])
        for n, (table, header, instrument) in enumerate(
            zip(tables, headers, instruments, strict=True)
        )
    ]
    if not (columns := tuple({key: None for each in reversed(positions.values()) for key in each})):
        raise InputError(
            f"{name} has no column of numbers or text to join (it has "
            f"{listed(headers[0].names)}); add one"
        )
    text = {k for h, found in positions.items() for k, n in found.items() if is_text(h.types[n])}
    notes = [note for note in notes if "separated" not in note] + format_notes(formats)
    usual = [*column_names.TIME_NAMES, *_ANNOUNCEMENT_NAMES, *_OTHER_DATE_NAMES]
    usual += map(column_names.folded, (bars.time_column or "").split(","))
    dates = [
        headers[0].names[n] for n in headers[0].time if n not in find_columns(tables[0], usual)
    ]
    doubtful = next((date for date in dates[:1] if not column_names.is_index(date)), None)
    blanks = form.na_values or ()
    return SideSource(spec, name, files, columns, frozenset(text), blanks, (*notes,), doubtful)


def without_repeated_columns(
    sources: Sequence[SideSource], of_bars: Collection[str], warnings: list[str]
) -> list[SideSource]:
    """Leave out each column whose name the bars or an earlier table has, with a warning."""
    taken, result = set(map(column_names.folded, of_bars)), []
    for source in sources:
        repeated = [name for name in source.columns if column_names.folded(name) in taken]
        if repeated:
            problem = f"{source.name} has {listed(repeated)}, like the bars or an earlier table"
            advice = (
                f"to use both, give the table a prefix: with other={source.spec.name}, its column "
                f"is called other_{repeated[0]}"
            )
            if len(repeated) == len(source.columns):
                raise SettingsError(f"{problem}; {advice}. Give one table's files as a folder")
            warnings.append(f"{problem}, so that is not joined; {advice}")
        result.append(source.only(set(source.columns) - set(repeated)))
        taken.update(map(column_names.folded, source.columns))
    return result


def _header(table: Table, bars: FormatSpec, option: str) -> Header:
    """Return the roles of a table's columns. Unlike bars, it may have no time."""
    if table.headerless:
        raise InputError(f"{option} {table.name} has no header; add a line that names its columns")
    plain, names = Header(table, FormatSpec()), table.schema.names
    time = next((names[n] for n in find_columns(table, _ANNOUNCEMENT_NAMES)), None)
    if bars.time_column and all(map(plain.named, bars.time_column.split(","))):
        time = time or bars.time_column
    instrument = bars.instrument_column if plain.named(bars.instrument_column or "\0") else None
    header = Header(table, FormatSpec(time_column=time, instrument_column=instrument))
    try:
        header.time  # noqa: B018 (raises if there is none)
    except InputError as error:
        if find_columns(table, column_names.TIME_NAMES):
            advice = "keep only the one from which a row is known"
            raise InputError(f"{option} {without_advice(error)}; {advice}") from None
        header.time = tuple(find_columns(table, _OTHER_DATE_NAMES)[:1])
    return header


def _time_formats(
    tables: list[Table], headers: list[Header], of_bars: str | None, name: str
) -> list[TimeFormat]:
    """Return each table's time format. The bars' `--time-format` serves if detection fails."""
    if not any(dated := [bool(header.time) for header in headers]):
        return []
    if not all(dated):
        undated = tables[dated.index(False)].name
        raise InputError(f"{name} has dates, but its file {undated} has none; leave that out")
    columns = [(table, header.time) for table, header in zip(tables, headers, strict=True)]
    with suppress(InputError):
        return time_formats(columns, None)
    return time_formats(columns, of_bars)


def _instruments(
    tables: list[Table], headers: list[Header], formats: list[TimeFormat], name: str
) -> list[int | str | None]:
    """Return where each table has its instrument. Paths count only if they name several."""
    columns: list[int | str | None] = [header.instrument for header in headers]
    if None not in columns:
        return columns
    with suppress(InputError):
        if formats:
            named = instruments_of(tables, headers, formats, FormatSpec())
            found = [
                n if path is None else path for (path, _), n in zip(named, columns, strict=True)
            ]
            origin = named[0][1]
            if len(set(found)) > 1 or not origin.startswith(("file n", "folder n", "nowhere")):
                return found
    if len(set(columns)) > 1:
        lacking = tables[columns.index(None)].name
        raise InputError(f"{name} has instruments, but its file {lacking} has none; leave that out")
    return columns


def _value_positions(header: Header, prefix: str | None) -> dict[str, int]:
    """Return the columns of numbers and text by name. Names are kept as they are written."""
    positions: dict[str, int] = {}
    for n, (name, kind) in enumerate(zip(header.names, header.types, strict=True)):
        usable = is_number(kind) or is_text(kind) or kind in (pa.bool_(), pa.null())
        is_key = n in header.time or n == header.instrument
        if not usable or is_key or not column_names.is_value(name):
            continue
        if positions.setdefault(f"{prefix}_{name}" if prefix else name, n) != n:
            raise InputError(f"{header.table.name} has two columns named {name!r}; rename one")
    return positions
