#!/usr/bin/env python3
"""Time `barstore backtest` against the same book kept with pandas.

    bench_backtest.py FOLDER [--instruments 5000] [--days 2500] [--repeats 3]

Daily bars and scores are generated in FOLDER on first use. Each time includes starting Python.
Exits with 1 unless barstore is 10 times as fast and stays under 1 GB. Needs Linux.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from bench_evaluate import race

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


def arguments(folder: Path) -> list:
    rules = f"--top={TOP} --drop={DROP} --limit={LIMIT} --cost={BUY_COST},{SELL_COST}"
    return ["backtest", folder / "scores.parquet", folder / "bars.parquet", *rules.split()]


def check(result: dict, expected: list[float]) -> None:
    np.testing.assert_allclose(result["by_date"]["value"], expected, rtol=1e-9)


if __name__ == "__main__":
    sys.exit(not race(sys.modules[__name__]))
