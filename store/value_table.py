"""Look up a label or a score by time and instrument."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from barstore.errors import InputError
from barstore.formatting import listed
from barstore.store.base.arrow_numpy import is_null, to_numpy
from barstore.store.base.units import DAY, Floats, Ints

FORMULA = r"[=+\-@\t\r]"
"""Matches the first character of a cell that a spreadsheet would run as a formula.

In a CSV file of scores, such an instrument is written after an apostrophe.
"""

TIME_NAMES = ("date", "datetime", "time", "timestamp")
INSTRUMENT_NAMES = ("instrument", "symbol", "code", "ticker")
_BLANK = r"(?i)^(|na|n/a|#n/a|null|none)$"


@dataclass(frozen=True, eq=False)
class ValueTable:
    """One number for each pair of time and instrument, held in memory.

    `pipeline.sources.side_tables.values` reads one from a file or a frame. All times are local,
    in microseconds.
    """

    source: str  # the name of the file or frame, for messages
    instruments: dict[str, int]  # from name to id
    times: Ints  # sorted and distinct
    keys: Ints  # sorted: position in `times` * number of instruments + instrument id
    values: Floats  # for each key; NaN where the value was blank or infinite
    stamps: Ints  # for each key, the time as written, before any rounding to the day
    notes: tuple[str, ...] = ()  # what the reader skipped or assumed, to show to the user

    @classmethod
    def from_rows(
        cls,
        source: str,
        names: list[str],
        rows: tuple[Ints, NDArray[np.int32], Floats],
        *,
        by_day: bool,
        value_name: str,
        place: Callable[[int], str],
        notes: tuple[str, ...],
    ) -> Self:
        """Index rows of time, position in `names` and value. `by_day` ignores the time of day.

        Equal duplicates count once. Conflicting ones raise, and `place` names their rows.
        """
        stamps, ids, values = rows
        moments = stamps // DAY * DAY if by_day else stamps
        times = np.unique(moments)
        keys = times.searchsorted(moments) * len(names) + ids
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
        repeats = np.flatnonzero(keys[1:] == keys[:-1])
        equal = np.isclose(values[repeats], values[repeats + 1], rtol=0, atol=0, equal_nan=True)
        if not equal.all():
            first, second = order[repeats[equal.argmin()] :][:2].tolist()
            places = f"{place(first).replace(' ', 's ')} and {place(second).split()[-1]}"
            raise InputError(
                f"{source}, {places}: {names[ids[first]]} has two values of {value_name!r} on "
                f"{moment_text(moments[first])}; keep one"
            )
        keys, values, stamps = (np.delete(each, repeats) for each in (keys, values, stamps[order]))
        instruments = {name: n for n, name in enumerate(names)}
        return cls(source, instruments, times, keys, values, stamps, notes)

    @classmethod
    def read(cls, path: Path, value_names: tuple[str, ...], *, by_day: bool = False) -> Self:
        try:
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            table = pq.ParquetFile(path).read() if is_parquet else _read_csv(path)
        except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or str(error).splitlines()[0][:200]
            raise InputError(
                f"cannot read {path} ({reason}); it must be a Parquet or CSV file of date, "
                f"instrument and {value_names[0]}"
            ) from None
        return cls.of(table, str(path), value_names, by_day=by_day)

    @classmethod
    def of(
        cls, table: pa.Table, source: str, value_names: tuple[str, ...], *, by_day: bool = False
    ) -> Self:
        """With `by_day`, a time of day is ignored."""
        wanted = (TIME_NAMES, INSTRUMENT_NAMES, value_names)
        date, instrument, value = (_Column(table, source, names) for names in wanted)
        if not len(table):
            raise InputError(f"{source} has no rows; check what wrote it")
        stamps, (names, owners), values = date.times(), instrument.names(), value.numbers()
        moments = stamps // DAY * DAY if by_day else stamps
        times = np.unique(moments)
        keys = times.searchsorted(moments) * len(names) + owners
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
        again = np.flatnonzero(keys[1:] == keys[:-1])
        same = np.isclose(values[again], values[again + 1], rtol=0, atol=0, equal_nan=True)
        if not same.all():
            first, second = order[again[same.argmin()] :][:2]
            raise InputError(
                f"{source}, rows {first + 1:,} and {second + 1:,}: {names[owners[first]]} has two "
                f"values of {value.name!r} on {moment_text(moments[first])}; keep one"
            )
        keys, values, stamps = (np.delete(own, again) for own in (keys, values, stamps[order]))
        return cls(source, {name: n for n, name in enumerate(names)}, times, keys, values, stamps)

    @property
    def daily(self) -> bool:
        """Whether every time is a date without a time of day."""
        return not (self.times % DAY).any()

    def ids(self, instruments: list[str]) -> Ints:
        """Return the id that `find` takes for each instrument, or -1 if the table lacks it."""
        return np.array([self.instruments.get(name, -1) for name in instruments], np.int64)

    def find(self, times: Ints, ids: Ints) -> Ints:
        """Return the position in `values` of each pair of time and id, or -1 if it is absent."""
        time_ids = np.minimum(self.times.searchsorted(times), len(self.times) - 1)
        keys = time_ids * len(self.instruments) + ids
        positions = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        found = (ids >= 0) & (self.times[time_ids] == times) & (self.keys[positions] == keys)
        return np.where(found, positions, -1)

    def describe(self) -> str:
        """Return the range of times and a few instruments, for a message."""
        span = f"{moment_text(self.times[0])} to {moment_text(self.times[-1])}"
        return f"{span}, with instruments such as {listed(map(repr, self.instruments), 3)}"


def moment_text(microseconds: Any) -> str:
    """Return a local time as text: to the second, or as a date alone at midnight."""
    unit = "s" if microseconds % DAY else "D"
    return str(np.datetime64(int(microseconds), "us").astype(f"M8[{unit}]")).replace("T", " ")


def _read_csv(path: Path) -> pa.Table:
    """Every cell as text, so that 000001 and NA stay what they are."""
    with pa.input_stream(str(path)) as file:
        head = file.read(1 << 16)
    encoding = "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf8"
    line = head.decode(encoding, "replace").lstrip("\ufeff\r\n")
    line = re.split(r"[\r\n]", line, maxsplit=1)[0]
    delimiter = max(",;\t|", key=line.count)
    names = next(csv.reader([line], delimiter=delimiter), [])
    table = pyarrow.csv.read_csv(
        str(path),
        pyarrow.csv.ReadOptions(encoding=encoding),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    cells = [pc.utf8_trim_whitespace(own) for own in table.columns]
    filled = reduce(pc.or_, [pc.binary_length(own).cast(pa.bool_()) for own in cells])
    columns = [pc.replace_substring_regex(own, f"^'({FORMULA})", r"\1") for own in cells]
    return pa.Table.from_arrays(columns, table.column_names).filter(filled)


class _Column:
    def __init__(self, table: pa.Table, source: str, names: tuple[str, ...]) -> None:
        folded = [name.strip().lower() for name in table.column_names]
        found = [n for name in names for n, own in enumerate(folded) if own == name]
        if not found or folded.count(folded[found[0]]) > 1:
            raise InputError(
                f"{source} needs one column named {names[0]!r} (it has "
                f"{listed(table.column_names)}); rename yours, or add a header line"
            )
        self.name, self._source = table.column_names[found[0]], source
        array = table.column(found[0])
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        self._array = array.combine_chunks()
        self._is_text = array.type in (pa.string(), pa.large_string(), pa.string_view())

    def _refuse(self, row: int, wanted: str) -> InputError:
        return InputError(
            f"{self._source}, row {row + 1:,}: {self.name!r} is {self._array[row].as_py()!r}; "
            f"make it {wanted}"
        )

    def _cast(self, array: pa.Array, kind: pa.DataType, wanted: str, *, blanks: bool) -> pa.Array:
        if array.null_count and not blanks:
            raise self._refuse(int(is_null(array).argmax()), wanted)
        try:
            return array.cast(kind, safe=False)
        except pa.ArrowException:
            low, high = 0, len(array)
        while high - low > 1:  # Arrow does not say which row it failed on
            middle = (low + high) // 2
            try:
                array[low:middle].cast(kind, safe=False)
                low = middle
            except pa.ArrowException:
                high = middle
        raise self._refuse(low, wanted)

    def _text(self) -> pa.Array:
        return pc.utf8_trim_whitespace(self._array.cast(pa.string()))

    def times(self) -> Ints:
        array, wanted = self._array, "a local date such as 2024-03-01 or 2024-03-01 10:30"
        if self._is_text or pa.types.is_integer(array.type):
            year_first = r"^(\d{4})[/.]?(\d\d)[/.]?(\d\d)( |T|$)"
            array = pc.replace_substring_regex(self._text(), year_first, r"\1-\2-\3\4")
        elif pa.types.is_timestamp(array.type) and array.type.tz:
            array = pc.local_timestamp(array)
        return to_numpy(self._cast(array, pa.timestamp("us"), wanted, blanks=False), np.int64)

    def names(self) -> tuple[list[str], NDArray[np.int32]]:
        if not self._is_text and not pa.types.is_integer(self._array.type):
            raise self._refuse(0, "text")
        coded = self._cast(self._array, pa.string(), "text", blanks=False).dictionary_encode()
        return coded.dictionary.to_pylist(), to_numpy(coded.indices, np.int32)

    def numbers(self) -> NDArray[np.float64]:
        array = pc.replace_substring_regex(self._text(), _BLANK, "nan") if self._is_text else None
        floats = self._cast(array or self._array, pa.float64(), "a number", blanks=True)
        values = to_numpy(floats, np.float64)
        known = np.isfinite(values) & (~is_null(floats) if floats.null_count else True)
        return np.where(known, values, np.nan)
