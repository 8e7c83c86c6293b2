"""Builds with --derive, --join and windows of days agree with pandas, however they are divided."""

import datetime as dt
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.store.tail import Tail
from grids import seeds
from markets import (
    ROOT,
    assert_same_windows,
    contents,
    days,
    notes,
    ragged,
    random_settings,
    raw,
    run_barstore,
    trading,
    write,
)
from naive import assert_equals_naive, naive_windows

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
DERIVE = {
    "_step": "close - lag(close, 1)",
    "ranked": "cs_rank(_step)",
    "highest": "max(cs_rank(signal), 3)",
    "today": 'count(volume, "today") + worth',
}
FEATURES = ["ranked", "close", "highest", "today", "worth"]


def market(seed):
    """Return ragged bars, and a side table that has most of their instruments and dates."""
    bars = ragged(rng := np.random.default_rng(seed))
    table = bars[["date", "instrument"]].assign(date=bars["date"].dt.normalize()).drop_duplicates()
    return bars, table.assign(worth=rng.normal(size=len(table)))[rng.random(len(table)) < 0.8]


def by_pandas(bars, table):
    """Return the clean bars with the columns of `DERIVE`."""
    bars = bars[bars["close"] != 0].replace([np.inf, -np.inf], np.nan).sort_values("date")
    known = table.assign(date=table["date"] + pd.Timedelta(days=1)).sort_values("date")
    bars = pd.merge_asof(
        bars, known.astype({"date": bars["date"].dtype}), on="date", by="instrument"
    )
    name, time = bars["instrument"], bars["date"]
    ranks = bars["signal"].groupby(time).rank(pct=True).groupby(name)
    highest = pd.concat([ranks.shift(n) for n in range(3)], axis=1).max(axis=1)
    return bars.assign(
        ranked=bars["close"].groupby(name).diff().groupby(time).rank(pct=True),
        highest=highest.where(ranks.cumcount() >= 2),
        today=bars["volume"].notna().groupby([name, time.dt.date]).cumsum() + bars["worth"],
    )


@pytest.mark.parametrize("seed", seeds(40, default=4))
def test_windows_equal_those_of_features_from_pandas(build, shrink, seed):
    bars, table = market(seed)
    settings = random_settings(np.random.default_rng(seed)) | {"features": FEATURES, "log1p": []}
    expected, left_out = naive_windows(by_pandas(bars, table), **settings)
    store = build(bars, derive=DERIVE, join=table, **settings)
    assert_equals_naive(store, expected)
    assert {k: n for k, n in store.manifest.report["left_out"].items() if n} == left_out
    shrink(run_rows=24, chunk_rows=16, batch_rows=8, threads=3)
    shuffled = bars.sample(frac=1, random_state=seed)
    parts = [shuffled[:100], shuffled[100:]]
    assert contents(build(parts, derive=DERIVE, join=table, **settings)) == contents(store)


@pytest.mark.parametrize("seed", seeds(10, default=1))
def test_a_window_of_decisions_has_each_days_last_row_after_filling(build, shrink, seed):
    bars, table = market(seed)
    rows = by_pandas(bars, table)
    filled = rows.assign(level=rows["close"])
    names = ["ranked", "today", "level"]
    filled[names] = filled.groupby("instrument")[names].ffill()
    last = filled.groupby(["instrument", rows["date"].dt.date]).tail(1)
    settings = {"features": names, "log1p": [], "lookback": 4, "min_lookback": 2}
    shrink(run_rows=24, chunk_rows=16, batch_rows=8)
    derive = DERIVE | {"level": "close"}
    store = build(bars, derive=derive, join=table, window_of="decisions", **settings)
    assert_equals_naive(store, naive_windows(last, **settings)[0])


