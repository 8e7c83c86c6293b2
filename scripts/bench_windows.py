#!/usr/bin/env python3
"""Check that train, predict and evaluate each need at most 1 GB more than torch itself.

    bench_windows.py FOLDER [--instruments 1200] [--days 60]

The store has a window at every bar, which is 16 million by default. The market is generated in
FOLDER on first use. Exits with 1 if a command needs more. Needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.plan import Plan, Size, build_command
from benchmarks.process import measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instruments", type=int, default=1200)
    parser.add_argument("--days", type=int, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        market = Plan(data=args.folder, scratch=Path(scratch)).market(
            Size(args.instruments, args.days)
        )
        store, run, scores = (Path(scratch, name) for name in ("store", "run", "scores.parquet"))
        valid_from = np.busday_offset("2023-01-02", args.days * 4 // 5)
        measure([*build_command(market, store, 4), "--every", 1, "--valid-from", valid_from])
        model = ["--model", "linear", "--target", "rank", "--epochs", 1, "--batch-size", 8192]
        torch_mib = measure([sys.executable, "-c", "import torch, time; time.sleep(0.2)"])[1]
        peaks = []
        for words in (
            ["train", store, "--out", run, *model],
            ["predict", run, store, "--out", scores, "--batch-size", 8192],
            ["evaluate", scores, store, "--split", "all"],
        ):
            seconds, peak = measure([sys.executable, "-m", "barstore", *words])
            peaks.append(peak)
            print(f"{words[0]:10}{seconds:7.1f} s {peak:6.0f} MiB; torch alone {torch_mib:.0f}")
    sys.exit(max(peaks) - torch_mib > 1e9 / 2**20)
