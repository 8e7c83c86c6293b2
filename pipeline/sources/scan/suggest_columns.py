"""Suggest a value of --columns for a text file that has no header."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from barstore.pipeline.sources.parsing import time_text
from barstore.pipeline.sources.parsing.numbers import NumberFormat, decimal_mark
from barstore.pipeline.sources.table import CellError, Table
from barstore.store.base.units import Floats

_PRICES = {1: ["close"], 2: ["close", "volume"], 3: ["open", "close", "volume"]}


def suggest_columns(table: Table) -> str:
    """Return a name for each column, guessed from the first rows. Unknown ones are numbered."""
    cells = [str(table.first(n)) for n in range(len(table.schema))]
    names = [f"column{n + 1}" for n in range(len(cells))]
    time = next((n for n, cell in enumerate(cells) if time_text.LOOKS_LIKE_TIME.match(cell)), 0)
    names[time] = "time"
    if time_text.DATE.fullmatch(cells[time]) and _is_clock(table, time + 1):
        names[time : time + 2], time = ["date", "time"], time + 1
    unnamed = [n for n, name in enumerate(names) if name.startswith("column")]
    numbers = [n for n in unnamed if n > time and table.schema.types[n] == pa.float64()]
    keys = [n for n in unnamed if n < time or table.schema.types[n] == pa.string()]
    if keys:
        is_row_number = table.schema.types[keys[0]] == pa.float64() and cells[keys[0]] in "01"
        names[keys[0]] = "index" if is_row_number else "instrument"
    for n, name in zip(
        numbers, _PRICES.get(len(numbers)) or _bar_names(table, numbers), strict=False
    ):
        names[n] = name
    return ",".join(names)


def _is_clock(table: Table, position: int) -> bool:
    """Return whether a column holds times of day. Digits alone must change with every row."""
    if position >= len(table.schema):
        return False
    cells = table.head(position).to_pylist()
    with suppress(ValueError):
        for cell in cells:
            time_text.parse_time_of_day(cell, 4 if len(cell) <= 4 else 6)
        dates = table.head(position - 1).to_pylist()
        return ":" in cells[0] or len(set(dates)) < len(dates)
    return False


def _bar_names(table: Table, positions: list[int]) -> list[str]:
    """Name four prices, a volume and an amount. The values show which are the high and the low."""
    names = ["open", "high", "low", "close", "volume"]
    with suppress(CellError, IndexError):
        columns = [table.head(n) for n in positions[:6]]
        numbers = NumberFormat(decimal_mark(columns[0].to_pylist()))
        cells = np.array([numbers.floats(column) for column in columns])
        values = np.nansum(cells, axis=1)
        low, *ends, high = values[:4].argsort(kind="stable").tolist()
        if values[high] > values[1] or values[low] < values[2]:
            for n, name in zip(
                (low, *sorted(ends), high), ("low", "open", "close", "high"), strict=True
            ):
                names[n] = name
        if len(values) > 5:
            close = cells[names.index("close")]
            if _is_amount(cells[5], cells[4], close):
                names.append("amount")
            elif _is_amount(cells[4], cells[5], close):
                names[4:] = "amount", "volume"
    return names


def _is_amount(amount: Floats, volume: Floats, close: Floats) -> bool:
    """Return whether `amount` is a steady multiple of volume * close. A count of trades is not."""
    traded = (amount > 0) & (volume > 0) & (close > 0)
    if not len(sizes := amount[traded] / (volume * close)[traded]):
        return False
    usual = np.median(sizes)
    return bool(usual > 0.5 and np.median(abs(sizes / usual - 1)) < 0.05)
