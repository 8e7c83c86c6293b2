import numpy as np
import pytest

from benchmarks.peers.agreement import check
from benchmarks.process import Failure
from markets import minutes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[::-1], None),
        (lambda x: x[1:], "6 windows, and barstore has 7"),
        (lambda x: x + 0.01, "values differ"),
        (lambda x: x + 100, "are not barstore's"),
        (lambda x: np.concatenate([x[:1], x[:-1]]), "come twice"),
    ],
)
def test_a_peer_must_have_barstores_windows_in_any_order(build, tmp_path, change, message):
    store = build(minutes(A=range(1, 10)), lookback=3, every=1)
    change(store.windows(slice(None))).tofile(file := tmp_path / "peer")
    if message is None:
        check(file, store.path, whole=True)
    else:
        with pytest.raises(Failure, match=message):
            check(file, store.path, whole=True)
