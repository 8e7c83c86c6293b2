"""Centres and scales other than the z-score's. Medians are exact, in bounded memory.

Floats are read as integers that sort alike. Each pass over the training cells counts them into
bins and keeps the bin that holds the wanted rank, until only one value is left in it. Counts are
whole numbers, so nothing depends on the order of the sums.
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
"""Makes the robust scale of normally distributed values their deviation."""

_BIN_BITS = 13
_TOP = np.uint64(1 << 63)

Keys = NDArray[np.uint64]
Span = tuple[str, int, int]
"""A feature, and the least and the greatest key of its cells that are looked at."""
Work = Callable[[Iterable[Floats], Floats], Any]
EachChunk = Callable[[tuple[str, ...], Work], Iterable[Any]]
"""Does the work on each chunk of training cells: these features' columns, and the rows' weights."""


def fit(
    methods: Mapping[str, str],
    limits: Sequence[float],
    running: RunningStats,
    each: EachChunk,
    warnings: list[str],
) -> Stats:
    stats = running.finish(list(methods), warnings, [own != "none" for own in methods.values()])
    clip = np.array(limits) if np.isfinite(limits).any() else None
    if set(methods.values()) == {"zscore"}:
        return replace(stats, clip=clip)
    cells = _Cells(each)
    robust = [name for name, method in methods.items() if method == "robust"]
    spans = [_everything(name) for name, own in methods.items() if own in ("robust", "minmax")]
    whole = cells.count(spans, {})
    medians = cells.medians({name: whole[_everything(name)] for name in robust}, {})
    distances = cells.count([_everything(name) for name in robust], medians)
    spreads = cells.medians({name: distances[_everything(name)] for name in robust}, medians)
    centre, scale = stats.mean.copy(), stats.std.copy()
    for place, (name, method) in enumerate(methods.items()):
        if method == "none":
            centre[place], scale[place] = 0, 1
        elif method == "minmax":
            bins = whole[_everything(name)]
            centre[place] = _value(bins.least.min())
            scale[place] = _value(bins.greatest.max()) - centre[place] or 1
        elif method == "robust":
            centre[place], scale[place] = medians[name], MAD_TO_STD * spreads[name] or scale[place]
            if not spreads[name] and running.squares[place]:
                warnings.append(f"most of {name} is one value, so its deviation stands in for MAD")
    return Stats(centre, scale, stats.mean, stats.std, clip)


def _everything(name: str) -> Span:
    return name, 0, (1 << 64) - 1


def _keys(values: Floats) -> Keys:
    bits = (values + 0.0).view(np.uint64)
    return bits ^ ((bits.view(np.int64) >> 63).view(np.uint64) | _TOP)


def _value(key: int | np.uint64) -> float:
    bits = np.uint64(key)
    return float((bits ^ _TOP if bits >= _TOP else ~bits).view(np.float64))


@dataclass
class _Bins:
    weights: NDArray[np.number]
    least: Keys
    greatest: Keys

    @classmethod
    def of(cls, span: Span, keys: Keys, weights: Floats) -> "_Bins":
        _, low, high = span
        inside = keys - np.uint64(low) <= np.uint64(high - low)
        keys, shift = keys[inside], max((high - low).bit_length() - _BIN_BITS, 0)
        places = ((keys - np.uint64(low)) >> np.uint64(shift)).view(np.int64)
        least, greatest = (np.full(1 << _BIN_BITS, own, np.uint64) for own in ((1 << 64) - 1, 0))
        np.minimum.at(least, places, keys)
        np.maximum.at(greatest, places, keys)
        return cls(np.bincount(places, weights[inside], len(least)), least, greatest)

    def __add__(self, other: "_Bins") -> "_Bins":
        least, greatest = (
            np.minimum(self.least, other.least),
            np.maximum(self.greatest, other.greatest),
        )
        return _Bins(self.weights + other.weights, least, greatest)

    def narrowed(self, name: str, rank: int) -> tuple[Span, int]:
        """The bin that holds the cell of this rank, and its rank there."""
        totals = np.cumsum(self.weights)
        place = int(totals.searchsorted(rank, "right"))
        span = name, int(self.least[place]), int(self.greatest[place])
        return span, rank - int(totals[place] - self.weights[place])


@dataclass(frozen=True)
class _Cells:
    """Those of the training windows, each as often as it is in one."""

    each: EachChunk

    def medians(self, first: Mapping[str, _Bins], centres: Mapping[str, float]) -> dict[str, float]:
        """From a first count. Of an even number of cells, the mean of the middle two."""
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
        """One pass. For a feature with a centre, it counts the distances from that."""
        if not spans:
            return {}
        names = tuple(dict.fromkeys(span[0] for span in spans))

        def work(columns: Iterable[Floats], weights: Floats) -> dict[Span, _Bins]:
            found: dict[Span, _Bins] = {}
            for name, values in zip(names, columns, strict=True):
                known = ~missing if (missing := np.isnan(values)).any() else slice(None)
                keys = _keys(abs(values - centres[name]) if name in centres else values)[known]
                found |= {
                    own: _Bins.of(own, keys, weights[known]) for own in spans if own[0] == name
                }
            return found

        total: dict[Span, _Bins] = {}
        for found in self.each(names, work):
            total |= {
                span: total[span] + own if span in total else own for span, own in found.items()
            }
        return total
