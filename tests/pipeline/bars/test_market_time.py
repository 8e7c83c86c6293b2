import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.pipeline.bars.resample import merge_rule
from markets import contents, decided, notes, raw, trading

EACH_BAR = {"lookback": 1, "every": 1, "log1p": "none"}
ASHARE = ("09:30-11:30", "13:01-15:00")
NIGHTS = {"lookback": 1, "day_start": "21:00"}

# Thursday, Friday and Monday; then Tuesday is a holiday. Each bar with its trading day.
FUTURES = [
    ("02-29 10:00", "02-29"), ("02-29 15:00", "02-29"), ("02-29 21:00", "03-01"),
    ("02-29 23:00", "03-01"), ("03-01 01:00", "03-01"), ("03-01 10:00", "03-01"),
    ("03-01 15:00", "03-01"), ("03-01 21:00", "03-04"), ("03-01 23:00", "03-04"),
    ("03-02 01:00", "03-04"), ("03-04 10:00", "03-04"), ("03-04 15:00", "03-04"),
    ("03-04 21:00", "03-06"), ("03-05 01:00", "03-06"), ("03-06 15:00", "03-06"),
]  # fmt: skip


def futures(rows=FUTURES):
    times = pd.to_datetime([f"2024-{time}" for time, _ in rows])
    return pd.DataFrame({"date": times, "instrument": "rb", "close": 100.0 + np.arange(len(rows))})


def as_tdx(rows):
    """Give each bar the date of its trading day, as TDX does."""
    return [(f"{day} {time[-5:]}", day) for time, day in rows]


def test_a_night_belongs_to_the_next_trading_day(build):
    assert decided(build(futures(), every=1, **NIGHTS), "date") == [day for _, day in FUTURES]
    store = build(futures(), **NIGHTS)
    assert raw(store) == [[101], [106], [111], [114]]
    assert_allclose(store.index["label"], [106 / 101 - 1, 111 / 106 - 1, 114 / 111 - 1, np.nan])


def test_bars_that_end_on_friday_night_end_on_monday(build):
    assert decided(build(futures(FUTURES[:10]), **NIGHTS), "date")[-1] == "03-04"


def test_decisions_at_night_come_before_those_of_their_day(build):
    store = build(futures(), at="11:00,22:00", **NIGHTS)
    assert raw(store) == [[100], [102], [105], [107], [110], [112], [113]]
    assert store.index["label"][1] == pytest.approx(107 / 102 - 1)


@pytest.mark.parametrize(
    ("end", "count"), [("03-01", 7), ("03-03", 7), ("03-04", 12), ("03-05", 12)]
)
def test_the_end_and_the_splits_follow_trading_days(build, end, count):
    ended = build(futures(), end=f"2024-{end}", every=1, **NIGHTS)
    assert contents(ended) == contents(build(futures(FUTURES[:count]), every=1, **NIGHTS))
    after = pd.Timestamp(f"2024-{end}") + pd.Timedelta(days=1)
    split = build(futures(), valid_from=after, every=1, **NIGHTS).index["split"]
    assert split.tolist() == ["train"] * (count - 1) + ["purged"] + ["valid"] * (15 - count)
    assert len(build(futures(), start=after, every=1, **NIGHTS)) == 15 - count


def test_a_day_that_starts_in_the_morning_keeps_its_date(build):
    store = build(
        trading(["2024-03-02", "2024-03-03"], "00:00-23:00", step="1h"),
        lookback=1,
        day_start="08:00",
    )
    assert decided(store) == ["03-02 07:00", "03-03 07:00", "03-03 23:00"]
    assert decided(store, "date") == ["03-01", "03-02", "03-03"]


def test_a_night_session_without_a_day_start_gets_a_warning(build, recwarn):
    bars = trading(["2024-03-04", "2024-03-05"], "09:05-15:00", "21:05-23:00", step="5min")
    build(bars, **NIGHTS)
    build(trading(["2024-03-04", "2024-03-05"], "04:00-23:00", step="5min"), lookback=1)
    assert not recwarn.list
    with pytest.warns(BarstoreWarning, match="give --day-start 21:00"):
        build(bars[::-1], lookback=1)


def test_nights_dated_by_their_trading_day_are_moved_and_not_just_sorted(build):
    rows = FUTURES[:12]
    dated, expected = futures(as_tdx(rows)), build(futures(rows), every=1, **NIGHTS)
    with pytest.raises(BarstoreError, match="give --day-start 21:00"):
        build(dated, lookback=1)
    assert contents(build(dated, every=1, **NIGHTS)) == contents(expected)
    already_sorted = build(dated.sort_values("date"), every=1, night_dates="trading", **NIGHTS)
    assert contents(already_sorted) == contents(expected)
    assert len(build(dated, every=1, end="2024-03-01", **NIGHTS)) == 7
    with pytest.raises(BarstoreError, match="those of cu carry their own"):
        build([dated, futures().assign(instrument="cu")], **NIGHTS)


