"""Compute the figures of an evaluation from scores and labels.

To add a figure, compute it in `compute_figures`. Its key then appears in the result of
`barstore.evaluate` and in --json. To print it, add a row in summary.py, and to draw it, add a chart
in html_report.py. docs/evaluating.md defines each figure.
"""

import math
from typing import Any

import pandas as pd

from barstore.train.metrics import finite_or_none


def compute_figures(
    by_date: pd.DataFrame, decile_means: pd.DataFrame, periods_per_year: float
) -> dict[str, Any]:
    """Summarise the values of each date over all dates. An undefined figure is None.

    `by_date` has the columns ic, rank_ic, long_short, turnover and curve. `periods_per_year` is
    the number of labels that fit in a year without overlapping.
    """
    figures = {}
    for name in ("ic", "rank_ic"):
        values = by_date[name].dropna()
        ratio = _mean_over_std(values)
        figures[name] = values.mean()
        figures[f"{name}_std"] = values.std()
        figures[f"{name}_ir"] = ratio
        figures[f"{name}_t"] = ratio * math.sqrt(len(values))
        figures[f"{name}_hit_rate"] = (values > 0).mean()
    returns, curve = by_date["long_short"].dropna(), by_date["curve"]
    drawdowns = curve.cummax().clip(lower=0) - curve
    figures["long_short"] = returns.mean()
    figures["sharpe"] = _mean_over_std(returns) * math.sqrt(periods_per_year)
    figures["max_drawdown"] = drawdowns.max() if math.isfinite(returns.mean()) else math.nan
    figures["turnover"] = by_date["turnover"].mean()
    deciles = [finite_or_none(mean) for mean in decile_means.mean()]
    return {key: finite_or_none(value) for key, value in figures.items()} | {"deciles": deciles}


def _mean_over_std(values: "pd.Series[float]") -> float:
    """Return the mean divided by the standard deviation, or NaN if all values are equal."""
    return values.mean() / values.std() if values.max() > values.min() else math.nan
