"""Types of the keywords that both the pipeline and the training code accept.

The `...Options` classes exist for editors and type checkers only. The `...Spec` classes in the
two `settings` folders define each option's default, meaning and checks, and
`tests/test_options.py` keeps the two in step. A keyword may also be given as the text that its
flag takes, or as None for its default.
"""

import datetime as dt
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, SupportsFloat, SupportsIndex, TypedDict

from barstore.options import StrPath


class NumpyScalar(Protocol):
    """A value such as `np.datetime64` or `np.bool_`, described without importing numpy."""

    def item(self) -> Any:
        """Return the value as a Python object."""


Text = str | None
Names = str | Iterable[str] | None
Integer = SupportsIndex | str | None
Number = SupportsFloat | str | None
Numbers = Number | Iterable[Number]
Switch = bool | int | NumpyScalar | None
Day = dt.date | str | int | NumpyScalar | None
TimeOfDay = dt.time | str | None
TimeSpan = dt.timedelta | Number
File = StrPath | None


class FormatOptions(TypedDict, total=False):
    """Keywords that say how the source files are written."""

    time_column: Text
    instrument_column: Text
    instrument_pattern: Text | re.Pattern[str]
    columns: Names
    rename: Names | Mapping[str, str]
    time_format: Text
    int96: Text
    encoding: Text
    separator: Text
    decimal: Text
    na_values: Numbers
    table: Text
    sql: Text


class ResourceOptions(TypedDict, total=False):
    """Keywords that limit memory and threads."""

    memory: Number
    chunk_size: Integer
    threads: Integer


class ReadOptions(FormatOptions, ResourceOptions, total=False):
    """Keywords with which `barstore.build` and `barstore.predict` read raw bars."""

    start: Day
    end: Day
    instruments: Names
    duplicates: Text
    tz: Text
    day_start: TimeOfDay
    night_dates: Text
    calendar: Text
    stamp: Text
    bar_length: TimeSpan
    resample: TimeSpan
    sessions: Names
    adjust: Text
    universe: File
    join: Any
    join_age: Integer
    scheduler: Any
