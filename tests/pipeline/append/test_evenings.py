"""An evening's files may be partial, late or empty, and the store loses nothing."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreWarning
from barstore.pipeline.append.append import append_bars
from barstore.pipeline.bars.market_time import MarketTimePlan
from barstore.store.tail import Tail
from markets import assert_same_windows, contents, trading, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
DATES = ["2024-03-04", "2024-03-05", "2024-03-06", "2024-03-08", "2024-03-11", "2024-03-12"]
BARS = trading(DATES, "09:31-09:34", names="AB")
TABLE = pd.DataFrame([(day, name) for day in DATES for name in "AB"], columns=["date", "symbol"])
LABELS = TABLE.assign(value=np.arange(len(TABLE)))


def between(table, first, stop):
    return table[(table["date"] >= first) & (table["date"] < stop)]


@pytest.mark.parametrize("settings", [{}, {"every": 1}])
def test_labels_of_earlier_evenings_stay_and_their_exits_follow_holidays(build, tmp_path, settings):
    settings = settings | {"lookback": 2, "valid_from": DATES[3], "labels": tmp_path / "l.parquet"}
    write(LABELS[:6], settings["labels"])
    store = build(between(BARS, "2024", "2024-03-06 09:33"), as_is=True, **settings)
    for first, stop, rows in [
        ("2024-03-06 09:33", DATES[4], LABELS[6:8]),
        (DATES[4], DATES[5], LABELS[8:10]),
        (DATES[5], "2025", LABELS[10:]),
    ]:
        write(rows, settings["labels"])
        store = barstore.append(store, between(BARS, first, stop))
    write(LABELS, settings["labels"])
    assert_same_windows(store, build(BARS, as_is=True, stats_from=store.path, **settings))


@pytest.mark.parametrize("bars", [BARS, BARS[:0], between(BARS, "2024", DATES[5])])
def test_a_late_label_reaches_its_window_and_a_row_overrules(build, tmp_path, bars):
    path = write(LABELS[2:10], tmp_path / "l.parquet")
    store = build(between(BARS, "2024", DATES[5]), as_is=True, lookback=2, labels=path)
    write(LABELS[1:4].assign(value=[-1, np.nan, -3]), path)
    store, added = append_bars(store, bars, {})
    labels = [np.nan, -1, np.nan, -3, 4, 5, 6, 7, 8, 9]
    np.testing.assert_array_equal(store.index["label"][:10], labels)
    np.testing.assert_array_equal(np.isnat(store.entries.exit_time), store.index["label"].isna())
    assert any("changed 2 stored labels" in note for note in added["notes"])
    assert barstore.verify(store)["ok"]


@pytest.mark.parametrize(
    ("rows", "windows", "settings"),
    [
        (slice(4), 4, {}),
        (slice(8), 8, {}),
        (slice(8), 8, {"resample": "2m", "stamp": "end"}),
        (slice(8), 4, {"instruments": "A"}),
        (slice(10, None), 4, {}),
    ],
)
def test_days_that_the_universe_lacks_wait_for_it(build, tmp_path, rows, windows, settings):
    settings = settings | {"lookback": 2, "universe": write(TABLE[:4], tmp_path / "u.parquet")}
    store = build(between(BARS, "2024", DATES[2]), as_is=True, **settings)
    write(TABLE[rows], settings["universe"])
    with pytest.warns(BarstoreWarning, match=r"--universe .* on 2024-03-.*again"):
        store = barstore.append(store, path := write(BARS, tmp_path / "all.parquet"))
    assert len(store) == windows
    write(TABLE, settings["universe"])
    store = barstore.append(store, path)
    assert_same_windows(store, build(BARS, as_is=True, stats_from=store.path, **settings))


def test_a_universe_without_an_end_is_not_stale(build, tmp_path):
    (path := tmp_path / "u.csv").write_text("instrument,start,end\nA,2024-01-01,\n")
    store = build(between(BARS, "2024", DATES[2]), as_is=True, lookback=2, universe=path)
    store, added = append_bars(store, BARS, {})
    assert len(store) == 6
    assert not any("universe" in warning for warning in added["warnings"])


@pytest.mark.parametrize("name", ["evening.csv", None])
@pytest.mark.parametrize(
    ("bars", "settings"),
    [
        (BARS[:0], {}),
        (BARS[:0], {"sql": "SELECT *, close / 2 AS half FROM Bars"}),
        (trading(["2024-03-13"], "09:31-09:34").assign(close=0.0), {}),
        (trading(["2024-03-13"], "18:31-18:34"), {"calendar": "XSHG"}),
        (
            trading(["2024-03-13"], "09:31-09:34", names="Z"),
            {"sql": "FROM bars WHERE instrument < 'Z'"},
        ),
    ],
)
def test_an_evening_without_a_bar_changes_nothing(build, tmp_path, bars, settings, name):
    store = build(BARS, as_is=True, lookback=2, **settings)
    before = contents(store)
    bars.to_csv(tmp_path / "evening.csv", index=False)
    after, added = append_bars(store, tmp_path / name if name else bars, {})
    assert contents(after) == before
    assert added["notes"]


def test_a_new_column_is_mentioned(build):
    bars = BARS.assign(board="main", other=1.0)
    store = build(between(bars, "2024", DATES[4]), as_is=True, lookback=2, features="close")
    _, added = append_bars(store, bars.assign(turnover=2.0), {})
    assert "new columns are left out: turnover;" in "".join(added["notes"])


@pytest.mark.parametrize("settings", [{}, {"calendar": "XSHG", "instruments": "B"}])
@pytest.mark.parametrize("older_tail", [False, True])
def test_cuts_inside_a_span_change_no_bit(build, monkeypatch, settings, older_tail):
    settings = settings | {"lookback": 1, "resample": "60m", "stamp": "end", "label": "vwap"}
    bars = trading(DATES[:4], "09:31-10:30", names="AB")
    volume = np.random.default_rng(0).uniform(1, 99, len(bars))
    bars = bars.assign(volume=volume, amount=volume * bars["close"], vwap=bars["close"] + 0.1)
    cuts = ["2024", *(f"{DATES[3]} {time}" for time in ("09:42", "09:55", "10:17")), "2025"]
    with monkeypatch.context() as patch:
        if older_tail:
            patch.setattr(MarketTimePlan, "_open_spans", lambda *_: {})
        store = build(between(bars, *cuts[:2]), as_is=True, **settings)
    for first, stop in pairwise(cuts[1:]):
        for name in "AB":
            store = barstore.append(store, between(bars[bars["instrument"] == name], first, stop))
    rebuilt = build(bars, as_is=True, stats_from=store.path, **settings)
    ours, theirs = (Tail.read(each).last_bars()[1] for each in (store, rebuilt))
    for name, values in ours.items():
        np.testing.assert_allclose(values, theirs[name], rtol=1e-12 * older_tail)
    if not older_tail:
        assert_same_windows(store, rebuilt)


def test_a_friday_night_is_saturdays_if_only_the_store_has_weekends(build, saved):
    times = pd.date_range("2024-11-01 00:00", "2024-11-08 23:00", freq="h")
    bars = pd.DataFrame({"date": times, "instrument": "A", "close": range(1, len(times) + 1)})
    universe = saved("code,start,end\nA,2024-11-01,2024-11-10\n", "members.csv")
    store = build(bars[:110], lookback=1, day_start="17:00", universe=universe, normalise="none")
    assert str(barstore.append(store, bars[110:]).index["date"].max().date()) == "2024-11-09"
