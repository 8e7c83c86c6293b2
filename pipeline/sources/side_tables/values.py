"""Read a table of date, instrument and one number: the labels of `--labels`, or scores."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.pipeline.settings.format_options import FormatSpec
from barstore.pipeline.sources.formats.dataframes import as_one_array, table_of
from barstore.pipeline.sources.formats.text_decoding import Content
from barstore.pipeline.sources.parsing.column_names import INSTRUMENT_NAMES, TIME_NAMES
from barstore.pipeline.sources.parsing.detect_time_format import describe, time_formats
from barstore.pipeline.sources.parsing.numbers import NumberFormat, decimal_mark
from barstore.pipeline.sources.parsing.time_columns import TimeFormat, check_filled
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.scan.column_roles import Header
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
from barstore.store.base.units import DAY, Floats, Ints
from barstore.store.format.manifest import TAIL
from barstore.store.reader import Store
from barstore.store.tail import Tail
from barstore.store.time.clock import Clock, is_zone
from barstore.store.value_table import FORMULA

_DATE_AND_HOUR = r"\d{4}[-/.]?\d\d[-/.]?\d\d[ T]\d\d"
_YEAR_FIRST = re.compile(rf"\d{{4}}[-/.]?\d\d[-/.]?\d\d|{_DATE_AND_HOUR}(:[\d:.]+)?")
_BLANK_IN_ANY_CASE = r"(?i)^(na|n/a|#n/a|null|none)$"
_TIME_ADVICE = "make it a local date such as 2024-03-01 or 2024-03-01 10:30"
_ISO = TimeFormat("text", None, "ymd")
_INSTRUMENT_NAMES = (*INSTRUMENT_NAMES, "asset")  # alphalens calls it that

_Batches = Iterator[tuple[Table, Request, int, Block]]
"""Blocks of the three columns, each with its table and the number of its first row."""


class ValueRows(NamedTuple):
    """Consecutive rows of a table."""

    first: int  # the number of the first row. If it is 0 again, the earlier rows are withdrawn
    stamps: Ints  # local times in microseconds
    ids: NDArray[np.int32]  # the values of `ValueReader.instruments`
    values: Floats  # NaN where the value was blank or infinite


class ValueReader:
    """Reads a file or a frame in batches. Its first batch shows how times and numbers are written.

    The value column is the first of `value_names` that the table has. `time_format` applies only
    to dates that do not start with the year. Times that have a zone, and are more than dates, are
    converted to the exchange's `zone` if it is known.
    """

    name: str
    value_name: str
    instruments: dict[str, int]  # from name to id, in order of first appearance

    def __init__(
        self,
        source: object,
        value_names: tuple[str, ...],
        time_format: str | None = None,
        zone: str | None = None,
    ) -> None:
        self._source, self._value_names, self._wanted_format = source, value_names, time_format
        self._zone = zone if zone and is_zone(zone) else None

    def batches(self, rows: int) -> Iterator[ValueRows]:
        """Yield batches of about `rows` rows."""
        for table, request, first, block in _load(self._source, self._value_names, rows):
            if not first:
                self._begin(table, request)
            self._firsts.append(first)
            self._places.append(block.place)
            *time, instrument, value = request.positions
            try:
                with table.locating_errors(block, time):
                    stamps = self._read_times(block.columns[:-2])
            except InputError as error:
                raise InputError(f"{without_advice(error)}; {_TIME_ADVICE}") from None
            with table.locating_errors(block, [instrument]):
                ids = self._read_instruments(block.columns[-2])
            with table.locating_errors(block, [value]):
                values = self._read_numbers(block.columns[-1])
            yield ValueRows(first, stamps, ids, values)

    def place(self, row: int) -> str:
        """Return where a row is, such as "line 12"."""
        return _place(self._firsts, self._places, row)

    @property
    def notes(self) -> tuple[str, ...]:
        """Which lines were skipped and what was assumed, in the rows read so far."""
        notes = [note for note in self._table.assumptions if "separated" not in note]
        notes += [*self._request.skipped.sentences("line"), *self._notes]
        notes += ["numbers have a decimal comma"] * (self._decimal == ",")
        return tuple(f"{self.name}: {note}" for note in notes)

    def _begin(self, table: Table, request: Request) -> None:
        self._table, self._request, self.instruments = table, request, {}
        self.name, self.value_name = table.name, table.schema.names[request.positions[-1]]
        self._firsts: list[int] = []
        self._places: list[Callable[[int], str]] = []
        self._notes: list[str] = []
        self._format: TimeFormat | None = None
        self._decimal: str | None = None
        self._converts = self._has_thousands = False

    def _read_times(self, columns: list[pa.Array]) -> Ints:
        """Return local times, from one column or from a date and a time of day."""
        columns, is_first = list(map(_decoded, columns)), self._format is None
        self._format = form = self._format or self._detect_format(columns)
        if form is _ISO:
            column = pc.utf8_trim_whitespace(as_text(columns[0]))
            columns = [pc.replace_substring_regex(column, f"^({_DATE_AND_HOUR})$", r"\1:00")]
        elif form.kind == "native" and not pa.types.is_temporal(columns[0].type):
            raise CellError(0, "is the first of some rows that are not all dates")
        times, written = side_table.read_times(columns, form)
        if is_first and form.zone:
            has_times = bool((written % DAY).any())
            self._converts = has_times and self._zone is not None
            if form.kind != "native" and not self._converts:
                if has_times and form.zone in ("UTC", "+00:00"):  # the local day is unknown
                    problem = f"holds {str(columns[0][0])!r}, which is in UTC"
                    raise CellError(0, f"{problem}; {_TIME_ADVICE}")
                self._notes.append("times are read as local, without their offsets")
        return Clock(self._zone).local(times) if self._converts else written

    def _detect_format(self, columns: list[pa.Array]) -> TimeFormat:
        if len(columns) == 1:
            if pa.types.is_timestamp(kind := columns[0].type) or pa.types.is_date(kind):
                return TimeFormat("native", getattr(kind, "tz", None))
            if _YEAR_FIRST.fullmatch(str(columns[0][0]).strip()):
                return _ISO
        [found] = time_formats([(self._table, self._request.positions[:-2])], self._wanted_format)
        self._notes += filter(None, [describe(found)])
        return found

    def _read_instruments(self, column: pa.Array) -> NDArray[np.int32]:
        if column.null_count:
            check_filled(column)
        encoded = pa.types.is_dictionary(column.type)
        kind = column.type.value_type if encoded else column.type
        if not (is_text(kind) or pa.types.is_integer(kind)):
            raise CellError(0, f"has type {kind}; make it text")
        column = column if encoded else as_text(column).dictionary_encode()
        texts, codes = as_text(column.dictionary), column.indices.cast(pa.int32())
        if not self._table.typed:  # `predict` writes an apostrophe before a name like a formula
            texts = pc.replace_substring_regex(texts, f"^'({FORMULA})", r"\1")
        names, known = texts.to_pylist(), self.instruments
        if not known.keys() >= set(names):
            for code in pc.unique(codes).to_pylist():  # a dictionary may have unused names
                known.setdefault(names[code], len(known))
        ids = np.array([known.get(name, -1) for name in names], np.int32)
        return ids.take(to_numpy(codes, np.int32))

    def _read_numbers(self, column: pa.Array) -> Floats:
        """Return floats, with NaN for blank and infinite values.

        The decimal mark is detected from this column alone, because other columns are ignored.
        """
        if is_text((column := _decoded(column)).type):
            column = pc.utf8_trim_whitespace(as_text(column))
            column = pc.replace_substring_regex(column, _BLANK_IN_ANY_CASE, "")
            if not self._decimal:
                marked = column.filter(pc.match_substring_regex(column, "[.,]"))[:1000].to_pylist()
                self._decimal = decimal_mark(marked) or ("." if marked else None)
                self._has_thousands = any(re.search(r",\d{3}\.", cell) for cell in marked)
        try:
            numbers = column if is_text(column.type) else column.cast(pa.float64(), safe=False)
            is_certain = self._decimal == "," or self._has_thousands  # or else 1,234 is an error
            values = NumberFormat(self._decimal if is_certain else None).floats(numbers)
        except CellError as error:
            example = f"-0{self._decimal or '.'}25"
            problem = f"holds {str(column[error.row])[:60]!r}; make it a number such as {example}"
            raise CellError(error.row, problem) from None
        except pa.ArrowException:
            raise CellError(0, f"has type {column.type}; make it a number") from None
        return (
            np.where(infinite, np.nan, values) if (infinite := np.isinf(values)).any() else values
        )


def clock_of(store: Store) -> Clock | None:
    """Return the clock of a store's local times, or None if its bars had no zone or offset."""
    if (zone := store.manifest.report.get("zone")) and is_zone(zone):
        return Clock(zone)
    offsets = Tail.read(store).state.offsets if zone and TAIL in store.manifest.files else []
    return UtcOffsets({(d, o): (a, b, "") for d, o, a, b in offsets}).clock() if offsets else None