def test_a_daily_bar_has_the_time_of_the_days_last_bar_of_any_instrument(build):
    bars = trading(["2024-03-04", "2024-03-05"], "09:31-09:34", names="AB").assign(volume=2.0)
    bars = bars.drop([3, 6, 7, 15]).assign(open=lambda bars: bars["close"] - 1)
    store = build(bars, resample="1d", lookback=1, features="open,close,volume", log1p="none")
    assert (
        store.index["time"].dt.strftime("%d %H:%M").tolist() == ["04 09:34"] * 2 + ["05 09:33"] * 2
    )
    assert raw(store, 0) == [[999], [1001], [1000], [1002]]
    assert raw(store, 1) == [[1000.5], [1002.75], [1001.25], [1003.5]]
    assert raw(store, 2) == [[6], [8], [4], [6]]
    assert store.manifest.format_version == 4


@pytest.mark.parametrize(
    "settings",
    [{}, {"resample": "1d"}, {"window_of": "decisions", "at": "11:00,15:00"}, {"every": 2}],
    ids=str,
)
def test_an_append_equals_a_rebuild_even_if_a_day_comes_one_instrument_at_a_time(build, settings):
    bars, table = market(3)
    settings = {"derive": DERIVE, "join": table, "lookback": 3, **settings}
    day = bars["date"].dt.normalize()
    split, late = day.drop_duplicates().sort_values().iloc[-6], bars["instrument"].max()
    is_early = (bars["instrument"] != late) & (bars["date"].dt.hour < 13)
    new = bars[day > split].query("instrument == @late").assign(instrument="0 listed")
    first = bars[(day < split) | ((day == split) & is_early)]
    parts = [bars[(day == split) & ~is_early], pd.concat([bars[day > split], new])]
    store = build(first, **settings)
    whole = build([first, *parts], stats_from=store.path, **settings)
    for part in parts:
        store = barstore.append(store, part, join=table)
    assert_same_windows(store, whole)
    assert barstore.verify(store)["ok"]
    assert barstore.audit(store, pd.concat([first, *parts]), join=table, cuts=1)["ok"]


@pytest.mark.parametrize("columns", [["volume"], ["volume", "vwap"]])
def test_a_daily_bar_that_arrives_in_parts_has_the_same_bits(build, columns):
    bars = trading(["2024-03-04", "2024-03-05"], "09:31-10:30", names="AB").sort_values("date")
    bars[columns] = np.random.default_rng(0).uniform(900, 1100, (len(bars), len(columns)))
    settings = {"resample": "1d", "lookback": 1, "log1p": "none"}
    store = build(bars[:150], **settings)
    whole = build(bars, stats_from=store.path, **settings)
    store = barstore.append(barstore.append(store, bars[:201]), bars)
    assert_same_windows(store, whole)
    found, expected = (Tail.read(each).last_bars()[1] for each in (store, whole))
    assert [found[name].tolist() for name in columns] == [expected[n].tolist() for n in columns]


def test_a_column_without_values_is_left_out_beside_a_side_table(build):
    bars, table = (
        days(A=[1, 2, 3]).assign(empty=np.nan),
        days(A=[7]).rename(columns={"close": "pe"}),
    )
    store = barstore.append(build(bars[:2], join=table, lookback=1), bars, join=table)
    assert (store.features, raw(store, 1)) == (["close", "pe"], [[7]] * 3)


def test_a_newer_side_table_takes_over_the_time_and_the_prefix(build, tmp_path):
    bars, table = days(A=[1, 2, 3, 4]), days(A=[10, 20, 30, 40])
    table["date"] = table["date"].dt.normalize()
    old = write(table[:2], tmp_path / "old.parquet")
    store = build(bars[:2], join=f"index={old}@15:00", lookback=1)
    with pytest.raises(BarstoreError, match="cannot replace a recorded side table"):
        barstore.append(store, bars, join=table.rename(columns={"close": "other"}))
    store = barstore.append(store, bars[:3], join=table)
    with pytest.raises(BarstoreError, match="was a frame"):
        barstore.append(store, bars)
    store = barstore.append(store, bars, join=write(table, tmp_path / "new.parquet"))
    assert (store.features, raw(store, 1)) == (["close", "index_close"], [[10], [20], [30], [40]])


