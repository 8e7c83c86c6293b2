"""A store with appended bars equals a store that was built from all the bars at once."""

import gc
import os
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import barstore
from barstore import BarstoreError, BarstoreWarning, kernels
from barstore.cli.store_commands import append_refit
from barstore.cli.store_commands import build as build_command
from barstore.staging import StagingFolder
from grids import exhaustive, seeds
from markets import (
    PANELS,
    ROOT,
    assert_same_windows,
    contents,
    days,
    ragged,
    random_settings,
    raw,
    trading,
    write,
)

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")
DATES = [str(day.date()) for day in pd.bdate_range("2024-03-04", periods=12)]


@pytest.fixture
def appended(build):
    """Return a function that builds from the first part and appends the others.

    After each append it asserts that the store equals a rebuild with the same statistics.
    """

    def appended(parts, store=None, **settings):
        if store is None:
            store = build(parts[0], as_is=True, **settings)
        stats_source = shutil.copytree(store.path, store.path.with_name("stats_source"))
        for count, part in enumerate(parts[1:], start=2):
            store = barstore.append(store, part)
            all_bars = pd.concat(parts[:count])
            rebuilt = build(all_bars, as_is=True, stats_from=stats_source, **settings)
            assert_same_windows(store, rebuilt)
            for key in ("labelled", "splits", "padded", "days", "instruments", "missing_cells"):
                if key != "missing_cells" or "resample" not in settings:
                    assert store.manifest.report[key] == rebuilt.manifest.report[key]
        assert barstore.verify(store)["ok"]
        assert contents(barstore.append(store, all_bars)) == contents(store)
        return store

    return appended


def test_a_night_whose_day_is_missing_joins_the_next_day(appended):
    day, night = "09:01-09:03", "21:01-21:03"
    usual, nights = trading(DATES[:7], day, night), trading(DATES[7:8], night)
    appended([pd.concat([usual, nights]), trading(DATES[8:], day)], day_start="21:00", lookback=1)


def cut(bars, rng, count, earliest=0.5):
    """Cut the bars at `count` random times, all after the fraction `earliest` of their times."""
    times = np.sort(bars["date"].unique())
    edges = np.sort(rng.choice(times[int(earliest * len(times)) :], count, replace=False))
    return [part for _, part in bars.groupby(edges.searchsorted(bars["date"], "right"))]


def with_prices(bars, rng):
    """Return the bars with a random close, open, volume and amount."""
    close = (100 + rng.normal(size=len(bars)).cumsum() / 10).round(2)
    volume = rng.integers(1, 1000, len(bars)).astype(float)
    return bars.assign(close=close, open=close + 0.5, volume=volume, amount=volume * close)


@pytest.mark.parametrize("seed", seeds(int(os.environ.get("BARSTORE_SEEDS", 40)), default=10))
def test_a_ragged_market_appended_at_random_cuts_equals_its_rebuild(seed, build, appended, shrink):
    rng = np.random.default_rng(seed)
    if seed % 2:
        shrink(chunk_rows=int(rng.choice([16, 64, 400])), run_rows=50, batch_rows=25)
    for _ in range(20):  # the first part of some random markets has no training window
        bars, settings = ragged(rng), random_settings(rng) | {"end": None}
        bars["open"], bars["amount"] = bars["close"] + 1, bars["volume"] * bars["close"]
        settings["label"] = str(rng.choice(["close", "close", "next-open", "vwap"]))
        settings["horizon"] = [settings["horizon"], 4][: rng.integers(1, 3)]
        parts = cut(bars, rng, 4)
        try:
            store = build(parts[0], as_is=True, **settings)
        except BarstoreError:
            continue
        appended(parts, store, **settings)
        return
    pytest.fail("every market was refused")


@pytest.mark.parametrize("seed", seeds(2, default=1))
@pytest.mark.parametrize(
    ("sessions", "settings"),
    [
        (["09:31-11:30", "13:01-15:00"], {"resample": "30m"}),
        (["09:30-11:29", "13:00-14:59"], {"resample": "45m", "every": 2, "stamp": "start"}),
        (["09:00-11:30", "13:00-15:30"], {"calendar": "XSHG", "stamp": "end", "at": "10:00,15:00"}),
        (["09:01-10:00", "21:01-22:00"], {"day_start": "21:00", "at": "21:30,09:45"}),
        (["09:01-10:00", "21:01-22:00"], {"day_start": "21:00", "resample": "20m", "embargo": 1}),
        (["00:00-23:59"], {"stamp": "start", "label": "next-open"}),
    ],
)
def test_appending_keeps_to_market_time(appended, sessions, settings, seed):
    rng = np.random.default_rng(seed)
    bars = with_prices(trading(DATES[:7] + DATES[8:], *sessions, names="AB"), rng)
    appended(cut(bars, rng, 6, 0.3), lookback=5, valid_from=DATES[9], **settings)


