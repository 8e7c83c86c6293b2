#!/usr/bin/env python3
"""Check that scoring raw bars takes no more memory for ten times the days or instruments.

    bench_scoring.py FOLDER [--instruments 600] [--days 20] [--model transformer]

It also scores a store that has a window at every bar of the longest market, with a walk-forward
and with one of its models, and prints the peaks beside that of importing torch.
--instruments 320 gives about 15 million windows.

Markets are generated in FOLDER on first use. Exits with 1 if the peak for raw bars rises by 20%, or
that for the store is 1 GB above torch's. Needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import barstore
import make_market
from benchmarks.process import measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instruments", type=int, default=600)
    parser.add_argument("--days", type=int, default=20)
    parser.add_argument("--model", default="transformer")
    args = parser.parse_args()
    markets = {}
    for more_instruments, more_days in ((1, 1), (1, 10), (10, 1)):
        shape = (args.instruments * more_instruments, args.days * more_days)
        markets[shape] = market = args.folder / "{}x{}".format(*shape)
        if not market.exists():
            make_market.write(make_market.market(*shape, 0, by_time=False), market, "day")
    peaks = []
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        store = barstore.build(markets[args.instruments, args.days], Path(scratch, "store"))
        run = barstore.train_model(store, Path(scratch, "run"), model=args.model, max_steps=1)
        for (instruments, days), market in markets.items():
            words = ["predict", run["run"], market, "--out", Path(scratch, "scores.parquet")]
            seconds, peak = measure([sys.executable, "-m", "barstore", *words])
            peaks.append(peak)
            print(f"{instruments:6,} x {days:4} days {seconds:7.1f} s {peak:6.0f} MiB")
        longest = markets[args.instruments, 10 * args.days]
        store = barstore.build(longest, Path(scratch, "every"), every=1, lookback=16)
        runs, first = Path(scratch, "runs"), store.entries.date[len(store) // 4].astype("M8[D]")
        _, torch_peak = measure([sys.executable, "-c", "import torch, time; time.sleep(1)"])
        print(f"{len(store):,} windows; importing torch takes {torch_peak:.0f} MiB")
        walk = ["--first", str(first), "--model", "ridge", "--train-days", "2", "--seeds", "2"]
        above, out = [], Path(scratch, "scores.parquet")
        for words in (
            ["walk-forward", store.path, "--out", runs, *walk],
            ["predict", runs, store.path, "--out", out],
            ["predict", runs / f"{first}/seed-0", store.path, "--out", out],
        ):
            seconds, peak = measure([sys.executable, "-m", "barstore", *words])
            above.append(peak - torch_peak)
            print(f"{words[0]:12} {words[1].name:7} {seconds:7.1f} s {peak:6.0f} MiB")
    sys.exit(max(peaks) > 1.2 * peaks[0] or max(above) > 1e9 / 2**20)
