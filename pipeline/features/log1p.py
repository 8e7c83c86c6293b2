"""Compute sign(x) * log1p(|x|), the most expensive arithmetic in a build.

Each result depends only on its own value, so the output is the same for any chunk size.
"""

import numpy as np

from barstore.kernels import kernels
from barstore.store.base.units import Floats


def signed_log1p(values: Floats) -> None:
    """Replace each value x by sign(x) * log1p(|x|), in place.

    It uses log(1 + |x|), which is three times faster than log1p, and as exact unless 0 < |x| < 1.
    """
    others = np.empty(len(values), np.int64)  # the positions of the small and negative values
    others = others[: kernels.add_one(values, others)]
    signed = values[others]
    values[others] = 1
    np.log(values, out=values)
    if len(others):
        sizes = np.abs(signed)
        values[others] = np.copysign(
            np.where(sizes < 1, np.log1p(sizes), np.log(sizes + 1)), signed
        )
