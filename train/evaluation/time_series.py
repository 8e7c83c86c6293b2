"""Compare each instrument's scores with its labels over time, where there is no cross-section."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.base.sorted_arrays import group_order, group_starts, offsets_of
from barstore.store.base.units import Floats, Ints
from barstore.store.page_cache import unmap_pages
from barstore.train.evaluation.figures import (
    LabelSpan,
    json_list,
    monthly_means,
    newey_west_lags,
    with_error,
)
from barstore.train.evaluation.match_windows import ScoredWindows, WindowMatcher
from barstore.train.evaluation.score_table import temporary_files
from barstore.train.metrics import (
    DECILES,
    Sections,
    auc,
    finite_or_none,
    mean_of_known,
    newey_west_error,
)

_WITH_ERRORS = ("ic", "rank_ic", "net_return")
_Rows = NDArray[np.void]


class _MeanOverInstruments:
    """The figures of one table of scores, for each instrument and for their mean.

    A figure's error is the sum of what each window adds to it. Those terms are added up by date
    before their variance is taken, so instruments that move together do not count as independent.
    """

    def __init__(self, span: LabelSpan, horizon: int, cost: float, days: NDArray[Any]) -> None:
        self._span, self._horizon, self._cost, self._days = span, horizon, cost, days
        self._terms = {name: np.zeros(len(days)) for name in _WITH_ERRORS}
        self._returns = {name: np.zeros(len(days)) for name in ("gross_return", "net_return")}
        self._instruments: list[dict[str, Any]] = []
        self._overlaps: list[float] = []  # in dates

    def add(self, name: str, dates: Ints, scores: Floats, labels: Floats) -> None:
        """Take one instrument's windows, in order of time."""
        count, whole = len(dates), Sections(np.array([0, len(dates)]))
        per_day = count / len(group_starts(self._days[dates]))
        overlap = self._span.overlap(self._horizon, per_day)
        self._overlaps.append(overlap * (dates[-1] - dates[0] + 1) / count)
        # A position is held for one label, and then traded into that of the score at its end.
        position = np.sign(scores)
        traded = np.abs(position - np.pad(position, (min(round(overlap), count), 0))[:count])
        gross = position * labels
        net = gross - self._cost * traded
        terms = {"net_return": (float(net.mean()), net - net.mean())}
        for key, centre in (("ic", whole.deviations), ("rank_ic", whole.ranks)):
            terms[key] = _correlation_terms(centre(scores), centre(labels))
        figures: dict[str, Any] = {"instrument": name, "windows": count}
        for key, (mean, values) in terms.items():
            error = newey_west_error(values, _lags(count, overlap))
            figures |= {key: mean, f"{key}_t_nw": mean / error}
            self._terms[key][dates] += values / count
        for key, values in (("gross_return", gross), ("net_return", net)):
            self._returns[key][dates] += values / overlap
        order, ordered = whole.sort(scores)
        deciles = whole.deciles(whole.positions(ordered)).mean(labels[order])
        self._instruments.append(
            figures
            | {
                "hit_rate": mean_of_known(1.0 * (gross[gross != 0] > 0)),
                "auc": auc(scores, labels),
                "gross_return": float(gross.mean()),
                "sharpe": self._span.sharpe(net, self._horizon, per_day),
                "turnover": float(traded.mean()),
                "long_fraction": float((position > 0).mean()),
                "deciles": deciles if ordered[0] < ordered[-1] else np.full(DECILES, np.nan),
            }
        )

    def figures(self) -> dict[str, Any]:
        """Return the means over the instruments, and the figures by instrument, day and month."""
        columns = {key: [each[key] for each in self._instruments] for key in self._instruments[0]}
        deciles = np.array(columns.pop("deciles"))
        by_instrument = {key: columns.pop(key) for key in ("instrument", "windows")}
        values = {key: np.array(column) for key, column in columns.items()}
        result: dict[str, Any] = {
            key: finite_or_none(mean_of_known(column)) for key, column in values.items()
        }
        lags = _lags(len(self._days), float(np.median(self._overlaps)))
        for key, terms in self._terms.items():
            error = (
                newey_west_error(terms, lags) * len(terms) / max(np.isfinite(values[key]).sum(), 1)
            )
            result |= with_error(key, mean_of_known(values[key]), float(error))
        days = Sections.of(self._days)
        day_numbers = self._days[days.bounds[:-1]]
        by_day = {k: days.reduce(np.add, v) / len(deciles) for k, v in self._returns.items()}
        return result | {
            "nw_lags": lags,
            "cost": self._cost * 1e4,
            "deciles": [finite_or_none(mean_of_known(means)) for means in deciles.T],
            "by_instrument": by_instrument | {k: json_list(v) for k, v in values.items()},
            "by_month": monthly_means(day_numbers, by_day),
            "by_day": {"date": day_numbers.astype("M8[D]").astype(str).tolist()}
            | {key: json_list(returns) for key, returns in by_day.items()},
        }


