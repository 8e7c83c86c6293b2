import json
import re
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks.peers.agreement import check
from benchmarks.process import Failure
from benchmarks.results.tables import TABLES
from benchmarks.results.targets import targets
from markets import ROOT, minutes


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
        check(file, store.path, complete=True)
    else:
        with pytest.raises(Failure, match=message):
            check(file, store.path, complete=True)


def test_every_script_imports_and_every_module_that_one_runs_exists():
    for path in (ROOT / "scripts").rglob("*.py"):
        import_module(".".join(path.relative_to(ROOT / "scripts").with_suffix("").parts))
        for module in re.findall(r'(?:"|-m )(benchmarks\.[\w.]+)', path.read_text()):
            assert find_spec(module), (path, module)


def test_the_recorded_figures_still_make_every_table():
    results = json.loads((ROOT / "docs/performance.json").read_text())
    assert all("barstore" in TABLES[name](results[name]) for name in ("build", "feed", "growth"))
    assert "Build: speed against pandas" in targets(results)
