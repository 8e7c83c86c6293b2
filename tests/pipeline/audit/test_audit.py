import json
import shutil

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError
from markets import PANELS, run_barstore, trading, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
DAYS = [str(own.date()) for own in pd.bdate_range("2024-03-04", periods=40)]
IN_ORDER = "PARTITION BY instrument ORDER BY date"


@pytest.fixture(scope="module")
def bars():
    bars = trading(DAYS, "09:31-09:40", "21:01-21:10", names="ABCDEFGHIJ")
    steps = pd.Series(np.random.default_rng(0).normal(0, 0.01, len(bars)))
    return bars.assign(close=100 * np.exp(steps.groupby(bars["instrument"]).cumsum()))


def failure(store, *source):
    with pytest.raises(BarstoreError, match="looks ahead") as error:
        barstore.audit(store, *source)
    assert error.value.exit_code == 1
    return error.value.facts["findings"]


@pytest.mark.parametrize(
    "settings",
    [
        {"sql": f"SELECT *, avg(close) OVER ({IN_ORDER} ROWS 5 PRECEDING) AS mean FROM bars"},
        {"sql": "SELECT *, rank() OVER (PARTITION BY date ORDER BY close) AS rank FROM bars"},
        {"every": 7, "min_lookback": 3, "normalise": "robust", "start": DAYS[5], "end": DAYS[35]},
        {"day_start": "21:00", "resample": "5m", "at": "21:05,09:40", "embargo": 1},
        {"stamp": "start", "sql": "FROM bars"},
    ],
)
def test_an_honest_store_passes(build, bars, settings):
    facts = barstore.audit(build(bars, lookback=8, valid_from=DAYS[25], **settings))
    assert [own["result"] for own in facts["checks"].values()] == ["passed"] * 4


def test_it_passes_after_an_append_and_a_refit(build, bars, tmp_path):
    early = bars["date"] < f"{DAYS[20]} 09:35"
    store = build(bars[early], lookback=8, valid_from=DAYS[25])
    store = barstore.append(store, write(bars[~early], tmp_path / "late.parquet"))
    assert barstore.audit(store)["ok"]
    assert barstore.audit(barstore.refit(store, tmp_path / "new", valid_from=DAYS[30]))["ok"]


@pytest.mark.skipif(not PANELS.exists(), reason="the real panels are not present")
@pytest.mark.parametrize("every", [None, 1])
@pytest.mark.parametrize(("panel", "day"), [("5m", "2025-07-01"), ("1m", "2024-03-13")])
def test_the_real_panels_pass(build, panel, day, every):
    store = build(PANELS / "data" / f"ashare-{panel}", valid_from=day, every=every)
    assert barstore.audit(store)["ok"]


@pytest.mark.parametrize("every", [None, 3])
@pytest.mark.parametrize(
    "leak",
    [
        f"lead(close) OVER ({IN_ORDER})",
        f"avg(close) OVER ({IN_ORDER} ROWS BETWEEN 2 PRECEDING AND 2 FOLLOWING)",
        "close / avg(close) OVER (PARTITION BY instrument)",
    ],
)
def test_a_query_that_looks_ahead_is_caught(build, bars, leak, every):
    store = build(bars, lookback=8, every=every, sql=f"SELECT *, {leak} AS leak FROM bars")
    [found] = [own for own in failure(store) if own["check"] == "windows"]
    row = store.index.iloc[found["window"]]
    assert found["feature"] == "leak"
    assert f"window {found['window']} ({row['instrument']} at {row['time']})" in found["problem"]


def test_a_query_that_keeps_only_survivors_is_caught(build, bars):
    sql = "FROM bars QUALIFY count(*) OVER (PARTITION BY instrument) = 800"
    assert "is not made" in failure(build(bars, lookback=8, sql=sql))[0]["problem"]


@pytest.mark.parametrize("settings", [{}, {"every": 5, "horizon": 2}, {"horizon": 10}])
@pytest.mark.parametrize("as_price", [False, True])
def test_a_column_of_tomorrows_return_is_caught(build, bars, settings, as_price):
    by_day = bars.groupby(["instrument", bars["date"].dt.date])["close"].transform("last")
    tomorrow = by_day.groupby(bars["instrument"]).shift(-20)
    leaky = bars.assign(alpha=tomorrow if as_price else tomorrow / by_day - 1)
    [found] = failure(build(leaky, lookback=8, **settings))
    assert (found["check"], found["feature"]) == ("features", "alpha")


def test_statistics_from_past_the_boundary_are_caught(build, bars):
    honest, leaky = build(bars, lookback=8, valid_from=DAYS[20]), build(bars, lookback=8)
    settings = {"lookback": 8, "valid_from": DAYS[25]}
    assert barstore.audit(build(bars, stats_from=honest.path, **settings))["ok"]
    borrower = build(bars, stats_from=leaky.path, **settings)
    assert "past the first boundary" in failure(borrower)[0]["problem"]
    leaky.manifest.settings["valid_from"] = DAYS[25]  # as if the build had ignored it
    found = {own["check"]: own["problem"] for own in failure(leaky)}
    assert "close is normalised by" in found["statistics"]
    assert "should be purged" in found["labels"]


def test_changed_moved_or_absent_sources_are_not_called_a_leak(build, bars, tmp_path):
    store = build(bars, lookback=8)
    moved = shutil.move(store.path.parent / "bars", tmp_path / "moved")
    with pytest.raises(BarstoreError, match="does not exist"):
        barstore.audit(store)
    assert barstore.audit(store, moved)["ok"]
    with pytest.raises(BarstoreError, match="no longer give"):
        barstore.audit(store, bars.assign(close=bars["close"] * 2))
    with pytest.raises(BarstoreError, match="bars in memory"):
        barstore.audit(build(bars, as_is=True))


def test_the_command_exits_with_1_and_names_the_feature(build, bars):
    store = build(bars, sql=f"SELECT *, lead(close) OVER ({IN_ORDER}) AS next FROM bars")
    done = run_barstore("audit", store.path, "--json")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["feature"]) == (1, "next")
    assert "next is" in done.stderr
    assert sorted(own.name for own in store.path.parent.iterdir()) == ["bars", "store"]
