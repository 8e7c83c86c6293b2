"""Labels and scores are read by the same layer as bars, and never misread in silence."""

import cProfile
import datetime as dt
import gzip
import lzma
import re
import zipfile
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from barstore import BarstoreError
from barstore.pipeline.sources.side_tables.values import ValueReader
from barstore.store.value_table import ValueTable, moment_text
from barstore.train.artifacts.score_file import SCHEMA, write_scores

HEADER = "date,instrument,score\n"
PLAIN = HEADER + "2024-03-01,000001,1.5\n2024-03-04,NA,\n"
WITH_LONG_NOTES = (
    'date,instrument,score,note\n2024-03-01,000001,1.5,"a ""b"",\r\nc"\n2024-03-04,NA,,"d\ne"\n'
)
EXPECTED = {("2024-03-01", "000001"): 1.5, ("2024-03-04", "NA"): None}
COLUMNS = {
    "date": ["2024-03-01", "2024-03-04"],
    "instrument": ["000001", "NA"],
    "score": [1.5, None],
}
TIMESTAMPS = pd.to_datetime(COLUMNS["date"])


def read(source, by_day=False, time_format=None):
    """Read all rows at once. Return their `ValueTable`'s members, the instruments and the notes."""
    reader = ValueReader(source, ("score", "pred"), time_format)
    [(_, *rows)] = reader.batches(1 << 30)
    names = list(reader.instruments)
    options = {"by_day": by_day, "clock": None, "value_name": reader.value_name}
    table = ValueTable.from_rows(reader.name, names, rows, place=reader.place, **options)
    return SimpleNamespace(**vars(table), find=table.find, instruments=names, notes=reader.notes)


def as_dict(table):
    """Return every value by time and instrument, with None for NaN."""
    times, ids = np.divmod(table.keys, table.width)
    return {
        (moment_text(table.times[time]), table.instruments[n]): None if np.isnan(value) else value
        for time, n, value in zip(times, ids, table.values, strict=True)
    }


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        b"\xef\xbb\xbfScore; Symbol ;DATE\r\n1.5;000001;2024/03/01\r\n\r\nNA;NA;2024/03/04\r\n",
        "date, instrument, score\r2024-03-01, 000001, 1.5\r  \r2024-03-04, NA,\r,,\r",
        ",date,instrument,score\n0,20240301,000001, 1.5\n1,20240304,NA,inf\n2,20240301,000001,1.5",
        "date\tcode\tscore\n2024-03-01 00:00\t000001\t15e-1\n2024-03-04\tNA\tnan",
        '\n\n"time"|"ticker"|"pred"\n"2024.03.01"|"000001"|"1.5"\n2024-03-04T00|NA|NONE\n',
        "date\tcode\tscore\tlist\n20240301\t000001\t1.5\t1,2,3,4,5,6\n20240304\tNA\t\t1,2,3,4,5,6\n",
        "trade_date,ts_code,score\n20240301,000001,1.5\n20240304,NA,--\n",
        'Date,Stock Code,Score (%)\n2024-Mar-01,="000001",1.5\n2024-Mar-04,NA,#n/a\n',
    ],
)
def test_csv_files_as_people_save_them_need_no_note(saved, content):
    table = read(saved(content, "scores.csv"))
    assert (as_dict(table), table.notes) == (EXPECTED, ())


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("日期,股票代码,score\n2024年3月1日,000001,1.5\n2024年3月4日,NA,\n".encode("gbk"), "GBK"),
        (PLAIN.encode("utf-16"), "UTF-16"),
        (WITH_LONG_NOTES, "line breaks"),
        (gzip.compress(WITH_LONG_NOTES.encode("utf-16"), mtime=0), "line breaks"),
        ("Scores of model 7\nExported: 2024-04-01\n\n" + PLAIN, "above"),
        (PLAIN + "Total,,1.5\n", "below.*Total"),
        ("date;code;score\n2024-03-01;000001;1,5\n2024-03-04;NA;\n", "decimal comma"),
        (PLAIN.replace("1,0", "1 00:00+08:00,0").replace("4,N", "4 00:00+09:00,N"), "offsets"),
    ],
)
def test_what_is_skipped_or_assumed_gets_a_note(saved, content, note):
    table = read(saved(content, "scores.csv"))
    assert as_dict(table) == EXPECTED
    [only_note] = table.notes
    assert re.search(f"scores.csv: .*{note}", only_note)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "zst", "lz4", "xz", "zip"])
def test_a_csv_file_may_be_compressed(tmp_path, suffix):
    path = tmp_path / f"scores.csv.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("scores.csv", PLAIN)
    else:
        with lzma.open(path, "wb") if suffix == "xz" else pa.output_stream(str(path)) as stream:
            stream.write(PLAIN.encode())
    assert as_dict(read(path)) == EXPECTED


