"""Compare each instrument's scores with its labels over time, where there is no cross-section."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.flat_files import unnamed_scratch
from barstore.store.base.sorted_arrays import group_order, group_starts, offsets_of
from barstore.store.base.units import Floats, Ints
from barstore.store.format.label_kinds import Horizon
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
    Sections,
    auc,
    decile_means,
    finite_or_none,
    mean_of_known,
    newey_west_error,
    rank_ics,
)

_WITH_ERRORS = ("ic", "rank_ic", "net_return")
_Rows = NDArray[np.void]


class _MeanOverInstruments:
    """The figures of one table of scores, for each instrument and for their mean.

    A figure's error is the sum of what each window adds to it. Those terms are added up by date
    before their variance is taken, so instruments that move together do not count as independent.
    """

    def __init__(self, span: LabelSpan, horizon: Horizon, cost: float, days: NDArray[Any]) -> None:
        self._span, self._horizon, self._cost, self._days = span, horizon, cost, days
        self._terms = {name: np.zeros(len(days)) for name in _WITH_ERRORS}
        self._returns = {name: np.zeros(len(days)) for name in ("gross_return", "net_return")}
        self._instruments: list[dict[str, Any]] = []
        self._overlaps: list[float] = []  # in dates

    def add(self, name: str, dates: Ints, scores: Floats, labels: Floats) -> None:
        """Take one instrument's windows, in order of time."""
        count, whole = len(dates), Sections(np.array([0, len(dates)]))
        per_day = count / len(group_starts(self._days[dates]))
        overlap = self._span.store.overlap(self._horizon, per_day)
        self._overlaps.append(overlap * (dates[-1] - dates[0] + 1) / count)
        figures: dict[str, Any] = {"instrument": name, "windows": count}

        def add_figure(key: str, mean: float, terms: Floats) -> None:
            figures.update({key: mean, f"{key}_t_nw": mean / _error(terms, overlap)})
            self._terms[key][dates] += terms / count

        for key, centre in (("ic", whole.deviations), ("rank_ic", whole.ranks)):
            add_figure(key, *_correlation_terms(centre(scores), centre(labels)))
        figures["deciles"] = decile_means(np.zeros(count, np.int8), scores, labels)[0]
        figures["auc"] = auc(scores, labels)
        # A position is held for one label, and then traded into that of the score at its end.
        position = np.sign(scores).astype(np.int8)
        traded = np.abs(position - np.pad(position, (min(round(overlap), count), 0))[:count])
        gross = position * labels
        net = gross - self._cost * traded
        add_figure("net_return", float(net.mean()), net - net.mean())
        for key, values in (("gross_return", gross), ("net_return", net)):
            self._returns[key][dates] += values / overlap
        self._instruments.append(
            figures
            | {
                "hit_rate": mean_of_known(1.0 * (gross[gross != 0] > 0)),
                "gross_return": float(gross.mean()),
                "sharpe": self._span.sharpe(net, self._horizon, per_day),
                "turnover": float(traded.mean()),
                "long_fraction": float((position > 0).mean()),
            }
        )

    def _mean(self, key: str) -> tuple[float, Floats]:
        """Return a figure's mean over the instruments, and what each date adds to its error."""
        values = np.array([each[key] for each in self._instruments])
        return mean_of_known(values), self._terms[key] / max(np.isfinite(values).sum(), 1)

    def _with_error(self, name: str, mean: float, terms: Floats) -> dict[str, Any]:
        return with_error(name, mean, _error(terms, float(np.median(self._overlaps))) * len(terms))

    def minus(self, other: "_MeanOverInstruments") -> dict[str, Any]:
        """Return the `difference` between this table's rank IC and another's."""
        (own, own_terms), (its, its_terms) = self._mean("rank_ic"), other._mean("rank_ic")
        return self._with_error("difference", own - its, own_terms - its_terms)

    def figures(self) -> dict[str, Any]:
        """Return the means over the instruments, and the figures by instrument, day and month."""
        columns = {key: [each[key] for each in self._instruments] for key in self._instruments[0]}
        deciles = np.array(columns.pop("deciles"))
        by_instrument = {key: columns.pop(key) for key in ("instrument", "windows")}
        values = {key: np.array(column) for key, column in columns.items()}
        result: dict[str, Any] = {
            key: finite_or_none(mean_of_known(column)) for key, column in values.items()
        }
        for key in _WITH_ERRORS:
            result |= self._with_error(key, *self._mean(key))
        days = Sections.of(self._days)
        day_numbers = self._days[days.bounds[:-1]]
        by_day = {k: days.reduce(np.add, v) / len(deciles) for k, v in self._returns.items()}
        return result | {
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
    horizon: Horizon,
    days: NDArray[Any],
    cost: float,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the time-series figures of each table of scores, and those of each pair of tables.

    `days` has the trading day of each date that is judged. `cost` is in basis points.
    """
    means = [_MeanOverInstruments(span, horizon, cost / 1e4, days) for _ in matcher.tables]
    alike: dict[tuple[int, int], list[float]] = {p: [] for p in combinations(range(len(means)), 2)}
    for number, rows in _by_instrument(matcher, split):
        scores = rows["scores"].T
        for mean, own in zip(means, scores, strict=True):
            mean.add(matcher.store.instruments[number], rows["date"], own, rows["label"])
        for (a, b), values in alike.items():
            values.extend(rank_ics(np.zeros(len(rows)), scores[a], scores[b]))
    pairs = [
        {"rank_correlation": finite_or_none(mean_of_known(np.array(values)))}
        | means[a].minus(means[b])
        for (a, b), values in alike.items()
    ]
    return [mean.figures() for mean in means], pairs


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
        return rows[order], offsets_of(np.bincount(ids, minlength=count)), int(np.sum(counts > 0))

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
    """Return the correlation of two arrays whose means are 0, and its terms less their mean."""
    if not (x.any() and y.any()):
        return math.nan, np.zeros(len(x))
    products = x * y / (x.std() * y.std())
    return float(np.clip(products.mean(), -1, 1)), products - products.mean()


def _error(terms: Floats, overlap: float) -> float:
    """Return the standard error of a mean, with full weight on every lag that a label overlaps.

    Scores that change slowly make the terms as dependent as the labels are, and Bartlett weights
    alone would then miss up to a third of the variance. Two sets of them add up to a flat top.
    """
    lags = min(newey_west_lags(len(terms), overlap), len(terms))
    short, long = (newey_west_error(terms, count) ** 2 for count in (lags, 2 * lags + 1))
    return math.sqrt(max(2 * long - short, short))
