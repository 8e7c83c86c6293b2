"""A bar gets each side table's values as they were known, and never earlier."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from barstore import BarstoreError
from barstore.pipeline.settings.join_options import side_tables
from barstore.pipeline.sources.side_tables import read_joined as reading
from barstore.pipeline.sources.side_tables.read_joined import read_joined
from barstore.store.base.units import DAY, HOUR
from barstore.store.time.clock import Clock
from barstore.store.time.trading_days import DayRule
from barstore.store.value_table import unmatched_names
from grids import seeds

NAN = np.nan
DAYS = pd.bdate_range("2024-03-01", periods=12)  # from a Friday
CALENDAR = DAYS.to_numpy("M8[D]").astype(np.int64)


def micros(times):
    return pd.to_datetime(list(times), format="mixed").to_numpy("M8[us]").astype(np.int64)


def values(source, column, times, instrument="A", max_age=None, **options):
    """Return a column's values at bars of one instrument."""
    lookup = read_joined(source, **options).lookup([instrument], CALENDAR, max_age)
    local = micros(times)
    return lookup.values([column], np.zeros(len(local), int), local, local // DAY)[0]


def table(dates, **columns):
    return pd.DataFrame({"date": pd.to_datetime(dates), "instrument": "A", **columns})


def known_at(rows, column, name, time, delay):
    """Return the latest value that is not missing, the slow way."""
    rows = rows[rows["instrument"] == name] if "instrument" in rows else rows
    rows = rows[rows["date"] + delay <= time].dropna(subset=column).sort_values("date")
    return rows[column].iloc[-1] if len(rows) else NAN


@pytest.mark.parametrize("seed", seeds(24, default=6))
def test_ragged_tables_equal_a_slow_search(seed, monkeypatch, tmp_path):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(reading, "VALUES_AT_ONCE", int(rng.choice([10, 40, 1000])))
    at, delay, steps = [(None, "1D", 24), ("15:00", "15h", 24), (None, "0h", 5)][seed % 3]
    dates = DAYS[0] + pd.to_timedelta(np.arange(60) * steps, "h")[: 400 // steps]
    rows = pd.MultiIndex.from_product([dates, [*"ABD"]], names=["date", "instrument"])
    rows = rows.to_frame(index=False).sample(frac=0.5, random_state=seed)
    if seed % 6 >= 4:
        rows = rows.drop_duplicates("date").drop(columns="instrument")
    for column in "xy":
        rows[column] = np.where(rng.random(len(rows)) < 0.3, NAN, rng.integers(99, size=len(rows)))
    path = tmp_path / "side.csv"
    pd.concat([rows, rows[:3]]).to_csv(path, index=False)
    ids = rng.integers(3, size=40)
    times = DAYS[rng.integers(12, size=40)] + pd.to_timedelta(rng.choice([0, 10, 15], 40), "h")

    lookup = read_joined(f"{path}@{at}" if at else path).lookup([*"ABC"], CALENDAR)
    found = lookup.values(["y", "x"], ids, local := micros(times), local // DAY)

    bars = [("ABC"[n], time, pd.Timedelta(delay)) for n, time in zip(ids, times, strict=True)]
    assert_array_equal(found, [[known_at(rows, name, *bar) for bar in bars] for name in "yx"])


def test_a_bare_date_is_known_the_next_day_or_from_the_given_time():
    rows = table(["2024-03-01", "2024-03-04"], pe=[1, 2])
    times = ["2024-03-01 15:00", "2024-03-04 09:31", "2024-03-04 14:59", "2024-03-04 15:00"]
    assert_array_equal(values(rows, "pe", times), [NAN, 1, 1, 1])
    assert_array_equal(values((rows, "15:00"), "pe", times), [1, 1, 1, 2])


def test_a_night_session_knows_its_evenings_row_and_not_the_weekends():
    rows = table(["2024-03-01", "2024-03-02"], x=[1, 2])
    lookup = read_joined(rows).lookup(["A"], CALENDAR, rule=DayRule(21 * HOUR))
    local = micros(["2024-03-01 14:00", "2024-03-01 21:01", "2024-03-02 01:00", "2024-03-04 09:01"])
    found = lookup.values(["x"], np.zeros(4, int), local, CALENDAR[[0, 1, 1, 1]])
    assert_array_equal(found, [[NAN, 1, 1, 2]])


def test_each_column_ages_by_itself_in_trading_days():
    rows = table(["2024-03-01", "2024-03-04"], x=[1, NAN], y=[5, 6])
    times = [f"2024-03-0{day} 10:00" for day in (4, 5, 6, 7)]
    assert_array_equal(values(rows, "x", times, max_age=2), [1, 1, NAN, NAN])
    assert_array_equal(values(rows, "y", times, max_age=2), [5, 6, 6, NAN])


def test_the_summary_has_the_coverage_and_the_oldest_value():
    lookup = read_joined(table(["2024-03-01"], x=[1])).lookup(["A", "B"], CALENDAR)
    local = micros(["2024-03-01 10:00", "2024-03-06 10:00"])
    parts = [lookup.coverage(np.full(2, n), local, local // DAY) for n in range(2)]
    assert lookup.describe(parts[0] + parts[1]) == [
        "--join a frame gives x to 25% of 4 bars; it lacks B; the oldest value used is "
        "3 trading days old (A on 2024-03-06)"
    ]


def test_a_table_without_dates_gives_groups_and_a_warning(saved):
    joined = read_joined(saved("\ufeffcode,industry\n000002,Steel\n000001,Banks\n000003,\n"))
    lookup = joined.lookup(["000001", "000002", "000003"], CALENDAR)
    codes = lookup.values(["industry"], np.arange(3), CALENDAR[:3] * DAY, CALENDAR[:3])
    assert_array_equal(codes, [[0, 1, NAN]])
    assert joined.tables[0].groups["industry"] == ["Banks", "Steel"]
    assert "today's classification" in joined.warnings[0]


def test_groups_that_look_alike_are_one_or_get_a_warning(saved):
    joined = read_joined(saved("code,group\nA,Caf\xe9\nB,Cafe\u0301\nC,Banks\nD,BANKS\n"))
    groups = [unicodedata.normalize("NFC", name) for name in joined.tables[0].groups["group"]]
    assert groups == ["BANKS", "Banks", "Caf\xe9"]
    assert "both 'BANKS' and 'Banks'" in joined.warnings[0]


def test_the_day_of_announcement_counts_and_not_the_period(saved):
    path = saved("ts_code,end_date,ann_date,eps\nA,20231231,20240304,0.5\n")
    assert_array_equal(values(path, "eps", ["2024-03-04 10:00", "2024-03-05 10:00"]), [NAN, 0.5])


def test_a_date_of_another_name_gets_a_warning(saved):
    [warning] = read_joined(saved("code,report_date,eps\nA,2023-12-31,0.5\n")).warnings
    assert "known from its 'report_date'" in warning
    assert not read_joined(saved("code,trade_date,eps\nA,2023-12-31,0.5\n")).warnings


def test_times_with_a_zone_are_converted_to_the_exchanges():
    rows, times = table(["2024-03-04 02:00Z"], x=[1]), ["2024-03-04 09:59", "2024-03-04 10:00"]
    assert_array_equal(values(rows, "x", times, zone="Asia/Shanghai"), [NAN, 1])
    assert_array_equal(values(rows, "x", times, clock=Clock("Asia/Shanghai")), [NAN, 1])
    with pytest.raises(BarstoreError, match="--tz"):
        values(rows, "x", times)


def test_a_folder_with_a_file_for_each_instrument(tmp_path):
    for name, value in (("AAA", 1), ("BBB", 2)):
        (tmp_path / f"{name}.csv").write_text(f"date,pe\n2024-03-01,{value}\n")
    assert values(tmp_path, "pe", ["2024-03-04 10:00"], "BBB") == [2]


def test_a_prefix_and_a_time_survive_the_manifest(saved):
    [spec] = side_tables(f"index={saved('date,close' + chr(10) + '2024-03-01,7')}@15:00")
    assert side_tables([spec.to_json()]) == (spec,)
    assert values(spec, "index_close", ["2024-03-01 15:00"]) == [7]


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        ("date,code,x\n2024-03-01,1,5\n", "", "matches no instrument: it has '1', .* '000001'"),
        ("date,code,x\n2024-03-01,A,5\n2024-03-01,A,6\n", "", "two values of 'x' for A on 2024"),
        ("when,code,x\nQ1,A,5\nQ2,A,6\n", "", "name its date column date"),
        ("date,code,x\n2024-03-01,A,5\n2024-03-04,A,6\n2024-03-05,A,?x\n", "", "line 4"),
        ("date,code,x\n2024-03-01 10:00,A,5\n", "@15:00", "times of day of its own"),
        ("code,x\nA,5\n", "@15:00", "has no date"),
        ("date,code,x\n2024-03-01,A,5\n", "@25:00", "must be side tables"),
        ("date,code\n2024-03-01,A\n", "", "no column of numbers or text"),
    ],
)
def test_a_bad_table_gets_one_clear_error(saved, content, suffix, message):
    with pytest.raises(BarstoreError, match=message):
        values(f"{saved(content)}{suffix}", "x", ["2024-03-04"], "000001")


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        ("1 600000 600001", "000001 600000 600001", "'1' for their '000001'"),
        ("SH600000 A B", "600000.SH A B", "'SH600000' for their '600000.SH'"),
        ("aapl B C", "AAPL B C", "'aapl' for their 'AAPL'"),
        ("BRK.B B C", "BRK-B B C", "'BRK.B' for their 'BRK-B'"),
        ("A X Y", "A B C", "1 of the 3 instruments of the bars: it has 'X', 'Y'"),
        ("000001.SH A B", "000001.SZ A B", None),
        ("IF2403 A B", "IC2403 A B", None),
        ("A", "A B C D", None),
        ("A B C D", "A", None),
    ],
)
def test_names_that_are_spelled_differently_get_a_warning(theirs, ours, words):
    warning = unmatched_names("--labels", theirs.split(), ours.split())
    assert words in warning if words else warning is None
