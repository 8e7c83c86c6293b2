"""How well scores rank the labels that follow them. docs/evaluating.md defines each figure."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DECILES = 10
_WINDOWS_AT_ONCE = 1 << 20

Figures = dict[str, float | None]


def whole_dates(dates: NDArray[Any]) -> Iterator[slice]:
    """Pieces small enough for pandas, none of which cuts a stretch of equal dates."""
    changes = np.append(np.flatnonzero(dates[1:] != dates[:-1]) + 1, len(dates))
    first = 0
    while first < len(dates):
        stop = int(changes[changes.searchsorted(min(first + _WINDOWS_AT_ONCE, len(dates)))])
        yield slice(first, stop)
        first = stop


def correlations(dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]) -> pd.DataFrame:
    """Pearson's (ic) and Spearman's (rank_ic) on each date; NaN where either side is constant."""
    tables = []
    for piece in whole_dates(dates):
        columns = {"score": scores[piece], "label": labels[piece]}
        pairs = pd.DataFrame(columns, index=dates[piece], dtype="float64")
        pairs = pairs.replace([np.inf, -np.inf], np.nan).dropna()
        ranks = pairs.groupby(level=0).rank()
        tables.append(pd.DataFrame({"ic": _pearson(pairs), "rank_ic": _pearson(ranks)}))
    return pd.concat(tables)


def _pearson(pairs: pd.DataFrame) -> "pd.Series[float]":
    by_date = pairs.groupby(level=0)
    varies = (by_date.max() > by_date.min()).all(axis=1)
    centred = pairs - by_date.transform("mean")
    centred /= centred.abs().groupby(level=0).transform("max")  # or squares could overflow
    products = (centred["score"] * centred["label"]).groupby(level=0).sum()
    squares = (centred**2).groupby(level=0).sum()
    return (products / squares.prod(axis=1) ** 0.5).where(varies)


def deciles(dates: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.int8]:
    """0 to 9 on each date, as pandas' qcut gives them, but tied scores share their mean rank.

    -1 on a date whose scores are all equal.
    """
    found = np.empty(len(scores), np.int8)
    for piece in whole_dates(dates):
        by_date = pd.Series(scores[piece]).groupby(dates[piece])
        twice_rank, count = (2 * by_date.rank()).astype("int64"), by_date.transform("size")
        place = -(-DECILES * (twice_rank - 2) // (2 * count - 2).clip(lower=1))
        varies = by_date.transform("max") > by_date.transform("min")
        found[piece] = (place - 1).clip(lower=0).where(varies, -1)
    return found


def long_short(
    dates: NDArray[Any], instruments: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """By date: each decile's mean label; and the top's less the bottom's, with its turnover."""
    frame = pd.DataFrame(
        {
            "date": dates,
            "instrument": instruments,
            "decile": deciles(dates, scores),
            "label": labels,
        }
    )
    frame = frame[frame["decile"] >= 0]
    means = frame.pivot_table("label", "date", "decile").reindex(columns=range(DECILES))
    by_date = frame.groupby("date")["decile"]
    sides = [frame[frame["decile"] == by_date.transform(end)] for end in ("max", "min")]
    top, bottom = (side.groupby("date")["label"].mean() for side in sides)
    turnover = (_replaced(sides[0]) + _replaced(sides[1])) / 2
    return means, pd.DataFrame({"long_short": top - bottom, "turnover": turnover})


def _replaced(held: pd.DataFrame) -> "pd.Series[float]":
    """The share of each date's instruments that were not held on the date before."""
    step = held["date"].rank(method="dense")
    is_new = step.groupby(held["instrument"]).diff() != 1
    return is_new.astype(float).where(step > 1).groupby(held["date"]).mean()


def summarise(series: "pd.Series[float]") -> Figures:
    """The mean, deviation, their ratio, t-statistic and hit rate of the dates with a value."""
    values = series.dropna()
    varies = len(values) > 1 and values.max() > values.min()
    ratio = values.mean() / values.std() if varies else math.nan
    return {
        "mean": finite(values.mean()),
        "std": finite(values.std()),
        "ir": finite(ratio),
        "t": finite(ratio * math.sqrt(len(values))),
        "hit_rate": finite((values > 0).mean()),
    }


def finite(value: Any) -> float | None:
    """As JSON can hold it."""
    return float(value) if math.isfinite(value) else None