def test_unordered_rows_are_not_mistaken_for_nights_dated_by_trading_day(build):
    bars = trading(["2024-03-04"], "00:00-23:00", step="1h")
    for parts in ([bars, bars], bars[::-1], bars.sample(frac=1, random_state=0)):
        assert raw(build(parts, lookback=1)) == [[bars["close"].max()]]


def test_a_short_instrument_among_shuffled_rows_moves_no_night(build):
    dates = ["2024-03-04", "2024-03-05", "2024-03-06"]
    busy = trading(dates, "09:00-15:00", "21:00-23:00", step="1h")
    short = futures([("03-05 21:00", ""), ("03-05 09:00", ""), ("03-05 14:00", "")])
    bars = pd.concat([busy.sample(frac=1, random_state=0), short])
    assert contents(build(bars, as_is=True, every=1, **NIGHTS)) == contents(
        build(bars, as_is=True, night_dates="clock", every=1, **NIGHTS)
    )


def test_starts_become_ends_so_that_no_decision_sees_an_unfinished_bar(build):
    ends = trading(["2024-03-04", "2024-03-05"], "10:01-10:40")
    starts = ends.assign(date=ends["date"] - pd.Timedelta(minutes=1))
    settings = {"lookback": 3, "at": "10:30"}
    assert contents(build(starts, stamp="start", **settings)) == contents(build(ends, **settings))


def test_the_bar_that_ends_at_midnight_closes_its_day(build):
    starts = trading(["2024-03-04", "2024-03-05"], "00:00-23:00", step="1h")
    ends = starts.assign(date=starts["date"] + pd.Timedelta(hours=1))
    for bars, stamp in ((starts, "start"), (ends, "end")):
        store = build(bars, lookback=1, stamp=stamp, end="2024-03-04")
        assert (decided(store), decided(store, "date")) == (["03-05 00:00"], ["03-04"])
        assert raw(store) == [[starts["close"][23]]]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_calendar_keeps_trading_hours_and_notices_missing_days(build, zone):
    # A half day, a holiday, and a Monday after a Friday that has no bars.
    bars = trading(["2024-07-02", "2024-07-03", "2024-07-04", "2024-07-08"], "04:00-19:59")
    if zone:
        bars["date"] = bars["date"].dt.tz_localize("America/New_York").dt.tz_convert(zone)
    with pytest.warns(BarstoreWarning, match="1 trading day of XNYS had no bar.*2024-07-05"):
        store = build(bars, calendar="XNYS", lookback=1)
    assert decided(store) == ["07-02 16:00", "07-03 13:00", "07-08 16:00"]
    report = store.manifest.report
    assert (report["source_rows"]["bars"], report["source_rows"]["outside_hours"]) == (990, 2850)
    assert report["quality"]["short_days"]["count"] == 0
    assert "taken to be its start" in notes(store)


def test_a_calendar_knows_breaks_auctions_and_evening_opens(build):
    bars = trading(["2024-03-04"], *ASHARE, "12:00-12:00", "15:05-15:05")
    assert len(build(bars, calendar="XSHG", **EACH_BAR)) == 241
    globex = pd.concat(
        [
            trading(["2024-03-03"], "17:00-23:00", step="1h"),
            trading(["2024-03-04"], "00:00-15:00", "17:00-18:00", step="1h"),
        ]
    )
    dates = decided(build(globex, calendar="CMES", stamp="start", **EACH_BAR), "date")
    assert dates == ["03-04"] * 23 + ["03-05"] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"calendar": "XSHH"}, "use a name such as XSHG"),
        ({"calendar": "XNYS"}, "no bar lies in the hours"),
        ({"resample": "90s"}, "not a whole number of these bars"),
        ({"resample": "5"}, "such as 5m"),
        ({"sessions": "09:30-11:30"}, "only says where --resample cuts"),
        ({"night_dates": "trading"}, "add --day-start"),
    ],
)
def test_impossible_market_time_is_refused(build, settings, message):
    with pytest.raises(BarstoreError, match=message):
        build(trading(["2024-03-04"], "06:01-06:30"), lookback=1, **settings)


def test_bars_outside_the_years_of_a_calendar_are_refused(build):
    with pytest.raises(BarstoreError, match=r"from 1980-03-04 to 1980-03-04, but --calendar XSHG"):
        build(trading(["1980-03-04"], "09:31-09:40"), lookback=1, calendar="xshg")


