"""`--sql`: what the view `bars` holds, and what a query may do."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import barstore
from barstore import BarstoreError
from barstore.pipeline.sources.sql.query import derived_from_history, uses_history
from markets import contents, days, decided, raw, write

BARS = days(A=[1, 2, 4], B=[10, 30, 90]).assign(money=[1.0, 2, 3, 4, 5, 6])
BY_TIME = "OVER (PARTITION BY instrument ORDER BY {})"
pytestmark = pytest.mark.filterwarnings("ignore::barstore.BarstoreWarning")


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


WIDE = BARS.rename(columns={"date": "time", "money": "amount"}).assign(
    **{"x": [1.0, 1, 2, 2, 3, 3], "市盈率": [6.0, 5, 4, 3, 2, 1], 'a "b"\nc1': 7.0}
)
KEYS = "time, instrument, close"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT DISTINCT * FROM bars",
        "SELECT /* all */ ALL * FROM bars",
        "-- first\nFROM bars",
        "WITH a AS (FROM bars) FROM a",
        "SELECT time, instrument, COLUMNS /* both */ ('^(cl|am)') FROM bars",
        f"SELECT {KEYS}, y FROM bars NATURAL JOIN (VALUES (1, 5), (2, 6), (3, 7)) t(x, y)",
        "(FROM bars WHERE close < 5) UNION BY NAME (FROM bars WHERE close > 5)",
        f"SELECT {KEYS}, length(b::VARCHAR) AS y FROM bars b",
        "SELECT unnest(b) FROM bars b",
        f'SELECT {KEYS}, 市盈率, "a ""b""\nc1" AS y FROM bars',
        "SELECT #1, #2, #3, #6 FROM bars",
        "SELECT a AS time, b AS instrument, c AS close, e FROM bars t(a, b, c, d, e)",
        f"SELECT {KEYS} FROM (SELECT *, x + 1 AS y FROM bars) WHERE 市盈率 < 6 OR false",
        f"SELECT {KEYS} FROM bars b WHERE EXISTS (FROM bars WHERE x < b.amount)",
        f"SELECT {KEYS} FROM bars QUALIFY rank() OVER (PARTITION BY x ORDER BY 市盈率) = 1",
        f"WITH a AS MATERIALIZED (FROM bars) SELECT {KEYS}, x FROM a",
    ],
)
def test_a_query_gives_what_duckdb_gives_on_all_columns(build, sql):
    with duckdb.connect() as connection:
        connection.from_df(WIDE).create("bars")
        expected = build(connection.sql(sql).df(), lookback=1)
    store = build(WIDE, sql=sql, lookback=1)
    assert (store.features, contents(store)) == (expected.features, contents(expected))


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT {KEYS} FROM bars -- not x",
        "SELECT * EXCLUDE (x, money) FROM bars",
        f"WITH a AS (SELECT *, x + 1 AS y FROM bars) SELECT {KEYS} FROM a",
    ],
)
def test_a_column_that_the_query_does_not_need_is_not_read(build, sql):
    parts = [BARS[:3].assign(x=1.0), BARS[3:5].assign(x="not a number"), BARS[5:]]
    assert raw(build(parts, as_is=True, sql=sql, lookback=3)) == [[1, 2, 4], [10, 30, 90]]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT *, lag(close) OVER w AS y FROM bars WINDOW w AS (ORDER BY time)", True),
        ("SELECT time, max(close) FROM bars GROUP /* each */ BY ALL", True),
        ("SELECT DISTINCT ON (instrument, time::DATE) * FROM bars", True),
        ("WITH b AS (FROM bars) SELECT x.* FROM b x JOIN b y ON x.time > y.time", True),
        ("SELECT *, (SELECT avg(close) FROM query_table('bars')) FROM Bars", True),
        ("FROM prices a ASOF JOIN prices b USING (instrument, time)", True),
        ("FROM 'grid.csv' ASOF JOIN bars USING (time)", True),
        ("FROM bars ASOF JOIN 'bars/factors.csv' USING (instrument, time)", False),
        ("SELECT DISTINCT *, 'over' AS \"group by\" FROM bars -- minute bars", False),
        (None, False),
    ],
)
def test_whether_a_query_uses_history_follows_from_its_parse(sql, expected):
    assert uses_history(sql) == expected


def test_bars_are_hashed_as_in_existing_stores_whatever_a_comment_says():
    assert derived_from_history("FROM bars -- minute bars", ["close", "x"]) == {"x"}
    assert not derived_from_history("SELECT bars.* FROM bars", ["close", "x"])
