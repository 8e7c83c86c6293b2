#!/usr/bin/env python3
"""Time the updates of a Scorer before the model, and check that time and memory do not grow.

    bench_live.py [--instruments 5000] [--days 20] [--minutes 240] [--lookback 64]

Each update is a pandas frame with one minute of all instruments, which gives 30 derived features.
The model only reads one value of each window, so the time is that of everything else. Exits with 1
if the median update takes 50 ms, or if the last day takes a fifth more time or memory than the
second. Needs Linux.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import barstore

DERIVE = {"_step": "close / lag(close, 1) - 1", "_today": 'sum(volume, "today")'}
for span in (5, 20, 60):
    DERIVE |= {
        f"change{span}": f"close / lag(close, {span}) - 1",
        f"mean{span}": f"mean(close, {span}) / close",
        f"risk{span}": f"std(_step, {span})",
        f"high{span}": f"max(high, {span}) / close",
        f"low{span}": f"min(low, {span}) / close",
        f"busy{span}": f"volume / mean(volume, {span})",
        f"corr{span}": f"corr(close, volume, {span})",
        f"rank{span}": f"cs_rank(change{span})",
    }
DERIVE |= {
    "step": "cs_zscore(_step)",
    "range": "(high - low) / close",
    "session": 'close / first(open, "today") - 1',
    "vwap_gap": 'close * _today / sum(close * volume, "today")',
    "risk_today": 'fill(std(_step, "today"), 0)',
    "day": "close / lag(close, days=1) - 1",
}


class LastValue(torch.nn.Linear):
    """A model that takes no time."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        """Return the first feature of each window's last bar."""
        return x[:, -1, 0] + self.bias


def market(instruments, days, minutes):
    """Yield a frame for each minute."""
    rng, close = np.random.default_rng(0), np.full(instruments, 20.0)
    names = pd.array([f"{n:06}.SZ" for n in range(instruments)], "str")
    for day in pd.bdate_range("2024-01-02 09:31", periods=days, normalize=False):
        for minute in pd.date_range(day, periods=minutes, freq="min"):
            first, close = close, close * np.exp(rng.normal(0, 0.001, instruments))
            prices = {"open": first, "high": np.maximum(first, close), "close": close}
            prices |= {"low": np.minimum(first, close), "volume": rng.lognormal(8, 1, instruments)}
            yield pd.DataFrame({"date": minute, "instrument": names, **prices})


def resident_mb():
    """Return the memory that this process holds now."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"instruments": 5000, "days": 20, "minutes": 240, "lookback": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    warnings.simplefilter("ignore", barstore.BarstoreWarning)
    frames = market(args.instruments, args.days + 2, args.minutes)
    with tempfile.TemporaryDirectory() as folder:
        few = pd.concat(market(20, 5, args.minutes))
        store = barstore.build(few, Path(folder, "store"), derive=DERIVE, lookback=args.lookback)
        barstore.train_model(store, run := Path(folder, "run"), model=LastValue, max_steps=1)
        history = pd.concat(next(frames) for _ in range(2 * args.minutes))
        scorer = barstore.Scorer(run, history, model=LastValue, device="cpu")
        del history
    medians, memory = [], []
    for day in range(args.days):
        times = []
        for _ in range(args.minutes):
            bars, began = next(frames), time.perf_counter()
            scores = scorer.update(bars)
            times.append(1000 * (time.perf_counter() - began))
        medians.append(np.median(times))
        memory.append(resident_mb())
        print(
            f"day {day + 1:2}: median {medians[-1]:.1f} ms, slowest {max(times):.1f} ms, "
            f"{memory[-1]:,.0f} MB, {len(scores):,} scores of {len(store.features)} features"
        )
    grows = any(each[-1] > 1.2 * each[:2][-1] for each in (medians, memory))
    sys.exit(bool(np.median(medians) >= 50 or grows or len(scores) < args.instruments))
