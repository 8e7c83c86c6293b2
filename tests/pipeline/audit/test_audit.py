import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError
from barstore.pipeline.audit.check_feature_leaks import check_features
from barstore.pipeline.audit.check_splits import check_stats
from barstore.pipeline.audit.rebuild import Rebuilder
from barstore.store.format.schema import StoredSettings
from grids import exhaustive, seeds
from markets import PANELS, run_barstore, trading, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
DAYS = [str(day.date()) for day in pd.bdate_range("2024-03-04", periods=40)]
IN_ORDER = "PARTITION BY instrument ORDER BY date"
NEXT_CLOSE = f"lead(close) OVER ({IN_ORDER})"
CENTRED_MEAN = f"avg(close) OVER ({IN_ORDER} ROWS BETWEEN 2 PRECEDING AND 2 FOLLOWING)"
OVERALL_MEAN = "close / avg(close) OVER (PARTITION BY instrument)"


@pytest.fixture(scope="module")
def bars():
    bars = trading(DAYS, "09:31-09:40", "21:01-21:10", names="ABCDEFGHIJ")
    steps = pd.Series(np.random.default_rng(0).normal(0, 0.01, len(bars)))
    return bars.assign(close=100 * np.exp(steps.groupby(bars["instrument"]).cumsum()))


def audit(store, *source):
    """Audit with two cuts, which is quicker than the default."""
    return barstore.audit(store, *source, cuts=2)


def findings_of(store):
    """Return the findings of an audit that must fail."""
    with pytest.raises(BarstoreError, match="looks ahead") as error:
        audit(store)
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
    facts = audit(build(bars, lookback=8, valid_from=DAYS[25], **settings))
    assert [check["result"] for check in facts["checks"].values()] == ["passed"] * 4


def test_a_store_passes_after_an_append_and_a_refit(build, bars, tmp_path):
    early = bars["date"] < f"{DAYS[20]} 09:35"
    store = build(bars[early], lookback=8, valid_from=DAYS[25])
    store = barstore.append(store, write(bars[~early], tmp_path / "late.parquet"))
    assert audit(store)["ok"]
    assert audit(barstore.refit(store, tmp_path / "new", valid_from=DAYS[30]))["ok"]


@pytest.mark.skipif(not PANELS.exists(), reason="the real panels are not present")
@pytest.mark.parametrize("every", [None, exhaustive(1)])
@pytest.mark.parametrize(("panel", "day"), [exhaustive("5m", "2025-07-01"), ("1m", "2024-03-13")])
def test_the_real_panels_pass(build, panel, day, every):
    store = build(PANELS / "data" / f"ashare-{panel}", valid_from=day, every=every)
    assert barstore.audit(store)["ok"]


@pytest.mark.parametrize(
    ("leak", "every"),
    [
        *((NEXT_CLOSE, None), (CENTRED_MEAN, 3), (OVERALL_MEAN, None)),
        *(exhaustive(NEXT_CLOSE, 3), exhaustive(CENTRED_MEAN, None), exhaustive(OVERALL_MEAN, 3)),
    ],
)
def test_a_query_that_looks_ahead_is_caught(build, bars, leak, every):
    store = build(bars, lookback=8, every=every, sql=f"SELECT *, {leak} AS leak FROM bars")
    [found] = [found for found in findings_of(store) if found["check"] == "windows"]
    row = store.index.iloc[found["window"]]
    assert found["feature"] == "leak"
    assert f"window {found['window']} ({row['instrument']} at {row['time']})" in found["problem"]


def test_a_finding_gives_values_in_the_units_of_the_sources(build, bars):
    sql = "SELECT *, 1000 * count(*) OVER (PARTITION BY instrument) + minute(date) AS n FROM bars"
    [found] = findings_of(build(bars, lookback=8, log1p="n", sql=sql))
    assert "n is 800010 in bar 8 of window" in found["problem"]


def test_a_query_that_keeps_only_survivors_is_caught(build, bars):
    sql = "FROM bars QUALIFY count(*) OVER (PARTITION BY instrument) = 800"
    assert "is not made" in findings_of(build(bars, lookback=8, sql=sql))[0]["problem"]


@pytest.mark.parametrize("settings", [{}, {"every": 5, "horizon": 2}, exhaustive({"horizon": 10})])
@pytest.mark.parametrize("form", ["return", "price", "negated return"])
def test_a_column_of_tomorrows_return_is_caught(build, bars, settings, form):
    by_day = bars.groupby(["instrument", bars["date"].dt.date])["close"].transform("last")
    tomorrow = by_day.groupby(bars["instrument"]).shift(-20)
    returns = tomorrow / by_day - 1
    leaky = bars.assign(
        alpha={"return": returns, "price": tomorrow, "negated return": -returns}[form]
    )
    [found] = findings_of(build(leaky, lookback=8, **settings))
    assert (found["check"], found["feature"]) == ("features", "alpha")


OVERLAPPING = [
    {"every": 1, "label": "next-open", "horizon": 5},
    {"every": 1, "horizon": 240},
    {"horizon": 20},
]


def accused(build, bars, **settings):
    """Return the features in which the `features` check finds a leak."""
    store = build(bars, as_is=True, lookback=1, **settings)
    return {found["feature"] for found in check_features(store, np.random.default_rng(0)).findings}


