import re

import numpy as np
import pandas as pd
import pytest

from barstore import BarstoreError, BarstoreWarning
from barstore.pipeline.execution.memory_budget import STAT_BARS, plan_budget
from barstore.pipeline.settings.build_options import Resources
from markets import days


def budget(memory, columns=12, lookback=240, **resources):
    return plan_budget(
        Resources.pick({"memory": memory, **resources}),
        files=100,
        total_rows=10**9,
        columns=columns,
        lookback=lookback,
        with_pandas=False,
    )


@pytest.mark.parametrize("chunk_size", [None, 1000])
@pytest.mark.parametrize(("columns", "lookback"), [(1, 1), (12, 240), (50, 20_000)])
@pytest.mark.parametrize("megabytes", [400, 512, 8000])
def test_the_estimated_peak_is_within_the_limit(megabytes, columns, lookback, chunk_size):
    planned = budget(f"{megabytes}MB", columns, lookback, threads=16, chunk_size=chunk_size)
    assert planned.peak_bytes <= megabytes * 10**6
    assert planned.chunk_rows >= STAT_BARS
    assert planned.chunk_rows % STAT_BARS == 0


def test_memory_and_the_flag_both_limit_the_threads():
    assert budget("512MB", threads=16).threads == 4
    assert budget("8GB", threads=3).threads == 3


def test_the_error_names_the_smallest_limit_that_works():
    with pytest.raises(BarstoreError, match="give at least") as error:
        budget("10MB")
    megabytes = int(re.findall(r"(\d+)MB", str(error.value))[-1])
    assert budget(f"{megabytes}MB").chunk_rows == STAT_BARS
    with pytest.raises(BarstoreError, match="too small"):
        budget(f"{megabytes - 1}MB")


def test_a_long_lookback_needs_room_for_its_margins():
    assert budget("200MB", lookback=240).threads == 1
    with pytest.raises(BarstoreError, match="at lookback 100,000"):
        budget("200MB", lookback=100_000)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_small_file_of_many_columns_needs_little_memory(build, tmp_path, suffix):
    bars = days(A=[1, 2, 3]).join(pd.DataFrame(np.eye(3, 500)).add_prefix("f"))
    getattr(bars, f"to_{suffix}")(path := tmp_path / f"bars.{suffix}", index=False)
    with pytest.warns(BarstoreWarning, match="constant"):
        assert len(build(path, lookback=1, memory="300MB").features) == 501
