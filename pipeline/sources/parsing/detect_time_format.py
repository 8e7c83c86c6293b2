"""Telling how a table writes its times, and the one clock that all tables share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from barstore.errors import InputError
from barstore.pipeline.settings.format_options import TIME_UNITS
from barstore.pipeline.sources.parsing import time_text
from barstore.pipeline.sources.parsing.time_columns import (
    EPOCH_SECONDS,
    PER_SECOND,
    TimeFormat,
    by_pattern,
)
from barstore.pipeline.sources.parsing.time_text import NO_OFFSET
from barstore.pipeline.sources.table import CellError, Request, Table, as_text, is_number, is_text
from barstore.store.time.clock import AS_WRITTEN, Clock, is_zone, offset_name

_ZEROS = str.maketrans("123456789", "000000000")
_EXCEL_DAYS = range(20_000, 80_000)

Times = tuple[Table, tuple[int, ...]]
"""A table, and the positions of its time, or of its date and its time of day."""


def role_of(table: Table, position: int) -> str:
    """By its first value: a whole `time`, a `date`, or a `clock`, which is a time of day."""
    kind = table.schema.types[position]
    if pa.types.is_date(kind):
        return "date"
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return "clock"
    if pa.types.is_timestamp(kind):
        return "time"
    text = _text(table.first(position))
    if time_text.DATE.fullmatch(text):
        return "date"
    with suppress(ValueError):
        if text and not _epoch_unit(text):
            time_text.clock_of(text, _clock_digits(len(text)))
            return "clock"
    return "time"


def time_formats(sources: Sequence[Times], wanted: str | None) -> list[TimeFormat]:
    """Each table's own. Tables whose first rows look alike share the work."""
    known: dict[object, TimeFormat] = {}
    forms = []
    for table, positions in sources:
        firsts = [_first(table, n) for n in positions]
        shapes = (
            own and re.sub(r"^[\d:. T/-]+", lambda m: m[0].translate(_ZEROS), own) for own in firsts
        )
        key = (id(table.schema), positions, *shapes)
        if key not in known:
            known[key] = _detect(table, positions, firsts, wanted)
        forms.append(known[key])
    orders: dict[int, str] = {}
    for number, ((table, _), form) in enumerate(zip(sources, forms, strict=True)):
        if form.kind == "text" and not form.detail:
            if id(table.schema) not in orders:
                alike = [own for own in sources if own[0].schema is table.schema]
                orders[id(table.schema)] = _shown_order(alike, sources[number])
            forms[number] = replace(form, detail=orders[id(table.schema)])
    return forms


def day_pattern(sources: Sequence[Times], forms: Sequence[TimeFormat]) -> str | None:
    """A --time-format of the order of day and month, for later bars that cannot show it."""
    for (table, positions), form in zip(sources, forms, strict=True):
        if form.detail in ("dmy", "mdy"):
            date = re.match(r"\d\d?([-/.])\d\d?\1\d{4}", _text(table.first(positions[0])))
            return (
                date[1].join(f"%{own}" for own in form.detail.replace("y", "Y")) if date else None
            )
    return None


def describe(form: TimeFormat) -> str | None:
    """What was assumed, if anything."""
    if form.kind == "epoch":
        return f"times are read as epoch {form.detail}"
    orders = {"dmy": "dates are read day first", "mdy": "dates are read month first"}
    return orders.get(form.detail)


def _text(value: Any) -> str:
    return (
        f"{value:.6f}" if isinstance(value, float) else "" if value is None else str(value).strip()
    )


def _first(table: Table, position: int) -> str | None:
    """None where the column's type says all."""
    kind = table.schema.types[position]
    if pa.types.is_temporal(kind):
        return None
    if not (is_text(kind) or is_number(kind) or pa.types.is_null(kind)):
        raise InputError(
            f"{table.name}: column {table.schema.names[position]!r} has type {kind}, not a time; "
            "name the timestamps with --time-column, or convert the column"
        )
    if not (text := _text(table.first(position))):
        raise table.refusal(table.first_place, [position], "is empty; fill or remove that row")
    return text


