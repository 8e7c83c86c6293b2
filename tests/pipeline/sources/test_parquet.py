"""Reading Parquet files: their schemas, names, time zones and row groups."""

import json
import os
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import barstore
from barstore import BarstoreError
from barstore.pipeline.sources.find_files import find_files
from barstore.pipeline.sources.formats.parquet import ParquetTable
from barstore.pipeline.sources.table import Bounds, Request
from markets import contents, days, minutes, raw, run_barstore, write

CODES = ["000001", "1", "1E5", "NA"]
EACH_BAR = {"lookback": 1, "every": 1}


@pytest.mark.parametrize("place", ["column", "dictionary", "file name", "folder"])
def test_codes_stay_distinct_text(build, tmp_path, place):
    for number, code in enumerate(CODES):
        bars = minutes(**{code: [number + 1, number + 11]})
        path = {"file name": f"{code}.parquet", "folder": f"symbol={code}/part-0.parquet"}
        if place in path:
            bars = bars.drop(columns="instrument")
        elif place == "dictionary":
            bars = bars.astype({"instrument": "category"})
        write(bars, tmp_path / "in" / path.get(place, f"{number}.parquet"))
    store = build(tmp_path / "in", **EACH_BAR)
    assert store.index["instrument"].tolist() == CODES * 2
    assert raw(store)[:4] == [[1], [2], [3], [4]]
    assert raw(build(tmp_path / "in", instruments="1", **EACH_BAR)) == [[2], [12]]


def test_each_file_is_read_by_its_own_schema(build):
    integers = minutes(A=[10, 11]).assign(instrument=1).astype({"close": "int32"})
    floats = minutes(A=[10.6, 12.5]).assign(instrument="000001")[["close", "instrument", "date"]]
    decimal = minutes(B=[1]).assign(close=[Decimal("3.25")]).rename(columns=str.upper)
    store = build([integers, floats, decimal], **EACH_BAR)
    assert store.index["instrument"].tolist() == ["000001", "1", "B", "000001", "1"]
    assert raw(store) == [[10.6], [10], [3.25], [12.5], [11]]


def test_names_and_paths_stay_text(build, tmp_path):
    name, column = "O'Neil'); DROP TABLE bars; --", 'a"b, c'
    bars = minutes(**{name: [1, 2]}).assign(**{column: [5, 7], "X": [1, 2], "x": [8, 9]})
    source = write(bars, tmp_path / "it's [1]*?" / "a[0].parquet")
    write(minutes(B=[3]), tmp_path / "it's [1]*?" / "a0.parquet")
    store = build(source, features=[column, "x"], instruments=[name], **EACH_BAR)
    assert store.index["instrument"].tolist() == [name, name]
    assert (raw(store, 0), raw(store, 1)) == ([[5], [7]], [[8], [9]])


def test_default_features_take_standard_names_and_sizes_are_compressed(build):
    bars = minutes(A=[1, 2]).rename(columns={"date": "Timestamp", "instrument": "Ticker"})
    bars = bars.rename(columns={"close": "Close"}).assign(
        vol=[1, 2], numTrades=[1, 2], discount=[1, 2], volume_ratio=[1, 2], name="x", blank=np.nan
    )
    store = build(bars, **EACH_BAR)
    assert store.features == ["close", "volume", "numTrades", "discount", "volume_ratio"]
    assert store.manifest.settings["log1p"] == ["volume", "numTrades"]
    assert "without a single value were left out: blank" in store.manifest.report["notes"][-1]
    chosen = build(bars, features="vol,Close", log1p="none", **EACH_BAR)
    assert (chosen.features, chosen.manifest.settings["log1p"]) == (["volume", "close"], [])


def test_key_columns_can_be_named(build):
    bars = minutes(A=[1, 2], B=[3, 4])
    renamed = bars.rename(columns={"date": "ts", "instrument": "sid"})
    store = build(renamed, time_column="ts", instrument_column="sid", **EACH_BAR)
    assert contents(store) == contents(build(bars, **EACH_BAR))


def test_a_timestamp_is_preferred_to_the_date_beside_it(build):
    bars = minutes(A=[1, 2])
    both = bars.assign(datetime=bars["date"], date=bars["date"].dt.normalize())
    assert contents(build(both, **EACH_BAR)) == contents(build(bars, **EACH_BAR))


@pytest.mark.parametrize(
    ("group", "column", "settings"),
    [
        (0, "x", {"features": "close"}),
        (0, "date", {"start": "2024-07-01"}),
        (3, "date", {"end": "2024-03-08"}),
        (3, "instrument", {"instruments": "A,B"}),
    ],
)
def test_what_is_not_needed_is_not_decoded(build, tmp_path, group, column, settings):
    bars = days(A=range(1, 101), B=range(1, 101), C=[None] * 50 + [*range(1, 51)])
    bars = bars.assign(x=np.arange(250)).drop(range(150, 200))
    source = write(bars, tmp_path / "a.parquet", row_group_size=50)
    expected = contents(build(source, lookback=2, **settings))
    chunk = pq.read_metadata(source).row_group(group).column(bars.columns.get_loc(column))
    with source.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    assert contents(build(source, lookback=2, **settings)) == expected
    with pytest.raises(BarstoreError, match="is damaged"):
        build(source, lookback=2)


