"""What barstore infers from the bars comes from the first days of all instruments, once."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import barstore
from barstore import BarstoreError
from barstore.pipeline.bars import infer_time
from barstore.pipeline.builder.stored_settings import run_interval
from markets import assert_same_windows, days, decided, raw, trading, write

pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")

DATES = [str(day.date()) for day in pd.bdate_range("2024-03-04", periods=12)]
RESAMPLED = {"lookback": 1, "resample": "30m", "stamp": "start", "at": "10:30"}


def us_bars(dates=DATES, step="5min", names="A"):
    return trading(dates, "09:30-15:59", step=step, names=names)


def with_stray_bar(bars):
    return pd.concat([bars, trading(DATES[-1:], "09:20-09:20", names="B")])


def around_the_clock(first, count, step="15min"):
    times = pd.date_range(first, periods=count, freq=step, tz="UTC", unit="us")
    return pd.DataFrame({"date": times, "instrument": "A", "close": np.arange(count) + 1.0})


@pytest.mark.parametrize("options", [{}, {"end": DATES[5], "day_start": "21:00"}])
def test_a_stray_bar_on_the_last_day_moves_no_earlier_decision(build, options):
    store = build(with_stray_bar(us_bars()), **RESAMPLED, **options)
    assert store.manifest.settings["sessions"] == ["09:30-16:00"]
    assert decided(store)[:2] == ["03-04 10:30", "03-05 10:30"]
    assert store.manifest.report["market_time"]["inferred_until"].startswith("2024-03-05")


def test_a_first_day_that_starts_late_does_not_set_the_sessions(build):
    store = build(us_bars().query("date >= '2024-03-04 13:05'"), **RESAMPLED)
    assert store.manifest.settings["sessions"] == ["09:30-16:00"]


def test_the_audit_catches_a_grid_that_later_bars_moved(tmp_path, monkeypatch):
    def use_every_day(inference, until):
        bars = inference._market.bars
        inference._bars, inference._times_of_day = bars, bars.times_of_day(1 << 16)
        return bars.days.begins(int(bars.calendar[2]))

    source = write(with_stray_bar(us_bars()), tmp_path / "bars.parquet")
    assert barstore.audit(barstore.build(source, tmp_path / "honest", **RESAMPLED))["ok"]
    with monkeypatch.context() as patch:
        patch.setattr(infer_time.TimeInference, "_find_first_days", use_every_day)
        store = barstore.build(source, tmp_path / "store", **RESAMPLED)
    assert decided(store)[0] == "03-04 10:20"
    with pytest.raises(BarstoreError, match="looks ahead"):
        barstore.audit(store)


@pytest.mark.parametrize("extra", [0, 1, 2])
@pytest.mark.parametrize(("first", "stamp"), [("00:00", "start"), ("00:15", "end")])
def test_without_a_break_only_the_first_bar_shows_the_stamp(build, first, stamp, extra):
    store = build(around_the_clock(f"2024-03-04 {first}", 384 + extra), resample="1h", lookback=1)
    assert store.manifest.settings["stamp"] == stamp


def test_a_first_bar_at_an_odd_time_shows_no_stamp(build):
    with pytest.raises(BarstoreError, match="say which with --stamp"):
        build(around_the_clock("2024-03-04 10:15", 384), resample="1h", lookback=1)


@pytest.mark.parametrize("steps", [("30min", "5min"), ("5min", "30min")])
def test_start_times_of_two_bar_lengths_need_the_length(build, steps):
    early, late = us_bars(DATES[:6], steps[0]), us_bars(DATES[6:], steps[1])
    options = {"lookback": 1, "stamp": "start", "at": "10:15"}
    with pytest.raises(BarstoreError, match="--bar-length 30min"):
        build([early, late], **options)
    times = decided(build([early, late], bar_length="30min", **options))
    assert times[0 if steps[0] == "30min" else -1].endswith("10:00")  # the bar from 09:30 to 10:00

    store = build(early, **options)
    with pytest.raises(BarstoreError, match="--bar-length"):
        barstore.append(store, late)
    appended = barstore.append(store, late, bar_length=steps[1])
    assert decided(appended)[6:] == decided(build(late, **options))


def test_daily_bars_after_intraday_bars_are_not_dated_at_their_start(build):
    later = [str(day.date()) for day in pd.bdate_range("2024-04-01", periods=15)]
    with pytest.raises(BarstoreError, match="1 d apart"):
        build([us_bars(DATES[:3]), trading(later, "09:30-09:30")], lookback=1, stamp="start")


@pytest.mark.parametrize("kept", [0.1, 0.3, 0.6])
def test_thin_trading_is_not_taken_for_another_bar_length(build, kept):
    thin = us_bars(step="30min", names="BCDEFGHIJK").sample(frac=kept, random_state=0)
    store = build([us_bars(step="30min"), thin], lookback=1, stamp="start")
    assert store.manifest.report["market_time"]["bar_length"] == 30 * 60 * 10**6


@pytest.mark.parametrize("options", [{"at": "12:00"}, {"resample": "30m"}, {"calendar": "XNYS"}])
def test_a_thin_instrument_has_the_windows_and_scores_that_it_has_among_all(build, train, options):
    thin = us_bars(step="1min", names="B").sample(frac=0.03, random_state=0)
    bars = pd.concat([us_bars(step="1min"), thin.query("date.dt.day not in (6, 7)")])
    options = options | {"lookback": 2, "stamp": "start" if "at" in options else None}
    store = build(bars, **options)
    alone = build(bars, instruments="B", stats_from=store.path, **options)
    rows = store.index.query("instrument == 'B'")
    for column in ("time", "label"):
        np.testing.assert_array_equal(alone.index[column], rows[column])
    np.testing.assert_array_equal(alone.windows(slice(None)), store.windows(rows.index))

    run = train(store, model="linear", epochs=1)
    expected = barstore.predict(run, store, instruments="B")
    pd.testing.assert_frame_equal(barstore.predict(run, bars, instruments="B"), expected)
    only_its_bars = barstore.predict(run, bars.query("instrument == 'B'"))
    pd.testing.assert_frame_equal(only_its_bars, expected)


def test_other_instruments_give_a_night_its_trading_day(build, train):
    bars = trading(DATES, "09:00-14:30", "21:00-22:30", step="30min", names="AB")
    bars = bars.query("not (instrument == 'B' and '2024-03-07' < date < '2024-03-07 16:00')")
    store = build(bars, lookback=2, day_start="21:00", at="22:00")
    run = train(store, model="linear", epochs=1)
    scores = barstore.predict(run, bars, instruments="B")
    assert pd.Timestamp("2024-03-07") in set(scores["date"])
    pd.testing.assert_frame_equal(scores, barstore.predict(run, store, instruments="B"))


SUSPENDED = days(A=[1, 2, 3, 4, 5, 6], B=[10, 11, None, None, 20, 22])


def test_choosing_an_instrument_makes_no_label_span_its_suspension(build):
    labels = build(SUSPENDED, lookback=1, instruments="B").index["label"]
    np.testing.assert_allclose(labels, [0.1, np.nan, 0.1, np.nan])


def test_evenings_without_a_chosen_bar_still_count_as_trading_days(build):
    first, *evenings = (part for _, part in SUSPENDED.groupby("date"))
    store = build(first, lookback=1, instruments="B")
    for bars in evenings:
        store = barstore.append(store, bars)
    barstore.verify(store)
    assert_same_windows(store, build(SUSPENDED, lookback=1, instruments="B", stats_from=store.path))


def test_a_stream_shows_the_trading_days_of_the_other_instruments_too(build):
    stream = pa.Table.from_pandas(SUSPENDED).to_reader(2)
    store = build(stream, as_is=True, lookback=1, instruments="B")
    assert store.fingerprint == build(SUSPENDED, lookback=1, instruments="B").fingerprint


@pytest.mark.parametrize("stamp", ["start", "end"])
@pytest.mark.parametrize(
    ("span", "first", "counts"),
    [
        ("30m", "2024-11-03 04:00", [2] * 10),
        ("1h", "2024-11-03 04:00", [4] * 5),
        ("90m", "2024-11-03 04:00", [6, 4, 6, 6]),  # the clock shows 01:30 twice
        ("2h", "2024-11-03 04:00", [8, 4, 8]),
        ("4h", "2024-11-03 04:00", [20, 16]),
        ("1h", "2024-03-10 05:00", [4] * 5),
        ("90m", "2024-03-10 05:00", [6, 2, 6]),
        ("4h", "2024-03-10 05:00", [12, 16]),
    ],
)
def test_resampling_follows_the_clock_when_it_changes(build, stamp, span, first, counts):
    lead = pd.Timestamp(first) - pd.Timedelta(days=2)  # `first` is midnight in New York
    bars = around_the_clock(lead, 192 + sum(counts)).assign(volume=1.0)
    bars["date"] += pd.Timedelta("15min") * int(stamp == "end")
    options = {"every": 1, "lookback": 1, "log1p": "none", "features": "volume,close"}
    store = build(bars, tz="America/New_York", stamp=stamp, resample=span, **options)
    assert raw(store)[-len(counts) :] == [[count] for count in counts]
    assert raw(store, 1)[-len(counts) :] == [[192 + total] for total in np.cumsum(counts)]


def with_offsets(bars):
    """Write the times as text with New York's offsets, which name no zone."""
    return bars.assign(date=bars["date"].dt.tz_convert("America/New_York").astype(str))