def _detect(
    table: Table, positions: tuple[int, ...], firsts: list[str | None], wanted: str | None
) -> TimeFormat:
    first, kind = firsts[0], table.schema.types[positions[0]]
    digits = 0
    if len(firsts) > 1 and (firsts[1] or "").isdigit():
        digits = _clock_digits(_longest(table, positions[1]))
    if first is None and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
        form = TimeFormat("native", getattr(kind, "tz", None))
    elif first and wanted in (*TIME_UNITS, "excel") and re.fullmatch(r"[\d.,]+", first):
        zone = None if wanted == "excel" else "+00:00"
        form = TimeFormat("excel" if wanted == "excel" else "epoch", zone, wanted or "")
    elif (
        first and wanted and "%" in wanted and (given := _by_flag(table, positions, firsts, wanted))
    ):
        form = given
    elif first and (unit := _epoch_unit(first)):
        form = TimeFormat("epoch", "UTC", unit)
    else:
        form = _by_text(first or "", None) or _refuse(table, positions[0], first, wanted)
    if len(firsts) == 1 or form.kind == "pattern":
        return form
    try:
        offset = time_text.clock_of(firsts[1] or "", digits)[1]
    except ValueError:
        _refuse(table, positions[1], firsts[1], wanted)
    if form.kind == "epoch":
        _refuse(table, positions[0], first, wanted)
    return replace(form, zone=_zone(offset), clock_digits=digits)


def _by_text(text: str, order: str | None) -> TimeFormat | None:
    """With no `detail` where the order of day and month is still open."""
    try:
        date, clock = time_text.halves(text)
        order = order or time_text.order_of(date) or ""
        time_text.day_of(date, order or "dmy")
        zone = _zone(time_text.clock_of(clock)[1])
    except ValueError:
        return None
    form = TimeFormat("text", zone, order)
    return replace(form, date_width=len(date.encode())) if clock and ":" not in text else form


def _by_flag(
    table: Table, positions: tuple[int, ...], firsts: list[str | None], pattern: str
) -> TimeFormat | None:
    """None if the pattern is not for this table. Our own reader stands in where it agrees."""
    order = "".join(
        re.findall("[ymd]", re.sub("%[HIMSfpz%]", "", pattern).lower().replace("b", "m"))
    )
    for count in range(len(firsts), 0, -1):
        try:
            text = " ".join(own or "" for own in firsts[:count])
            offset = by_pattern(text, pattern)[1]
        except ValueError:
            continue
        slow, quick = TimeFormat("pattern", _zone(offset), pattern), None
        if sorted(order) == ["d", "m", "y"]:
            quick = _by_text(firsts[0] or "", order)
        if quick and count < len(firsts):  # the pattern is for the date alone
            return quick
        if quick and count > 1 and ":" in (firsts[1] or ""):
            return quick
        if quick and count == 1:
            with suppress(CellError):
                head = [table.head(positions[0])]
                theirs, ours = (own.read(head, Clock(None))[0] for own in (slow, quick))
                if np.array_equal(theirs, ours):
                    return quick
        return slow
    # Seconds that the pattern lacks, or has too many of, leave no doubt about the order.
    date = re.match(r"%[dmyY]\W%[dm]\W%[dmyY]", pattern)
    with suppress(ValueError):
        if date and by_pattern(time_text.halves(firsts[0] or "")[0], date[0]):
            return _by_text(firsts[0] or "", order)
    return None


def _epoch_unit(text: str) -> str | None:
    if whole := re.fullmatch(r"([0-9]{9,19})([.,][0-9]*)?", text):
        for unit, per_second in PER_SECOND.items():
            if int(whole[1]) // per_second in EPOCH_SECONDS:
                return unit
    return None


def _longest(table: Table, position: int) -> int:
    """Of bare times of day. Until ten in the morning, 100 may be 00:01:00 or 01:00."""
    longest = 0
    blocks = (own.columns[0] for own in table.blocks(Request((position,))))
    for column in [table.head(position)] if table.one_pass else blocks:
        longest = max(longest, pc.max(pc.utf8_length(as_text(column))).as_py() or 0)
        if longest > 6:
            break
    return longest