@pytest.mark.parametrize("as_text", [False, True])
def test_appending_across_a_change_of_clocks(appended, as_text):
    bars = with_prices(trading(DATES, "09:31-09:40", names="AB"), rng := np.random.default_rng(0))
    parts = cut(bars, rng, 4, 0.2)
    for part in parts:
        part["date"] = part["date"].dt.tz_localize("America/New_York")
        part["date"] = part["date"].astype(str) if as_text else part["date"]
    store = appended(parts, lookback=15)
    with pytest.raises(BarstoreError, match=r"are in Asia/Tokyo|without a zone|changed"):
        barstore.append(store, bars.assign(date=bars["date"].dt.tz_localize("Asia/Tokyo")))


@pytest.mark.skipif(not PANELS.exists(), reason="the real panels are not present")
@pytest.mark.parametrize("months", [2, exhaustive(None)])
def test_a_real_panel_appended_month_by_month_equals_its_rebuild(appended, months):
    bars = pd.read_parquet(PANELS / "data" / "ashare-5m")
    parts = [part for _, part in bars.groupby(bars["date"].dt.to_period("M"))]
    appended(parts[:months], valid_from="2025-07-01")


def test_labels_are_filled_in_and_new_and_returning_instruments_work(appended):
    bars = days(A=[1, 2, 4, 2, 1], B=[10, 20, None, None, 30], C=[None, None, None, 5, 6])
    store = appended(
        [bars[bars["date"] < "2024-03-06"], bars[bars["date"] > "2024-03-06"]], lookback=2
    )
    assert raw(store) == [[1, 2], [10, 20], [2, 4], [4, 2], [2, 1], [20, 30], [5, 6]]
    assert_allclose(store.index["label"], [1, np.nan, -0.5, -0.5, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    ("bars", "message"),
    [
        (days(A=[1, 2.5, 3, 4, 5]), "1 bar .*A at 2024-03-05 15:00"),
        (days(B=[None, 8, None, None, 9]), "B at 2024-03-05"),
        (days(C=[None, None, 8, None, 9]), "C at 2024-03-06 15:00:00.* late"),
        (days(Z=[1, 2, 3, 4, 5]), "Z at 2024-03-04 15:00:00.* late"),
        (days(A=[None] * 4 + [5]).rename(columns={"close": "x"}), "store needs .*close"),
    ],
)
def test_changed_or_late_bars_are_refused_and_nothing_is_added(build, bars, message):
    store = build(days(A=[1, 2, 3, 4], B=[5, None, 6, 7], C=[1, 2]), lookback=2)
    before = {path: path.read_bytes() for path in store.path.iterdir()}
    with pytest.raises(BarstoreError, match=message):
        barstore.append(store, bars)
    assert {path: path.read_bytes() for path in store.path.iterdir()} == before


@pytest.mark.parametrize("name", ["windows.f32", "index.arrow", "tail.arrow"])
def test_a_damaged_store_is_not_appended_to(build, name):
    store = build(days(A=[1, 2, 3]), lookback=2)
    data = bytearray((store.path / name).read_bytes())
    # Change the lowest bit of a value, so that only the checksum can show the damage.
    value = {"windows.f32": store.rows[0], "index.arrow": 0.5, "tail.arrow": 3.0}[name]
    data[data.index(np.array(value).tobytes())] ^= 1
    (store.path / name).write_bytes(data)
    with pytest.raises(BarstoreError, match=f"damaged.*{name}"):
        barstore.append(store.path, days(A=[None] * 3 + [4]))


def test_the_whole_folder_can_be_given_again_and_an_end_is_lifted(build, tmp_path):
    write(days(A=[1, 2, 3]), (folder := tmp_path / "bars") / "part-0.parquet")
    store = barstore.append(build(folder, lookback=2, end="2024-03-05"), folder)
    assert raw(store) == [[1, 2], [2, 3]]
    write(days(A=[None] * 3 + [4]), folder / "part-1.parquet")
    store = barstore.append(store, folder)
    assert raw(store)[-1] == [3, 4]
    assert store.manifest.report["source_rows"]["total"] == 3 + 3 + 1
    assert barstore.append(store, folder).manifest == store.manifest


def test_drift_is_warned_of(build):
    store = build(days(A=[10, 11, 12]), lookback=2)
    with warnings.catch_warnings(action="error"):
        barstore.append(store, days(A=[None] * 3 + [12]))
    with pytest.warns(BarstoreWarning, match=r"drifted.* close .*\+1.* deviations"):
        after = barstore.append(store, days(A=[None] * 4 + [1200]))
    assert_array_equal(after.stats.mean, store.stats.mean)
    with pytest.warns(BarstoreWarning, match=r"drifted.* close .*8\.5 times"):
        barstore.append(store, days(A=[None] * 5 + [5, 17]))  # the same mean, but a wider spread


def test_another_bar_interval_or_only_new_instruments_are_warned_of(build):
    store = build(trading(DATES[:2], "09:31-10:00"), lookback=2)
    with pytest.warns(BarstoreWarning, match=r"1 min.* 5 min"):
        barstore.append(store, trading(DATES[2:3], "09:35-11:30", step="5min"))
    with pytest.warns(BarstoreWarning, match=r"\(Z\).*\(A\)"):
        barstore.append(store, trading(DATES[3:4], "09:31-10:00", names="Z"))


def test_a_reader_keeps_its_view_and_a_snapshot_and_other_files_stay(build, tmp_path):
    store = build(days(A=[1, 2, 3]), lookback=2)
    (store.path / "notes.txt").write_text("mine")
    dataset, pickled = barstore.WindowDataset(store), pickle.dumps(store)
    barstore.append(store, days(A=[None] * 3 + [4]))
    assert raw(store) == [[1, 2], [2, 3]]
    assert sum(len(x) for x, _ in barstore.loader(dataset, device="cpu")) == 1
    with pytest.raises(BarstoreError, match="replaced while in use"):
        pickle.loads(pickled)
    snapshot = shutil.copytree(store.path, tmp_path / "snapshot", copy_function=os.link)
    assert len(barstore.append(store, days(A=[None] * 4 + [5]))) == 4
    assert barstore.verify(snapshot)["ok"]
    assert (store.path / "notes.txt").read_text() == "mine"


def test_a_run_trained_before_an_append_scores_the_store(build, train):
    bars = with_prices(trading(DATES, "09:31-09:35", names="ABC"), np.random.default_rng(0))
    store = build(bars[bars["date"] < DATES[9]], lookback=4, valid_from=DATES[6])
    before = barstore.predict(run := train(store, epochs=1), store)
    after = barstore.predict(run, barstore.append(store, bars))
    assert len(after) == len(before) + 9
    assert_allclose(after["score"][: len(before)], before["score"], atol=1e-6)


def test_a_query_that_looks_back_needs_the_bars_before(build):
    change = "close - lag(close, 2) OVER (PARTITION BY instrument ORDER BY date) AS change"
    bars, sql = days(A=[1, 2, 4, 8, 16, 32, 64]), f"SELECT *, {change} FROM bars"
    store = build(bars[:5], lookback=1, sql=sql)
    for first in (5, 3):
        with pytest.raises(BarstoreError, match="earlier bars"):
            barstore.append(store, bars[first:])
    assert raw(barstore.append(store, bars[2:]), 1) == [[3], [6], [12], [24], [48]]


def test_a_store_of_format_3_takes_bars_and_an_earlier_one_says_what_to_do(tmp_path):
    new = days(B=[None] * 4 + [30])
    store = barstore.append(shutil.copytree(ROOT / "tests/fixtures/store-3", tmp_path / "3"), new)
    assert raw(store) == [[1, 2], [10, 20], [2, 4], [20, 10], [4, 5], [10, 15], [15, 30]]
    assert_allclose(store.index["label"], [1, -0.5, 0.25, 0.5, np.nan, 1, np.nan])
    with pytest.raises(BarstoreError, match=r"format version 1.*--stats-from"):
        barstore.append(shutil.copytree(ROOT / "tests/fixtures/store-1", tmp_path / "1"), new)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="lists the files that are mapped")
