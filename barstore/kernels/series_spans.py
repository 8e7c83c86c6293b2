"""The operators over a span in numpy, for `series.over_span`. `series.py` defines the terms.

A running sum that adds the new value and subtracts the old one keeps the rounding error of every
outlier, and its bytes depend on where it began. So nothing is subtracted here. An **anchor** is a
position that is a multiple of the span's length less one, and each span contains one. The older
values are summed backwards from the anchor and the newer ones forwards, and the two sums are added.
That takes the same time for any span, and works for extremes as well.

The sums are of differences from a **pivot**, which is always a value within the span: the last
older value, or else the first newer one. So values near 1e9 keep their precision, and the sums of
a constant span are exactly 0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
_CELLS = 1 << 17  # values in one step's matrix
_EXTREMES = ("max", "min", "argmax", "argmin", "first")


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Return each item's group and its index in that group, for groups of these sizes."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def _leading_bits(values: Floats) -> Floats:
    """Return the values without their last 17 bits, so that a product with a count is exact."""
    bits: Ints = values.view(np.int64) & -(1 << 17)
    return bits.view(np.float64)


def mean_of(pivot: Floats, total: NDArray[Any], weight: NDArray[Any]) -> Floats:
    """Return a mean from a sum of differences from the pivot.

    Where the whole sum is exact, as for whole numbers, it is divided. Otherwise the pivot is added
    last, which for close values such as prices is the only rounding that matters. In both cases
    the choice of pivot hardly ever changes a bit, so equal means stay ties.
    """
    whole = total + weight * pivot
    exact = (_leading_bits(pivot) == pivot) & (whole - weight * pivot == total) & (total != 0)
    result: Floats = np.where(exact, whole / weight, pivot + total / weight)
    return result


class SpanValues:
    """The operands of one call, by run and position. `run` and `position` describe each row."""

    def __init__(self, operands: Sequence[Floats], runs: Ints, day_rows: Ints) -> None:
        self.rows, self._rings, self._runs = operands[::2], operands[1::2], runs
        self._values = [x[day_rows[1:] - 1] if len(day_rows) else x for x in self.rows]
        repeats = np.diff(day_rows) if len(day_rows) else 1
        self.run, index = (np.repeat(part, repeats) for part in expand(runs[:, 2]))
        self.position = runs[self.run, 3] + index

    def at(self, run: Ints, positions: Ints) -> Floats:
        """Return the values in the shape (operands, runs, positions), with a row of positions each.

        Values after the run's end or before the ring's start are arbitrary.
        """
        instrument, first, _, base = self._runs[run].T[:, :, None]
        found = [
            np.where(
                positions >= base,
                values.take(first + positions - base, mode="clip"),
                ring[instrument, positions % ring.shape[1]],
            )
            for values, ring in zip(self._values, self._rings, strict=True)
        ]
        return np.where((positions < 0) | np.isnan(found).any(0), np.nan, found)


def span_results(operator: str, values: SpanValues, back: int, numbers: Floats) -> Floats:
    """Return the operator's result for each row, over the row and `back` earlier values."""
    run, position = values.run, values.position
    if operator == "lag":
        return values.at(run, position[:, None] - back)[0, :, 0]
    result, stride = np.empty(len(run)), max(back, 1)
    step = max(_CELLS // (2 * stride), 1)
    if operator in ("rank", "median", "quantile"):
        for start in range(0, len(run), step):
            rows = slice(start, start + step)
            spans = values.at(run[rows], position[rows, None] + np.arange(-back, 1))[0]
            spans[:, -1] = values.rows[0][rows]
            result[rows] = _order_statistic(operator, spans, numbers[0])
        return result
    # A piece is the rows of one run that share an anchor.
    anchor = position - position % stride
    opens = (np.diff(run, prepend=-1) != 0) | (np.diff(anchor, prepend=-1) != 0)
    firsts, piece = np.append(np.flatnonzero(opens), len(run)), np.cumsum(opens) - 1
    t = np.arange(-back, stride)
    for start in range(0, len(firsts) - 1, step):
        cuts = firsts[start : start + step + 1]
        rows, heads = slice(cuts[0], cuts[-1]), cuts[:-1]
        around = values.at(run[heads], anchor[heads, None] + t)
        own = np.array([x[rows] for x in values.rows])
        own[:, np.isnan(own).any(0)] = np.nan
        place = (piece[rows] - start, position[rows] - anchor[rows])
        oldest = np.maximum(position[rows] - back, 0) - anchor[rows]
        if operator in _EXTREMES:
            result[rows] = _extreme(operator, around[0], own[0], t, place, oldest)
        else:
            sums, pivot = _sums(operator, around, own, t, place, numbers)
            result[rows] = _from_sums(operator, sums, pivot, own[0], oldest, place[1])
    return result


def _order_statistic(operator: str, spans: Floats, q: float) -> Floats:
    x, n = spans[:, -1:], (~np.isnan(spans)).sum(1)
    if operator == "rank":
        twice = (spans < x).sum(1) + (spans <= x).sum(1) + 1
        return np.where(np.isnan(x[:, 0]), np.nan, twice / (2 * n))
    spans.sort(1)
    each, place = np.arange(len(n)), np.maximum(n - 1, 0) * q
    k = place.astype(np.int64)
    if operator == "median":
        return np.asarray((spans[each, (n - 1) // 2] + spans[each, n // 2]) / 2)
    low, high, part = spans[each, k], spans[each, np.minimum(k + 1, n - 1)], place - k
    gap = high - low
    return np.asarray(np.where(part < 0.5, low + gap * part, high - gap * (1 - part)))


def _accumulated(join: np.ufunc, terms: NDArray[Any], nothing: complex) -> NDArray[Any]:
    """Return what the terms before each one give together, and last what all give."""
    start = np.full((*terms.shape[:-1], 1), nothing, terms.dtype)
    return np.asarray(join.accumulate(np.concatenate([start, terms], -1), -1))


def _extreme(
    operator: str, around: Floats, own: Floats, t: Ints, place: tuple[Ints, Ints], oldest: Ints
) -> Floats:
    def keys(x: Floats, t: Ints) -> NDArray[np.complex128]:
        """Return numbers that compare by their real part, and then by their imaginary part."""
        key = -t + 1j * x if operator == "first" else (x if "max" in operator else -x) - 1j * t
        return np.where(np.isnan(x), -np.inf, key)

    older = _accumulated(np.maximum, keys(around, t)[:, t < 0][:, ::-1], -np.inf)[:, ::-1]
    newer = _accumulated(np.maximum, keys(around, t)[:, t >= 0], -np.inf)
    best = np.maximum(np.maximum(older[place], newer[place]), keys(own, place[1]))
    found = {"max": best.real, "min": -best.real, "first": best.imag}
    return np.where(np.isinf(best.real), np.nan, found.get(operator, 1 - oldest - best.imag))


def _terms(operator: str, values: Floats, pivot: Floats, t: Ints, numbers: Floats) -> Floats:
    """Return what each value adds to each of the operator's sums."""
    d, e = values[0] - pivot[0], values[-1] - pivot[-1]
    terms: list[NDArray[Any]]
    if operator == "ema":
        weight = numbers[len(numbers) // 2 + t]
        terms = [d * weight, weight]
    elif operator in ("wma", "slope", "resid", "rsquare"):
        terms = [t, t * d, t * t, d * d]
    elif operator in ("cov", "corr"):
        terms = [e, d * e, d * d, e * e]
    else:
        terms = [d * d, d * d * d, d * d * (d * d)] if operator in ("skew", "kurt") else [d * d]
    terms = terms if operator == "ema" else [d, *terms]
    return np.where(np.isnan(values[0]), 0.0, np.broadcast_arrays(1.0, *terms))


def _sums(
    operator: str, around: Floats, own: Floats, t: Ints, place: tuple[Ints, Ints], numbers: Floats
) -> tuple[Floats, Floats]:
    """Return the sums of each row's span, and their pivot."""
    piece, offset = place

    def summed(x: Floats, t: Ints, pivot: Floats) -> Floats:
        return _accumulated(np.add, _terms(operator, x, pivot[..., None], t, numbers), 0)

    def first_known(x: Floats) -> Floats:
        x = np.concatenate([x, np.full((*x.shape[:2], 1), np.nan)], -1)
        return np.asarray(x[:, np.arange(x.shape[1]), np.isnan(x[0]).argmin(1)])

    backwards = around[..., t < 0][..., ::-1], t[t < 0][::-1]
    forwards = around[..., t >= 0], t[t >= 0]
    old_pivot, new_pivot = first_known(backwards[0]), first_known(forwards[0])
    older = summed(*backwards, old_pivot)[..., ::-1][:, piece, offset]
    has_older = older[0] > 0
    newer = summed(*forwards, old_pivot)[:, piece, offset]
    newer = np.where(has_older, newer, summed(*forwards, new_pivot)[:, piece, offset])
    pivot = np.where(has_older, old_pivot[:, piece], np.where(newer[0], new_pivot[:, piece], own))
    return older + (newer + _terms(operator, own, pivot, offset, numbers)), pivot[0]


def _from_sums(operator: str, s: Floats, pivot: Floats, x: Floats, start: Ints, t: Ints) -> Any:
    """Return the result of spans that run from `start` to `t`, counted from their anchors."""
    n, spread = s[0], s[0] * s[2] - s[1] * s[1]
    mean, m2 = s[1] / n, spread / (n * n)
    match operator:
        case "count":
            return n
        case "sum":
            return n * _leading_bits(pivot) + (s[1] + n * (pivot - _leading_bits(pivot)))
        case "mean":
            return mean_of(pivot, s[1], n)
        case "var":
            return spread / (n * (n - 1))
        case "std":
            return np.sqrt(spread / (n * (n - 1)))
        case "skew":
            m3 = (s[3] - mean * (3 * s[2] - 2 * mean * s[1])) / n
            return np.sqrt(n * (n - 1) / m2) * m3 / ((n - 2) * m2)
        case "kurt":
            m4 = (s[4] - mean * (4 * s[3] - mean * (6 * s[2] - 3 * mean * s[1]))) / n
            return ((n + 1) * m4 / (m2 * m2) - 3 * (n - 1)) * (n - 1) / ((n - 2) * (n - 3))
        case "ema":
            return pivot + s[1] / s[2]
        case "wma":
            return mean_of(pivot, s[3] + (1 - start) * s[1], s[2] + (1 - start) * n)
    product, steps = n * s[3] - s[1] * s[2], n * s[4] - s[2] * s[2]
    match operator:
        case "slope":
            return product / steps
        case "resid":
            return ((n * (x - pivot) - s[1]) * steps - product * (n * t - s[2])) / (n * steps)
        case "cov":
            return product / (n * (n - 1))
        case "rsquare":
            r = product * product / (steps * (n * s[5] - s[1] * s[1]))
        case _:
            r = product / np.sqrt((n * s[4] - s[1] * s[1]) * (n * s[5] - s[2] * s[2]))
    return np.where(np.isinf(r), r, np.clip(r, -1, 1))