def with_labels(build, bars, **settings):
    """Return the bars with two more columns: the label, and the price that it leads to."""
    index = build(bars, as_is=True, lookback=1, **settings).index
    labels = index[["time", "instrument", "label"]].set_axis(["date", "instrument", "y"], axis=1)
    bars = bars.merge(labels, how="left")
    return bars.assign(target=bars["close"] * (1 + bars["y"]))


@pytest.mark.parametrize("settings", OVERLAPPING)
@pytest.mark.parametrize("names", ["A", "ABCDEFGH"])
@pytest.mark.parametrize("seed", seeds(20, default=1))
def test_overlapping_labels_accuse_leaks_but_no_random_walk(build, settings, names, seed):
    rng, dates = np.random.default_rng(seed), pd.bdate_range("2024-03-04", periods=55)
    bars = trading(list(dates.strftime("%F")), "09:31-09:45", names=names).sort_values("date")
    market = rng.normal(0, 0.01, len(bars) // len(names)).cumsum()  # all instruments follow it
    close = 100 * np.exp(market.repeat(len(names)) + rng.normal(0, 0.0005, len(bars)))
    bars = with_labels(build, bars.assign(close=close, open=close), **settings)
    assert accused(build, bars, missing="mean", **settings) == {"y", "target"}


def test_a_close_that_bounces_between_bid_and_ask_is_no_leak(build, bars):
    close = np.random.default_rng(0).choice([1.80, 1.81], len(bars))
    bars = with_labels(build, bars.assign(close=close, high=1.81), every=1)
    assert accused(build, bars, every=1, missing="mean") == {"y", "target"}


def test_a_noisy_leak_shows_in_few_days_of_many_instruments(build):
    bars = trading(DAYS[:8], "09:31-09:31", names=[f"S{n}" for n in range(150)])
    rng = np.random.default_rng(0)
    bars = with_labels(build, bars.assign(close=rng.normal(100, 1, len(bars))), horizon=5)
    bars["y"] += rng.normal(0, bars["y"].std(), len(bars))
    assert accused(build, bars, horizon=5, features="y", missing="mean") == {"y"}


@pytest.mark.exhaustive
@pytest.mark.skipif(not PANELS.exists(), reason="the real panels are not present")
@pytest.mark.parametrize("settings", [*OVERLAPPING, {"every": 1}])
def test_real_stocks_pass_alone_and_together_unless_a_leak_is_planted(build, settings):
    bars = pd.read_parquet(PANELS / "data" / "ashare-5m").query("close > 0 and date < '2025-05'")
    names = ["sh.600010", *bars["instrument"].unique()[::15]]
    for chosen in (names, *([name] for name in names)):
        leaky = with_labels(build, bars[bars["instrument"].isin(chosen)], **settings)
        assert accused(build, leaky, missing="mean", **settings) == {"y", "target"}


def test_statistics_from_past_the_boundary_are_caught(build, bars):
    honest, leaky = build(bars, lookback=8, valid_from=DAYS[20]), build(bars, lookback=8)
    settings = {"lookback": 8, "valid_from": DAYS[25]}
    assert audit(build(bars, stats_from=honest.path, **settings))["ok"]
    borrower = build(bars, stats_from=leaky.path, **settings)
    assert "past the first boundary" in findings_of(borrower)[0]["problem"]
    leaky.manifest.settings["valid_from"] = DAYS[25]  # as if the build had ignored it
    leaky.settings = StoredSettings.from_json(leaky.manifest.settings)
    found = {finding["check"]: finding["problem"] for finding in findings_of(leaky)}
    assert "close is normalised by" in found["statistics"]
    assert "should be purged" in found["labels"]


@pytest.mark.parametrize("name", ["mean", "std"])
def test_statistics_with_only_the_centre_or_the_scale_wrong_are_caught(build, bars, name):
    rebuilder = Rebuilder(store := build(bars, lookback=8, valid_from=DAYS[25]), None, {}, None)
    wrong = replace(store.stats, **{name: getattr(store.stats, name) * 1.001})
    rebuilder.stats = lambda until: wrong
    assert [found["feature"] for found in check_stats(rebuilder).findings] == ["close"]


def test_checks_that_do_not_apply_are_skipped(build, bars):
    checks = audit(build(bars[:400], lookback=8))["checks"]
    assert [check["result"] for check in checks.values()] == ["passed"] + ["skipped"] * 3


def test_changed_moved_or_absent_sources_are_not_called_a_leak(build, bars, tmp_path):
    store = build(bars, lookback=8)
    moved = shutil.move(store.path.parent / "bars", tmp_path / "moved")
    with pytest.raises(BarstoreError, match="does not exist"):
        barstore.audit(store)
    assert audit(store, moved)["ok"]
    with pytest.raises(BarstoreError, match="no longer give"):
        barstore.audit(store, bars.assign(close=bars["close"] * 2))
    with pytest.raises(BarstoreError, match="bars in memory"):
        barstore.audit(build(bars, as_is=True))


def test_the_command_exits_with_1_and_names_the_feature(build, bars):
    store = build(bars, sql=f"SELECT *, {NEXT_CLOSE} AS next FROM bars")
    done = run_barstore("audit", store.path, "--json", "--cuts=1")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["feature"]) == (1, "next")
    assert "next is" in done.stderr
    assert sorted(path.name for path in store.path.parent.iterdir()) == ["bars", "store"]
