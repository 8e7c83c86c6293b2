"""sign(x) * log1p(|x|), a build's costliest arithmetic. Each result depends on its cell alone."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from barstore.store.clock import Floats

_TABLE_SIZE = 1 << 20


def signed_log1p(values: Floats) -> Floats:
    # log(1 + x) is three times faster than log1p(x), and as exact but between 0 and 1.
    result = np.abs(values)
    small = np.flatnonzero((result < 1) & (result > 0))
    exact = np.log1p(result[small])
    result += 1
    np.log(result, out=result)
    result[small] = exact
    return result if values.min(initial=0) >= 0 else np.copysign(result, values, out=result)


def whole_log1p(values: NDArray[np.integer]) -> Floats:
    """The same for whole numbers, four times faster where most can be looked up."""
    places = values.astype(np.int64)
    outside = np.flatnonzero(places.view(np.uint64) >= _TABLE_SIZE)  # the negative ones too
    if len(outside) > len(places) // 2:
        return signed_log1p(places.astype(np.float64))
    result = _table().take(places, mode="clip")
    if len(outside):
        result[outside] = signed_log1p(places[outside].astype(np.float64))
    return result


@cache
def _table() -> Floats:
    table = np.arange(1.0, _TABLE_SIZE + 1)
    np.log(table, out=table)
    return table
