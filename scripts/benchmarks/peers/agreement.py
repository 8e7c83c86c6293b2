"""Whether a peer's windows are barstore's, in whatever order it gives them."""

from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

import barstore
from benchmarks.process import Failure

MISMATCH = "MISMATCH"
TOLERANCE = 1e-3  # of a standard deviation; the peers normalise in float32
_WINDOWS_AT_ONCE = 2048


def check(file: Path, store_path: Path, *, whole: bool) -> None:
    """`file` is raw float32 windows. They must be the store's and, if `whole`, each one once."""
    store = barstore.open(store_path)
    shape = (store.lookback, len(store.features))
    count, rest = divmod(file.stat().st_size, 4 * shape[0] * shape[1])
    if rest or not count or (whole and count != len(store)):
        raise Failure(f"{MISMATCH}: {count:,} windows, and barstore has {len(store):,}")
    theirs = np.memmap(file, np.float32, "r", shape=(count, *shape))
    # A window's last bar tells it from all others. Copied, or each would keep its part alive.
    keys = np.concatenate([store.windows(part)[:, -1].copy() for part in _parts(len(store))])
    _, twins = KDTree(keys).query(np.nan_to_num(theirs[:, -1]), distance_upper_bound=0.1)
    if strangers := np.count_nonzero(twins == len(store)):
        raise Failure(f"{MISMATCH}: {strangers:,} of {count:,} windows are not barstore's")
    if whole and len(np.unique(twins)) != count:
        raise Failure(f"{MISMATCH}: some windows come twice")
    for part in _parts(count):
        error = np.abs(theirs[part] - store.windows(twins[part])).max()
        if not error <= TOLERANCE:
            raise Failure(f"{MISMATCH}: values differ from barstore's by {error:.2g}")


def _parts(count: int) -> list[slice]:
    return [slice(first, first + _WINDOWS_AT_ONCE) for first in range(0, count, _WINDOWS_AT_ONCE)]
