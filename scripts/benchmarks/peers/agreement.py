"""Check that a peer's windows equal barstore's, in any order."""

from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

import barstore
from benchmarks.process import Failure

MISMATCH = "MISMATCH"
TOLERANCE = 1e-3  # of a standard deviation; the peers normalise in float32
_WINDOWS_AT_ONCE = 2048


def check(file: Path, store_path: Path, *, complete: bool) -> None:
    """Raise Failure unless each float32 window in `file` is one of the store's.

    With `complete`, the file must also hold every window of the store exactly once.
    """
    store = barstore.open(store_path)
    shape = (store.lookback, len(store.features))
    count, rest = divmod(file.stat().st_size, 4 * shape[0] * shape[1])
    if rest or not count or (complete and count != len(store)):
        raise Failure(f"{MISMATCH}: {count:,} windows, and barstore has {len(store):,}")
    peer_windows = np.memmap(file, np.float32, "r", shape=(count, *shape))
    # A window's last bar identifies it. The copy lets the rest of each part be freed.
    keys = np.concatenate([store.windows(part)[:, -1].copy() for part in _parts(len(store))])
    _, matches = KDTree(keys).query(np.nan_to_num(peer_windows[:, -1]), distance_upper_bound=0.1)
    if unmatched := np.count_nonzero(matches == len(store)):
        raise Failure(f"{MISMATCH}: {unmatched:,} of {count:,} windows are not barstore's")
    if complete and len(np.unique(matches)) != count:
        raise Failure(f"{MISMATCH}: some windows come twice")
    for part in _parts(count):
        error = np.abs(peer_windows[part] - store.windows(matches[part])).max()
        if not error <= TOLERANCE:
            raise Failure(f"{MISMATCH}: values differ from barstore's by {error:.2g}")


def _parts(count: int) -> list[slice]:
    return [slice(first, first + _WINDOWS_AT_ONCE) for first in range(0, count, _WINDOWS_AT_ONCE)]