@pytest.mark.parametrize("name", ["scores", "s.out", "s.csv", "s.parquet", "s.lc1", "s.xlsx"])
def test_the_content_decides_the_format_and_not_the_name(saved, name):
    path = saved(PLAIN, name)
    assert as_dict(read(path)) == EXPECTED
    for write in (pq.write_table, pyarrow.feather.write_feather):
        write(pa.table(COLUMNS), path)
        assert as_dict(read(path)) == EXPECTED


@pytest.mark.parametrize(
    "change",
    [
        {"date": [dt.date(2024, 3, 1), dt.date(2024, 3, 4)]},
        {"date": [20240301, 20240304]},
        {"date": [" 2024/03/01\t", "20240304 15"]},
        {"date": TIMESTAMPS.tz_localize("Asia/Shanghai")},
        {"date": (TIMESTAMPS + pd.Timedelta(hours=23)).tz_localize("America/New_York")},
        {"date": (TIMESTAMPS + pd.Timedelta(hours=15)).as_unit("ns")},
        {"date": pd.Categorical(TIMESTAMPS), "instrument": pd.Categorical(["000001", "NA"])},
        {"score": [Decimal("1.5"), None]},
        {"score": np.array([1.5, -np.inf], np.float32)},
        {"score": [" 1.5", "Null"]},
        {"score": pd.array([1.5, None], "Float64")},
    ],
)
def test_typed_columns_of_frames_and_parquet_files(tmp_path, change):
    frame = pd.DataFrame(COLUMNS | change)
    frame.to_parquet(path := tmp_path / "scores.parquet", row_group_size=1)
    for source in (frame, frame.set_index(["date", "instrument"]), path):
        assert as_dict(read(source, by_day=True)) == EXPECTED


def test_a_comma_before_a_point_separates_thousands(saved):
    table = read(saved(HEADER + '2024-03-01,A,"1,234.5"\n2024-03-01,B,"2,000"\n'))
    assert table.values.tolist() == [1234.5, 2000]


def test_integer_instruments_become_text():
    table = read(pd.DataFrame(COLUMNS | {"instrument": [1, 600000], "score": [True, False]}))
    assert as_dict(table) == {("2024-03-01", "1"): 1, ("2024-03-04", "600000"): 0}


def test_by_day_keeps_the_time_as_written(saved):
    path = saved(HEADER + "2024-03-01 10:30,A,1\n")
    assert as_dict(read(path)) == {("2024-03-01 10:30:00", "A"): 1}
    by_day = read(path, by_day=True)
    assert as_dict(by_day) == {("2024-03-01", "A"): 1}
    assert moment_text(by_day.stamps[0]) == "2024-03-01 10:30:00"


@pytest.mark.filterwarnings("ignore:.*apostrophe")
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_instruments_that_look_like_formulas_come_back_as_written(tmp_path, suffix):
    names = ["=1+1", "-A", "+B", "@C", "\tD", "'E", 'F,"G']
    scores = pa.record_batch([[dt.datetime(2024, 3, 1)] * 7, names, [1] * 7], schema=SCHEMA)
    write_scores([scores], path := tmp_path / f"scores.{suffix}", {}, daily=True)
    assert list(read(path).instruments) == names


def test_an_apostrophe_outside_a_csv_file_is_part_of_the_name():
    assert list(read(pd.DataFrame(COLUMNS | {"instrument": "'=A"})).instruments) == ["'=A"]


def test_other_columns_do_not_change_how_the_three_are_read(saved):
    content = "date_time;t;time;code;score (raw);pred;size\n20200101;7;20240301;A;0,5;1.234;2,5\n"
    assert as_dict(read(saved(content))) == {("2024-03-01", "A"): 1.234}


@pytest.mark.parametrize("time_format", ["excel", "s", "%Y%d%m"])
def test_the_time_format_of_the_bars_leaves_year_first_dates_alone(saved, time_format):
    path = saved(PLAIN.replace("-", ""))
    assert as_dict(read(path, time_format=time_format)) == EXPECTED


def test_the_order_of_day_and_month_is_shown_by_the_file_or_given(saved):
    path = saved(HEADER + "01/03/2024,000001,1.5\n04/03/2024,NA,\n")
    assert as_dict(read(path, time_format="%d/%m/%Y")) == EXPECTED
    table = read(saved(HEADER + "01/03/2024,A,1\n13/03/2024,A,2\n"))
    assert as_dict(table) == {("2024-03-01", "A"): 1, ("2024-03-13", "A"): 2}
    assert "day first" in table.notes[0]


