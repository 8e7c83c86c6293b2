#!/usr/bin/env python3
"""Check that builds stay within --memory, and that time grows no faster than the input.

    bench_limits.py FOLDER [--only day,days-x10]

Markets are generated in FOLDER on first use. All of them take 11 GB, and the largest build
another 17 GB. Exits with 1 if a build exceeds --memory. Needs Linux.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import make_market
from benchmarks.process import measure


def benchmark_market(instruments: int, days: int, layout: str) -> Callable[[Path], None]:
    tables = make_market.market(instruments, days, 0, layout == "day-by-time")
    return lambda out: make_market.write(tables, out, layout)


def shuffled(out: Path) -> None:
    out.mkdir()
    table = pa.concat_tables(make_market.market(1200, 60, 0, by_time=False))
    pq.write_table(table.take(np.random.default_rng(0).permutation(len(table))), out / "a.parquet")


def noise(instruments: int, bars: int, columns: int, missing: float) -> Callable[[Path], None]:
    """Return a writer of the worst case: incompressible values, shuffled within each file."""

    def write(out: Path) -> None:
        out.mkdir()
        rng, step = np.random.default_rng(0), 1_000_000 // instruments
        for first in range(0, bars, step):
            rows = rng.permutation(min(step, bars - first) * instruments)
            values = rng.lognormal(size=(columns, len(rows)))
            values[rng.random(values.shape) < missing] = np.nan
            minutes = (first + rows // instruments).astype("m8[m]")
            table = {
                "date": np.datetime64("1990-01-01", "us") + minutes,
                "instrument": pa.array(rows % instruments).cast(pa.string()),
                "close": values[0],
                **{f"volume_{n}": column for n, column in enumerate(values[1:])},
            }
            pq.write_table(pa.table(table), out / f"{first:09d}.parquet")

    return write


MARKETS = {
    **{layout: benchmark_market(1200, 60, layout) for layout in make_market.LAYOUTS},
    "shuffled": shuffled,
    "days-x10": benchmark_market(1200, 600, "day"),
    "instruments-x10": benchmark_market(12_000, 60, "day"),
    "long": noise(1, 20_000_000, 12, missing=0),
    "wide": noise(50, 20_000, 100, missing=0.01),
}
CASES = [
    *((market, "512MB", []) for market in MARKETS),
    ("day", "512MB", ["--every", "1"]),
    ("long", "512MB", ["--every", "1"]),
    ("day", "512MB", ["--threads", "16", "--chunk-size", "1200", "--every", "1"]),
    *((market, "least", []) for market in ("day", "shuffled", "long", "wide")),
]


def run(market: Path, memory: str, flags: list[str]) -> tuple[float, float, int]:
    """Build once, and return the seconds, the peak megabytes and the budget in megabytes."""
    out = market.with_name("store")
    command = [sys.executable, "-m", "barstore", "build", str(market), "--out", str(out)]
    command += ["--lookback", "240", *flags, "--memory"]
    if memory == "least":
        error = subprocess.run([*command, "1MB"], capture_output=True, text=True).stderr
        memory = re.findall(r"\d+MB", error)[-1]
    try:
        seconds, peak_mib = measure([*command, memory])
    finally:
        shutil.rmtree(out, ignore_errors=True)
    return seconds, peak_mib * 2**20 / 1e6, int(memory.removesuffix("MB"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(MARKETS))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    within_budget = True
    for name, memory, flags in CASES:
        if name in args.only.split(","):
            if not (args.folder / name).exists():
                MARKETS[name](args.folder / name)
            seconds, peak, budget = run(args.folder / name, memory, flags)
            within_budget &= peak <= budget
            print(
                f"{name:16}{seconds:7.1f} s{peak:6.0f} of {budget} MB  {' '.join(flags)}",
                flush=True,
            )
    sys.exit(not within_budget)
