"""Convert columns of timestamps, dates, epoch numbers or text to the times of bars."""

import datetime as dt
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.pipeline.sources.parsing.time_text import NO_OFFSET, parse_date, parse_time_of_day
from barstore.pipeline.sources.table import CellError, as_text, is_text
from barstore.store.base.arrow_numpy import from_numpy, is_null, text_offsets, to_numpy
from barstore.store.base.units import DAY, HOUR, SECOND, Floats, Ints
from barstore.store.time.clock import EARLIEST, LATEST, Clock

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""The number of ticks in a second, for each unit of time."""
EPOCH_SECONDS = range(631_152_000, 2_208_988_800)
"""The epoch times that are detected: 1990 to 2040. 20240301 and 202403010930 fit in no unit."""

_PROBE_ROWS = 1 << 10
_EXCEL_EPOCH = 25_569
"""Excel's serial number for 1970-01-01."""
_BAD_TIME = "which is not a time like the first row's; correct it, or check --time-format"

TimesAndOffsets = tuple[Ints, Ints | None]
"""Times in microseconds since 1970, and the UTC offset of each if the text has offsets."""


@dataclass(frozen=True)
class TimeFormat:
    """How one table writes its times."""

    kind: Literal["native", "epoch", "excel", "text", "pattern", "clock"]
    """An Arrow time type, epoch numbers, Excel's day numbers, detected text, --time-format, or
    times of day whose date is in the file's path."""
    zone: str | None = None
    """The time zone, or None for local time. For text it is the first row's zone or offset."""
    detail: str = ""
    """The unit of an epoch, the order of a date's fields such as "dmy", or a strptime pattern."""
    date_width: int = 1 << 16
    """The length of the date in bytes, for text that has no colon to show where it ends."""
    clock_digits: int = 0
    """The number of digits to pad a time-of-day column to, if it holds 09:31 as 931."""
    zone_suffix: str = ""
    """The end of each value, if that is the name of its zone."""
    day: int = 0
    """The date of times of day, in days since 1970. `detail` is their unit if they are counts."""

    def read(self, columns: Sequence[pa.Array], clock: Clock) -> TimesAndOffsets:
        """Read one column of times, or a column of dates and a column of times of day.

        The times are UTC if this format or `clock` has a zone, and local otherwise. Raise
        CellError at a value that is empty or cannot be read.
        """
        for column in columns:
            check_filled(column)
        if self.zone_suffix:
            texts, suffix = as_text(columns[-1]), self.zone_suffix
            problem = f"which is not in {self.zone} like the first row; give each zone its own file"
            _reject(
                ~to_numpy(pc.ends_with(texts, suffix).cast(pa.int8()), np.bool_), texts, problem
            )
            local = [*columns[:-1], pc.utf8_slice_codeunits(texts, 0, -len(suffix))]
            return replace(self, zone=None, zone_suffix="").read(local, Clock(self.zone))
        if self.kind == "pattern":
            times, offsets = self._read_pattern(columns)
        elif self.kind == "clock":
            times, offsets = self._read_clock(columns[0])
            times = times + self.day * DAY
        elif self.kind == "text":
            times, offsets = self._read_text(as_text(columns[0]))
        else:
            times, offsets = self._read_numbers(columns[0]), None
        if len(columns) > 1 and self.kind != "pattern":
            times, offsets = self._add_time_of_day(times, columns)
        if offsets is not None:
            _reject((offsets != NO_OFFSET) != bool(self.zone), columns[-1])
            if self.zone:
                return times - offsets, offsets
        if self.zone or clock.zone is None:
            return times, None
        try:
            return clock.times(times, strict=True), None
        except pa.ArrowInvalid:
            near_change = clock.times(times - HOUR) + HOUR != clock.times(times)
            problem = f"which {clock.zone} skips or repeats; give these timestamps a UTC offset"
            raise _cell_error(int(near_change.argmax()), columns[0], problem) from None

    def _read_numbers(self, column: pa.Array) -> Ints:
        """Return Arrow times, epoch numbers or Excel's day numbers as microseconds.

        Excel's are rounded to the second, because they are saved with too few digits for more.
        """
        ticks: Ints
        if self.kind == "excel":
            days = _to_floats(column) - _EXCEL_EPOCH
            _reject(~(abs(days) < 100_000), column)
            ticks, per_second = np.rint(days * 86_400).astype(np.int64), 1
        elif pa.types.is_date32(column.type):
            ticks, per_second = to_numpy(column, np.int32) * np.int64(DAY // SECOND), 1
        elif self.kind == "native":
            unit = getattr(column.type, "unit", "ms")
            ticks, per_second = to_numpy(column, np.int64), PER_SECOND[unit]
        else:
            ticks, per_second = _read_epoch(column, PER_SECOND[self.detail])
        first, last = (limit // SECOND * per_second for limit in (EARLIEST, LATEST))
        problem = "which lies outside the years 1 to 9999; remove that row"
        if self.kind == "epoch" and self.zone == "UTC":
            first, last = EPOCH_SECONDS.start * per_second, EPOCH_SECONDS.stop * per_second
            problem = f"which is not epoch {self.detail} like the first row; use one unit"
        first, last = max(first, 2 - 2**63), min(last, 2**63 - 2)
        if ticks.min() < first or ticks.max() > last:
            _reject((ticks < first) | (ticks > last), from_numpy(ticks, pa.int64()), problem)
        if per_second == SECOND:
            return ticks
        return ticks // 1000 if per_second > SECOND else ticks * (SECOND // per_second)

    def _read_text(self, column: pa.Array) -> TimesAndOffsets:
        """Parse ISO text with Arrow. Parse other text once per value if many rows repeat one."""
        if self.zone is None and self.detail == "ymd" and "-" in column[0].as_py():
            with suppress(pa.ArrowInvalid):
                return to_numpy(column.cast(pa.timestamp("us")), np.int64), None
        if len(column) > _PROBE_ROWS and 2 * len(column[:_PROBE_ROWS].unique()) < _PROBE_ROWS:
            encoded = column.dictionary_encode()
            with suppress(CellError):
                indices = to_numpy(encoded.indices, np.int32)
                times, offsets = self._read_halves(encoded.dictionary)
                return times.take(indices), offsets.take(indices)
        return self._read_halves(column)

    def _read_halves(self, column: pa.Array) -> tuple[Ints, Ints]:
        """Split every value into its date and its time of day, and parse each distinct half once.

        Dates and times of day each have few distinct values, even where their pairs have many.
        The split only adds offsets to the array, and can fall within a character such as 日.
        """
        starts = text_offsets(column)
        colons = to_numpy(pc.find_substring(column, ":"), np.int32)
        widths = np.where(colons < 0, np.minimum(np.diff(starts), self.date_width), colons - 2)
        cuts = np.repeat(starts, 2)[:-1]
        cuts[1::2] += np.maximum(widths, 0)
        buffers = [None, pa.py_buffer(cuts), column.buffers()[2]]
        halves = pa.Array.from_buffers(pa.binary(), 2 * len(column), buffers)
        dates, clocks = (
            halves.take(from_numpy(np.arange(n, len(halves), 2), pa.int64())) for n in (0, 1)
        )
        days, _ = _parse_distinct(dates, column, lambda text: (parse_date(text, self.detail), 0))
        times, offsets = _parse_distinct(clocks, column, parse_time_of_day)
        return days * DAY + times, offsets

    def _add_time_of_day(self, dates: Ints, columns: Sequence[pa.Array]) -> TimesAndOffsets:
        date_column, column = columns
        dates = Clock(getattr(date_column.type, "tz", None)).local(dates)
        _reject(dates % DAY != 0, date_column, "which is more than a date; name one --time-column")
        times, offsets = self._read_clock(column)
        return dates + times, offsets

    def _read_clock(self, column: pa.Array) -> TimesAndOffsets:
        """Return times of day as microseconds since midnight."""
        if pa.types.is_time(column.type) or pa.types.is_duration(column.type):
            ticks = to_numpy(column, np.int32 if column.type.bit_width == 32 else np.int64)
            return ticks * np.int64(10**9 // PER_SECOND[column.type.unit]) // 1000, None
        if self.kind == "clock" and self.detail:
            counts, per_second = _read_epoch(column, PER_SECOND[self.detail])
            _reject((counts < 0) | (counts > 86_400 * per_second), column)
            return counts * (10**9 // per_second) // 1000, None
        texts, digits = as_text(column), self.clock_digits
        return _parse_distinct(texts, texts, lambda text: parse_time_of_day(text, digits))

    def _read_pattern(self, columns: Sequence[pa.Array]) -> TimesAndOffsets:
        texts = [as_text(column) for column in columns]
        joined = pc.binary_join_element_wise(*texts, " ") if len(texts) > 1 else texts[0]
        return _parse_distinct(joined, joined, lambda text: parse_with_pattern(text, self.detail))


def parse_with_pattern(text: str, pattern: str) -> tuple[int, int]:
    """Parse with `strptime`. Return the local time and the UTC offset, both in microseconds."""
    moment, tick = dt.datetime.strptime(text.strip(), pattern), dt.timedelta(microseconds=1)
    offset = moment.utcoffset()
    local = (moment.replace(tzinfo=None) - dt.datetime(1970, 1, 1)) // tick
    return local, NO_OFFSET if offset is None else offset // tick


def check_filled(column: pa.Array) -> None:
    """Raise CellError at the first value that is null or empty text."""
    if column.null_count:
        row = 0 if pa.types.is_null(column.type) else int(is_null(column).argmax())
    elif column.type != pa.string() or (lengths := np.diff(text_offsets(column))).all():
        return
    else:
        row = int(lengths.argmin())
    raise CellError(row, "is empty; fill or remove that row")


def _parse_distinct(
    column: pa.Array, original: pa.Array, parse: Callable[[str], tuple[int, int]]
) -> tuple[Ints, Ints]:
    """Call `parse` once per distinct value, and return its two results for every row.

    An error quotes the row's value in `original`.
    """
    encoded = column.dictionary_encode()
    indices, parsed = to_numpy(encoded.indices, np.int32), []
    for number, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            parsed.append(parse(text if isinstance(text, str) else text.decode(errors="ignore")))
        except ValueError:
            raise _cell_error(int((indices == number).argmax()), original, _BAD_TIME) from None
    first, second = np.array(parsed, np.int64).T
    return first.take(indices), second.take(indices)


def _read_epoch(column: pa.Array, per_second: int) -> tuple[Ints, int]:
    """Return epoch numbers as integers, and how many of those make a second."""
    if is_text(column.type):
        with suppress(pa.ArrowInvalid):
            return to_numpy(as_text(column).cast(pa.int64()), np.int64), per_second
    elif pa.types.is_integer(column.type):
        return to_numpy(column.cast(pa.int64(), safe=False), np.int64), per_second
    ticks = _to_floats(column) * (SECOND / per_second)
    _reject(~(abs(ticks) < 2**62), column)
    return np.rint(ticks).astype(np.int64), SECOND


def _to_floats(column: pa.Array) -> Floats:
    """Convert to floats. Text such as 1.7E+12 is an error, because it has lost its last digits."""
    if is_text(column.type):
        column = pc.replace_substring(as_text(column), ",", ".")
        is_plain = pc.match_substring_regex(column, r"^-?\d+(\.\d*)?$")
        _reject(~to_numpy(is_plain.cast(pa.int8()), np.bool_), column)
    return to_numpy(column.cast(pa.float64(), safe=False), np.float64)


def _reject(invalid: NDArray[np.bool_], column: pa.Array, problem: str = _BAD_TIME) -> None:
    """Raise CellError at the first row that is `invalid`, if there is one."""
    if invalid.any():
        raise _cell_error(int(invalid.argmax()), column, problem)


def _cell_error(row: int, column: pa.Array, problem: str) -> CellError:
    return CellError(row, f"holds {as_text(column[row : row + 1])[0].as_py()[:60]!r}, {problem}")