def test_instruments_narrow_a_cross_section_and_of_still_reads_its_own(build):
    bars = days(A=[1, 1], B=[2, 2], C=[3, 3], INDEX=[4, 8])
    derive = {"ranked": "cs_rank(close)", "relative": 'close / of("INDEX", close)'}
    store = build(bars, derive=derive, lookback=1, instruments="A,B")
    assert (store.instruments, raw(store)) == (["A", "B"], [[0.5], [1]] * 2)
    assert raw(store, 1) == [[0.25], [0.5], [0.125], [0.25]]


def test_expressions_read_the_bars_before_start(build):
    bars = days(A=list(range(1, 61)))
    settings = {"derive": "old = lag(close, 50)", "lookback": 2, "missing": "error"}
    assert raw(build(bars, start=bars["date"].iloc[-1].date(), **settings)) == [[9, 10]]
    with pytest.raises(BarstoreError, match=r"A has no old at 2024-03-04.*a later --start"):
        build(bars, **settings)
    with pytest.raises(BarstoreError, match="needs 70 bars before its first"):
        build(bars, derive="old = lag(close, 70)", lookback=2)


def test_a_store_keeps_the_meaning_of_vwap_and_of_its_names(build):
    bars = days(A=[3, 6, 9]).assign(high=12.0, low=0.6)
    store = build(bars[:2], derive="mid = $vwap", lookback=1)
    assert raw(barstore.append(store, bars.assign(vwap=1.0, mid=2.0))) == [[5.2], [6.2], [7.2]]


@pytest.mark.filterwarnings("error:.*compare instruments")
def test_predict_replays_the_features_and_warns_of_too_little_reach(build, train):
    bars = days(
        **{name: np.random.default_rng(n).uniform(9, 11, 30) for n, name in enumerate("ABC")}
    )
    store = build(bars, derive={"smooth": "cs_rank(ema(close, 3))"}, lookback=2)
    run = train(store, model="linear", epochs=1)
    expected = barstore.predict(run, store)
    chosen = barstore.predict(run, bars, instruments="B")
    assert_allclose(chosen["score"], expected.query("instrument == 'B'")["score"], atol=1e-6)
    with pytest.warns(BarstoreWarning, match=r"reach of 11 bars.*27 windows.*--start 2024-04-04"):
        barstore.predict(run, bars[bars["date"] > "2024-03-18"])
    with pytest.warns(BarstoreWarning, match="compare instruments.*only 2 of the usual 3"):
        barstore.predict(run, bars[bars["instrument"] != "C"])
    with pytest.raises(BarstoreError, match="reach of 11 bars"):
        barstore.predict(run, bars[bars["date"] > "2024-04-11"])


@pytest.mark.filterwarnings("error:.*reach")
def test_predict_needs_the_longest_reach_and_not_the_sum_of_all(build, train):
    bars = days(A=np.random.default_rng(0).uniform(9, 11, 30))
    store = build(bars, derive={"a": "delta(close, 8)", "b": "delta(close, days=6)"}, lookback=2)
    run = train(store, model="linear", epochs=1)
    expected = barstore.predict(run, store)["score"][-1:]
    assert_allclose(barstore.predict(run, bars[-10:])["score"], expected, atol=1e-6)


def test_where_chooses_the_rows_of_the_table_of_features():
    table = barstore.features(
        days(A=[5, 7, 6, 9]), derive={"step": "delta(close, 1)"}, where="step > 0"
    )
    assert table["step"].to_pylist() == [2, 3]


def test_the_table_of_features_has_the_values_before_filling(tmp_path):
    bars, table = market(1)
    expected = by_pandas(bars, table).sort_values(["instrument", "date"], ignore_index=True)
    expected = expected[["date", "instrument", "ranked", "highest", "today"]]
    found = barstore.features(bars, derive=DERIVE, join=table)
    pd.testing.assert_frame_equal(found.to_pandas(), expected, check_dtype=False)
    assert found["ranked"].null_count == expected["ranked"].isna().sum() > 0
    settings = {"derive": DERIVE, "join": table, "window_of": "decisions", "start": "2024-02-01"}
    file = barstore.features(bars, tmp_path / "daily.parquet", **settings)
    daily = expected.groupby(["instrument", expected["date"].dt.date]).tail(1)
    daily = daily[daily["date"] > "2024-02-01"].reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_parquet(file), daily, check_dtype=False)
    with pytest.raises(BarstoreError, match="exists"):
        barstore.features(bars, file, **settings)


