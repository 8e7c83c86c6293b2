#!/usr/bin/env python3
"""Time `barstore backtest` against the same book kept with pandas.

    bench_backtest.py FOLDER [--instruments 5000] [--days 2500] [--repeats 3]

Daily bars and scores are generated in FOLDER on first use. Each time includes starting Python.
Exits with 1 unless barstore is 10 times as fast and stays under 1 GB. Needs Linux.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.process import measure

TOP, DROP, BUY_COST, SELL_COST, LIMIT = 50, 5, 5, 15, 4


def generate(folder: Path, instruments: int, days: int) -> None:
    """Write daily bars with suspensions, and a score for each of them."""
    rng = np.random.default_rng(0)
    names = pd.Categorical([f"{n:06}.SZ" for n in range(instruments)])
    close = 20 * np.exp(rng.normal(0, 0.02, (days, instruments)).cumsum(0)).ravel()
    columns = {
        "date": pd.bdate_range("2014-01-01", periods=days).repeat(instruments),
        "instrument": names[np.tile(range(instruments), days)].astype(str),
        "open": (close * np.exp(rng.normal(0, 0.01, len(close)))).round(2).clip(0.01) + 0.001,
        "close": close.round(2).clip(0.01),
        "score": rng.normal(size=len(close)).astype("float32"),
    }
    frame = pd.DataFrame(columns)[rng.random(len(close)) > 0.02]
    frame.drop(columns="score").to_parquet(folder / "bars.parquet", index=False)
    frame.drop(columns=["open", "close"]).to_parquet(folder / "scores.parquet", index=False)


def with_pandas(folder: Path) -> list[float]:
    """Pivot the bars, and go through the days with a Series for each, as qlib's strategy does."""
    bars, scores = (pd.read_parquet(folder / f"{name}.parquet") for name in ("bars", "scores"))
    by_day = bars.groupby(["date", "instrument"])
    opens, closes = by_day["open"].first().unstack(), by_day["close"].last().unstack().ffill()
    scores_of, cash, shares, values = scores.groupby("date"), 1.0, pd.Series(dtype=float), []
    for before, day in itertools.pairwise(opens.index):
        known = scores_of.get_group(before)
        known = known.sort_values(["score", "instrument"], ascending=[False, True])
        best, price = pd.Index(known["instrument"]), opens.loc[day].dropna()
        move = 100 * (price / closes.loc[before][price.index] - 1).fillna(0)
        outside = best[TOP:][::-1]
        worst = shares.index.difference(best).append(outside[outside.isin(shares.index)])
        sold = worst[move.reindex(worst) > -LIMIT][:DROP]
        cash += (shares[sold] * price[sold]).sum() * (1 - SELL_COST / 1e4)
        shares = shares.drop(sold)
        vacancies = TOP - len(shares)
        bought = best[(move.reindex(best) < LIMIT) & ~best.isin(shares.index)][:vacancies]
        each = cash / max(vacancies, 1)
        shares = pd.concat([shares, each / (1 + BUY_COST / 1e4) / price[bought]])
        cash -= each * len(bought)
        values.append(cash + (shares * closes.loc[day][shares.index]).sum())
    return values


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--instruments", type=int, default=5000)
    parser.add_argument("--days", type=int, default=2500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["generate", "pandas"], help="run one step, untimed")
    args = parser.parse_args()
    folder = args.folder / f"{args.instruments}x{args.days}"
    if args.only == "generate":
        folder.mkdir(parents=True, exist_ok=True)
        generate(folder, args.instruments, args.days)
    elif args.only == "pandas":
        (folder / "pandas.json").write_text(json.dumps(with_pandas(folder)))
    if args.only:
        return True
    step = [sys.executable, *sys.argv, "--only"]
    if not (folder / "scores.parquet").exists():
        subprocess.run([*step, "generate"], check=True)
    ours = [sys.executable, "-m", "barstore", "backtest", folder / "scores.parquet"]
    ours += [folder / "bars.parquet", f"--top={TOP}", f"--drop={DROP}", f"--limit={LIMIT}"]
    ours += [f"--cost={BUY_COST},{SELL_COST}", "--json"]
    result = json.loads(subprocess.run(ours, check=True, capture_output=True).stdout)
    seconds, peaks = {}, {}
    for name, command in (("barstore", ours), ("pandas", [*step, "pandas"])):
        times, held = zip(*(measure(command) for _ in range(args.repeats)), strict=True)
        seconds[name], peaks[name] = statistics.median(times), max(held)
        print(f"{name:9}{seconds[name]:7.2f} s {peaks[name]:6.0f} MiB")
    expected = json.loads((folder / "pandas.json").read_text())
    np.testing.assert_allclose(result["by_date"]["value"], expected, rtol=1e-9)
    ratio = seconds["pandas"] / seconds["barstore"]
    print(f"{len(expected):,} days; the values agree; barstore is {ratio:.1f} times as fast")
    return ratio >= 10 and peaks["barstore"] * 2**20 < 1e9


if __name__ == "__main__":
    sys.exit(not main())