@pytest.mark.parametrize("span", ["30m", "1h", "2h", "4h"])
@pytest.mark.parametrize("day_start", ["00:00", "17:00"])
@pytest.mark.parametrize("first", ["2024-11-01", "2024-03-08"])
def test_no_merged_bar_ends_before_its_parts_when_offsets_change(build, span, day_start, first):
    bars = around_the_clock(first, 200, "30min").assign(volume=1.0)
    options = {"every": 1, "lookback": 1, "log1p": "none", "features": "volume,close"}
    store = build(with_offsets(bars), stamp="end", resample=span, day_start=day_start, **options)
    counts, closes = np.ravel(raw(store)), np.ravel(raw(store, 1))
    assert np.cumsum(counts).tolist() == closes.tolist()
    assert closes[-1] == len(bars)


@pytest.mark.parametrize("dates", [("2024-03-08", "2024-03-11"), ("2024-11-01", "2024-11-04")])
def test_offsets_that_change_over_a_weekend_resample_as_their_zone_does(build, dates):
    bars = trading(dates, "10:00-16:00", step="30min")
    bars["date"] = bars["date"].dt.tz_localize("America/New_York")
    options = {"every": 1, "lookback": 1, "stamp": "end", "resample": "30m"}
    found, expected = build(with_offsets(bars), **options), build(bars, **options)
    assert (decided(found), raw(found)) == (decided(expected), raw(expected))


def test_a_run_of_an_earlier_release_keeps_its_bar_length(build, train):
    run = train(build(us_bars(), lookback=2, stamp="start"), model="linear", epochs=1)
    record = json.loads(Path(run, "manifest.json").read_text())["store"]
    assert run_interval(record) == run_interval(record | {"market_time": None}) == (300e6, True)