def test_an_absent_pair_is_not_mistaken_for_its_neighbour(saved):
    table = read(saved(HEADER + "2024-03-01,A,1\n2024-03-01,B,2\n2024-03-04,B,3"))
    first, second = table.times
    times = np.array([second, second, first + 1, second + 1, second])
    assert table.find(times, np.array([0, -1, 1, 1, 1])).tolist() == [-1, -1, -1, -1, 2]


def test_equal_duplicates_count_once(saved):
    table = read(saved(HEADER + "2024-03-01,A,1\n2024-03-01,B,\n20240301,A,1.0\n20240301,B,NA\n"))
    assert_array_equal(table.values, [1, np.nan])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("2024-03-01,A,1\n\n03/04/2024,A,1", "line 4: column 'date' holds '03/04/2024'"),
        ("2024-03-01,A,1\n,B,1", "line 3: column 'date' is empty"),
        ("2024-03-01,A,1\n2024-03-01T10:00+08:00,B,1", "line 3: .*make it a local date"),
        ("01/03/2024,A,1", "line 2: .*the day or the month.*make it a local date"),
        ("2024-02-29T16:00Z,A,1", "line 2: .*in UTC; make it a local date"),
        ("1709222400,A,1", "line 2: .*in UTC; make it a local date"),
        ("2024-03-01,A,1\n2024-03-01,B,high", "line 3: column 'score' holds 'high'; make it a num"),
        ('2024-03-01,A,"1,234"', "line 2: column 'score' holds '1,234'"),
        ('2024-03-01,A,0.5\n2024-03-01,B,"1,234"', "line 3: column 'score' holds '1,234'"),
        ('2024-03-01,A,0.5\n2024-03-01,B,"1,5"', "line 3: column 'score' holds '1,5'"),
        ("2024-03-01,A,1\n2024-03-01,B,1\n2024-03-01,A,2", "lines 2 and 4: A has two values"),
        ("2024-03-01,A,1\n2024-03-01,A,", "lines 2 and 3: A has two values"),
        ("2024-03-01,A,1\n2024-03-01,B,1\n2024-03-01,C", "line 4: it has 2 cells"),
        ('2024-03-01,A,1\n2024-03-01,"B,1\n2024-03-01,C,1', "line 3: a quote is opened"),
        ("2024-03-01,A", "cannot read"),
        ("", "has no rows"),
    ],
)
def test_a_bad_line_of_a_csv_file_is_named(saved, rows, message):
    with pytest.raises(BarstoreError, match=message):
        read(saved(HEADER + rows))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"date": [TIMESTAMPS[0], None]}, "row 2: column 'date' is empty"),
        ({"date": [1.5, 2.5]}, "row 1: column 'date' .*make it a local date"),
        ({"instrument": ["A", None]}, "row 2: column 'instrument' is empty"),
        ({"instrument": [1.0, 2.0]}, "row 1: column 'instrument' has type double; make it text"),
        ({"score": ["1", "x"]}, "row 2: column 'score' holds 'x'"),
        ({"score": [[1], [2]]}, "row 1: column 'score' has type list.*make it a number"),
        ({"date": TIMESTAMPS[0], "instrument": "A"}, "rows 1 and 2: A has two values of 'score'"),
        ({"Score": 1}, "needs one column named 'score'"),
    ],
)
def test_a_bad_row_of_a_frame_or_parquet_file_is_named(tmp_path, change, message):
    frame = pd.DataFrame(COLUMNS | change)
    frame.to_parquet(path := tmp_path / "scores.parquet", row_group_size=1)
    for source in (frame, path):
        with pytest.raises(BarstoreError, match=message):
            read(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("date,instrument,y\n2024-03-01,A,1\n", "needs one column named 'score'"),
        ("2024-03-01,A,1\n", "add a header line"),
        (b"", "cannot read .*date, instrument and score"),
        (b"\x00\xff\x01", "cannot read .*date, instrument and score"),
        (b"PAR1xx", "cannot read .*date, instrument and score"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "cannot read .*damaged"),
    ],
)
def test_another_kind_of_file_is_an_error(saved, content, message):
    with pytest.raises(BarstoreError, match=message):
        read(saved(content))


def test_a_large_parquet_file_is_read_by_columns_and_not_by_rows(tmp_path):
    """Counts Python calls instead of seconds, which a busy machine would make flaky."""
    rows = np.arange(200_000)
    dates = (rows // 1000).astype("M8[D]").astype("M8[us]")
    scores = pa.table({"date": dates, "instrument": (rows % 1000).astype(str), "score": rows / 2})
    pq.write_table(scores, path := tmp_path / "scores.parquet", row_group_size=1 << 16)
    with cProfile.Profile() as profile:
        table = read(path)
    assert_array_equal(table.values, rows / 2)
    assert sum(entry.callcount for entry in profile.getstats()) < len(rows) / 20
