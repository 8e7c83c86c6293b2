"""Compute a 32-bit hash of each bar, by which an append recognises bars that the store has.

The bits of each value are multiplied by an odd number derived from its column's name, and summed.
A missing value adds nothing, so column order and empty columns do not change the hash.
"""

from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.kernels import kernels
from barstore.pipeline.sources.scan.batches import BarBatch
from barstore.pipeline.sources.scan.column_map import Columns


@lru_cache(maxsize=1 << 13)
def _multiplier(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace")) | 1


def hash_bars(batch: BarBatch, columns: Columns, out: NDArray[np.uint32]) -> None:
    """Write the hash of each bar's time and values to `out`."""
    multipliers = [0 if name in columns.unhashed else _multiplier(name) for name in columns.values]
    kernels.hash_rows(batch.times, batch.values, np.array(multipliers, np.uint64), out)
