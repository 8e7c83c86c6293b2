"""sign(x) * log1p(|x|), a build's costliest arithmetic. Each result depends on its cell alone."""

from functools import cache

import numpy as np

from barstore.kernels import kernels
from barstore.store.base.units import Floats

_TABLE_SIZE = 1 << 20
_SAMPLE = 256


def compress(values: Floats) -> None:
    """In place. Small whole numbers are looked up, if it begins with mostly those."""
    sample = values[:_SAMPLE]
    if 2 * np.count_nonzero((sample == np.floor(sample)) & (sample < _TABLE_SIZE)) <= len(sample):
        _compute(values)
        return
    others = np.empty(len(values), np.int64)
    if len(others := others[: kernels.look_up(values, _table(), others)]):
        _compute(rest := values[others])
        values[others] = rest


def _compute(values: Floats) -> None:
    # log(1 + x) is three times faster than log1p(x), and as exact but between 0 and 1.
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
    table = np.arange(1.0, _TABLE_SIZE + 1)
    np.log(table, out=table)
    return table