def test_files_folders_and_globs_name_each_file_once(tmp_path):
    a = write(minutes(A=[1, 2]), tmp_path / "in" / "a.parquet")
    write(minutes(B=[3]), tmp_path / "in" / "deep" / "000000_0")
    write(minutes(C=[3])[:0], tmp_path / "in" / "holiday.parquet")
    for other_file in ("_SUCCESS", "._a.parquet", "notes.txt"):
        (tmp_path / "in" / other_file).write_text("no bars")
    sources = [a, tmp_path / "in", f"{tmp_path}/i*/**/*.parquet"]
    report = barstore.build(sources, tmp_path / "store", **EACH_BAR).manifest.report
    assert (report["files"], report["source_rows"]["total"]) == (3, 3)
    assert "notes.txt" in report["notes"][0]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


TIME_FORMS = [
    (unit, form) if form == "epoch" or row == column % 4 else exhaustive(unit, form)
    for row, unit in enumerate(["s", "ms", "us", "ns"])
    for column, form in enumerate(["local", "zoned", "utc", "text", "offset", "epoch"])
]


@pytest.mark.parametrize(("unit", "form"), TIME_FORMS)
def test_the_same_minutes_in_any_form_are_the_same_keys(build, unit, form):
    bars = days(A=[1, 2, 3, 4]).assign(date=lambda frame: frame["date"] - pd.Timedelta(hours=14))
    local = bars["date"].dt.as_unit(unit)
    zoned = local.dt.tz_localize("Asia/Shanghai")
    date = {
        "local": local,
        "zoned": zoned,
        "utc": zoned.dt.tz_convert("UTC"),
        "epoch": zoned.astype("int64"),
        "text": local.astype(str) + {"ms": ".000", "ns": ".000000000"}.get(unit, ""),
        "offset": zoned.astype(str),
    }[form]
    settings = {"lookback": 1, "start": "2024-03-05", "end": "2024-03-06"}
    tz = "Asia/Shanghai" if form in ("utc", "epoch") else None
    store = build([bars.assign(date=date), bars[1:2]], tz=tz, **settings)
    assert contents(store) == contents(build(bars, **settings))


@pytest.mark.parametrize(
    "machine_zone", [exhaustive("UTC"), "Pacific/Kiritimati", exhaustive("America/New_York")]
)
def test_the_hour_that_repeats_is_no_duplicate_in_any_machine_zone(tmp_path, machine_zone):
    times = pd.date_range("2024-11-03 03:30Z", periods=7, freq="30min")
    bars = minutes(A=range(1, 8)).assign(date=times.tz_convert("America/New_York"))
    flags = ["--out", tmp_path / "s", "--lookback=1", "--every=1", "--end=2024-11-03", "--json"]
    source = write(bars, tmp_path / "a.parquet")
    done = run_barstore("build", source, *flags, env=os.environ | {"TZ": machine_zone})
    assert json.loads(done.stdout)["days"] == 2
    store = barstore.open(tmp_path / "s")
    assert raw(store) == [[n] for n in range(1, 8)]
    shown = store.index["time"].dt.strftime("%H:%M").tolist()
    assert shown == ["23:30", "00:00", "00:30", "01:00", "01:30", "01:00", "01:30"]


def test_zones_that_cannot_be_told_apart_are_refused(build):
    bars = minutes(A=[1, 2])
    utc = bars.assign(date=bars["date"].dt.tz_localize("UTC"), instrument="B")
    tokyo = bars.assign(date=bars["date"].dt.tz_localize("Asia/Tokyo"))
    changing = bars.assign(date=["2024-03-08 15:00:00-05:00", "2024-03-11 15:00:00-04:00"])
    for parts in ([bars, utc], [tokyo, utc], [changing, bars]):
        with pytest.raises(BarstoreError, match="--tz"):
            build(parts, **EACH_BAR)
    store = build(changing, tz="America/New_York", **EACH_BAR)
    assert store.index["time"].dt.hour.tolist() == [15, 15]


def test_dates_beyond_nanoseconds_and_daily_bars_are_read(build):
    dates = pa.array(np.array(["1500-01-01", "2400-01-01"], "M8[D]"))
    bars = pa.table({"date": dates, "code": ["A", "A"], "close": [1, 2]})
    store = build(bars, lookback=1, end="9999-12-31")
    assert store.index["date"].dt.year.tolist() == [1500, 2400]


@pytest.mark.parametrize("time", ["2024-03-10 02:30", "2024-11-03 01:30"])
def test_a_local_time_that_the_zone_skips_or_repeats_is_refused(build, time):
    bars = minutes(A=[1, 2])
    zoned = bars.assign(date=bars["date"].dt.tz_localize("America/New_York"))
    local = minutes(B=[1]).assign(date=pd.Timestamp(time))
    with pytest.raises(BarstoreError, match="America/New_York skips or repeats"):
        build([zoned, local], **EACH_BAR)


def test_only_row_groups_that_lie_outside_the_bounds_are_skipped(tmp_path):
    """Each row group has two rows. The last one is kept so that its null can be reported."""
    dates = pa.array([1, 1, 1, 2, 3, 3, 4, 4, 4, None], pa.date32())
    path = write(pa.table({"date": dates, "row": range(10)}), tmp_path / "a", row_group_size=2)
    request = Request((1,), bounds=Bounds(time=0, first_day=2, stop_day=4))
    blocks = ParquetTable(find_files([path], [])[0]).blocks(request)
    assert [block.columns[0].to_pylist() for block in blocks] == [[2, 3], [4, 5], [8, 9]]
