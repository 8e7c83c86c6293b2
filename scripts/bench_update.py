#!/usr/bin/env python3
"""Time `append --on-change rebuild` after a correction of a recent day, against a full build.

    bench_update.py FOLDER [--instruments 1200] [--days 250] [--lookback 64] [--repeats 3]

The market is generated in FOLDER on first use, with a file for each day. Each turn builds a store,
changes every close of the fifth day from the end, and rebuilds. Each time includes starting Python.
Exits with 1 unless the rebuild takes under a fifth of the build. Needs Linux.
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

import make_market
from benchmarks.process import measure

BARSTORE = [sys.executable, "-m", "barstore"]


def correct(path: Path, step: float) -> None:
    """Add `step` to every close in a file."""
    table = pq.read_table(path)
    at = table.schema.get_field_index("close")
    pq.write_table(table.set_column(at, "close", pc.add(table["close"], step)), path)


def fingerprint(store: Path) -> str:
    return json.loads((store / "manifest.json").read_text())["fingerprint"]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instruments", type=int, default=1200)
    parser.add_argument("--days", type=int, default=250)
    parser.add_argument("--lookback", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    folder = args.folder / f"{args.instruments}x{args.days}"
    bars, store, fresh = folder / "bars", folder / "store", folder / "fresh"
    if not bars.exists():
        make_market.write(make_market.market(args.instruments, args.days, 0, False), bars, "day")
    build = [*BARSTORE, "build", bars, "--lookback", args.lookback, "--out"]
    turns = {"build": [], "rebuild": []}
    for turn in range(args.repeats):
        shutil.rmtree(store, ignore_errors=True)
        turns["build"].append(measure([*build, store]))
        correct(sorted(bars.rglob("*.parquet"))[-5], 0.01 * (-1) ** turn)
        turns["rebuild"].append(
            measure([*BARSTORE, "append", store, bars, "--on-change", "rebuild"])
        )
    measure([*build, fresh, "--stats-from", store, "--overwrite"])
    if fingerprint(store) != fingerprint(fresh):
        sys.exit("the rebuilt store differs from a fresh build")
    shutil.rmtree(fresh)
    seconds = {name: statistics.median(s for s, _ in found) for name, found in turns.items()}
    for name, found in turns.items():
        print(f"{name:8}{seconds[name]:7.2f} s {max(peak for _, peak in found):6.0f} MiB")
    ratio = seconds["rebuild"] / seconds["build"]
    print(f"the fingerprints agree; the rebuild takes {ratio:.2f} of a build")
    return ratio < 0.2


if __name__ == "__main__":
    sys.exit(not main())
