"""Simple builds for comparison: one z-scored window per instrument at each close.

    python -m benchmarks.peers.baselines pandas|polars|floor MARKET OUT_FILE LOOKBACK

pandas  The usual way to avoid running out of memory: query 50 instruments at a time.
polars  A careful one-off script: fast, but it holds the whole market in memory.
floor   No windows at all: DuckDB scans the columns once, then a file of the right size is written.

They skip labels, checksums and input checks, so the comparison favours them.
"""

import os
import sys
from pathlib import Path

import duckdb
import numpy as np

from make_market import FEATURES, LOG1P

CHUNK_SIZE = 50


def with_pandas(market: str, out: Path, lookback: int) -> None:
    names = [n for (n,) in duckdb.sql(f"SELECT DISTINCT instrument FROM '{market}'").fetchall()]
    count, total, squares = 0, np.zeros(len(FEATURES)), np.zeros(len(FEATURES))
    with out.open("wb") as file:
        for first in range(0, len(names), CHUNK_SIZE):
            chunk = ", ".join(f"'{name}'" for name in sorted(names)[first : first + CHUNK_SIZE])
            bars = duckdb.sql(
                f"SELECT date, instrument, {', '.join(FEATURES)} FROM '{market}'"
                f" WHERE instrument IN ({chunk}) ORDER BY instrument, date"
            ).df()
            bars[LOG1P] = np.log1p(bars[LOG1P])
            windows = []
            for _, rows in bars.groupby("instrument", sort=False):
                values = np.ascontiguousarray(rows[FEATURES].to_numpy("float32"))
                days = rows["date"].to_numpy().astype("datetime64[D]")
                stops = np.flatnonzero(np.r_[days[1:] != days[:-1], True]) + 1
                windows += [values[stop - lookback : stop] for stop in stops if stop >= lookback]
            del bars
            rows = np.concatenate(windows)
            count += len(rows)
            total += rows.sum(0, dtype="float64")
            squares += (rows.astype("float64") ** 2).sum(0)
            file.write(rows)
    mean = total / count
    std = np.sqrt(squares / count - mean**2) + 1e-6
    rows = np.memmap(out, "float32", "r+").reshape(-1, len(FEATURES))
    for first in range(0, len(rows), 1 << 18):
        block = rows[first : first + (1 << 18)]
        block -= mean.astype("float32")
        block /= std.astype("float32")
    rows.flush()


def with_polars(market: str, out: Path, lookback: int) -> None:
    import polars as pl

    values = [(pl.col(n).log1p() if n in LOG1P else pl.col(n)).cast(pl.Float32) for n in FEATURES]
    bars = pl.scan_parquet(market).select(
        "date", pl.col("instrument").cast(pl.Categorical), *values
    )
    bars = bars.collect()
    codes = bars["instrument"].to_physical().to_numpy().astype("uint16")
    order = np.argsort(codes, kind="stable")  # the market is already in time order
    codes, days = codes[order], bars["date"].dt.date().to_physical().to_numpy()[order]
    ends = np.flatnonzero(np.r_[(codes[1:] != codes[:-1]) | (days[1:] != days[:-1]), True])
    ends = ends[ends + 1 >= lookback]
    ends = ends[codes[ends + 1 - lookback] == codes[ends]]
    wanted = order[(ends[:, None] + np.arange(1 - lookback, 1)).ravel()]
    rows = bars.select(pl.col(FEATURES).gather(pl.Series(wanted)))
    del bars
    mean, std = rows.mean().to_numpy(), rows.std(ddof=0).to_numpy() + 1e-6
    with out.open("wb") as file:
        for block in rows.iter_slices(1 << 15):
            file.write((block.to_numpy(order="c") - mean) / std)
        file.flush()
        os.fsync(file.fileno())


def floor(market: str, out: Path, lookback: int) -> None:
    scan = duckdb.sql(f"SELECT date, instrument, {', '.join(FEATURES)} FROM '{market}'")
    bars = sum(len(batch) for batch in scan.to_arrow_reader(1 << 17))
    rows, block = bars * min(lookback, 240) // 240, np.ones((1 << 16, len(FEATURES)), "float32")
    with out.open("wb") as file:
        for first in range(0, rows, len(block)):
            file.write(block[: rows - first])
        file.flush()
        os.fsync(file.fileno())


if __name__ == "__main__":
    name, folder, target, length = sys.argv[1:]
    run = {"pandas": with_pandas, "polars": with_polars, "floor": floor}[name]
    run(f"{folder}/*.parquet", Path(target), int(length))
