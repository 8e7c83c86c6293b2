"""Decisions on the clock, intraday labels and --where, compared with plain pandas."""

import json

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError, BarstoreWarning
from grids import sampled

STEP = pd.Timedelta("5min")
MARKETS = {  # the sessions in minutes from the midnight of the trading day, and the options
    "ashares": ([(570, 690), (780, 900)], {}),
    "calendar": ([(570, 690), (780, 900)], {"calendar": "XSHG"}),
    "futures": ([(-180, 60), (540, 615), (630, 690), (810, 900)], {"day_start": "21:00"}),
    "crypto": ([(0, 1440)], {}),
}
LABELS = [
    {"label": label, "horizon": horizon, "same_day": same_day}
    for label in ("close", "next-bar")
    for horizon in ([4, 20], ["20m", "3h"])
    for same_day in (False, True)
]


def clock_of(kind):
    """Return every bar time of a market, with its trading day and its minutes into the session."""
    days = pd.date_range("2024-03-27", periods=10, freq="D" if kind == "crypto" else "B")
    days = days.drop(["2024-04-04", "2024-04-05"]) if kind != "crypto" else days[:5]
    rows = []
    for evening, day in zip([days[0] - pd.Timedelta("1D"), *days], days, strict=False):
        for first, last in MARKETS[kind][0]:
            if first < 0 and day == pd.Timestamp("2024-04-08"):  # no night before a holiday
                continue
            midnight = evening + pd.Timedelta("1D") if first < 0 else day
            minutes = np.arange(first, last, 5) + 5 * (kind != "crypto")
            rows += [(midnight + pd.Timedelta(minutes=m), day, m - first) for m in minutes]
    return pd.DataFrame(rows, columns=["time", "day", "minute"])


def ragged_bars(kind):
    """Return a steady instrument, a thin one, and one that is suspended and then delisted."""
    rng, clock, parts = np.random.default_rng(0), clock_of(kind), []
    share = np.arange(len(clock)) / len(clock)
    suspended = (share < 0.3) | (share > 0.62) & (share < 0.9)
    for name, traded in {
        "A": share >= 0,
        "B": rng.random(len(clock)) < 0.6,
        "C": suspended,
    }.items():
        prices = 50 * np.exp(rng.normal(0, 0.003, (2, len(clock))).cumsum(axis=1))
        values = {"open": prices[0], "close": prices[1], "volume": rng.integers(1, 99, len(clock))}
        parts.append(clock.assign(instrument=name, **values)[traded])
    return pd.concat(parts).rename_axis("tick").reset_index()


def source(bars):
    return bars[["time", "instrument", "open", "close", "volume"]]


