"""Detect the format of a file that has only times of day, and its date in its path."""

import datetime as dt
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from barstore.pipeline.settings.format_options import TIME_UNITS
from barstore.pipeline.sources.parsing import path_dates, time_text
from barstore.pipeline.sources.parsing.time_columns import PER_SECOND, TimeFormat
from barstore.pipeline.sources.table import CellError, Table
from barstore.store.base.units import MINUTE, SECOND
from barstore.store.time.clock import Clock, offset_name

_SAMPLED_TABLES = 8


def day_of(table: Table, position: int, first: str, requested: str | None) -> dt.date | None:
    """Return the date in a table's path, if a column that starts with `first` may be a clock."""
    if not first.isdecimal():
        is_clock = pa.types.is_time(table.schema.types[position]) or re.match(
            r"\d\d?:\d[^/]*$", first
        )
    elif requested in TIME_UNITS:
        is_clock = int(first) <= 86_400 * PER_SECOND[requested]
    else:
        is_clock = not requested and int(first) <= 240_000_000
        with suppress(ValueError):
            is_clock = is_clock and not time_text.parse_date(first, "ymd")
    return path_dates.date_in("/".join(table.instrument_path_parts)) if is_clock else None


def clock_format(
    tables: Sequence[Table], position: int, first: str, requested: str | None
) -> TimeFormat | None:
    """Return the format of times of day, or None. Digits get the only one that gives whole minutes.

    Milliseconds since midnight may also be whole seconds, as in the second bars of Lean.
    """
    if not first.isdecimal():
        with suppress(ValueError):
            offset = time_text.parse_time_of_day(first)[1]
            return TimeFormat(
                "clock", None if offset == time_text.NO_OFFSET else offset_name(offset)
            )
        return None
    if requested in TIME_UNITS:
        return TimeFormat("clock", detail=requested)
    heads = [table.head(position) for table in tables[:_SAMPLED_TABLES]]
    digits = clock_digits(max(len(str(value)) for head in heads for value in head.to_pylist()))
    counts, steps = [TimeFormat("clock", detail=unit) for unit in ("s", "ms")], {}
    for form in (TimeFormat("clock", clock_digits=digits), *counts):
        with suppress(CellError):
            times = np.concatenate([form.read([head], Clock(None))[0] for head in heads])
            steps[form] = np.gcd.reduce(times)
    fitting = [form for form, step in steps.items() if not step % MINUTE]
    fitting = fitting or [f for f, step in steps.items() if f.detail == "ms" and not step % SECOND]
    return fitting[0] if len(fitting) == 1 else None


def clock_digits(longest: int) -> int:
    """Return the length of HHMM, HHMMSS or HHMMSSmmm, whichever holds `longest` digits."""
    return 4 if longest <= 4 else 6 if longest <= 6 else 9
