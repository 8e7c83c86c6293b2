"""`--sql`: what the view `bars` holds, and what a query may do."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError
from markets import contents, days, decided, raw, write

BARS = days(A=[1, 2, 4], B=[10, 30, 90]).assign(money=[1.0, 2, 3, 4, 5, 6])
BY_TIME = "OVER (PARTITION BY instrument ORDER BY {})"


@pytest.mark.parametrize(("time", "amount"), [("date", "money"), ("time", "amount")])
def test_a_derived_feature_equals_one_made_beforehand(build, saved, time, amount):
    sql = f"SELECT *, {amount} - lag(close) {BY_TIME.format(time)} AS x FROM bars"
    precomputed = BARS.assign(x=BARS["money"] - BARS.groupby("instrument")["close"].shift())
    for name, bars in BARS.groupby("instrument"):
        folder = saved(
            bars.drop(columns="instrument").to_csv(index=False, sep=";"), f"{name}.csv"
        ).parent
    expected = contents(build(precomputed, lookback=1))
    for source in (folder, iter([BARS[:2], BARS[2:]])):
        assert contents(build(source, as_is=True, sql=sql, lookback=1)) == expected


def test_a_query_can_name_the_keys_itself(build):
    renamed = BARS.set_axis(["stamp", "who", "px", "money"], axis=1)
    sql = "SELECT stamp AS time, who AS instrument, px AS close, money FROM bars;"
    assert contents(build(renamed, sql=sql, lookback=1)) == contents(build(BARS, lookback=1))


def test_a_query_sees_local_days_and_nothing_after_the_end(build):
    zoned = BARS.assign(date=BARS["date"].dt.tz_localize("UTC"))
    sql = f"SELECT *, hour(date) AS h, max(close) {BY_TIME.format('1')} AS top FROM bars"
    store = build(zoned, sql=sql, tz="Asia/Tokyo", end="2024-03-06", lookback=1, features="h,top")
    assert decided(store) == ["03-05 00:00"] * 2 + ["03-06 00:00"] * 2
    assert (raw(store, 0), raw(store, 1)) == ([[0]] * 4, [[2], [30]] * 2)


def test_a_column_whose_type_differs_between_sources_is_read_as_numbers(build):
    parts = [BARS[:3].assign(x=np.int32(2)), BARS[3:].assign(x="2.5")]
    store = build(parts, as_is=True, sql="SELECT *, x * 2 AS y FROM bars", features="y", lookback=3)
    assert raw(store) == [[4] * 3, [5] * 3]


def test_a_missing_value_is_null_so_that_aggregates_skip_it(build):
    bars = BARS.assign(money=[1, np.nan, 3, 1, 3, 2])
    store = build(bars, sql="SELECT *, avg(money) OVER () AS y FROM bars", features="y", lookback=3)
    assert raw(store) == [[2] * 3] * 2


def test_a_query_joins_the_tables_of_a_database(build, tmp_path):
    with duckdb.connect(source := tmp_path / "a.duckdb") as connection:
        connection.from_df(BARS).create("prices")
        connection.execute("CREATE TABLE sizes AS SELECT 'B' AS instrument, 7 AS cap")
    store = build(source, sql="FROM prices JOIN sizes USING (instrument)", lookback=3)
    assert (store.instruments, store.features) == (["B"], ["close", "amount", "cap"])


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELEC 1", "--sql is not valid"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("COPY bars TO 'out.csv'", "one SELECT"),
        ("SELECT *, nope FROM bars", "nope.*The view bars has time, instrument, close, amount"),
        ("SELECT *, 1 AS close FROM bars", "two columns named close"),
        ("SELECT close FROM bars", "the result of --sql has no time column"),
        ("FROM bars WHERE false", "the result of --sql is empty"),
        ("@nowhere.sql", "readable UTF-8 file"),
    ],
)
def test_a_bad_query_is_refused_and_leaves_nothing(tmp_path, monkeypatch, sql, message):
    monkeypatch.chdir(tmp_path)
    for dry_run in (False, True):
        with pytest.raises(BarstoreError, match=message):
            barstore.build(BARS, "store", sql=sql, lookback=1, dry_run=dry_run)
    assert not list(tmp_path.iterdir())


def test_a_replayed_query_sees_only_the_sources(build, train, tmp_path):
    doubled = "SELECT *, close * 2 AS x FROM bars"
    store = build(BARS, sql=doubled, lookback=1)
    train(store, run := tmp_path / "run", model="linear")
    pd.testing.assert_frame_equal(barstore.predict(run, BARS), barstore.predict(run, store))

    other = write(pd.DataFrame({"x": [1.0]}), tmp_path / "other.parquet")
    joined = f"SELECT * FROM bars, '{other}'"
    train(build(BARS, sql=joined, lookback=1), run, model="linear", overwrite=True)
    with pytest.raises(BarstoreError, match="give it again with --sql"):
        barstore.predict(run, BARS)
    assert len(barstore.predict(run, BARS, sql=joined)) == len(BARS)
