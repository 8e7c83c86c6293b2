"""Compare built stores with answers that were computed independently."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from grids import exhaustive, seeds
from markets import PANELS, contents, ragged, random_settings
from naive import assert_equals_naive, naive_windows

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")


@pytest.mark.parametrize("seed", seeds(80, default=16))
def test_a_ragged_market_equals_the_naive_answer_however_it_is_cut(seed, build, shrink):
    rng = np.random.default_rng(seed)
    windows = []
    while not any(window["fitted"] for window in windows):
        bars, settings = ragged(rng), random_settings(rng)
        windows, left_out = naive_windows(bars, **settings)

    store = build(bars, **settings)
    assert_equals_naive(store, windows)
    assert +Counter(store.manifest.report["left_out"]) == left_out

    shrink(chunk_rows=int(rng.choice([8, 64, 400])), run_rows=50, batch_rows=25)
    messy = pd.concat([bars, bars.sample(frac=0.1, random_state=seed)])
    messy = messy.sample(frac=1, random_state=seed) if seed % 4 else messy.sort_values("date")
    third = len(messy) // 3
    cut = build([messy[:third], messy[third:-third], messy[-third:]], **settings)
    assert contents(cut) == contents(store)
    for key in ("left_out", "missing_cells", "splits", "labelled"):
        assert cut.manifest.report[key] == store.manifest.report[key]


@pytest.mark.skipif(not (PANELS / "data").exists(), reason="the real panels are not present")
@pytest.mark.parametrize(
    ("panel", "case"),
    [exhaustive("ashare-5m", "daily"), ("ashare-1m", "no flags"), exhaustive("ashare-1m", "every")],
)
def test_a_real_panel_equals_the_independent_reference(panel, case, build, monkeypatch):
    monkeypatch.syspath_prepend(PANELS / "bench")
    from reference import differences, reference

    valid_from = {"ashare-5m": "2025-07-01", "ashare-1m": "2024-03-13"}[panel]
    settings = {
        "no flags": {},
        "daily": {"horizon": 2, "valid_from": valid_from},
        "every": {"every": 50, "horizon": 7, "valid_from": valid_from},
    }[case]
    bars = pd.read_parquet(PANELS / "data" / panel)
    features = list(bars.columns[2:])
    log1p = [name for name in ("volume", "amount") if name in features]
    expected = reference(bars, features=features, log1p=log1p, lookback=64, **settings)
    assert differences(build(PANELS / "data" / panel, **settings), expected) == []
