"""Binary files, databases, frames and streams all give the same store."""

import sqlite3

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import barstore
from barstore import BarstoreError
from barstore.pipeline.bars import market_data
from markets import ROOT, contents, minutes, ragged, raw, write

BARS = ragged(np.random.default_rng(3))
TABLE = pa.Table.from_pandas(BARS)
SETTINGS = {"lookback": 3, "start": "2024-02-01", "end": "2024-03-15", "instruments": "A,B,b,C1"}


def ipc(path, table=TABLE, new=pa.ipc.new_file):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table[:70])
        writer.write_table(table[70:], 190)
    return path


def database(path, **tables):
    with duckdb.connect(path) as connection:
        for name, table in tables.items():
            connection.from_arrow(table).create(name)
    return path


def cursor(_):
    BARS.to_sql("bars", connection := sqlite3.connect(":memory:"), index=False)
    return pd.read_sql("SELECT * FROM bars", connection, chunksize=100)


def csv(folder, bars=BARS):
    bars.to_csv(folder / "a.csv", index=False)
    return folder / "a.csv"


KINDS = {
    "csv": csv,
    "feather": lambda folder: ipc(folder / "a.feather"),
    "ipc stream": lambda folder: ipc(folder / "a.arrows", new=pa.ipc.new_stream),
    "duckdb": lambda folder: database(folder / "a.db", prices=TABLE),
    "pandas": lambda _: BARS.sample(frac=1, random_state=0),
    "time index": lambda _: BARS.set_index("date").astype({"instrument": "category"}),
    "two levels": lambda _: BARS.set_index(["date", "instrument"]),
    "unnamed levels": lambda _: BARS.set_index(["instrument", "date"]).rename_axis([None, None]),
    "text cells": lambda _: BARS.astype(dict.fromkeys(["date", "close", "volume"], str)),
    "dict": lambda _: {
        name: bars.set_index("date").iloc[:, 1:] for name, bars in BARS.groupby("instrument")
    },
    "list": lambda folder: [BARS[:99], TABLE[99:200], write(BARS[200:], folder / "a.parquet")],
    "polars": lambda _: pl.from_arrow(TABLE),
    "lazy polars": lambda _: pl.from_arrow(TABLE).lazy(),
    "table": lambda _: pa.concat_tables([TABLE[:5], TABLE[5:]]),
    "dataset": lambda folder: pa.dataset.dataset(
        write(BARS, folder / "a.parquet", row_group_size=99)
    ),
    "reader": lambda _: TABLE.to_reader(50),
    "generator": lambda _: iter([TABLE.to_batches()[0][:0], *TABLE.to_batches(50)]),
    "relation": lambda _: duckdb.connect().from_arrow(TABLE),
    "cursor": cursor,
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return contents(barstore.build(write(BARS, folder / "a.parquet"), folder / "s", **SETTINGS))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_source_gives_the_same_store(build, tmp_path, monkeypatch, expected, kind):
    monkeypatch.setattr(market_data, "_MAX_TASK_ROWS", 128)
    store = build(KINDS[kind](tmp_path), as_is=True, **SETTINGS)
    assert contents(store) == expected
    assert store.manifest.report["source_rows"]["total"] == len(BARS)


@pytest.mark.exhaustive
@pytest.mark.skipif(not (ROOT.parent / "shared/data").exists(), reason="needs the real panels")
def test_a_real_panel_has_one_fingerprint(build, tmp_path):
    table = pa.dataset.dataset(panel := ROOT.parent / "shared/data/ashare-1m").to_table()
    duckdb.from_arrow(table).write_csv(str(tmp_path / "a.csv"))
    sources = [panel, tmp_path / "a.csv", ipc(tmp_path / "a.feather", table.combine_chunks())]
    sources += [database(tmp_path / "a.duckdb", bars=table), table.to_pandas(), table.to_reader()]
    assert len({build(source, as_is=True).fingerprint for source in sources}) == 1


def test_a_frame_without_an_instrument_holds_one(build):
    frame = minutes(A=[1, 2]).set_index("date")[["close"]].rename_axis(None)
    assert build(frame, as_is=True, lookback=2).instruments == ["unnamed"]


def test_a_date_and_a_time_of_day_are_joined_in_any_type(build):
    bars = minutes(A=[1, 2])
    expected, stamps = contents(build(bars, lookback=1, every=1)), bars["date"].dt
    for date in (stamps.date, stamps.normalize(), 20240301):
        for time in (stamps.time, bars["date"] - stamps.normalize(), [93100000, 93200000]):
            assert (
                contents(build(bars.assign(date=date, time=time), lookback=1, every=1)) == expected
            )


def test_a_database_says_which_tables_it_has(build, tmp_path):
    source = database(
        tmp_path / "a.duckdb", five=pa.table(minutes(A=[5])), one=pa.table(minutes(A=[1]))
    )
    with pytest.raises(BarstoreError, match="five, one; choose one with --table"):
        build(source, lookback=1)
    assert raw(build(source, lookback=1, table="ONE")) == [[1]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: 7, "this gives a int"),
        (list, "this gives nothing"),
        (lambda: pd.DataFrame({"close": [1]}), "has no time column"),
        (lambda: BARS.pivot(index="date", columns="instrument"), r"\.stack\(\)"),
        (lambda: iter([BARS[:5], BARS[5:].drop(columns="close")]), "a later batch .* 'close'"),
        (
            lambda: iter([BARS[:5], BARS[5:].assign(date=BARS["date"].dt.tz_localize("UTC"))]),
            "a later batch .* 'date'",
        ),
        (lambda: iter([BARS[:5], "x"]), "gave a str"),
        (
            lambda: minutes(A=[1, 2, 3]).assign(close=[1, 2.5, "x"]),
            "row 3: column 'close' holds 'x'",
        ),
    ],
)
def test_what_is_no_source_of_bars_is_refused(tmp_path, source, message):
    with pytest.raises(BarstoreError, match=message):
        barstore.build(source(), tmp_path / "store", lookback=1)
    assert not list(tmp_path.iterdir())


def test_an_index_of_codes_as_numbers_holds_the_instruments(build):
    one = minutes(A=[1, 2]).set_index("date")[["close"]]
    assert build(pd.concat({600000: one[:1], 1: one[1:]}), as_is=True, lookback=1).instruments == [
        "1",
        "600000",
    ]


def test_bare_times_of_day_are_padded_to_the_longest_in_the_column(build):
    times = pd.date_range("2024-03-01", periods=90, freq="min").repeat(9)
    bars = pd.DataFrame({"date": times, "code": [*"ABCDEFGHI"] * 90, "close": range(1, 811)})
    digits = bars.assign(date=20240301, time=times.hour * 10_000 + times.minute * 100)
    assert contents(build(digits, lookback=1, every=1)) == contents(
        build(bars, lookback=1, every=1)
    )


def test_a_column_is_a_likelier_time_than_a_frames_row_numbers(build):
    serials = {"bar_timestamp": [45355.625, 45356.625], "instrument": "A", "close": [1, 2]}
    store = build(pd.DataFrame(serials, [3, 1]), as_is=True, time_format="excel", lookback=1)
    assert store.index["time"].dt.strftime("%m-%d %H").tolist() == ["03-04 15", "03-05 15"]
