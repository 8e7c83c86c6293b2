"""Read a table of date, instrument and one number: the labels of `--labels`, or scores."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.pipeline.sources.parsing.detect_time_format import describe, time_formats
from barstore.pipeline.sources.parsing.numbers import NumberFormat, decimal_mark
from barstore.pipeline.sources.parsing.time_columns import TimeFormat, check_filled
from barstore.pipeline.sources.parsing.utc_offsets import UtcOffsets
from barstore.pipeline.sources.side_tables import side_table
from barstore.pipeline.sources.side_tables.value_files import ValueBlock, ValueFiles
from barstore.pipeline.sources.table import CellError, as_text, is_text, without_advice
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
_MOST_NOTES = 10  # of skipped lines, which each file of a folder may have


class ValueRows(NamedTuple):
    """Consecutive rows of a table."""

    first: int  # the number of the first row. If it is 0 again, the earlier rows are withdrawn
    stamps: Ints  # local times in microseconds
    ids: NDArray[np.int32]  # the values of `ValueReader.instruments`
    values: Floats  # NaN where the value was blank or infinite


class ValueReader:
    """Reads files or a frame in batches. A file's first rows show how its cells are written.

    `value_names`, `preferred` and `several` are those of `ValueFiles`. `time_format` applies
    only to dates that do not start with the year. Times that have a zone, and are more than dates,
    are converted to the exchange's `zone` if it is known.
    """

    value_name: str
    instruments: dict[str, int]  # from name to id, in order of first appearance

    def __init__(
        self,
        source: object,
        value_names: tuple[str, ...],
        time_format: str | None = None,
        zone: str | None = None,
        *,
        preferred: str | None = None,
        several: bool = False,
    ) -> None:
        self._files = ValueFiles(source, value_names, preferred, several)
        self._wanted_format = time_format
        self.name, self._zone = self._files.name, zone if zone and is_zone(zone) else None

    def batches(self, rows: int) -> Iterator[ValueRows]:
        """Yield batches of about `rows` rows. Those of small files are joined."""
        first, count, waiting = 0, 0, list[tuple[NDArray[Any], ...]]()
        for part in self._files.blocks(rows):
            if part is None:
                first, count, waiting = 0, 0, []
                continue
            if not count:
                self.instruments, self._firsts, self._places = {}, list[int](), list[Any]()
                self._notes, self._skipped = dict.fromkeys(self._files.notes), list[Any]()
            if not count or part.table is not self._part.table:
                self._begin(part)
            self._firsts.append(count)
            self._places.append((part.block.place, part.table.short_name))
            waiting.append(self._read(part))
            if (count := count + len(part.block.columns[0])) >= first + rows:
                yield ValueRows(first, *_joined(waiting))
                first, waiting = count, []
        if waiting:
            yield ValueRows(first, *_joined(waiting))

    def place(self, row: int) -> str:
        """Return where a row is, such as "line 12", with its file if there are several."""
        number = bisect_right(self._firsts, row) - 1
        place, file = self._places[number]
        return f"{place(row - self._firsts[number])}" + f" of {file}" * self._files.is_several

    @property
    def notes(self) -> tuple[str, ...]:
        """Which lines were skipped and what was assumed, in the rows read so far."""
        skipped = (
            f"{name}: {text}" for name, lines in self._skipped for text in lines.sentences("line")
        )
        return *(f"{self.name}: {note}" for note in self._notes), *islice(skipped, _MOST_NOTES)

    def _begin(self, part: ValueBlock) -> None:
        """Start on a table, whose times and numbers may be written unlike the last one's."""
        self._part, self.value_name = part, part.table.schema.names[part.request.positions[-1]]
        self._skipped.append((part.table.name, part.request.skipped))
        self._notes |= {note: None for note in part.table.assumptions if "separated" not in note}
        self._format: TimeFormat | None = None
        self._decimal: str | None = None
        self._converts = self._has_thousands = False

    def _read(self, part: ValueBlock) -> tuple[Ints, NDArray[np.int32], Floats]:
        def locating_errors(columns: slice) -> AbstractContextManager[None]:
            positions = [n for n in part.sources[columns] if isinstance(n, int)]
            return part.table.locating_errors(part.block, positions)

        *time, instrument, value = part.block.columns
        try:
            with locating_errors(slice(-2)):
                stamps = self._read_times(time)
        except InputError as error:
            raise InputError(f"{without_advice(error)}; {_TIME_ADVICE}") from None
        with locating_errors(slice(-2, -1)):
            ids = self._read_instruments(instrument)
        with locating_errors(slice(-1, None)):
            return stamps, ids, self._read_numbers(value)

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
                self._notes["times are read as local, without their offsets"] = None
        return Clock(self._zone).local(times) if self._converts else written

    def _detect_format(self, columns: list[pa.Array]) -> TimeFormat:
        if len(columns) == 1:
            if pa.types.is_timestamp(kind := columns[0].type) or pa.types.is_date(kind):
                return TimeFormat("native", getattr(kind, "tz", None))
            if _YEAR_FIRST.fullmatch(str(columns[0][0]).strip()):
                return _ISO
        positions = self._part.request.positions[: len(columns)]
        [found] = time_formats([(self._part.table, positions)], self._wanted_format)
        self._notes |= dict.fromkeys(filter(None, [describe(found)]))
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
        if not self._part.table.typed:  # `predict` writes an apostrophe before a formula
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
                if self._decimal == ",":
                    self._notes["numbers have a decimal comma"] = None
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


def _joined(parts: list[tuple[NDArray[Any], ...]]) -> Iterable[NDArray[Any]]:
    return map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