def expected_label(own, row, clock, label, horizon, same_day):
    """Return the label of a row of one instrument's bars, and its exit time."""
    entry = row + (label == "next-bar")
    if entry >= len(own):
        return np.nan, pd.NaT
    if isinstance(horizon, int):
        exit = entry + horizon
    elif (due := own.tick[entry] + pd.Timedelta(horizon) // STEP) >= len(clock):
        return np.nan, pd.NaT
    elif label == "next-bar":
        exit = (own.tick < due).sum()
    else:
        exit = (own.tick <= due).sum() - 1
        may_continue = clock.day[due] == clock.day.max() and own.tick.max() < due
        if exit == entry or own.day[exit] != clock.day[due] or may_continue:
            return np.nan, pd.NaT
    if exit >= len(own) or (same_day and own.day[exit] != own.day[row]):
        return np.nan, pd.NaT
    prices = own.open if label == "next-bar" else own.close
    return prices[exit] / prices[entry] - 1, own.time[exit]


@pytest.mark.parametrize(
    ("kind", "labels"), sampled([(kind, each) for kind in MARKETS for each in LABELS], 10), ids=str
)
def test_clock_decisions_labels_and_purging_equal_pandas(build, kind, labels):
    bars, clock = ragged_bars(kind), clock_of(kind)
    boundary = clock.day.unique()[3]
    options = MARKETS[kind][1] | labels | {"every": "45m", "valid_from": boundary, "lookback": 3}
    store = build(source(bars), **options)
    assert store.manifest.format_version == 4
    index = store.index.assign(exit=store.entries.exit_time)
    for name, own in bars.groupby("instrument"):
        own, found = own.reset_index(drop=True), index[index.instrument == name]
        rows = own.index[(own.minute % 45 == 0) & (own.index >= 2)]
        assert found.time.tolist() == own.time[rows].tolist()
        exits = {}
        for horizon in labels["horizon"]:
            rule = labels | {"horizon": horizon}
            values, exits[horizon] = zip(
                *(expected_label(own, row, clock, **rule) for row in rows), strict=True
            )
            np.testing.assert_allclose(found[f"label_{horizon}"], values, rtol=1e-12)
        exits = pd.DataFrame(exits, found.index).astype("M8[us]")
        known = exits.notna().all(axis=1)
        assert known.any()
        assert found.exit[known].tolist() == exits.max(axis=1)[known].tolist()
        crosses = found.exit >= clock.time[clock.day >= boundary].min()
        assert ((found.split == "purged") == (crosses & (found.date < boundary))).all()


@pytest.mark.parametrize("kind", ["ashares", "futures", "crypto"])
def test_where_keeps_the_true_decisions_and_all_bars_fill_windows(build, kind):
    bars = ragged_bars(kind)
    options = MARKETS[kind][1] | {"every": "30m", "lookback": 4, "normalise": "none"}
    everything = build(source(bars), **options)
    where = {"derive": "_usual = mean(volume, 20)", "where": "(_usual > 48) & (close > open)"}
    store = build(source(bars), **options, **where)
    usual = bars.groupby("instrument").volume.transform(lambda volume: volume.rolling(20).mean())
    bars["chosen"] = (usual > 48) & (bars.close > bars.open)
    chosen = everything.index.merge(bars, "left", ["time", "instrument"]).chosen.to_numpy()
    assert 0 < len(store) < len(everything)
    assert store.index.equals(everything.index[chosen].reset_index(drop=True))
    np.testing.assert_array_equal(store.windows(slice(None)), everything.windows(chosen))
    assert store.manifest.report["left_out"]["where"] == (~chosen).sum()
    dry = barstore.build(source(bars), store.path.parent / "dry", dry_run=True, **options, **where)
    assert dry["windows"] == len(store)


@pytest.mark.parametrize("labels", sampled(LABELS, 3), ids=str)
def test_appends_within_the_day_equal_a_rebuild_and_pass_the_audit(build, labels):
    bars = source(ragged_bars("futures"))
    options = labels | {"every": "30m", "day_start": "21:00", "where": "cs_rank(volume) > 0.4"}
    whole = build(bars, valid_from="2024-04-02", **options)
    cuts = ["2024-04-01 22:10", "2024-04-02 10:00", "2024-04-03 15:00", "2024-05-01"]
    store = build(bars[bars.time <= cuts[0]], like=whole)
    for cut in cuts[1:]:
        store = barstore.append(store, bars[bars.time <= cut])
    assert store.index.equals(whole.index)
    np.testing.assert_array_equal(store.entries.exit_time, whole.entries.exit_time)
    np.testing.assert_array_equal(store.windows(slice(None)), whole.windows(slice(None)))
    assert barstore.audit(whole, cuts=1)["ok"]
    refitted = barstore.refit(whole, whole.path.parent / "refit", valid_from="2024-04-03")
    assert refitted.index.equals(build(bars, valid_from="2024-04-03", **options).index)


@pytest.mark.exhaustive
def test_dask_builds_the_same_store(build):
    bars, label = source(ragged_bars("futures")), {"label": "next-bar", "same_day": True}
    options = label | {"every": "30m", "horizon": "1h", "day_start": "21:00", "where": "volume > 9"}
    on_dask = build(bars, scheduler="local:1", **options)
    assert on_dask.fingerprint == build(bars, **options).fingerprint


def test_a_note_says_when_counts_of_bars_have_drifted_apart(build):
    bars = source(ragged_bars("ashares"))
    aligned = pd.concat([bars[bars.instrument == "A"].assign(instrument=name) for name in "ABC"])
    for given, drifts in ((bars, True), (aligned, False)):
        notes = " ".join(build(given, every=7, lookback=2).manifest.report["notes"])
        assert ("drifted apart" in notes and "--every 30m" in notes) == drifts


def test_a_horizon_in_days_is_named_where_bars_may_be_meant(build):
    with pytest.warns(BarstoreWarning, match="no labels: a label is the return over 30 trading da"):
        store = build(source(ragged_bars("ashares")), every=5, horizon=30, label="next-open")
    assert "--label next-bar" in " ".join(store.manifest.report["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "7m"}, "--every 7m is not a whole number of these bars"),
        ({"horizon": "15m", "resample": "10m"}, "--horizon 15m is not a whole number"),
        ({"every": "25h"}, "at most 24h"),
        ({"horizon": "1d"}, "or a span such as 30m"),
        ({"horizon": "5,30m"}, "all numbers or all spans"),
        ({"horizon": "30m", "label": "next-open"}, "use --label next-bar"),
        ({"horizon": "30m", "labels": "own.csv"}, "does not apply"),
        ({"same_day": True}, "counts trading days here"),
        ({"every": "30m", "resample": "1d"}, "no bar within a day"),
        ({"sessions": "09:30-11:30"}, "drop --sessions"),
        ({"where": "volume < 0"}, "--where is false or missing at all"),
        ({"where": "lag(close, -1) > close"}, "^--where: "),
        ({"where": "turnover_rate > 0"}, "^--where: .*turnover_rate"),
    ],
)
def test_options_that_cannot_work_are_refused_with_the_reason(build, options, message):
    with pytest.raises(BarstoreError, match=message):
        build(source(ragged_bars("ashares")), lookback=2, **options)


@pytest.mark.parametrize(
    ("options", "per_day", "decisions"),
    [
        ({"every": "30m", "horizon": "2h"}, 8, 4),
        ({"every": "30m", "horizon": 12}, 8, 2),
        ({"every": 2, "horizon": "1h"}, 24, 6),
        ({"every": 2, "horizon": 1, "label": "next-bar"}, 24, 1),
        ({"horizon": "8h"}, 1, 2),
        ({"at": "10:00,10:10,10:20", "horizon": "20m"}, 3, 2),
    ],
)
def test_overlap_counts_the_decisions_within_a_label(build, options, per_day, decisions):
    store = build(source(ragged_bars("ashares").query("instrument == 'A'")), lookback=2, **options)
    assert store.overlap(options["horizon"], per_day) == decisions


def test_like_takes_the_settings_and_stats_from_says_that_it_does_not(build):
    bars = source(ragged_bars("ashares"))
    options = {"lookback": 5, "every": "1h", "horizon": "60m", "derive": "up = close / open"}
    first = build(bars, valid_from="2024-04-01", **options)
    assert build(bars, like=first.path).fingerprint == first.fingerprint
    later = build(bars[bars.time > "2024-04-02"], like=first)
    assert later.manifest.stats == first.manifest.stats
    assert later.labels("60m") is not None
    changed = build(bars, like=first, at="10:30", derive="down = open / close", horizon=1)
    plain = build(
        bars, lookback=5, valid_from="2024-04-01", at="10:30", derive="down = open / close"
    )
    assert changed.fingerprint == plain.fingerprint
    with pytest.warns(BarstoreWarning, match="--lookback is 64 here and 5 there.*--like"):
        build(bars, stats_from=first.path)


@pytest.mark.parametrize("label", ["close", "next-bar", "next-open"])
@pytest.mark.parametrize("options", [{}, {"where": "volume > 0", "clip": 1}], ids=str)
def test_inspect_traces_a_window_to_its_bars(build, tmp_path, capsys, label, options):
    from barstore.cli.store_commands.inspect import inspect

    bars = ragged_bars("ashares")
    own = bars[bars.instrument == "B"].reset_index(drop=True)
    row = own.index[(own.minute % 30 == 0) & (own.index > 50)][0]
    bars.loc[(bars.instrument == "B") & (bars.time == own.time[row - 1]), "volume"] = np.nan
    store = build(source(bars), every="30m", lookback=4, label=label, horizon=2, **options)
    inspect(store.path, window=f"B@{own.time[row]}", report=tmp_path / "w.html", as_json=True)
    facts, held = json.loads(capsys.readouterr().out), own.loc[row - 3 : row]
    assert facts["times"] == [str(time) for time in held.time]
    assert np.argwhere(facts["filled"]).tolist() == [[2, 2]]
    np.testing.assert_array_equal(np.array(facts["values"])[:, :2], held[["open", "close"]])
    assert options or facts["values"][2][2] == pytest.approx(own.volume[row - 2], 1e-5)
    opens = own.index[own.day > own.day[row]].to_series().groupby(own.day).first().tolist()
    trades = {"close": (row, row + 2), "next-bar": (row + 1, row + 3), "next-open": opens[:3:2]}
    for side, bar in zip(("entry", "exit"), trades[label], strict=True):
        assert facts["labels"][0][f"{side}_time"] == str(own.time[bar])
        price = (own.close if label == "close" else own.open)[bar]
        assert facts["labels"][0][f"{side}_price"] == pytest.approx(price, 1e-10)
    assert (tmp_path / "w.html").read_text().count("<img") == 3


def test_inspect_says_when_the_bars_are_not_those_of_the_store(build, tmp_path, capsys):
    from barstore.cli.store_commands.inspect import inspect

    bars = source(ragged_bars("ashares"))
    store = build(bars, as_is=True, lookback=2)
    bars.assign(close=bars.close * 2).to_parquet(other := tmp_path / "other.parquet")
    for given, reason in ((None, "bars in memory"), ([str(other)], "no longer give the values")):
        inspect(store.path, window="A@2024-03-28", source=given)
        printed = capsys.readouterr().out
        assert reason in printed
        assert "A at 2024-03-28 15:00:00" in printed
    for window, message in (("A@2024-03-28 14:00", "the nearest"), ("Z@2024-03-28", "it has A")):
        with pytest.raises(BarstoreError, match=message):
            inspect(store.path, window=window)