def time_series_figures(
    matcher: WindowMatcher,
    split: str,
    span: LabelSpan,
    horizon: int,
    days: NDArray[Any],
    cost: float,
) -> list[dict[str, Any]]:
    """Return the time-series figures of each table of scores.

    `days` has the trading day of each date that is judged. `cost` is in basis points.
    """
    means = [_MeanOverInstruments(span, horizon, cost / 1e4, days) for _ in matcher.tables]
    for number, rows in _by_instrument(matcher, split):
        for mean, scores in zip(means, rows["scores"].T, strict=True):
            columns = (rows["date"], scores, rows["label"])
            mean.add(matcher.store.instruments[number], *map(np.ascontiguousarray, columns))
    return [mean.figures() for mean in means]


def _by_instrument(matcher: WindowMatcher, split: str) -> Iterator[tuple[int, _Rows]]:
    """Yield each instrument's number and its judged windows, by way of a temporary file."""
    kind = np.dtype([("date", "i8"), ("label", "f8"), ("scores", "f8", (len(matcher.tables),))])
    instruments, count = matcher.store.entries.instrument, len(matcher.store.instruments)

    def sorted_rows(windows: ScoredWindows) -> tuple[_Rows, Ints, int]:
        labels = matcher.labels[windows.numbers]
        counts = windows.dates.where(kept := np.isfinite(labels)).counts
        rows, ids = np.empty(counts.sum(), kind), instruments[windows.numbers[kept]]
        rows["date"] = np.repeat(np.cumsum(counts > 0) - 1, counts)
        rows["label"], rows["scores"] = labels[kept], np.transpose(windows.scores)[kept]
        order = group_order(ids) if len(ids) else ids
        return rows[order], offsets_of(np.bincount(ids, minlength=count)), np.count_nonzero(counts)

    blocks, dates = [], 0  # for each block, where each instrument's rows begin in the file
    with temporary_files() as files:
        file = unnamed_scratch(None, kind, files)
        for rows, offsets, block_dates in matcher.map(sorted_rows, split):
            rows["date"] += dates
            dates += block_dates
            blocks.append(file.append(rows) + offsets)
        mapped = file.mapped()
    for number in np.flatnonzero(np.diff(blocks).sum(0)).tolist():
        rows = np.concatenate([mapped[at[number] : at[number + 1]] for at in blocks])
        unmap_pages(mapped)
        yield number, rows


def _correlation_terms(x: Floats, y: Floats) -> tuple[float, Floats]:
    """Return the correlation of two arrays whose means are 0, and each pair's influence on it."""
    if not (x.any() and y.any()):
        return math.nan, np.zeros(len(x))
    x, y = x / x.std(), y / y.std()
    correlation = float(np.clip((x * y).mean(), -1, 1))
    return correlation, x * y - correlation / 2 * (x * x + y * y)


def _lags(count: int, overlap: float) -> int:
    """Return lags that reach well past the overlap.

    Scores that change slowly make the terms as dependent as the labels are. Bartlett weights that
    ended with the overlap would then miss a third of the variance.
    """
    return min(newey_west_lags(count, 4 * overlap - 3), count)
