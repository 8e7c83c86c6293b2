"""Measure, date by date, how well scores rank labels: IC, rank IC, deciles and turnover.

Validation and evaluation both use these. The arrays have one entry per window, and equal dates
are next to each other. docs/evaluating.md defines each figure.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DECILES = 10
_WINDOWS_AT_ONCE = 1 << 20


def date_slices(dates: NDArray[Any]) -> Iterator[slice]:
    """Yield slices of about a million windows that never split a date.

    Working on one slice at a time limits the memory that pandas needs.
    """
    date_ends = np.append(np.flatnonzero(dates[1:] != dates[:-1]) + 1, len(dates))
    start = 0
    while start < len(dates):
        stop = int(date_ends[date_ends.searchsorted(min(start + _WINDOWS_AT_ONCE, len(dates)))])
        yield slice(start, stop)
        start = stop


def correlations(dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]) -> pd.DataFrame:
    """Return each date's Pearson (`ic`) and Spearman (`rank_ic`) correlation of scores and labels.

    Windows without a finite score and label are ignored. A date gets NaN if its scores or its
    labels are all equal.
    """
    tables = []
    for part in date_slices(dates):
        columns = {"score": scores[part], "label": labels[part]}
        pairs = pd.DataFrame(columns, index=dates[part], dtype="float64")
        pairs = pairs.replace([np.inf, -np.inf], np.nan).dropna()
        ranks = pairs.groupby(level=0).rank()
        tables.append(pd.DataFrame({"ic": _pearson(pairs), "rank_ic": _pearson(ranks)}))
    return pd.concat(tables)


def _pearson(pairs: pd.DataFrame) -> "pd.Series[float]":
    by_date = pairs.groupby(level=0)
    varies = (by_date.max() > by_date.min()).all(axis=1)
    centred = pairs - by_date.transform("mean")
    centred /= centred.abs().groupby(level=0).transform("max")  # so that squares cannot overflow
    products = (centred["score"] * centred["label"]).groupby(level=0).sum()
    squares = (centred**2).groupby(level=0).sum()
    return (products / squares.prod(axis=1) ** 0.5).where(varies)


def deciles(dates: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.int8]:
    """Return the decile of each score within its date, from 0 (lowest) to 9 (highest).

    The deciles are those of `pandas.qcut`, except that equal scores share their mean rank, and
    therefore their decile. A date whose scores are all equal gets -1.
    """
    result = np.empty(len(scores), np.int8)
    for part in date_slices(dates):
        by_date = pd.Series(scores[part]).groupby(dates[part])
        # ceil(10 * (rank - 1) / (count - 1)), in integers so that rounding cannot move an edge.
        twice_rank, count = (2 * by_date.rank()).astype("int64"), by_date.transform("size")
        upper_edge = -(-DECILES * (twice_rank - 2) // (2 * count - 2).clip(lower=1))
        varies = by_date.transform("max") > by_date.transform("min")
        result[part] = (upper_edge - 1).clip(lower=0).where(varies, -1)
    return result


def long_short(
    dates: NDArray[Any], instruments: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return two tables with one row per date: the deciles' mean labels, and the portfolio.

    The portfolio buys the highest decile and sells the lowest. Its columns are `long_short`,
    the difference between their mean labels, and `turnover`.
    """
    frame = pd.DataFrame({"date": dates, "instrument": instruments, "label": labels})
    frame["decile"] = deciles(dates, scores)
    frame = frame[frame["decile"] >= 0]
    means = frame.pivot_table("label", "date", "decile").reindex(columns=range(DECILES))
    by_date = frame.groupby("date")["decile"]
    long, short = (frame[frame["decile"] == by_date.transform(end)] for end in ("max", "min"))
    returns = long.groupby("date")["label"].mean() - short.groupby("date")["label"].mean()
    turnover = (_turnover(long) + _turnover(short)) / 2
    return means, pd.DataFrame({"long_short": returns, "turnover": turnover})


def _turnover(held: pd.DataFrame) -> "pd.Series[float]":
    """Return the fraction of each date's instruments that were not held on the date before."""
    date_number = held["date"].rank(method="dense")
    is_new = date_number.groupby(held["instrument"]).diff() != 1
    return is_new.astype(float).where(date_number > 1).groupby(held["date"]).mean()


def finite_or_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN or infinite, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None