def _load(source: object, value_names: tuple[str, ...], rows: int) -> _Batches:
    """Read the three columns of a frame or a file.

    Ignored columns must not stop a CSV file from being read. One that holds lists such as `1,2,3`
    can mislead the detection of the separator, and one that holds notes may have line breaks. So
    after a failure, each usual separator is tried, and then joined lines. If all fail, the first
    error is raised.
    """
    if table := table_of(source, "the DataFrame"):
        yield from _batches(table, value_names, rows)
        return
    errors, table = [], None
    for content, separator in product((Content, side_table.JoinedLines), (None, *",;\t|")):
        try:
            table = side_table.open_file(Path(str(source)), separator, content)
            if content is not Content:
                table.assumptions += ("line breaks inside quoted cells are read as spaces",)
            yield from _batches(table, value_names, rows)
            return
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


def _key_columns(table: Table, value: int) -> tuple[int, ...]:
    """Return the positions of the time (one column, or a date and a time of day) and instrument.

    Where the usual names do not settle it, they are found as in a table of bars.
    """
    header, time, instrument = Header(table, FormatSpec()), tuple[int, ...](), None
    with suppress(InputError):
        time = header.time if table.rows and value not in header.time else ()
    if len(time) < 2 and (not time or side_table.find_columns(table, TIME_NAMES)):
        time = (_choose_column(table, TIME_NAMES, 4),)
    if not side_table.find_columns(table, _INSTRUMENT_NAMES):
        with suppress(InputError):
            instrument = header.instrument
    return *time, _choose_column(table, _INSTRUMENT_NAMES, 4) if instrument is None else instrument


