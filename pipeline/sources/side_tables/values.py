"""Read a table of date, instrument and one number: the labels of `--labels`, or scores."""

import re
from bisect import bisect_right
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.sources.formats.dataframes import table_of
from barstore.pipeline.sources.formats.text_decoding import Content
from barstore.pipeline.sources.parsing.column_names import INSTRUMENT_NAMES, TIME_NAMES
from barstore.pipeline.sources.parsing.detect_time_format import describe, time_formats
from barstore.pipeline.sources.parsing.numbers import NumberFormat, decimal_mark
from barstore.pipeline.sources.parsing.time_columns import TimeFormat, check_filled
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.side_tables import side_table
from barstore.pipeline.sources.table import (
    Block,
    CellError,
    Request,
    Table,
    as_text,
    is_text,
    without_advice,
)
from barstore.store.base.arrow_numpy import to_numpy
from barstore.store.base.units import Floats, Ints
from barstore.store.format.manifest import TAIL
from barstore.store.reader import Store
from barstore.store.tail import Tail
from barstore.store.time.clock import Clock, is_zone
from barstore.store.value_table import FORMULA, ValueTable

_DATE_AND_HOUR = r"\d{4}[-/.]?\d\d[-/.]?\d\d[ T]\d\d"
_YEAR_FIRST = re.compile(rf"\d{{4}}[-/.]?\d\d[-/.]?\d\d|{_DATE_AND_HOUR}(:[\d:.]+)?")
_BLANK_IN_ANY_CASE = r"(?i)^(na|n/a|#n/a|null|none)$"
_TIME_ADVICE = "make it a local date such as 2024-03-01 or 2024-03-01 10:30"


def read_value_table(
    source: object,
    value_names: tuple[str, ...],
    *,
    by_day: bool = False,
    clock: Clock | None = None,
    time_format: str | None = None,
) -> ValueTable:
    """Read a file or a frame into memory, for look-up by time and instrument.

    The value column is the first of `value_names` that the table has. With `by_day`, the time
    of day is ignored. `time_format` applies only to dates that do not start with the year.
    With a `clock`, the hour that it repeats may have two values for an instrument and time.
    The result's `notes` say which lines were skipped and what was assumed.
    """
    table, request, block = _load(source, value_names)
    time, instrument, value = request.positions
    notes = [note for note in table.assumptions if "separated" not in note]
    notes += request.skipped.sentences("line")
    try:
        with table.locating_errors(block, [time]):
            stamps = _read_times(table, time, block.columns[0], time_format, notes)
    except InputError as error:
        raise InputError(f"{without_advice(error)}; {_TIME_ADVICE}") from None
    with table.locating_errors(block, [instrument]):
        encoded = _read_instruments(block.columns[1]).dictionary_encode()
    with table.locating_errors(block, [value]):
        values = _read_numbers(block.columns[2], notes)
    return ValueTable.from_rows(
        table.name,
        encoded.dictionary.to_pylist(),
        (stamps, to_numpy(encoded.indices, np.int32), values),
        by_day=by_day,
        clock=clock,
        value_name=table.schema.names[value],
        place=block.place,
        notes=tuple(f"{table.name}: {note}" for note in notes),
    )


def clock_of(store: Store) -> Clock | None:
    """Return the clock of a store's local times, or None if its bars had no zone or offset."""
    if (zone := store.manifest.report.get("zone")) and is_zone(zone):
        return Clock(zone)
    offsets = Tail.read(store).state.offsets if zone and TAIL in store.manifest.files else []
    return UtcOffsets({(d, o): (a, b, "") for d, o, a, b in offsets}).clock() if offsets else None


def _load(source: object, value_names: tuple[str, ...]) -> tuple[Table, Request, Block]:
    """Read the three columns of a frame or a file.

    Ignored columns must not stop a CSV file from being read. One that holds lists such as `1,2,3`
    can mislead the detection of the separator, and one that holds notes may have line breaks. So
    after a failure, each usual separator is tried, and then joined lines. If all fail, the first
    error is raised.
    """
    if table := table_of(source, "the DataFrame"):
        return _read_all(table, value_names)
    errors, table = [], None
    for content, separator in product((Content, side_table.JoinedLines), (None, *",;\t|")):
        try:
            table = side_table.open_file(Path(str(source)), separator, content)
            if content is not Content:
                table.assumptions += ("line breaks inside quoted cells are read as spaces",)
            return _read_all(table, value_names)
        except InputError as error:
            problem = re.sub(f"^{re.escape(str(source))} ", "it ", without_advice(error))
            advice = f"it must be a Parquet or CSV file of date, instrument and {value_names[0]}"
            unreadable = InputError(f"cannot read {source} ({problem}); {advice}")
            errors.append(error if table else unreadable)
    raise errors[0]


