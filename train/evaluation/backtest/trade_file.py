"""Write the trades of a backtest to a CSV or Parquet file."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from barstore.atomic_write import staged_file
from barstore.errors import OutputError
from barstore.store.base.arrow_numpy import from_numpy, from_texts
from barstore.store.value_table import FORMULA
from barstore.train.evaluation.backtest.book import Trades

_NUMBERS = dict.fromkeys(("price", "shares", "value", "cost"), pa.float64())
_SCHEMA = pa.schema(
    {"date": pa.date32(), "instrument": pa.string(), "side": pa.string()} | _NUMBERS
)
_LIKE_A_NUMBER = re.compile(r"0\d+|\d{12,}|\d+[eE]\d+")  # and shown otherwise as one
_ROWS_AT_ONCE = 1 << 16


def check_destination(out: Path) -> None:
    """Raise unless `out` is a new .csv or .parquet file, or an earlier file of trades."""
    if (suffix := out.suffix.lower()) not in (".csv", ".parquet"):
        raise OutputError(f"--trades {out} must end in .csv or .parquet")
    if out.exists():
        with suppress(OSError, pa.ArrowException):
            schema = pyarrow.csv.open_csv(out).schema if suffix == ".csv" else pq.read_schema(out)
            if schema.names == _SCHEMA.names:
                return
        raise OutputError(f"{out} exists and is not a file of trades; choose another --trades")


@contextmanager
def trade_writer(
    out: Path, names: list[str], notes: list[str]
) -> Iterator[Callable[[int, Trades], None]]:
    """Give a function that writes a day's trades. The file appears only if the block succeeds."""
    is_csv, waiting, rows = out.suffix.lower() == ".csv", list[pa.RecordBatch](), 0
    cells = [f"'{name}" if is_csv and re.match(FORMULA, name) else name for name in names]
    if cells != names:
        notes.append(
            f"in {out.name}, names that a spreadsheet would run as a formula begin with an "
            "apostrophe; a .parquet file keeps them as they are"
        )
    if is_csv and (name := next(filter(_LIKE_A_NUMBER.fullmatch, names), None)):
        notes.append(
            f"in a spreadsheet, import the instrument column of {out.name} as text, or it takes "
            f"{name} for a number"
        )
    texts, sides = from_texts(cells), from_texts(["buy", "sell"])

    def write(day: int, trades: Trades) -> None:
        nonlocal rows
        shares = abs(trades.shares)
        numbers = (trades.prices, shares, shares * trades.prices, abs(trades.costs))
        columns = [
            from_numpy(np.full(len(shares), day, np.int32), pa.date32()),
            texts.take(from_numpy(trades.ids, pa.int64())),
            sides.take(from_numpy((trades.shares < 0).astype(np.int8), pa.int8())),
            *(from_numpy(values, pa.float64()) for values in numbers),
        ]
        waiting.append(pa.record_batch(columns, schema=_SCHEMA))
        if (rows := rows + len(shares)) >= _ROWS_AT_ONCE:
            writer.write_table(pa.Table.from_batches(waiting))
            waiting.clear()
            rows = 0

    with staged_file(out) as staged, staged.open("wb") as file:
        if is_csv and not "".join(names).isascii():  # Excel misreads them without this mark
            file.write("\ufeff".encode())
        with (pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter)(file, _SCHEMA) as writer:
            yield write
            writer.write_table(pa.Table.from_batches(waiting, _SCHEMA))
