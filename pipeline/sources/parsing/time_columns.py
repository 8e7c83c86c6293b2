"""The ways in which columns hold time, and reading each as a bar's time."""

import datetime as dt
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from barstore.pipeline.sources.parsing.time_text import NO_OFFSET, clock_of, day_of
from barstore.pipeline.sources.table import CellError, as_text, is_text
from barstore.store.base.arrow_numpy import from_numpy, is_null, text_offsets, to_numpy
from barstore.store.base.units import DAY, SECOND, Ints
from barstore.store.time.clock import EARLIEST, LATEST, Clock

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
EPOCH_SECONDS = range(631_152_000, 2_208_988_800)
"""1990 to 2040: narrow enough that 20240301, 202403010930 and the like fit no unit."""

_PROBE_ROWS = 1 << 10
_EXCEL_EPOCH = 25_569
_UNIX = dt.datetime(1970, 1, 1)
_UNLIKE = "which is not a time like the first row's; correct it, or check --time-format"

Reading = tuple[Ints, Ints | None]
"""Microseconds on the clock as written, and each one's offset from UTC where the text has one."""


@dataclass(frozen=True)
class TimeFormat:
    kind: Literal["native", "epoch", "excel", "text", "pattern"]
    zone: str | None = None
    """None for local time. For text, the first row's offset."""
    detail: str = ""
    """An epoch's unit, the order of a date's fields, or a strptime pattern."""
    date_width: int = 1 << 16
    """Where the date ends, in text without a colon."""
    clock_digits: int = 0
    """Of a second column that holds 09:31 as 931."""

    def read(self, columns: Sequence[pa.Array], clock: Clock) -> Reading:
        """Times for `clock`, from one column or from a date and a time of day."""
        for column in columns:
            check_filled(column)
        if self.kind == "pattern":
            times, offsets = self._by_pattern(columns)
        else:
            times, offsets = (
                self._by_text(columns[0])
                if self.kind == "text"
                else (self._ticks(columns[0]), None)
            )
            if len(columns) > 1:
                times, offsets = self._with_clock(times, columns)
        if offsets is not None:
            has_offset = offsets != NO_OFFSET
            _refuse(has_offset != bool(self.zone), columns[-1], _UNLIKE)
            if self.zone:
                return times - offsets, offsets
        if self.zone or clock.zone is None:
            return times, None
        try:
            return clock.times(times, strict=True), None
        except pa.ArrowInvalid:
            unsure = clock.times(times - 3_600 * SECOND) + 3_600 * SECOND != clock.times(times)
            problem = f"which {clock.zone} skips or repeats; give this file's timestamps a zone"
            raise _wrong(int(unsure.argmax()), columns[0], problem) from None

    def _ticks(self, column: pa.Array) -> Ints:
        ticks: Ints
        if self.kind == "excel":  # to the second, since days are saved with too few digits for more
            days = to_numpy(_cast(column, pa.float64()), np.float64) - _EXCEL_EPOCH
            _refuse(~(abs(days) < 100_000), column, _UNLIKE)
            ticks, per_second = np.rint(days * 86_400).astype(np.int64), 1
        elif pa.types.is_date32(column.type):
            ticks, per_second = to_numpy(column, np.int32) * np.int64(DAY // SECOND), 1
        elif self.kind == "native":
            unit = getattr(column.type, "unit", "ms")
            ticks, per_second = to_numpy(column, np.int64), PER_SECOND[unit]
        else:
            ticks, per_second = _epoch(column, self.detail)
        first, last = (own // SECOND * per_second for own in (EARLIEST, LATEST))
        problem = "which lies outside the years 1 to 9999; remove that row"
        if self.kind == "epoch" and self.zone == "UTC":
            first, last = EPOCH_SECONDS.start * per_second, EPOCH_SECONDS.stop * per_second
            problem = f"which is not epoch {self.detail} like the first row; use one unit"
        first, last = max(first, 2 - 2**63), min(last, 2**63 - 2)
        if ticks.min() < first or ticks.max() > last:
            _refuse((ticks < first) | (ticks > last), from_numpy(ticks, pa.int64()), problem)
        if per_second == SECOND:
            return ticks
        return ticks // 1000 if per_second > SECOND else ticks * (SECOND // per_second)

    def _by_text(self, column: pa.Array) -> Reading:
        column = as_text(column)
        if self.zone is None and self.detail == "ymd" and "-" in column[0].as_py():
            with suppress(pa.ArrowInvalid):
                return to_numpy(column.cast(pa.timestamp("us")), np.int64), None
        if len(column) > _PROBE_ROWS and 2 * len(column[:_PROBE_ROWS].unique()) < _PROBE_ROWS:
            encoded = column.dictionary_encode()  # many instruments share each time
            with suppress(CellError):
                places = to_numpy(encoded.indices, np.int32)
                times, offsets = self._by_halves(encoded.dictionary)
                return times.take(places), offsets.take(places)
        return self._by_halves(column)

    def _by_halves(self, column: pa.Array) -> tuple[Ints, Ints]:
        # Dates and times of day each have few values, however many their pairs have. So cut
        # every cell in two, by offsets alone, and parse each distinct half once.
        starts = text_offsets(column)
        colons = to_numpy(pc.find_substring(column, ":"), np.int32)
        widths = np.where(colons < 0, np.minimum(np.diff(starts), self.date_width), colons - 2)
        cuts = np.repeat(starts, 2)[:-1]
        cuts[1::2] += np.maximum(widths, 0)
        buffers = [None, pa.py_buffer(cuts), column.buffers()[2]]
        both = pa.Array.from_buffers(pa.binary(), 2 * len(column), buffers)
        dates, clocks = (
            both.take(from_numpy(np.arange(n, len(both), 2), pa.int64())) for n in (0, 1)
        )
        days, _ = _each(dates, column, lambda own: (day_of(_decoded(own), self.detail), 0))
        times, offsets = _each(clocks, column, lambda own: clock_of(_decoded(own)))
        return days * DAY + times, offsets

    def _with_clock(self, dates: Ints, columns: Sequence[pa.Array]) -> Reading:
        date, column = columns
        dates = Clock(getattr(date.type, "tz", None)).local(dates)
        _refuse(dates % DAY != 0, date, "which is more than a date; name one --time-column")
        if pa.types.is_time(column.type) or pa.types.is_duration(column.type):
            ticks = to_numpy(column, np.int32 if column.type.bit_width == 32 else np.int64)
            return dates + ticks * np.int64(10**9 // PER_SECOND[column.type.unit]) // 1000, None
        column = as_text(column)
        times, offsets = _each(column, column, lambda own: clock_of(own, self.clock_digits))
        return dates + times, offsets

    def _by_pattern(self, columns: Sequence[pa.Array]) -> Reading:
        texts = [as_text(own) for own in columns]
        joined = pc.binary_join_element_wise(*texts, " ") if len(texts) > 1 else texts[0]
        return _each(joined, joined, lambda own: by_pattern(own, self.detail))


def by_pattern(text: str, pattern: str) -> tuple[int, int]:
    moment, tick = dt.datetime.strptime(text.strip(), pattern), dt.timedelta(microseconds=1)
    offset = moment.utcoffset()
    written = (moment.replace(tzinfo=None) - _UNIX) // tick
    return written, NO_OFFSET if offset is None else offset // tick


def check_filled(column: pa.Array) -> None:
    if column.null_count:
        row = 0 if pa.types.is_null(column.type) else int(is_null(column).argmax())
    elif column.type != pa.string() or (lengths := np.diff(text_offsets(column))).all():
        return
    else:
        row = int(lengths.argmin())
    raise CellError(row, "is empty; fill or remove that row")


def _decoded(half: bytes) -> str:
    return half.decode(errors="ignore")  # the cut can fall within a separator such as 日


def _each(
    column: pa.Array, shown: pa.Array, parse: Callable[..., tuple[int, int]]
) -> tuple[Ints, Ints]:
    encoded = column.dictionary_encode()
    places, parsed = to_numpy(encoded.indices, np.int32), []
    for number, value in enumerate(encoded.dictionary.to_pylist()):
        try:
            parsed.append(parse(value))
        except ValueError:
            raise _wrong(int((places == number).argmax()), shown, _UNLIKE) from None
    first, second = np.array(parsed, np.int64).T
    return first.take(places), second.take(places)


def _epoch(column: pa.Array, unit: str) -> tuple[Ints, int]:
    if is_text(column.type):
        try:
            return to_numpy(as_text(column).cast(pa.int64()), np.int64), PER_SECOND[unit]
        except pa.ArrowInvalid:
            short = pc.match_substring_regex(column := as_text(column), r"[eE]")
            _refuse(to_numpy(short.cast(pa.int8()), np.bool_), column, _UNLIKE)
    elif pa.types.is_integer(column.type):
        return to_numpy(column.cast(pa.int64(), safe=False), np.int64), PER_SECOND[unit]
    ticks = to_numpy(_cast(column, pa.float64()), np.float64) * (SECOND / PER_SECOND[unit])
    _refuse(~(abs(ticks) < 2**62), column, _UNLIKE)
    return np.rint(ticks).astype(np.int64), SECOND


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if is_text(column.type):
        column = pc.replace_substring(as_text(column), ",", ".")
        odd = pc.invert(pc.match_substring_regex(column, r"^-?\d+(\.\d*)?$"))
        _refuse(to_numpy(odd.cast(pa.int8()), np.bool_), column, _UNLIKE)
    return column.cast(kind, safe=False)


def _refuse(wrong: NDArray[np.bool_], column: pa.Array, problem: str) -> None:
    if wrong.any():
        raise _wrong(int(wrong.argmax()), column, problem)


def _wrong(row: int, column: pa.Array, problem: str) -> CellError:
    return CellError(row, f"holds {as_text(column[row : row + 1])[0].as_py()[:60]!r}, {problem}")