def _choose_column(table: Table, names: tuple[str, ...], plain_count: int) -> int:
    """Return the position of the one column that has the best of `names`.

    An exact match for one of the first `plain_count` names wins over a loose one, so that
    `label` is preferred to `value (usd)`.
    """
    exact = [name.strip().lower() for name in table.schema.names]
    found = [exact.index(name) for name in names[:plain_count] if name in exact]
    found = found or side_table.find_columns(table, names)
    if not found or exact.count(exact[found[0]]) > 1:
        raise InputError(
            f"{table.name} needs one column named {names[0]!r} (it has "
            f"{listed(table.schema.names)}); rename yours, or add a header line"
        )
    return found[0]


def _read_all(table: Table, value_names: tuple[str, ...]) -> tuple[Table, Request, Block]:
    """Read time, instrument and value as one block, so that each is parsed one way throughout."""
    keys = [_choose_column(table, names, 4) for names in (TIME_NAMES, INSTRUMENT_NAMES)]
    value = _choose_column(table, value_names, len(value_names))
    request = Request((*keys, value), batch_rows=1 << 30)
    if not (blocks := list(table.blocks(request)) if table.rows else []):
        raise InputError(f"{table.name} has no rows; check what wrote it")
    starts = [0, *accumulate(len(block.columns[0]) for block in blocks)]
    places = [block.place for block in blocks]

    def place(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return places[number](row - starts[number])

    columns = []
    for parts in zip(*(block.columns for block in blocks), strict=True):
        column = pa.chunked_array(parts)
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not table.typed:  # `predict` writes an apostrophe before what looks like a formula
            column = pc.replace_substring_regex(column, f"^'({FORMULA})", r"\1")
        columns.append(column.combine_chunks())
    return table, request, Block(columns, place)


def _read_times(
    table: Table, position: int, column: pa.Array, wanted: str | None, notes: list[str]
) -> Ints:
    """Return local times. Epoch numbers and text in UTC raise: their local day is unknown."""
    if pa.types.is_timestamp(kind := column.type) or pa.types.is_date(kind):
        return side_table.local_times(column, TimeFormat("native", getattr(kind, "tz", None)))
    if _YEAR_FIRST.fullmatch(str(column[0]).strip()):
        text = pc.utf8_trim_whitespace(as_text(column))
        text = pc.replace_substring_regex(text, f"^({_DATE_AND_HOUR})$", r"\1:00")
        return side_table.local_times(text, TimeFormat("text", None, "ymd"))
    [time_format] = time_formats([(table, (position,))], wanted)
    if time_format.zone in ("UTC", "+00:00"):
        raise CellError(0, f"holds {str(column[0])!r}, which is in UTC; {_TIME_ADVICE}")
    notes += filter(None, [describe(time_format)])
    notes += ["times are read as local, without their offsets"] * bool(time_format.zone)
    return side_table.local_times(column, time_format)


def _read_instruments(column: pa.Array) -> pa.Array:
    if column.null_count:
        check_filled(column)
    if not (is_text(column.type) or pa.types.is_integer(column.type)):
        raise CellError(0, f"has type {column.type}; make it text")
    return as_text(column)


def _read_numbers(column: pa.Array, notes: list[str]) -> Floats:
    """Return floats, with NaN for blank and infinite values.

    The decimal mark is detected from this column alone, because other columns are ignored.
    """
    decimal = None
    if is_text(column.type):
        column = pc.utf8_trim_whitespace(as_text(column))
        column = pc.replace_substring_regex(column, _BLANK_IN_ANY_CASE, "")
        marked = column.filter(pc.match_substring_regex(column, "[.,]"))
        if decimal_mark(marked[:1000].to_pylist()) == ",":
            decimal = ","
            notes.append("numbers have a decimal comma")
    try:
        numbers = column if is_text(column.type) else column.cast(pa.float64(), safe=False)
        values = NumberFormat(decimal).floats(numbers)
    except CellError as error:
        example = f"-0{decimal or '.'}25"
        problem = f"holds {str(column[error.row])[:60]!r}; make it a number such as {example}"
        raise CellError(error.row, problem) from None
    except pa.ArrowException:
        raise CellError(0, f"has type {column.type}; make it a number") from None
    return np.where(np.isfinite(values), values, np.nan)
