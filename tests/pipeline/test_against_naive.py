import datetime as dt

import numpy as np
import pandas as pd
import pytest

from markets import ROOT, contents, ragged
from naive import assert_equals_naive, naive_windows

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
PANELS = ROOT.parent / "shared"


def random_settings(rng):
    def maybe(value, chance=0.4):
        return value if rng.random() < chance else None

    def day(low, high):
        return dt.date(2024, 1, 1) + dt.timedelta(int(rng.integers(low, high)))

    settings = {
        "features": list(rng.permutation(["close", "volume", "signal"])[: rng.integers(1, 4)]),
        "lookback": int(rng.choice([1, 2, 5, 12, 30])),
        "horizon": int(rng.integers(1, 4)),
        "missing": str(rng.choice(["ffill", "ffill", "drop", "mean"])),
        "start": maybe(day(5, 35)),
        "end": maybe(day(65, 90)),
        "valid_from": maybe(day(50, 58), 0.7),
        "test_from": maybe(day(58, 70)),
        "max_gap": maybe(dt.timedelta(days=5), 0.2),
    }
    settings["log1p"] = [name for name in settings["features"] if rng.random() < 0.5]
    if settings["valid_from"] or settings["test_from"]:
        settings["embargo"] = int(rng.integers(3))
    settings["min_lookback"] = maybe(int(rng.integers(1, settings["lookback"] + 1)))
    at = [[dt.time(10, 30)], [dt.time(9, 45), dt.time(10), dt.time(14)]][rng.integers(2)]
    return settings | [{}, {"at": at}, {"every": int(rng.choice([1, 3, 40]))}][rng.integers(3)]


@pytest.mark.parametrize("seed", range(80))
def test_a_ragged_market_equals_the_naive_answer_however_it_is_cut(seed, build, shrink):
    rng = np.random.default_rng(seed)
    windows = []
    while not any(window["fitted"] for window in windows):
        bars, settings = ragged(rng), random_settings(rng)
        windows, left_out = naive_windows(bars, **settings)

    store = build(bars, **settings)
    assert_equals_naive(store, windows)
    assert {k: n for k, n in store.manifest.report["left_out"].items() if n} == left_out

    shrink(chunk_rows=int(rng.choice([8, 64, 400])), run_rows=50, batch_rows=25)
    messy = pd.concat([bars, bars.sample(frac=0.1, random_state=seed)])
    messy = messy.sample(frac=1, random_state=seed) if seed % 4 else messy.sort_values("date")
    third = len(messy) // 3
    cut = build([messy[:third], messy[third:-third], messy[-third:]], **settings)
    assert contents(cut) == contents(store)
    for key in ("left_out", "missing_cells", "splits", "labelled"):
        assert cut.manifest.report[key] == store.manifest.report[key]


@pytest.mark.skipif(not (PANELS / "data").exists(), reason="the real panels are not present")
@pytest.mark.parametrize("panel", ["ashare-5m", "ashare-1m"])
@pytest.mark.parametrize("case", ["no flags", "daily", "every"])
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