@pytest.mark.parametrize("new_bars", [1, 0])
def test_the_old_store_is_closed_before_it_is_replaced(build, monkeypatch, tmp_path, new_bars):
    """Windows cannot replace a file that is open, and NFS cannot delete it."""
    bars, labels = days(A=[1, 2, 3, 4]), tmp_path / "labels.parquet"
    write(bars[:1].rename(columns={"close": "value"}), labels)
    path = build(bars[:3], lookback=1, window_of="decisions", labels=labels).path
    write(bars[:3].rename(columns={"close": "value"}), labels)
    gc.collect()
    still_open, publish = [], StagingFolder.publish

    def list_open_files(*arguments):
        names = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        names += Path("/proc/self/maps").read_text().splitlines()
        still_open.append([name for name in names if f"{path}/" in name])
        publish(*arguments)

    monkeypatch.setattr(StagingFolder, "publish", list_open_files)
    assert len(barstore.append(path, bars[: 3 + new_bars])) == 3 + new_bars
    assert still_open == [[]]


def test_the_summaries_say_when_the_kernels_are_not_compiled(monkeypatch, capsys, tmp_path):
    bars = [str(write(days(A=[1, 2, 3][:n]), tmp_path / f"{n}.parquet")) for n in (2, 3)]
    monkeypatch.setattr(kernels, "IS_COMPILED", False)
    build_command.build(bars[:1], store := str(tmp_path / "store"), lookback=1)
    append_refit.append(store, bars[1:])
    assert capsys.readouterr().out.count("the compiled kernels are not installed") == 2
    assert "compiled_kernels" not in barstore.open(store).manifest.report
