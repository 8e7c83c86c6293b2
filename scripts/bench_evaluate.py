#!/usr/bin/env python3
"""Time `barstore evaluate` against the same figures computed with pandas.

    bench_evaluate.py FOLDER [--instruments 5000] [--days 2500] [--repeats 3]

The store and the scores are generated in FOLDER on first use. Each time includes starting Python.
Exits with 1 unless barstore is 10 times as fast and stays under 1 GB. Needs Linux.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd

from benchmarks.process import measure

FIGURES = ("ic", "rank_ic", "long_short", "turnover")


def generate(folder: Path, instruments: int, days: int) -> None:
    """Write a store of daily bars with suspensions, its labels, and scores with a little skill."""
    import barstore

    rng = np.random.default_rng(0)
    times = pd.bdate_range("2014-01-01", periods=days) + pd.Timedelta(hours=15)
    names = pd.Categorical([f"{n:06}.SZ" for n in range(instruments)])
    close = 20 * np.exp(rng.normal(0, 0.02, (days, instruments)).cumsum(0))
    bars = pd.DataFrame(
        {"time": times.repeat(instruments), "symbol": names[np.tile(range(instruments), days)]}
    )
    bars = bars.assign(close=close.ravel())[rng.random(len(bars)) > 0.02]
    index = barstore.build(bars, folder / "store", lookback=1, overwrite=True).index
    index[["date", "instrument", "label"]].to_parquet(folder / "labels.parquet")
    score = (index["label"].fillna(0) + rng.normal(0, 0.4, len(index))).astype("float32")
    index[["date", "instrument"]].assign(score=score).to_parquet(folder / "scores.parquet")


def with_pandas(folder: Path) -> dict[str, float]:
    """Merge the scores with the labels, and group them by date, as alphalens and qlib do."""
    scores, labels = (pd.read_parquet(folder / f"{name}.parquet") for name in ("scores", "labels"))
    frame = scores.merge(labels, on=["date", "instrument"]).dropna()
    by_date = frame.groupby("date")
    ic = by_date.apply(lambda day: day["score"].corr(day["label"]))
    rank_ic = by_date.apply(lambda day: day["score"].corr(day["label"], method="spearman"))
    frame["decile"] = by_date["score"].transform(lambda day: pd.qcut(day, 10, labels=False))
    means = frame.groupby(["date", "decile"])["label"].mean().unstack()
    turnover = []
    for decile in (0, 9):
        held = frame[frame["decile"] == decile].groupby("date")["instrument"].apply(set)
        turnover += [len(new - old) / len(new) for old, new in itertools.pairwise(held)]
    values = ic.mean(), rank_ic.mean(), (means[9] - means[0]).mean(), np.mean(turnover)
    return dict(zip(FIGURES, map(float, values), strict=True))


def arguments(folder: Path) -> list:
    return ["evaluate", folder / "scores.parquet", folder / "store"]


def check(result: dict, expected: dict[str, float]) -> None:
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, rtol=1e-3, err_msg=name)


def race(script: ModuleType) -> bool:
    """Run a script's `generate`, `with_pandas` and `arguments`, and `check` that they agree."""
    parser = argparse.ArgumentParser(description=script.__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instruments", type=int, default=5000)
    parser.add_argument("--days", type=int, default=2500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["generate", "pandas"], help="run one step, untimed")
    args = parser.parse_args()
    folder = args.folder / f"{args.instruments}x{args.days}"
    if args.only == "generate":
        folder.mkdir(parents=True, exist_ok=True)
        script.generate(folder, args.instruments, args.days)
    elif args.only == "pandas":
        (folder / "pandas.json").write_text(json.dumps(script.with_pandas(folder)))
    if args.only:
        return True
    step = [sys.executable, *sys.argv, "--only"]
    if not (folder / "scores.parquet").exists():
        subprocess.run([*step, "generate"], check=True)
    ours = [sys.executable, "-m", "barstore", *script.arguments(folder), "--json"]
    result = json.loads(subprocess.run(ours, check=True, capture_output=True).stdout)
    seconds, peaks = {}, {}
    for name, command in (("barstore", ours), ("pandas", [*step, "pandas"])):
        times, held = zip(*(measure(command) for _ in range(args.repeats)), strict=True)
        seconds[name], peaks[name] = statistics.median(times), max(held)
        print(f"{name:9}{seconds[name]:7.2f} s {peaks[name]:6.0f} MiB")
    script.check(result, json.loads((folder / "pandas.json").read_text()))
    ratio = seconds["pandas"] / seconds["barstore"]
    print(f"the figures agree; barstore is {ratio:.1f} times as fast")
    return ratio >= 10 and peaks["barstore"] * 2**20 < 1e9


if __name__ == "__main__":
    sys.exit(not race(sys.modules[__name__]))
