"""A 32-bit mark of each bar, by which an append knows the bars that it has seen before.

It is the top half of a sum of each cell's bits times an odd number that its column's name gives.
A missing cell adds nothing, so the order of columns and any empty ones make no difference.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from barstore.pipeline.reading.batches import Batch
from barstore.pipeline.reading.columns import Columns

_MIX = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(maxsize=1 << 13)
def _multiplier(name: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(name.encode(errors="replace")) | 1)


def row_marks(
    batch: Batch, columns: Columns, packed: Mapping[str, NDArray[Any]]
) -> NDArray[np.uint32]:
    """`packed` shows which columns can have gaps: those that packed as floats."""
    total = batch.times.view(np.uint64) * _MIX
    term = np.empty_like(total)
    for column, (name, values) in enumerate(zip(columns.values, batch.values, strict=True)):
        if name in columns.unmarked:
            continue
        np.multiply(values.view(np.uint64), _multiplier(name), out=term)
        if packed[str(column)].dtype.kind == "f":
            term[np.isnan(packed[str(column)])] = 0
        total += term
    total ^= total >> np.uint64(32)
    total *= _MIX
    return (total >> np.uint64(32)).astype(np.uint32)
