"""Compute sign(x) * log1p(|x|), the most expensive arithmetic in a build.

Each result depends only on its own value, so the output is the same for any chunk size.
"""

from functools import cache

import numpy as np

from barstore.kernels import kernels
from barstore.store.base.units import Floats

_TABLE_SIZE = 1 << 20
_SAMPLE_SIZE = 256


def signed_log1p(values: Floats) -> None:
    """Replace each value x by sign(x) * log1p(|x|), in place.

    If most of the first values are small integers, as volumes often are, all such values are
    looked up in a table, and only the others are computed.
    """
    sample = values[:_SAMPLE_SIZE]
    if 2 * np.count_nonzero((sample == np.floor(sample)) & (sample < _TABLE_SIZE)) <= len(sample):
        _compute(values)
        return
    not_found = np.empty(len(values), np.int64)
    if len(not_found := not_found[: kernels.look_up(values, _table(), not_found)]):
        _compute(remaining := values[not_found])
        values[not_found] = remaining


def _compute(values: Floats) -> None:
    """Use log(1 + x), which is three times faster than log1p(x), and as exact unless 0 < x < 1."""
    signs = None if values.min(initial=0) >= 0 else values.copy()
    if signs is not None:
        np.abs(values, out=values)
    small = np.flatnonzero((values < 1) & (values > 0))
    exact = np.log1p(values[small])
    values += 1
    np.log(values, out=values)
    values[small] = exact
    if signs is not None:
        np.copysign(values, signs, out=values)


@cache
def _table() -> Floats:
    """Return log1p(n) for each integer n below `_TABLE_SIZE`."""
    table = np.arange(1.0, _TABLE_SIZE + 1)
    np.log(table, out=table)
    return table
