"""The inner loops of derived features in numpy. `compiled_series.c` gives the same bytes.

Values are float64, NaN is missing, and a result that is not finite becomes NaN. Only `+ - * /` and
square roots are used, because every machine rounds those alike.

Each instrument's values have **positions** from 0: bar numbers, day numbers, or for "today" the
bar numbers within the day. A **run** is a row (instrument, first, count, position) of a table. It
says that `count` values from index `first` on have consecutive positions from `position` on.
Earlier values are in the instrument's **ring**, at their position modulo the ring's width.

For spans of days, `day_rows` holds the first row of each day and the number of rows. A run then
counts days, and a day's value is that of its last row. For other spans `day_rows` is empty.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from barstore.kernels.series_spans import Floats, Ints, SpanValues, expand, mean_of, span_results

_PER_BAR: dict[str, Callable[..., Any]] = {
    "copy": np.asarray, "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "abs": np.abs, "sign": np.sign, "minimum": np.minimum, "maximum": np.maximum,
    "is_missing": np.isnan,
    "fill": lambda x, value: np.where(np.isnan(x), value, x),
    "where": lambda test, a, b: np.where(np.isnan(test), test, np.where(test != 0, a, b)),
}  # fmt: skip
_TESTS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.logical_and, "or": np.logical_or,
}  # fmt: skip


def _tidy(values: Floats) -> None:
    values += 0.0  # turns -0.0 into 0.0
    values[~np.isfinite(values)] = np.nan


@np.errstate(all="ignore")
def per_bar(operator: str, inputs: Sequence[Floats], out: Floats) -> None:
    """Apply an operator to each bar. An input of one value is a constant."""
    if operator in _TESTS:
        a, b = inputs
        out[:] = np.where(np.isnan(a) | np.isnan(b), np.nan, _TESTS[operator](a, b))
    else:
        out[:] = _PER_BAR[operator](*inputs)
    _tidy(out)


def cache_width(operator: str, length: int) -> int:
    """Return the items of cache that `over_span` needs for each instrument. Numpy needs none."""
    return 0


@np.errstate(all="ignore")
def over_span(
    operator: str,
    operands: Sequence[Floats],
    runs: Ints,
    day_rows: Ints,
    length: int,
    needed: int,
    numbers: Floats,
    cache: Floats,
    out: Floats,
) -> None:
    """Apply an operator to the `length` values that end at each row, or as many as there are.

    `operands` holds each operand's values and then its rings, which are at least `length` wide.
    The result is missing until there are `needed` values. `numbers` holds a quantile's q, or the
    weights of `ema` from `length - 1` positions before an anchor to as many after it.

    In `cache` the C kernel keeps what spares it from reading a whole span again in the next call.
    The cache starts as zeros, and may be set to zeros between calls without changing any result.
    """
    values = SpanValues(operands, runs, day_rows)
    out[:] = span_results(operator, values, length - 1, numbers)
    out[values.position + 1 < needed] = np.nan
    _tidy(out)


def remember(x: Floats, rings: Floats, runs: Ints, day_rows: Ints) -> None:
    """Write the last values of each run into its instrument's ring."""
    instrument, first, count, position = runs.T
    kept = np.minimum(count, rings.shape[1])
    run, index = expand(kept)
    index += (count - kept)[run]
    values = x[day_rows[1:] - 1] if len(day_rows) else x
    rings[instrument[run], (position[run] + index) % rings.shape[1]] = values[first[run] + index]


@np.errstate(all="ignore")
def across(
    operator: str, x: Floats, order: Ints, offsets: Ints, members: NDArray[np.bool_], out: Floats
) -> None:
    """Apply an operator to each cross-section, which is the rows `order[offsets[i]:offsets[i+1]]`.

    The rows after the last cross-section are missing. An empty `members` means every row.
    """
    section, rows = expand(np.diff(offsets))[0], order[: offsets[-1]]
    values = x[rows]
    counted = ~np.isnan(values) & (members[rows] if len(members) else True)
    out[:] = np.nan
    if not counted.any():
        return
    among, owner = values[counted], section[counted]
    n = np.bincount(owner, minlength=len(offsets) - 1)
    starts = np.cumsum(n) - n
    if operator == "cs_rank":
        # Complex numbers sort by their real part, and then by their imaginary part.
        keys = section + 1j * np.nan_to_num(values)
        known = np.sort(keys[counted])
        twice = known.searchsorted(keys) + known.searchsorted(keys, "right") - 2 * starts[section]
        result = np.minimum(twice + 1, 2 * n[section]) / (2 * n[section])
        result[np.isnan(values)] = np.nan
    elif operator == "cs_median":
        known = among[np.lexsort((among, owner))]
        low, high = (known.take(starts + k, mode="clip") for k in ((n - 1) // 2, n // 2))
        result = ((low + high) / 2)[section]
    else:
        pivot = among.take(starts, mode="clip")
        total = np.bincount(owner, among - pivot[owner], len(n))  # adds in order, as C does
        result = values - pivot[section] - (total / n)[section]
        if operator == "cs_mean":
            result = mean_of(pivot, total, n)[section]
        elif operator == "cs_zscore":
            squares = np.bincount(owner, result[counted] * result[counted], len(n))
            result *= (1 / np.sqrt(squares / (n - 1)))[section]
    out[rows] = np.where(n[section] > 0, result, np.nan)
    _tidy(out)
