"""Summarise the figures of each date over all dates, by month and by horizon.

To add a figure, compute it in `compute_figures`. Its key then appears in the result of
`barstore.evaluate` and in --json. To print it, add a row in summary.py, and to draw it, add a chart
in html_report.py. docs/evaluating.md defines each figure.
"""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Floats
from barstore.store.format.label_kinds import Horizon, horizon_size
from barstore.store.reader import Store
from barstore.train.evaluation.by_date import DateFigures
from barstore.train.metrics import Sections, finite_or_none, mean_of_known, newey_west_error, ratio

Z_95 = 1.96
_NAMES_LISTED = 5


@dataclass(frozen=True)
class LabelSpan:
    """A store, and the length of the year by which its labels' returns are annualised."""

    store: Store
    days_per_year: float

    def sharpe(self, returns: Floats, horizon: Horizon, per_day: float) -> float:
        """Return the annualised Sharpe ratio of returns over `horizon`."""
        periods = self.days_per_year * per_day / self.store.overlap(horizon, per_day)
        return _mean_over_std(returns) * math.sqrt(periods)


def compute_figures(
    dates: DateFigures,
    table: int,
    span: LabelSpan,
    horizon: Horizon,
    per_day: float,
    texts: list[str],
) -> dict[str, Any]:
    """Return the figures of one table of scores. An undefined figure is None.

    `per_day` is the number of dates in a trading day, and `texts` are the dates of `by_date`.
    """
    columns, overlap = dates.tables[table], span.store.overlap(horizon, per_day)
    figures: dict[str, Any] = {}
    for name in ("ic", "rank_ic"):
        values = _known(columns[name])
        figures |= mean_with_error(name, values, overlap)
        figures[f"{name}_std"] = finite_or_none(values.std(ddof=1)) if len(values) > 1 else None
        figures[f"{name}_ir"] = finite_or_none(_mean_over_std(values))
        figures[f"{name}_t"] = finite_or_none(_mean_over_std(values) * math.sqrt(len(values)))
        figures[f"{name}_hit_rate"] = finite_or_none(mean_of_known((values > 0).astype(float)))
    returns, market = columns["long"] - columns["short"], dates.shared["market"]
    curve = np.append(0, np.nancumsum(returns) / overlap)
    drawdown = (np.maximum.accumulate(curve) - curve).max() if len(_known(returns)) else math.nan
    parts = dates.by_instrument[table] / overlap
    losers = [n for n in parts.argsort(kind="stable")[:_NAMES_LISTED] if parts[n] < 0]
    horizons = sorted(span.store.horizons, key=horizon_size)
    decay = [
        mean_with_error("rank_ic", dates.decay[table][h], span.store.overlap(h, per_day))
        for h in horizons
    ]
    by_month = {"ic": columns["ic"], "rank_ic": columns["rank_ic"], "long_short": returns}
    by_date = by_month | {
        "long_excess": columns["long"] - market,
        "short_excess": market - columns["short"],
        "turnover": columns["turnover"],
        "curve": curve[1:],
    }
    return figures | {
        "nw_lags": newey_west_lags(len(_known(columns["rank_ic"])), overlap),
        **mean_with_error("long_short", returns, overlap),
        **{
            name: finite_or_none(mean_of_known(by_date[name]))
            for name in ("long_excess", "short_excess", "turnover")
        },
        "sharpe": finite_or_none(span.sharpe(_known(returns), horizon, per_day)),
        "max_drawdown": finite_or_none(drawdown),
        "deciles": json_list(dates.deciles[table]),
        "worst_instruments": {span.store.instruments[n]: finite_or_none(parts[n]) for n in losers},
        "decay": {"horizon": horizons}
        | {key: [each[key] for each in decay] for key in ("rank_ic", "rank_ic_t_nw")},
        "by_month": monthly_means(dates.shared["day"], by_month),
        "by_date": {"date": texts}
        | {name: json_list(values[: len(texts)]) for name, values in by_date.items()},
    }


def compare_tables(dates: DateFigures, overlap: float) -> list[dict[str, Any]]:
    """Return, for each pair of tables, how alike their scores are and how their rank ICs differ."""
    return [
        {
            "rank_correlation": finite_or_none(mean_of_known(dates.shared[a, b])),
            **mean_with_error(
                "difference", dates.tables[a]["rank_ic"] - dates.tables[b]["rank_ic"], overlap
            ),
        }
        for a, b in combinations(range(len(dates.tables)), 2)
    ]


def newey_west_lags(count: int, overlap: float) -> int:
    """Return the number of later dates that a label overlaps, or Newey and West's rule if more."""
    return max(math.ceil(round(overlap, 9)) - 1, math.floor(4 * (count / 100) ** (2 / 9)))


def mean_with_error(name: str, values: Floats, overlap: float) -> dict[str, Any]:
    """Return the mean of a series by date, with its Newey-West t-statistic and 95% interval."""
    values = _known(values)
    error = newey_west_error(values, newey_west_lags(len(values), overlap))
    return with_error(name, mean_of_known(values), error)


def with_error(name: str, mean: float, error: float) -> dict[str, Any]:
    """Return the keys `name`, `name_t_nw` and `name_interval` for a mean and its standard error."""
    is_known = math.isfinite(mean) and 0 < error < math.inf
    return {
        name: finite_or_none(mean),
        f"{name}_t_nw": mean / error if is_known else None,
        f"{name}_interval": [mean - Z_95 * error, mean + Z_95 * error] if is_known else None,
    }


def monthly_means(days: NDArray[np.integer], columns: dict[str, Floats]) -> dict[str, list[Any]]:
    """Return each `month` of the sorted `days`, its number of `dates`, and each column's mean."""
    months = days.astype("M8[D]").astype("M8[M]")
    sections = Sections.of(months)
    result = {"month": months[sections.bounds[:-1]].astype(str).tolist()}
    result["dates"] = sections.counts.tolist()
    for name, values in columns.items():
        counts = sections.where(~np.isnan(values)).counts
        result[name] = json_list(ratio(sections.reduce(np.add, np.nan_to_num(values)), counts))
    return result


def json_list(values: Floats) -> list[float | None]:
    """Return a list that has None in place of each value that is not finite."""
    return list(map(finite_or_none, values.tolist()))


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _mean_over_std(values: Floats) -> float:
    """Return the mean divided by the standard deviation, or NaN if all values are equal."""
    varies = len(values) and values.max() > values.min()
    return float(values.mean() / values.std(ddof=1)) if varies else math.nan
