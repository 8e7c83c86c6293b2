"""Labels are sorted on disk, and found again whatever their order and spelling."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from barstore import BarstoreError
from barstore.pipeline.sources.side_tables import label_table
from barstore.pipeline.sources.side_tables.label_table import read_labels
from barstore.store.base.units import DAY, MINUTE

TEN = int(np.datetime64("2024-03-01T10:00", "us").astype(np.int64))


def write_labels(path, minutes, ids):
    dates = (TEN + minutes * MINUTE).astype("M8[us]")
    rows = {"date": dates, "instrument": ids.astype(str), "label": 1e6 * ids + minutes}
    pd.DataFrame(rows).to_parquet(path, row_group_size=1 << 13)
    return path


@pytest.mark.parametrize("instruments", [1, 3, 40])
def test_shuffled_and_repeated_rows_are_all_found(tmp_path, monkeypatch, instruments):
    monkeypatch.setattr(label_table, "ROWS_AT_ONCE", 50)
    rng = np.random.default_rng(0)
    minutes, ids = 2 * rng.integers(600, size=700), rng.integers(instruments, size=700)
    with read_labels(write_labels(tmp_path / "l.parquet", minutes, ids), tmp_path) as table:
        table = pickle.loads(pickle.dumps(table))
        times, found = TEN + minutes * MINUTE, table.ids(list(map(str, ids)))
        assert_array_equal(table.values_at(times, found), 1e6 * ids + minutes)
        assert_array_equal(table.values_at(times + MINUTE, found, -1), -1)
        assert np.isnan(table.values_at(times[:1], table.ids(["absent"]))).all()
    pairs = set(zip(times // DAY, minutes, ids, strict=True))
    assert (table.count, table.daily) == (len(pairs), False)
    assert table.rows_after(TEN // DAY) == sum(day > TEN // DAY for day, _, _ in pairs)
    assert [path.name for path in tmp_path.iterdir()] == ["l.parquet"]


@pytest.mark.parametrize("instruments", [1, 100])
def test_memory_holds_only_a_part_of_the_rows(tmp_path, monkeypatch, instruments):
    monkeypatch.setattr(label_table, "ROWS_AT_ONCE", 1 << 13)
    path = write_labels(tmp_path / "l.parquet", *np.divmod(np.arange(600_000), instruments))
    tracemalloc.start()
    try:
        with read_labels(path, tmp_path) as table:
            assert table.count == 600_000
        assert tracemalloc.get_traced_memory()[1] < 600_000 * 8
    finally:
        tracemalloc.stop()


def test_two_values_in_different_batches_are_named(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(label_table, "ROWS_AT_ONCE", 2)
    rows = [f"2024-03-0{day},{name},1" for day in (1, 4, 5) for name in "AB"]
    path = saved("\n".join(["date,instrument,label", *rows, "2024-03-01,B,2"]))
    with pytest.raises(BarstoreError, match="lines 3 and 8: B has two values"):
        read_labels(path, tmp_path).__enter__()


@pytest.mark.parametrize(
    "content",
    [
        "date,time,code,label\n2024-03-01,10:00,A,1\n",
        "<DATE>\t<TIME>\t<TICKER>\tlabel\n2024.03.01\t100000\tA\t1\n",
        "timestamp,symbol,label\n1709258400000,A,1\n",
        "timestamp,symbol,label\n2024-03-01T02:00:00Z,A,1\n",
        ",symbol,label\n2024-03-01 10:00,A,1\n",
    ],
)
def test_times_may_be_written_as_those_of_bars(saved, tmp_path, content):
    with read_labels(saved(content), tmp_path, zone="Asia/Shanghai") as table:
        assert table.values_at(np.array([TEN]), table.ids(["A"])) == [1]
