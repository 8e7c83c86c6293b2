"""Detect how each table writes its times."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from barstore.errors import InputError
from barstore.pipeline.settings.format_options import TIME_UNITS
from barstore.pipeline.sources.parsing import path_dates, time_columns, time_text
from barstore.pipeline.sources.parsing.date_order import TimeColumns, cell_text, find_date_order
from barstore.pipeline.sources.parsing.time_columns import TimeFormat, parse_with_pattern
from barstore.pipeline.sources.parsing.times_of_day import clock_digits, clock_format, day_of
from barstore.pipeline.sources.table import CellError, Request, Table, as_text, is_number, is_text
from barstore.store.time.clock import Clock, day_number, is_zone, offset_name

_DIGITS_TO_ZEROS = str.maketrans("123456789", "000000000")
_EXCEL_DAYS = range(20_000, 80_000)
_DATE_ADVICE = "put a date such as 20240301 in the file's name or in a column"


def role_of(table: Table, position: int) -> str:
    """Return what a column holds: "time" (a timestamp), "date" or "clock" (a time of day).

    This goes by the column's type, or else by its first value.
    """
    column_type = table.schema.types[position]
    if pa.types.is_date(column_type):
        return "date"
    if pa.types.is_time(column_type) or pa.types.is_duration(column_type):
        return "clock"
    if pa.types.is_timestamp(column_type):
        return "time"
    text = cell_text(table.first(position))
    text = text.removesuffix(time_text.zone_suffix(text))
    if time_text.DATE.fullmatch(text):
        return "date"
    with suppress(ValueError):
        if text and not _epoch_unit(text) and not (len(text) >= 12 and _from_text(text, None)):
            time_text.parse_time_of_day(text, clock_digits(len(text)))
            return "clock"
    return "time"


def holds_times(table: Table, position: int, *, numbers: bool) -> bool:
    """Return whether a column's first value is a timestamp, a date or a time of day.

    Digits alone count only with `numbers`, because a volume may look like an epoch time.
    """
    kind = table.schema.types[position]
    if not (is_text(kind) or is_number(kind)):
        return bool(pa.types.is_temporal(kind))
    if table.typed and is_number(kind) and not numbers:
        return False
    text = cell_text(table.first(position))
    text = text.removesuffix(time_text.zone_suffix(text))
    if re.fullmatch(r"\d*[.,]?\d*", text) and not numbers:
        return False
    is_clock = (":" in text or text.isdigit()) and role_of(table, position) == "clock"
    return bool(is_clock or _epoch_unit(text) or _from_text(text, None))


def time_formats(sources: Sequence[TimeColumns], requested: str | None) -> list[TimeFormat]:
    """Return the time format of each table. `requested` is the value of --time-format.

    Detection runs once for tables of one schema whose first times look alike. Raise InputError if
    a first time cannot be read, or if nothing shows whether the day or the month comes first.
    """
    detected: dict[object, TimeFormat] = {}
    formats = []
    for table, positions in sources:
        firsts = [_first_text(table, position) for position in positions]
        key = (id(table.schema), positions, *map(_shape, firsts))
        if day := len(positions) == 1 and day_of(table, positions[0], firsts[0], requested):
            key = (id(table.schema), positions, firsts[0].isdigit())
            if key not in detected:
                tables = [other for other, _ in sources if other.schema is table.schema]
                if not (clock := clock_format(tables, positions[0], firsts[0], requested)):
                    raise _not_a_time(table, positions[0], firsts[0], "")
                detected[key] = clock
            formats.append(replace(detected[key], day=day_number(day)))
            continue
        if key not in detected:
            detected[key] = _detect(table, positions, firsts, requested)
        formats.append(detected[key])
    orders: dict[int, str] = {}
    for number, ((table, _), form) in enumerate(zip(sources, formats, strict=True)):
        if form.kind == "text" and not form.detail:
            if id(table.schema) not in orders:
                alike = [source for source in sources if source[0].schema is table.schema]
                orders[id(table.schema)] = find_date_order(alike, sources[number])
            formats[number] = replace(form, detail=orders[id(table.schema)])
    return formats


def day_pattern(sources: Sequence[TimeColumns], forms: Sequence[TimeFormat]) -> str | None:
    """Return a --time-format that records the order of day and month, or a clock's unit, if any.

    A store keeps it, because the few dates of a later append may not show it.
    """
    for (table, positions), form in zip(sources, forms, strict=True):
        if form.kind == "clock" and form.detail:
            return form.detail
        if form.detail in ("dmy", "mdy"):
            date = re.match(r"\d\d?([-/.])\d\d?\1\d{4}", cell_text(table.first(positions[0])))
            fields = ("%d", "%m", "%Y") if form.detail == "dmy" else ("%m", "%d", "%Y")
            return date[1].join(fields) if date else None
    return None


def describe(form: TimeFormat) -> str | None:
    """Return a note on what was assumed about the times, or None if nothing was."""
    if form.kind == "epoch":
        return f"times are read as epoch {form.detail}"
    if form.kind == "clock":
        unit = f", and times are read as {form.detail} since midnight" * bool(form.detail)
        return f"the date is taken from each file's path{unit}"
    notes = {"dmy": "dates are read day first", "mdy": "dates are read month first"}
    return notes.get(form.detail)


def _shape(text: str) -> str:
    """Return a timestamp with zeros for the digits at its start, so that like ones are equal."""
    return re.sub(r"^[\d:. T/-]+", lambda match: match[0].translate(_DIGITS_TO_ZEROS), text)


def _first_text(table: Table, position: int) -> str:
    """Return the first value of a time column as text, or "" if it has an Arrow time type."""
    column_type = table.schema.types[position]
    if pa.types.is_temporal(column_type):
        return ""
    if not (is_text(column_type) or is_number(column_type) or pa.types.is_null(column_type)):
        raise InputError(
            f"{table.name}: column {table.schema.names[position]!r} has type {column_type}, not a "
            "time; name the timestamps with --time-column, or convert the column"
        )
    if not (text := cell_text(table.first(position))):
        raise table.column_error(table.first_place, [position], "is empty; fill or remove that row")
    return text


def _detect(
    table: Table, positions: tuple[int, ...], firsts: list[str], requested: str | None
) -> TimeFormat:
    """Return the format of one table, given the first value of each of its time columns."""
    if suffix := time_text.zone_suffix(firsts[-1]):
        if not is_zone(zone := suffix.strip()):
            problem = f"holds {firsts[-1][:60]!r}, but {zone!r} is not a known time zone; remove it"
            raise table.column_error(table.first_place, positions[-1:], problem)
        local = _detect(
            table, positions, [*firsts[:-1], firsts[-1].removesuffix(suffix)], requested
        )
        return replace(local, zone=zone, zone_suffix=suffix)
    first, column_type, flag = firsts[0], table.schema.types[positions[0]], requested or ""
    has_bare_digits = len(firsts) > 1 and firsts[1].isdigit()
    digits = clock_digits(_longest_text(table, positions[1])) if has_bare_digits else 0
    form: TimeFormat | None
    if pa.types.is_timestamp(column_type) or pa.types.is_date(column_type):
        form = TimeFormat("native", getattr(column_type, "tz", None))
    elif flag in (*TIME_UNITS, "excel") and re.fullmatch(r"[\d.,]+", first):
        form = TimeFormat("excel") if flag == "excel" else TimeFormat("epoch", "+00:00", flag)
    elif first and "%" in flag and (matched := _from_pattern(table, positions, firsts, flag)):
        form = matched
    elif unit := _epoch_unit(first):
        form = TimeFormat("epoch", "UTC", unit)
    elif not (form := _from_text(first, None)):
        raise _not_a_time(table, positions[0], first, flag)
    if len(firsts) == 1 or form.kind == "pattern":
        return form
    try:
        offset = time_text.parse_time_of_day(firsts[1], digits)[1]
    except ValueError:
        raise _not_a_time(table, positions[1], firsts[1], flag) from None
    if form.kind == "epoch":
        raise _not_a_time(table, positions[0], first, flag)
    return replace(form, zone=_zone_name(offset), clock_digits=digits)


def _from_text(text: str, order: str | None) -> TimeFormat | None:
    """Return the format of a timestamp, or None. `detail` is empty if the order is ambiguous."""
    try:
        date, clock = time_text.split_timestamp(text)
        order = order or time_text.order_of(date) or ""
        time_text.parse_date(date, order or "dmy")
        form = TimeFormat("text", _zone_name(time_text.parse_time_of_day(clock)[1]), order)
    except ValueError:
        return None
    return replace(form, date_width=len(date.encode())) if clock and ":" not in text else form


def _from_pattern(
    table: Table, positions: tuple[int, ...], firsts: list[str], pattern: str
) -> TimeFormat | None:
    """Return the format for a strptime `pattern`, or None if it does not fit this table.

    `strptime` is slow, so the built-in text parser is used where it gives the same times. It is
    also used if only the date part of the pattern fits, since that settles the order of fields.
    """
    letters = re.sub("%[HIMSfpz%]", "", pattern).lower().replace("b", "m")
    order = "".join(re.findall("[ymd]", letters))
    for count in range(len(firsts), 0, -1):
        try:
            offset = parse_with_pattern(" ".join(firsts[:count]), pattern)[1]
        except ValueError:
            continue
        slow = TimeFormat("pattern", _zone_name(offset), pattern)
        fast = _from_text(firsts[0], order) if sorted(order) == ["d", "m", "y"] else None
        is_date_only = count < len(firsts)
        if fast and (is_date_only or (count > 1 and ":" in firsts[1])):
            return fast
        if fast and count == 1:
            with suppress(CellError):
                head = [table.head(positions[0])]
                if np.array_equal(slow.read(head, Clock(None))[0], fast.read(head, Clock(None))[0]):
                    return fast
        return slow
    date_pattern = re.match(r"%[dmyY]\W%[dm]\W%[dmyY]", pattern)
    with suppress(ValueError):
        if date_pattern and parse_with_pattern(
            time_text.split_timestamp(firsts[0])[0], date_pattern[0]
        ):
            return _from_text(firsts[0], order)
    return None


def _epoch_unit(text: str) -> str | None:
    """Return the unit in which `text` is a plausible epoch time, or None."""
    if match := re.fullmatch(r"([0-9]{9,19})([.,][0-9]*)?", text):
        for unit, per_second in time_columns.PER_SECOND.items():
            if int(match[1]) // per_second in time_columns.EPOCH_SECONDS:
                return unit
    return None


def _longest_text(table: Table, position: int) -> int:
    """Return the length of the longest value in a column of times of day without colons.

    The first value is not enough: 100 may be 00:01:00 or 01:00, and only a later time tells.
    """
    longest = 0
    columns = (block.columns[0] for block in table.blocks(Request((position,))))
    for column in [table.head(position)] if table.one_pass else columns:
        longest = max(longest, pc.max(pc.utf8_length(as_text(column))).as_py() or 0)
        if longest > 6:
            break
    return longest


def _zone_name(offset: int) -> str | None:
    return None if offset == time_text.NO_OFFSET else offset_name(offset)


def _not_a_time(table: Table, position: int, first: str, requested: str) -> InputError:
    """Return the error for a column whose first value is not a time, with the likeliest remedy."""
    advice = "name the timestamps with --time-column, or give their --time-format"
    if requested:
        advice = f"check that --time-format {requested!r} fits it"
    elif re.fullmatch(r"[0-9]{5}([.,]\d+)?", first) and int(first[:5]) in _EXCEL_DAYS:
        advice = "if it is a spreadsheet's serial number of days, give --time-format excel"
    elif role_of(table, position) == "clock" and (":" in first or not first):
        advice = f"the date is missing, so {_DATE_ADVICE}, or give --time-column DATE,TIME"
    elif re.fullmatch(r"[0-9]{5,8}", first) and int(first) <= 86_400_000 and not int(first) % 1000:
        has_date = path_dates.date_in("/".join(table.instrument_path_parts))
        advice = "give --time-format ms" if has_date else _DATE_ADVICE
        advice = f"if it counts milliseconds since midnight, {advice}"
    column_type = table.schema.types[position]
    problem = f"holds {first[:60]!r}" if first else f"has type {column_type}"
    if first and table.typed and not is_text(column_type):
        problem += f" and has type {column_type}"
    return table.column_error(table.first_place, [position], f"{problem}, not a time; {advice}")