def test_flags_files_and_toml_give_one_store_and_inspect_describes_it(tmp_path, saved):
    bars = write(
        days(A=[1, 2, 4, 3, 5], B=[5, 3, 4, 9, 1], C=[2, 3, 3, 1, 2]), tmp_path / "b.parquet"
    )
    file = saved("# steps\n_step = delta(close, 2)\n", "steps.txt")
    flags = ["--derive", f"@{file}", "--derive", "up = clip(_step, 0, 9)", "--lookback", 1]
    done = run_barstore("build", bars, "--out", tmp_path / "flags", *flags, "--json")
    config = saved(
        'lookback = 1\n[derive]\n_step = "delta(close, 2)"\nup = "clip(_step, 0, 9)"', "c"
    )
    store = barstore.build(bars, tmp_path / "toml", config=config)
    assert json.loads(done.stdout)["fingerprint"] == store.fingerprint
    needs = barstore.build(bars, tmp_path / "dry", config=config, dry_run=True)
    assert needs["derived"] == {"up": {"reach": "2 bars", "warm_up_days": 2}}
    printed = run_barstore("inspect", store.path, "--report", tmp_path / "r.html").stdout
    assert "up = clip(_step, 0, 9)  [reach: 2 bars; 40.0% missing]" in printed
    assert "first 2 of 5 days" in printed
    assert "Rank IC of each feature" in (tmp_path / "r.html").read_text()


def test_a_build_says_when_its_prices_hardly_vary_within_a_window(build):
    flat = days(A=[10, 10.01, 10.02, 10.01], B=[500, 500.1, 500.3, 500.2])
    assert "prices hardly vary within a window (close" in notes(build(flat, lookback=3))
    assert "hardly vary" in notes(build(flat, lookback=3, normalise="none"))
    assert "hardly vary" not in notes(build(flat, lookback=2, derive="step = delta(close, 1)"))
    assert "hardly vary" not in notes(build(days(A=[1, 5, 2, 6], B=[4, 1, 7, 2]), lookback=3))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"window_of": "decisions", "every": 2}, "--window-of decisions needs"),
        ({"resample": "1d", "at": dt.time(10)}, "use --window-of decisions"),
        ({"join_age": 3}, "add --join"),
        ({"derive": "_hidden = close"}, "none is a feature"),
        ({"derive": "close = close * 2"}, "close"),
        ({"derive": "a = close", "features": "b"}, "derived names are a, close"),
        ({"join": pd.DataFrame({"code": ["A"], "kind": ["x"]}), "features": "kind"}, "as a group"),
        ({"join": pd.DataFrame({"code": ["a.SZ"], "pe": [1]})}, "matches no instrument"),
        ({"derive": "a = close", "window_of": "decisions", "lookback": 9}, "9 decision bars"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(build, settings, said):
    with pytest.raises(BarstoreError, match=said):
        build(days(A=[1, 2, 3]), **{"lookback": 1} | settings)


def test_a_reach_that_does_not_fit_in_memory_is_refused(build):
    bars = trading(["2024-03-04"], "09:31-09:32", names=[f"{n:04}" for n in range(3000)])
    with pytest.raises(
        BarstoreError, match=r"history that --derive keeps of 3,000.*--memory \d+MB"
    ):
        build(bars, derive="long = mean(close, 10000)", lookback=1, memory="300MB")


def test_a_store_of_format_4_takes_bars(tmp_path):
    """It has 4 days of A = 1, 2, 4, 5 and B = 10, 20, 10, 15, with `total = sum(close, 3)`."""
    store = shutil.copytree(ROOT / "tests/fixtures/store-4", tmp_path / "store")
    store = barstore.append(store, days(A=[None] * 4 + [7], B=[None] * 4 + [30]))
    assert raw(store) == [[7, 11], [40, 45], [11, 16], [45, 55]]