def _clock_digits(longest: int) -> int:
    return 4 if longest <= 4 else 6 if longest <= 6 else 9


def _zone(offset: int) -> str | None:
    return None if offset == NO_OFFSET else offset_name(offset)


def _refuse(table: Table, position: int, first: str | None, wanted: str | None) -> Any:
    advice = "name the timestamps with --time-column, or their --time-format"
    if wanted:
        advice = f"check that --time-format {wanted!r} fits it"
    elif (days := re.fullmatch(r"([0-9]{5})([.,]\d+)?", first or "")) and int(
        days[1]
    ) in _EXCEL_DAYS:
        advice = "if it is a spreadsheet's serial number of days, give --time-format excel"
    elif role_of(table, position) == "clock" and ":" in (first or ":"):
        advice = "the date is missing, so give it a column, or --time-column DATE,TIME"
    kind = table.schema.types[position]
    what = f"holds {first[:60]!r}" if first else f"has type {kind}"
    if first and table.typed and not is_text(kind):
        what += f" and has type {kind}"
    raise table.refusal(table.first_place, [position], f"{what}, not a time; {advice}")


def _dates(alike: Sequence[Times]) -> Iterator[str]:
    """All that these tables hold, with a spread of them first."""

    def distinct(column: pa.Array) -> list[str]:
        dates = pc.replace_substring_regex(as_text(column).unique(), r"[ T].*", "")
        return list(dates.unique().drop_null().to_pylist())

    yield from (_text(table.first(positions[0])).split(" ")[0] for table, positions in alike)
    for most_blocks in (1, None):
        for table, positions in alike:
            if table.one_pass:
                yield from distinct(table.head(positions[0]))
                continue
            for span, _ in table.parts(table.rows // 8 + 1):
                for block in islice(table.blocks(Request(positions[:1], span=span)), most_blocks):
                    yield from distinct(block.columns[0])


def _shown_order(alike: Sequence[Times], example: Times) -> str:
    """Reads on through tables of one schema until a date has a day above 12."""
    for date in _dates(alike):
        with suppress(ValueError):
            if (order := time_text.order_of(date)) in ("dmy", "mdy"):
                return order
    table, positions = example
    first = _text(table.first(positions[0]))
    date, clock = time_text.halves(first)
    mark = re.sub(r"\d", "", date)[0]
    year = "%y" if len(re.findall(r"\d+", date)[-1]) < 4 else "%Y"
    rest = " %H:%M" + ":%S" * (clock.count(":") > 1) if clock else ""
    raise table.refusal(
        table.first_place,
        positions[:1],
        f"holds {first!r}, and no date shows whether the day or the month comes first; say which "
        f"with --time-format '%d{mark}%m{mark}{year}{rest}' or '%m{mark}%d{mark}{year}{rest}'"
        + f", or '%y{mark}%m{mark}%d{rest}' if the year does"
        * (year == "%y"),
    )


def choose_clock(formats: dict[TimeFormat, Table], tz: str | None) -> Clock:
    """One clock for all tables. `formats` holds an example of each."""
    if tz and not is_zone(tz):
        raise InputError(f"--tz {tz!r} is not a known zone; use a name such as Asia/Shanghai")
    zones = {_same_utc(form.zone): table for form, table in formats.items()}
    local = zones.pop(None, None)
    if not zones:
        return Clock(None)
    if tz:
        return Clock(tz)
    if not local and all(form.kind in ("text", "pattern") or form.clock_digits for form in formats):
        return Clock(AS_WRITTEN)
    (zone, table), *others = zones.items()
    advice = "name the exchange's zone with --tz"
    if others:
        other_zone, other = others[0]
        raise InputError(f"{table.name} is in {zone} and {other.name} in {other_zone}; {advice}")
    if local and zone == "UTC":
        raise InputError(f"{table.name} is in UTC and {local.name} in local time; {advice}")
    if not is_zone(str(zone)):
        raise InputError(f"{table.name} is in the unknown zone {zone!r}; {advice}")
    return Clock(zone, adopted=True)


def _same_utc(zone: str | None) -> str | None:
    return "UTC" if zone in ("+00:00", "-00:00", "Etc/UTC", "utc") else zone