def _batches(table: Table, value_names: tuple[str, ...], rows: int) -> _Batches:
    """Yield time, instrument and value in blocks of at least `rows` rows, but for the last."""
    positions = _key_columns(table, value := _choose_column(table, value_names, len(value_names)))
    encoded = frozenset(positions[-1:])
    request = Request((*positions, value), batch_rows=min(rows, 1 << 30), encoded=encoded)
    first, count, blocks = 0, 0, []
    for block in table.blocks(request) if table.rows else ():
        blocks.append(block)
        if (count := count + len(block.columns[0])) >= first + rows:
            yield table, request, first, _joined(blocks)
            first, blocks = count, []
    if blocks:
        yield table, request, first, _joined(blocks)
    if not count:
        raise InputError(f"{table.name} has no rows; check what wrote it")


def _joined(blocks: Sequence[Block]) -> Block:
    firsts = [0, *accumulate(len(block.columns[0]) for block in blocks)]
    places = [block.place for block in blocks]
    parts = zip(*(block.columns for block in blocks), strict=True)
    columns = [as_one_array(pa.chunked_array(part)) for part in parts]
    return Block(columns, lambda row: _place(firsts, places, row))


def _place(firsts: Sequence[int], places: Sequence[Callable[[int], str]], row: int) -> str:
    number = bisect_right(firsts, row) - 1
    return places[number](row - firsts[number])


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
