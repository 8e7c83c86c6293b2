"""Measure how well scores rank labels: ranks, correlations, deciles and their standard errors.

Validation, evaluation and the backtest all use these. The arrays have one entry per window, and
equal dates are next to each other. docs/evaluating.md defines each figure.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.sorted_arrays import group_order, group_starts
from barstore.store.base.units import Floats, Ints

DECILES = 10
FEWEST_IN_CROSS_SECTION = 3
"""With fewer windows on the median date, scores are compared over time and not with each other."""
_WINDOWS_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Sections:
    """Consecutive ranges of an array, such as the windows of each date. A range may be empty."""

    bounds: Ints  # the start of each range, and then the length of the array

    @classmethod
    def of(cls, keys: NDArray[Any]) -> Self:
        """Return the ranges of equal consecutive keys."""
        return cls(np.append(group_starts(keys), len(keys)))

    @property
    def counts(self) -> Ints:
        """The length of each range."""
        return self.bounds[1:] - self.bounds[:-1]

    def where(self, kept: NDArray[np.bool_]) -> Self:
        """Return the same ranges in `array[kept]`."""
        return type(self)(self.bounds - np.flatnonzero(~kept).searchsorted(self.bounds))

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Repeat one value for each range over its items."""
        return np.repeat(values, self.counts)

    def reduce(self, function: np.ufunc, values: NDArray[Any]) -> Floats:
        """Return the sum, maximum or other reduction of each range, and NaN for an empty one."""
        result, filled = np.full(len(self.bounds) - 1, np.nan), self.counts > 0
        result[filled] = function.reduceat(values, self.bounds[:-1][filled])
        return result

    def mean(self, values: Floats) -> Floats:
        """Return the mean of each range."""
        return self.reduce(np.add, values) / self.counts

    def sort(self, values: Floats) -> tuple[Ints, Floats]:
        """Return the order that sorts each range of finite values, and the sorted values.

        numpy sorts integers several times as fast as it finds an order. So the range's number, the
        leading bits of the value and its position are packed into one integer. The few ranges in
        which the other bits matter are then sorted again.
        """
        low, high = len(values).bit_length(), len(self.bounds).bit_length()
        keys = values.view(np.int64) >> 63
        keys |= np.int64(-1 << 63)
        keys ^= values.view(np.int64)  # as unsigned integers, these are in the order of the values
        packed = keys.view(np.uint64)
        packed >>= high + low
        packed <<= low
        packed |= self.spread(np.arange(len(self.bounds) - 1, dtype=np.uint64) << (64 - high))
        keys |= np.arange(len(keys))
        packed.sort()
        keys &= (1 << low) - 1
        ordered = values.take(keys)
        falls = np.flatnonzero(ordered[1:] < ordered[:-1]) + 1
        numbers = self.bounds.searchsorted(falls, "right") - 1
        for number in set(numbers[falls > self.bounds[numbers]].tolist()):
            part = slice(*self.bounds[number : number + 2])
            again = ordered[part].argsort(kind="stable")
            keys[part], ordered[part] = keys[part][again], ordered[part][again]
        return keys, ordered

    def positions(self, ordered: Floats) -> Floats:
        """Return the index of each sorted value. Equal values of a range share their mean index."""
        is_first = np.ones(len(ordered) + 1, np.bool_)
        np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:-1])
        is_first[self.bounds] = True
        positions = np.arange(len(ordered), dtype=np.float64)
        if len(repeats := np.flatnonzero(~is_first)):
            runs = Sections.of(repeats - np.arange(len(repeats)))
            firsts = repeats[runs.bounds[:-1]] - 1
            positions[firsts] = middles = firsts + runs.counts / 2
            positions[repeats] = runs.spread(middles)
        return positions

    def centred(self, positions: Floats) -> Floats:
        """Return `positions` as ranks whose mean in each range is 0."""
        ranks: Floats = positions - self.spread((self.bounds[:-1] + self.bounds[1:] - 1) / 2)
        return ranks

    def ranks(self, values: Floats) -> Floats:
        """Return the rank of each value in its range, less the range's mean rank."""
        order, ordered = self.sort(values)
        ranks = np.empty(len(values))
        ranks[order] = self.centred(self.positions(ordered))
        return ranks

    def deviations(self, values: Floats) -> Floats:
        """Return each value less its range's mean, on a scale at which squares cannot overflow."""
        low, high = self.reduce(np.minimum, values), self.reduce(np.maximum, values)
        scale = np.where(high > low, np.maximum(high, -low), np.inf)  # constant values become 0
        result: Floats = values / self.spread(scale)
        result -= self.spread(self.mean(result))
        return result

    def correlation(self, x: Floats, y: Floats) -> Floats:
        """Return each range's correlation of two arrays whose means are 0, or NaN if one is 0."""
        xy, xx, yy = (self.reduce(np.add, a * b) for a, b in ((x, y), (x, x), (y, y)))
        return ratio(xy, np.sqrt(xx * yy)).clip(-1, 1)

    def deciles(self, positions: Floats) -> "Sections":
        """Cut each sorted range into ten, given its `positions`.

        The deciles are those of `pandas.qcut`, except that equal values share their mean rank, and
        therefore their decile.
        """
        spans = (self.counts - 1)[:, None] * np.arange(1, DECILES + 1) / DECILES
        ends = positions.searchsorted(self.bounds[:-1, None] + spans, "right")
        return Sections(np.append(0, ends.clip(self.bounds[:-1, None], self.bounds[1:, None])))

    def varies(self, ordered: Floats) -> NDArray[np.bool_]:
        """Return whether each sorted range has two different values."""
        result = self.counts > 1
        result[result] = ordered[self.bounds[:-1][result]] < ordered[self.bounds[1:][result] - 1]
        return result


