"""Find out whether the day or the month comes first in dates such as 01/03/2024."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from barstore.pipeline.sources.parsing import time_text
from barstore.pipeline.sources.table import Request, Table, as_text

TimeColumns = tuple[Table, tuple[int, ...]]
"""A table, with the position of its time column, or of its date and its time-of-day columns."""


def cell_text(value: Any) -> str:
    """Return a cell of a time column as text, which is empty if the cell is."""
    if value is None:
        return ""
    return f"{value:.6f}" if isinstance(value, float) else str(value).strip()


def _all_dates(sources: Sequence[TimeColumns]) -> Iterator[str]:
    """Yield the dates in these tables: first a sample from all over them, and then every one."""

    def distinct(column: pa.Array) -> list[str]:
        dates = pc.replace_substring_regex(as_text(column).unique(), r"[ T].*", "")
        return list(dates.unique().drop_null().to_pylist())

    yield from (cell_text(table.first(positions[0])).split(" ")[0] for table, positions in sources)
    for max_blocks in (1, None):
        for table, positions in sources:
            if table.one_pass:
                yield from distinct(table.head(positions[0]))
                continue
            for span, _ in table.parts(table.rows // 8 + 1):
                for block in islice(table.blocks(Request(positions[:1], span=span)), max_blocks):
                    yield from distinct(block.columns[0])


def find_date_order(sources: Sequence[TimeColumns], example: TimeColumns) -> str:
    """Return "dmy" or "mdy", reading on until a date has a day above 12. Raise if none has."""
    for date in _all_dates(sources):
        with suppress(ValueError):
            if (order := time_text.order_of(date)) in ("dmy", "mdy"):
                return order
    table, positions = example
    first = cell_text(table.first(positions[0]))
    date, clock = time_text.split_timestamp(first)
    mark = re.sub(r"\d", "", date)[0]
    year = "%y" if len(re.findall(r"\d+", date)[-1]) < 4 else "%Y"
    rest = " %H:%M" + ":%S" * (clock.count(":") > 1) if clock else ""
    problem = (
        f"holds {first!r}, and no date shows whether the day or the month comes first; say which "
        f"with --time-format '%d{mark}%m{mark}{year}{rest}' or '%m{mark}%d{mark}{year}{rest}'"
    )
    problem += f", or '%y{mark}%m{mark}%d{rest}' if the year comes first" * (year == "%y")
    raise table.column_error(table.first_place, positions[:1], problem)
