"""Fit the centre and scale of each feature for `--normalise`.

Medians are exact and need little memory. Each float is turned into an integer key that sorts in the
same order. A pass over the training values counts the keys into bins, and the next pass looks only
at the bin that holds the wanted rank, until one value is left. The counts are integers, so the
result does not depend on the order of the chunks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.store.base.units import Floats
from barstore.store.format.manifest import Stats
from barstore.store.stats.moments import RunningStats

MAD_TO_STD = 1.4826
"""The standard deviation of normally distributed values over their median absolute deviation."""

_BIN_BITS = 13
_SIGN_BIT = np.uint64(1 << 63)

Keys = NDArray[np.uint64]
Span = tuple[str, int, int]
"""A feature's name, and the least and greatest key to count."""
Work = Callable[[Iterable[Floats], Floats], Any]
"""A function of one chunk of training rows: their columns, and each row's weight."""
EachChunk = Callable[[tuple[str, ...], Work], Iterable[Any]]
"""A function that calls a Work on each chunk of the named features, and returns the results."""


def fit(
    methods: Mapping[str, str],
    limits: Sequence[float],
    running: RunningStats,
    each: EachChunk,
    warnings: list[str],
) -> Stats:
    """Return the statistics for each feature's normaliser in `methods` and clip limit in `limits`.

    `running` has the means and standard deviations. `each` makes the extra passes over the training
    values that `robust` and `minmax` need. Warnings are added to `warnings`.
    """
    stats = running.finish(list(methods), warnings, [how != "none" for how in methods.values()])
    clip = np.array(limits) if np.isfinite(limits).any() else None
    if set(methods.values()) == {"zscore"}:
        return replace(stats, clip=clip)
    values = _TrainingValues(each)
    robust = [name for name, method in methods.items() if method == "robust"]
    spans = [_full_span(name) for name, how in methods.items() if how in ("robust", "minmax")]
    histograms = values.count(spans, {})
    medians = values.medians({name: histograms[_full_span(name)] for name in robust}, {})
    distances = values.count([_full_span(name) for name in robust], medians)
    spreads = values.medians({name: distances[_full_span(name)] for name in robust}, medians)
    centre, scale = stats.mean.copy(), stats.std.copy()
    for index, (name, method) in enumerate(methods.items()):
        if method == "none":
            centre[index], scale[index] = 0, 1
        elif method == "minmax":
            bins = histograms[_full_span(name)]
            centre[index] = _value(bins.least.min())
            scale[index] = _value(bins.greatest.max()) - centre[index] or 1
        elif method == "robust":
            centre[index], scale[index] = medians[name], MAD_TO_STD * spreads[name] or scale[index]
            if not spreads[name] and running.squares[index]:
                warnings.append(f"most of {name} is one value, so its standard deviation scales it")
    return Stats(centre, scale, stats.mean, stats.std, clip)


def _full_span(name: str) -> Span:
    """Return the span of all values of a feature."""
    return name, 0, (1 << 64) - 1


def _keys(values: Floats) -> Keys:
    """Return unsigned integers that sort in the same order as the floats."""
    bits = (values + 0.0).view(np.uint64)
    return bits ^ ((bits.view(np.int64) >> 63).view(np.uint64) | _SIGN_BIT)


def _value(key: int | np.uint64) -> float:
    """Return the float that has this key."""
    bits = np.uint64(key)
    return float((bits ^ _SIGN_BIT if bits >= _SIGN_BIT else ~bits).view(np.float64))


@dataclass
class _Bins:
    """A histogram of the keys in a span: each bin's weight, and its least and greatest key."""

    weights: NDArray[np.number]
    least: Keys
    greatest: Keys

    @classmethod
    def of(cls, span: Span, keys: Keys, weights: Floats) -> "_Bins":
        """Return the histogram of the keys that lie in `span`."""
        _, low, high = span
        inside = keys - np.uint64(low) <= np.uint64(high - low)
        keys, shift = keys[inside], max((high - low).bit_length() - _BIN_BITS, 0)
        bins = ((keys - np.uint64(low)) >> np.uint64(shift)).view(np.int64)
        least, greatest = (np.full(1 << _BIN_BITS, key, np.uint64) for key in ((1 << 64) - 1, 0))
        np.minimum.at(least, bins, keys)
        np.maximum.at(greatest, bins, keys)
        return cls(np.bincount(bins, weights[inside], len(least)), least, greatest)

    def __add__(self, other: "_Bins") -> "_Bins":
        least = np.minimum(self.least, other.least)
        greatest = np.maximum(self.greatest, other.greatest)
        return _Bins(self.weights + other.weights, least, greatest)

    def narrowed(self, name: str, rank: int) -> tuple[Span, int]:
        """Return the span of the bin that holds the value of this rank, and its rank there."""
        totals = np.cumsum(self.weights)
        index = int(totals.searchsorted(rank, "right"))
        span = name, int(self.least[index]), int(self.greatest[index])
        return span, rank - int(totals[index] - self.weights[index])


@dataclass(frozen=True)
class _TrainingValues:
    """The values in the training windows. A value counts once for each window that has it."""

    each: EachChunk

    def medians(self, first: Mapping[str, _Bins], centres: Mapping[str, float]) -> dict[str, float]:
        """Return each feature's median, starting from the histogram of all its values.

        The median of an even number of values is the mean of the middle two.
        """
        totals = {name: int(bins.weights.sum()) for name, bins in first.items()}
        wanted = [
            bins.narrowed(name, rank)
            for name, bins in first.items()
            for rank in ((totals[name] - 1) // 2, totals[name] // 2)
        ]
        while spans := sorted({span for span, _ in wanted if span[1] != span[2]}):
            found = self.count(spans, centres)
            wanted = [
                found[span].narrowed(span[0], rank) if span in found else (span, rank)
                for span, rank in wanted
            ]
        middles = np.array([_value(span[1]) for span, _ in wanted]).reshape(-1, 2).mean(axis=1)
        return dict(zip(first, middles.tolist(), strict=True))

    def count(self, spans: list[Span], centres: Mapping[str, float]) -> dict[Span, _Bins]:
        """Return the histogram of each span, from one pass over the values.

        For a feature in `centres`, the absolute distances from its centre are counted instead.
        """
        if not spans:
            return {}
        names = tuple(dict.fromkeys(span[0] for span in spans))

        def work(columns: Iterable[Floats], weights: Floats) -> dict[Span, _Bins]:
            found: dict[Span, _Bins] = {}
            for name, values in zip(names, columns, strict=True):
                known = ~missing if (missing := np.isnan(values)).any() else slice(None)
                keys = _keys(abs(values - centres[name]) if name in centres else values)[known]
                for span in (span for span in spans if span[0] == name):
                    found[span] = _Bins.of(span, keys, weights[known])
            return found

        total: dict[Span, _Bins] = {}
        for found in self.each(names, work):
            for span, bins in found.items():
                total[span] = total[span] + bins if span in total else bins
        return total
