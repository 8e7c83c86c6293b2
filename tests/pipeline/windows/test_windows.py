"""Decisions, windows, splits and duplicates, on bars few enough to check by eye."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from markets import contents, days, minutes, raw, write


@pytest.mark.parametrize("chunk_size", [1, 2, 3, None])
def test_a_window_never_spans_two_instruments(build, chunk_size):
    bars = minutes(A=[1, 2, 3, 4], B=[101, 102, 103, 104], C=[7, 8]).sample(frac=1, random_state=0)
    store = build([bars[:5], bars[5:]], lookback=3, every=1, chunk_size=chunk_size)
    assert raw(store) == [[1, 2, 3], [101, 102, 103], [2, 3, 4], [102, 103, 104]]
    assert store.index["instrument"].tolist() == ["A", "B", "A", "B"]


def test_a_window_needs_exactly_lookback_bars(build):
    store = build(minutes(A=[1, 2], B=[1, 2, 3], C=[1, 2, 3, 4]), lookback=3, every=1)
    assert store.index["instrument"].value_counts().to_dict() == {"B": 1, "C": 2}
    assert store.manifest.report["left_out"]["short_history"] == 6


def test_every_window_decodes_to_its_own_key(build, shrink):
    shrink(chunk_rows=16)
    bars = minutes(**{str(n): 1000 * n + np.arange(40) for n in range(1, 6)})
    store = build(bars, lookback=4, every=1)
    minute = (store.index["time"] - bars["date"][0]).dt.seconds // 60
    keys = 1000 * store.index["instrument"].astype(int) + minute
    assert [round(window[-1]) for window in raw(store)] == keys.tolist()


def test_overlapping_windows_share_rows_and_other_bars_are_left_out(build):
    bars = minutes(A=range(1, 12))
    assert build(bars, lookback=3, every=1).manifest.rows == 11
    assert raw(store := build(bars, lookback=2, every=4)) == [[1, 2], [5, 6], [9, 10]]
    assert (store.path / "windows.f32").stat().st_size == 6 * 4


def test_at_takes_the_last_bar_at_or_before_each_time_once(build):
    today = minutes(A=[1, 2, 3, 4], B=[5, 6])
    tomorrow = today.assign(date=today["date"] + pd.Timedelta(days=3), close=today["close"] * 2)
    store = build([today, tomorrow], lookback=1, at="9:00,9:32,09:33:30")
    assert raw(store) == [[2], [6], [3], [4], [12], [6]]
    assert_allclose(store.index["label"], [1, 1, 1, nan, nan, nan])


def test_a_label_is_never_a_longer_return(build):
    store = build(minutes(A=[10, 11, nan, 20]), lookback=1, every=1)
    assert_allclose(store.index["label"], [0.1, nan, nan, nan])
    store = build(days(A=[10, 11, None, 20], B=[1, 1, 1, 1]), lookback=1)
    assert_allclose(store.index.query("instrument == 'A'")["label"], [0.1, nan, nan])


def test_a_close_of_zero_is_a_placeholder_and_its_day_no_trading_day(build):
    store = build(days(A=[10, 0, 12]), lookback=1)
    assert raw(store) == [[10], [12]]
    assert_allclose(store.index["label"], [0.2, nan])
    assert store.manifest.report["source_rows"]["placeholders"] == 1


def test_bars_without_a_close_give_a_store_without_labels(build):
    with pytest.warns(BarstoreWarning, match="no close column"):
        store = build(days(A=[1, 0, 3]).rename(columns={"close": "mid"}), lookback=2)
    assert raw(store) == [[1, 0], [0, 3]]
    assert store.index["label"].isna().all()


@pytest.mark.parametrize(
    ("embargo", "splits"),
    [
        (0, "train train train purged valid valid purged test test"),
        (1, "train train purged purged valid purged purged test test"),
    ],
)
@pytest.mark.parametrize("at_midnight", [False, True])  # then bars lie exactly on the boundaries
def test_a_label_that_crosses_a_boundary_is_purged(build, embargo, splits, at_midnight):
    bars = days(A=range(1, 10))
    if at_midnight:
        bars = bars.assign(date=bars["date"].dt.normalize())
    boundaries = {"valid_from": "2024-03-08", "test_from": "2024-03-13"}
    store = build(bars, lookback=1, embargo=embargo, **boundaries)
    assert store.index["split"].tolist() == splits.split()
    assert store.stats.mean == [2.5]


def test_windows_look_back_before_start_as_far_as_they_need(build):
    bars = days(A=[1, 2] + [None] * 100 + [3], B=[7] + [nan] * 101 + [8], C=range(1, 104))
    with pytest.warns(BarstoreWarning, match="no labels"):
        store = build(bars, lookback=3, start=bars["date"].max().date())
    assert raw(store) == [[1, 2, 3], [7, 7, 8], [101, 102, 103]]
    assert store.manifest.report["source_rows"]["not_selected"] > 80  # C's distant past


def test_nothing_after_end_has_any_effect(build):
    later = days(A=[1, 2, 3, 4], B=[None, None, None, 9])
    conflicting = later[-2:].assign(close=5)
    store = build([later, conflicting], lookback=2, end="2024-03-06")
    assert contents(store) == contents(build(days(A=[1, 2, 3]), lookback=2))


def test_max_gap_leaves_out_windows_across_a_long_pause(build):
    bars = days(A=[1, 2, None, None, 3, 4, 5])  # three days from 2 to 3, and from 3 to 4
    assert len(build(bars, lookback=2, max_gap="3d")) == 4
    store = build(bars, lookback=2, max_gap="71h")
    assert raw(store) == [[1, 2], [4, 5]]
    assert store.manifest.report["left_out"]["long_gap"] == 2


def test_instruments_can_be_listed_in_a_file(build, tmp_path):
    (tmp_path / "list.txt").write_text("\ufeffA\r\n\r\nC\r\nZ\r\n", "utf-8")
    with pytest.warns(BarstoreWarning, match="no bars: Z"):
        bars = days(A=[1, 2], B=[3, 4], C=[5, 6])
        store = build(bars, lookback=1, instruments=f"@{tmp_path}/list.txt")
    assert raw(store) == [[1], [5], [2], [6]]


def test_equal_duplicates_count_once(build):
    bars = days(A=[1, nan, 3, 4])
    store = build([bars, bars[1:], bars[1:2]], lookback=2)
    assert contents(store) == contents(build(bars, lookback=2))
    assert store.manifest.report["source_rows"]["equal_duplicates"] == 4


def test_conflicting_duplicates_are_settled_by_file_name_then_row(tmp_path):
    b = write(pd.concat([days(A=[30, 2]), days(A=[40])]), tmp_path / "b.parquet")
    a = write(pd.concat([days(A=[10, 2]), days(A=[20])]), tmp_path / "a.parquet")
    for policy, winner in (("first", 10), ("last", 40)):
        store = barstore.build([b, a], tmp_path / policy, lookback=1, duplicates=policy)
        assert raw(store) == [[winner], [2]]
        rows = store.manifest.report["source_rows"]
        assert (rows["overruled_duplicates"], rows["equal_duplicates"], rows["bars"]) == (3, 1, 2)


def test_a_conflict_too_small_for_float32_is_refused_with_its_key_and_files(build):
    parts = [days(A=[1, 1e9]), days(B=[5, 6]), days(A=[None, 1e9 + 1])]
    message = r"A has conflicting duplicates at 2024-03-05 15:00:00 .*part-0.parquet and \S*part-2"
    with pytest.raises(BarstoreError, match=message):
        build(parts, lookback=1)