def with_sizes(bars):
    """Add columns that are merged by each of the rules."""
    rng, close = np.random.default_rng(0), bars["close"]
    sizes = {name: rng.integers(1, 99, len(bars)) for name in ("volume", "open_interest")}
    spread = {"open": close - 1, "high": close + sizes["volume"], "low": close - sizes["volume"]}
    return bars.assign(**spread, **sizes, vwap=close + rng.random(len(bars)))


@pytest.mark.parametrize("calendar", [None, "XSHG"])
def test_resampling_equals_pandas_however_the_bars_are_cut(build, shrink, calendar):
    bars = with_sizes(trading(["2024-03-04", "2024-03-05"], *ASHARE, names="AB"))
    bars.loc[[3, 5, 6], ["close", "high", "open"]] = np.nan
    ends = bars["date"].dt.ceil("5min")
    ends += pd.to_timedelta(5 * (ends.dt.strftime("%H:%M") == "09:30"), "min")
    rules = {"close": "last", "open": "first", "high": "max", "low": "min", "volume": "sum"}
    rules |= {"open_interest": "last", "vwap": "sum"}
    expected = (
        bars.assign(vwap=bars["vwap"] * bars["volume"]).groupby([ends, "instrument"]).agg(rules)
    )
    expected["vwap"] /= expected["volume"]
    store = build(bars, resample="5m", calendar=calendar, **EACH_BAR)
    assert store.index["time"].tolist() == expected.index.get_level_values(0).tolist()
    assert_allclose(np.hstack([raw(store, n) for n in range(7)]), expected, atol=2e-3)
    assert store.manifest.report["source_rows"]["merged"] == len(bars) - len(expected)
    in_one_chunk = contents(store)
    shrink(chunk_rows=16, run_rows=16)
    assert contents(build(bars, resample="5m", calendar=calendar, **EACH_BAR))[2] == in_one_chunk[2]


@pytest.mark.parametrize(("missing", "ends"), [("ffill", "09:35 09:40"), ("drop", "09:40")])
def test_one_missing_value_spoils_a_longer_bar_only_with_missing_drop(build, missing, ends):
    bars = trading(["2024-03-04"], "09:31-09:40").assign(volume=1.0)
    bars.loc[2, "volume"] = np.nan
    store = build(bars, resample="5m", missing=missing, **EACH_BAR)
    assert [time[-5:] for time in decided(store)] == ends.split()


def test_quoted_sizes_are_not_summed_as_traded_ones_are():
    names = ("bid_volume", "ask_size", "open_interest", "volume", "成交笔数", "vwap", "bid_high")
    rules = [merge_rule(name, names) for name in names]
    assert rules == ["last", "last", "last", "sum", "sum", "by volume", "highest"]


@pytest.mark.parametrize(
    ("sessions", "settings", "ends"),
    [
        (ASHARE, {"resample": "1h"}, "10:30 11:30 14:00 15:00"),
        (ASHARE, {"resample": "90m", "calendar": "XSHG"}, "11:00 11:30 14:30 15:00"),
        (["09:30-11:29", "13:00-14:59"], {"resample": "4h"}, "11:30 15:00"),
        (["09:01-10:15", "10:31-11:30"], {"resample": "1h"}, "10:00 10:15 11:30"),
        (["09:31-11:30"], {"resample": "1h", "sessions": "09:00-11:30"}, "10:00 11:00 11:30"),
        (["00:00-23:59"], {"resample": "8h"}, "08:00 16:00 00:00"),
    ],
)
def test_a_longer_bar_never_spans_a_break(build, sessions, settings, ends):
    store = build(trading(["2024-03-04"], *sessions), **settings, **EACH_BAR)
    assert [time[-5:] for time in decided(store)] == ends.split()
    assert set(decided(store, "date")) == {"03-04"}


@pytest.mark.parametrize("date", ["2024-03-10", "2024-11-03"])
def test_resampling_keeps_its_order_when_the_clocks_change(build, date):
    times = pd.date_range(date, periods=480, freq="min", tz="America/New_York")
    bars = pd.DataFrame({"date": times, "instrument": "A", "close": np.arange(1.0, 481)})
    store = build(bars, resample="1h", stamp="start", **EACH_BAR)
    assert raw(store) == [[close] for close in range(60, 481, 60)]


