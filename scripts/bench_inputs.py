#!/usr/bin/env python3
"""Time a build from each file format, and compare CSV builds with DuckDB's scan of the same files.

    bench_inputs.py FOLDER [--days 20] [--rounds 3] [--only csv-day,feather]

The benchmark market is written to FOLDER in each format on first use. Every build gets 512 MB and
256 open files, and must give the fingerprint of the first. Exits with 1 if not. Needs Linux.
"""

import argparse
import json
import resource
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import duckdb
import pyarrow as pa

import make_market
from benchmarks.process import measure

BARE_SCAN = """
import duckdb, sys
for _ in duckdb.sql(f"FROM read_csv('{sys.argv[1]}/**/*.csv*')").to_arrow_reader(1 << 16): pass
"""
DAY = "strftime(date, '%Y%m%d') AS day"


def copy(query: str, name: str, options: str = "") -> Callable[[pa.Table, Path], object]:
    return lambda bars, out: duckdb.from_arrow(bars).query(
        "bars", f"COPY ({query}) TO '{out / name}' ({options})"
    )


def small_files(bars: pa.Table, out: Path) -> None:
    """Write about 10,000 CSV files, each with a few days of one instrument."""
    frame = bars.to_pandas()
    days = frame["date"].dt.normalize().factorize()[0]
    parts = days * -(-10_000 // frame["instrument"].nunique()) // (days.max() + 1)
    for (name, _), part in frame.groupby(["instrument", parts]):
        path = out / f"{name}-{part['date'].iloc[0]:%Y%m%d}.csv"
        part.drop(columns="instrument").to_csv(path, index=False)


def feather(bars: pa.Table, out: Path) -> None:
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(out / "bars.feather", bars.schema, options=options) as writer:
        writer.write_table(bars, 1 << 16)


def database(bars: pa.Table, out: Path) -> None:
    with duckdb.connect(out / "bars.duckdb") as connection:
        connection.from_arrow(bars).create("bars")


BY_DAY = "FORMAT csv, PARTITION_BY day"
FORMATS = {
    "parquet": copy(f"SELECT *, {DAY} FROM bars", "days", "FORMAT parquet, PARTITION_BY day"),
    "csv-day": copy(f"SELECT *, {DAY} FROM bars", "days", BY_DAY),
    "csv-one": copy("FROM bars", "bars.csv", "FORMAT csv"),
    "csv-gzip": copy(f"SELECT *, {DAY} FROM bars", "days", f"{BY_DAY}, COMPRESSION gzip"),
    "csv-dates": copy("FROM bars", "bars.csv", "DELIMITER ';', TIMESTAMPFORMAT '%d.%m.%Y %H:%M'"),
    "csv-small": small_files,
    "feather": feather,
    "duckdb": database,
}


def time_builds(source: Path, rounds: int) -> tuple[float, float, float | None, str]:
    """Return the median seconds, peak megabytes, seconds of the bare scan, and fingerprint."""
    out = source.with_name("store")
    build = [sys.executable, "-m", "barstore", "build", str(source), "--out", str(out)]
    ours, bare = [], []
    for _ in range(rounds):
        shutil.rmtree(out, ignore_errors=True)
        ours.append(measure([*build, "--lookback", "240", "--memory", "512MB"]))
        if source.name.startswith("csv"):
            bare.append(measure([sys.executable, "-c", BARE_SCAN, str(source)])[0])
    fingerprint = json.loads((out / "manifest.json").read_text())["fingerprint"]
    shutil.rmtree(out)
    seconds, peaks = zip(*ours, strict=True)
    scan = statistics.median(bare) if bare else None
    return statistics.median(seconds), max(peaks) * 2**20 / 1e6, scan, fingerprint


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--days", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default=",".join(FORMATS))
    args = parser.parse_args()
    chosen = args.only.split(",")
    if missing := [name for name in chosen if not (args.folder / name).exists()]:
        bars = pa.concat_tables(make_market.market(1200, args.days, 0, by_time=False))
        for name in missing:
            (args.folder / name).mkdir(parents=True)
            FORMATS[name](bars, args.folder / name)
        del bars
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    fingerprints, within_budget = set(), True
    for name in chosen:
        seconds, peak, scan, fingerprint = time_builds(args.folder / name, args.rounds)
        fingerprints.add(fingerprint)
        within_budget &= peak <= 512
        comparison = f"{seconds / scan:6.2f}x the bare scan's {scan:.1f} s" if scan else ""
        print(f"{name:12}{seconds:6.1f} s{peak:5.0f} MB  {fingerprint[:8]}{comparison}", flush=True)
    sys.exit(not within_budget or len(fingerprints) > 1)