def date_slices(dates: NDArray[Any]) -> Iterator[slice]:
    """Yield slices that never split a date, and whose arrays fit the processor's cache."""
    date_ends = np.append(np.flatnonzero(dates[1:] != dates[:-1]) + 1, len(dates))
    start = 0
    while start < len(dates):
        stop = int(date_ends[date_ends.searchsorted(min(start + _WINDOWS_AT_ONCE, len(dates)))])
        yield slice(start, stop)
        start = stop


def _finite_pairs(
    dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]
) -> Iterator[tuple[Sections, Floats, Floats]]:
    """Yield the windows with a finite score and label, a few dates at once."""
    for part in list(date_slices(dates)) or [slice(0)]:
        kept = np.isfinite(scores[part]) & np.isfinite(labels[part])
        x, y = (values[part][kept].astype(np.float64, copy=False) for values in (scores, labels))
        yield Sections.of(dates[part]).where(kept), x, y


def ics(dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]) -> Floats:
    """Return each date's Pearson correlation of the finite scores and labels, or NaN."""
    parts = _finite_pairs(dates, scores, labels)
    return np.concatenate([s.correlation(s.deviations(x), s.deviations(y)) for s, x, y in parts])


def rank_ics(dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]) -> Floats:
    """Return each date's Spearman correlation of the finite scores and labels, or NaN."""
    parts = _finite_pairs(dates, scores, labels)
    return np.concatenate([s.correlation(s.ranks(x), s.ranks(y)) for s, x, y in parts])


def decile_means(dates: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]) -> Floats:
    """Return the mean label of each decile of scores, as (dates, 10), from the lowest scores.

    An empty decile is NaN, and so is every decile of a date whose scores are all equal.
    """
    tables = []
    for sections, x, y in _finite_pairs(dates, scores, labels):
        order, x = sections.sort(x)
        tables.append(sections.deciles(sections.positions(x)).mean(y[order]).reshape(-1, DECILES))
        tables[-1][~sections.varies(x)] = np.nan
    return np.concatenate(tables)


def outer_deciles(is_filled: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Return the flat index of each date's highest and lowest decile that is not empty."""
    is_filled = is_filled.reshape(-1, DECILES)
    firsts = np.arange(len(is_filled)) * DECILES
    return firsts + DECILES - 1 - is_filled[:, ::-1].argmax(1), firsts + is_filled.argmax(1)


def auc(scores: Floats, labels: Floats) -> float:
    """Return the probability that a label above 0 has a higher score than one that is not."""
    if not 0 < (rises := np.count_nonzero(labels > 0)) < len(labels):
        return math.nan
    ordered, of_rises = np.sort(scores), np.sort(scores[labels > 0])
    below = ordered.searchsorted(of_rises).sum() + ordered.searchsorted(of_rises, "right").sum()
    return float((below / rises - rises) / (2 * (len(labels) - rises)))


def validation_figures(
    dates: NDArray[Any], instruments: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]
) -> dict[str, float]:
    """Return the mean `ic` and `rank_ic`, and the `auc`. An undefined figure is NaN.

    Where there is no cross-section, each instrument's correlation over time takes the place of
    each date's.
    """
    if len(dates) and np.median(Sections.of(dates).counts) < FEWEST_IN_CROSS_SECTION:
        order = group_order(instruments)
        dates, scores, labels = instruments[order], scores[order], labels[order]
    kept = np.isfinite(scores) & np.isfinite(labels)
    return {
        "ic": mean_of_known(ics(dates, scores, labels)),
        "rank_ic": mean_of_known(rank_ics(dates, scores, labels)),
        "auc": auc(scores[kept], labels[kept]),
    }


def newey_west_error(values: Floats, lags: int) -> float:
    """Return the standard error of the mean of a series, with Bartlett weights up to `lags`.

    It is NaN if the values are all equal. The weighted sum of autocovariances equals the sum of
    the squares of moving sums, which takes no longer for many lags than for one.
    """
    if not len(values) or values.min() == values.max():
        return math.nan
    totals = np.cumsum(np.pad(values - values.mean(), (lags + 1, lags)))
    sums = totals[lags + 1 :] - totals[: -lags - 1]
    return math.sqrt(np.square(sums).sum() / (lags + 1)) / len(values)


def period_returns(values: Floats) -> Floats:
    """Return the change of each value from the one before, and of the first from 1."""
    return np.asarray(values / np.append(1, values[:-1]) - 1)


def ratio(above: Floats, below: NDArray[Any]) -> Floats:
    """Divide, and give NaN where the divisor is not positive."""
    return above / np.where(below > 0, below, np.nan)


def mean_of_known(values: Floats) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def finite_or_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN or infinite, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None
