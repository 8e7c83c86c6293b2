"""The layout of the source files, the memory and the threads never change a store."""

import re

import numpy as np
import psutil
import pyarrow as pa
import pytest

import make_market
from barstore import BarstoreError
from grids import exhaustive
from markets import contents, minutes, write
from naive import assert_equals_naive, naive_windows


def least_memory(build, bars, **settings):
    """Return the smallest --memory, in MB, that barstore says is enough for this build."""
    with pytest.raises(BarstoreError, match="--memory") as refusal:
        build(bars, memory="1MB", **settings)
    return int(re.findall(r"--memory (\d+)MB", str(refusal.value))[-1])


@pytest.mark.parametrize("every", [exhaustive(None), 7])
def test_every_layout_memory_and_thread_count_gives_the_same_bytes(build, tmp_path, every):
    for layout in make_market.LAYOUTS:
        tables = make_market.market(6, 50, 0, layout == "day-by-time")
        make_market.write(tables, tmp_path / layout, layout)
    table = pa.concat_tables(make_market.market(6, 50, 0, False))
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    write(shuffled, tmp_path / "shuffled" / "a.parquet", row_group_size=5000)
    for name, bars in table.to_pandas().groupby("instrument"):
        folder = tmp_path / "hive" / "freq=1m" / f"symbol={name}"
        write(bars.drop(columns="instrument"), folder / "data.parquet")

    settings = {"lookback": 100, "every": every, "valid_from": "2023-02-20"}
    expected = contents(build(tmp_path / "day", **settings))
    least = least_memory(build, tmp_path / "day", **settings)
    for layout in (*make_market.LAYOUTS, "shuffled", "hive"):
        for resources in ({"memory": f"{least}MB"}, {"threads": 3, "chunk_size": 2}):
            assert contents(build(tmp_path / layout, **settings, **resources)) == expected


def test_an_instrument_longer_than_a_chunk_is_filled_across_the_cuts(build):
    closes = np.random.default_rng(0).lognormal(size=30_000)
    closes[5_000:20_000] = np.nan
    bars = minutes(A=closes)
    settings = {"features": ["close"], "log1p": [], "lookback": 50, "every": 37, "horizon": 9_000}
    store = build(bars, memory=f"{least_memory(build, bars)}MB", **settings)
    assert_equals_naive(store, naive_windows(bars, **settings)[0])


def test_a_large_file_is_read_in_pieces_without_losing_a_row(build, tmp_path):
    bars = minutes(A=np.arange(1, 200_001), B=np.arange(1, 200_001))
    source = write(bars, tmp_path / "a.parquet", row_group_size=70_001)
    store = build(source, lookback=1, every=1)
    assert store.manifest.report["source_rows"]["bars"] == len(store) == 400_000
    assert store.stats.mean == pytest.approx(100_000.5, rel=1e-14)


def test_columns_that_keep_widening_leave_few_files_open(build, shrink):
    resource = pytest.importorskip("resource")
    shrink(batch_rows=10, run_rows=10)
    bars = minutes(**{f"{n}": range(1, 81) for n in range(10)}).sort_values("date")
    wide = {f"x{n}": np.where(np.arange(800) < 10 * n, 1, np.pi) for n in range(1, 70)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    already_open = psutil.Process().num_fds()  # by earlier tests' servers and stores
    resource.setrlimit(resource.RLIMIT_NOFILE, (already_open + 240, limits[1]))
    try:
        store = build(pa.table(bars.to_dict("list") | wide), lookback=1, every=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert store.stats.mean[1:] == pytest.approx([values.mean() for values in wide.values()])


def test_the_least_memory_that_a_refusal_names_is_the_least(build):
    bars = minutes(A=[1, 2, 3])
    least = least_memory(build, bars, lookback=1, every=1)
    assert len(build(bars, lookback=1, every=1, memory=f"{least}MB")) == 3
    with pytest.raises(BarstoreError, match=f"--memory {least}MB"):
        build(bars, lookback=1, every=1, memory=f"{least - 1}MB")
