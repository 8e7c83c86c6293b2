import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from barstore import BarstoreError
from barstore.store.value_table import ValueTable

DAYS = np.array(["2024-03-01", "2024-03-04"], "M8[us]").view(np.int64)


def values(keyed, instruments=("000001", "NA")):
    places = keyed.find(DAYS, keyed.ids(list(instruments)))
    assert (places >= 0).all()
    return keyed.values[places]


def read(tmp_path, content):
    (path := tmp_path / "scores.csv").write_bytes(content)
    return ValueTable.read(path, ("score",))


@pytest.mark.parametrize(
    "content",
    [
        b"date,instrument,score\n2024-03-01,000001,1.5\n2024-03-04,NA,\n",
        b"\xef\xbb\xbfScore; Symbol ;DATE\r\n1.5;000001;2024/03/01\r\n\r\nNA;NA;2024/03/04\r\n",
        b"date, instrument, score\r2024-03-01, 000001, 1.5\r  \r2024-03-04, NA,\r,,\r",
        b",date,instrument,score\n0,20240301,000001, 1.5\n1,20240304,NA,inf\n2,20240301,000001,1.5",
        "date\tcode\tscore\n2024-03-01 00:00\t000001\t15e-1\n2024-03-04\tNA\tnan".encode("utf-16"),
    ],
)
def test_csv_files_as_people_save_them(tmp_path, content):
    assert_array_equal(values(read(tmp_path, content)), [1.5, np.nan])


@pytest.mark.parametrize(
    "dates",
    [
        [dt.date(2024, 3, 1), dt.date(2024, 3, 4)],
        [20240301, 20240304],
        pd.to_datetime(["2024-03-01", "2024-03-04"]).tz_localize("Asia/Shanghai"),
        pd.to_datetime(["2024-03-01 15:00", "2024-03-04 14:59"]).as_unit("ns"),
    ],
)
def test_dates_of_any_type_mean_the_local_day(dates):
    names = pa.array(["000001", "NA"]).dictionary_encode()
    table = pa.table({"date": dates, "instrument": names, "score": [2, None]})
    assert_array_equal(values(ValueTable.of(table, "t", ("score",), by_day=True)), [2, np.nan])


def test_an_absent_pair_is_not_mistaken_for_its_neighbour(tmp_path):
    keyed = read(tmp_path, b"date,instrument,score\n2024-03-01,A,1\n2024-03-01,B,2\n2024-03-04,B,3")
    times = np.array([DAYS[1], DAYS[1], DAYS[0] + 1, DAYS[1] + 1, DAYS[1]])
    assert keyed.find(times, keyed.ids(["A", "C", "B", "B", "B"])).tolist() == [-1, -1, -1, -1, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"2024-03-01,A,1\n2024-03-01,B,1\n03/04/2024,A,1", "row 3: 'date' is '03/04/2024'"),
        (b"2024-03-01,A,1\n,B,1", "row 2: 'date' is ''"),
        (b"2024-03-01T10:00+08:00,A,1", "make it a local date"),
        (b'2024-03-01,A,1\n2024-03-01,B,"1,5"', "row 2: 'score' is '1,5'; make it a number"),
        (b"2024-03-01,A,1\n2024-03-01,B,1\n2024-03-01,A,2", "rows 1 and 3: A has two values"),
        (b"2024-03-01,A", "cannot read"),
        (b"", "has no rows"),
    ],
)
def test_a_bad_cell_is_named_by_its_row(tmp_path, rows, message):
    with pytest.raises(BarstoreError, match=message):
        read(tmp_path, b"date,instrument,score\n" + rows)


@pytest.mark.parametrize("content", [b"date,instrument,y\n", b"", b"\x00\xff\x01", b"PAR1xx"])
def test_another_kind_of_file_is_refused(tmp_path, content):
    with pytest.raises(BarstoreError, match="score"):
        read(tmp_path, content)