def test_predict_repeats_how_the_bars_were_read(build, train, saved, tmp_path):
    dates = pd.bdate_range("2024-03-04", periods=6).date
    bars = trading(dates, "09:00-10:14", "10:30-11:29", "21:00-22:59", names="AB").assign(f=2.0)
    source = saved(bars.to_csv(index=False, header=False, date_format="%d/%m/%Y %H:%M"))
    settings = {
        "columns": "time,code,last,f",
        "rename": "last=close",
        "time_format": "%d/%m/%Y %H:%M",
    }
    settings |= {
        "resample": "30m",
        "day_start": "21:00",
        "adjust": "f",
        "normalise": "robust",
        "clip": 1,
    }
    for decisions in ({}, {"every": 2}):
        store = build(source, lookback=4, **settings, **decisions)
        train(store, run := tmp_path / "run", model="linear", overwrite=True)
        assert_frame_equal(
            scores := barstore.predict(run, source), barstore.predict(run, store), atol=1e-6
        )
        assert barstore.evaluate(scores, store, split="all")["unmatched"] == 0


def test_trading_day_dates_are_detected_in_reverse_by_column_name_and_with_sql(
    build, train, tmp_path
):
    true, dated = futures(FUTURES[:12]), futures(as_tdx(FUTURES[:12]))
    expected, stamps = (
        contents(build(true, every=1, **NIGHTS)),
        dated.sort_values("date")["date"].dt,
    )
    named = dated.assign(TradingDay=stamps.date, UpdateTime=stamps.time).sort_values("date")
    for bars in (dated[::-1], named.drop(columns="date")):
        assert contents(build(bars, every=1, **NIGHTS)) == expected
    sql = {"sql": "SELECT *, lag(close) OVER (ORDER BY time) AS x FROM bars", "every": 1, **NIGHTS}
    store = build(dated, **sql)
    assert contents(store) == contents(build(true, **sql))
    train(store, run := tmp_path / "run", model="linear")
    assert_frame_equal(
        barstore.predict(run, dated.sort_values("date")), barstore.predict(run, store), atol=1e-6
    )


def test_a_query_sees_no_night_after_the_end(build):
    sql = {"sql": "SELECT *, max(close) OVER () + close AS x FROM bars", "every": 1, **NIGHTS}
    assert contents(build(futures(), end="2024-03-03", **sql)) == contents(
        build(futures(FUTURES[:7]), **sql)
    )


def test_long_bars_take_their_stamp_from_the_calendar_or_the_user(build):
    bars = trading(["2024-03-04", "2024-03-05"], "09:30-15:30", step="30min")
    assert raw(build(bars, calendar="XNYS", at="15:30", lookback=1))[0] == [bars["close"][11]]
    with pytest.raises(BarstoreError, match="say which with --stamp"):
        build(bars, resample="1h", lookback=1)


def test_stamp_start_adds_the_bar_length_and_not_the_gap_between_sparse_bars(build):
    bars = trading(pd.bdate_range("2024-03-04", periods=9).date, "09:30-15:59").sample(
        frac=0.1, random_state=1
    )
    assert build(bars, stamp="start", **EACH_BAR).index["time"].tolist() == sorted(
        bars["date"] + pd.Timedelta(minutes=1)
    )


def test_times_in_another_zone_than_the_calendars_are_noticed(build):
    daily = trading(["2024-03-04", "2024-03-05", "2024-03-06"], "00:00-00:00")
    daily["date"] = daily["date"].dt.tz_localize("UTC")
    with pytest.raises(BarstoreError, match="--tz UTC"):
        build(daily, calendar="XNYS", lookback=1)
    assert len(build(daily, calendar="XNYS", tz="UTC", lookback=1)) == 3
    with pytest.warns(BarstoreWarning, match="name their zone with --tz"):
        build(trading(["2024-03-04"], "14:30-20:59"), calendar="XNYS", lookback=1)


def test_predict_keeps_the_zone_and_the_order_of_dates_and_notices_other_bars(
    build, train, saved, tmp_path
):
    bars = trading(["2024-03-12", "2024-03-13"], "14:58-15:02")
    zoned = bars.assign(date=bars["date"].dt.tz_localize("America/New_York"))
    train(build(zoned, at="15:00", lookback=1), run := tmp_path / "run", model="linear")
    in_utc = zoned.assign(date=zoned["date"].dt.tz_convert("UTC"))
    assert_frame_equal(barstore.predict(run, in_utc), barstore.predict(run, zoned))
    with pytest.warns(BarstoreWarning, match="trained on bars of 1 min, and these are of 2 min"):
        barstore.predict(run, zoned[:5:2])
    text = {"index": False, "date_format": "%d/%m/%Y %H:%M"}
    train(build(saved(bars.to_csv(**text)), lookback=1), run, model="linear", overwrite=True)
    assert barstore.predict(run, saved(bars[:5].to_csv(**text)))["date"][0].month == 3
