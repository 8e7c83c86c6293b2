"""Scores are read from any source and in any order, and come back by ranges of time."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from barstore import BarstoreError
from barstore.train.evaluation.score_table import ScoreTable

SMALL = 1
"""A memory budget that gives the smallest batches, of 16,384 rows."""


@pytest.fixture(scope="module")
def scores():
    rng = np.random.default_rng(0)
    dates, names = pd.bdate_range("2023-01-02", periods=200, unit="us"), np.arange(200)
    index = pd.MultiIndex.from_product([dates, [f"{n:06}" for n in names]])
    frame = index.to_frame(index=False, name=["date", "instrument"])
    return frame.assign(score=rng.normal(size=len(frame)).round(6))[rng.random(len(frame)) < 0.9]


def read_back(source):
    table = ScoreTable.read(source, SMALL)
    blocks, names = list(table.blocks(by_day=True)), np.array(table.instruments)
    assert len(blocks) > 3
    assert (np.diff(np.concatenate([block.times for block in blocks])) > 0).all()
    wide = [pd.DataFrame(b.matrix(), b.times.astype("M8[us]"), names) for b in blocks]
    return pd.concat(wide).sort_index(axis=1)


def test_every_source_and_order_gives_the_same_scores(scores, tmp_path):
    series = scores.set_index(["date", "instrument"])["score"]
    shuffled = scores.sample(frac=1, random_state=0)
    (tmp_path / "runs").mkdir()
    shuffled.to_parquet(tmp_path / "runs/scores.parquet", row_group_size=7000)
    scores.sort_values("instrument").to_csv(tmp_path / "s.csv", sep=";", decimal=",")
    for source in (
        pd.concat([shuffled, scores[:50]]),
        series.rename_axis(["datetime", "instrument"]).to_frame(),
        series.rename(None).rename_axis([None, None]).swaplevel(),
        series.rename_axis(["date", "asset"]).rename("factor").reset_index(),
        pl.from_pandas(scores),
        pa.table(scores),
        tmp_path / "runs",
        tmp_path / "s.csv",
    ):
        assert_frame_equal(read_back(source), series.unstack(), check_names=False, check_freq=False)


def test_a_conflict_between_distant_rows_names_both(scores, tmp_path):
    rows = scores.sample(frac=1, random_state=0)
    pd.concat([rows, rows[4:5].assign(score=9)]).to_csv(tmp_path / "s.csv", index=False)
    name = rows["instrument"].iloc[4]
    with pytest.raises(BarstoreError, match=f"lines 6 and {len(rows) + 2:,}: {name} has two val"):
        read_back(tmp_path / "s.csv")


def test_a_file_that_must_be_read_again_another_way_gives_each_row_once(scores, tmp_path):
    notes = ["x" * 20] * (len(scores) - 1) + ["two\nlines"]
    scores.assign(note=notes).to_csv(tmp_path / "s.csv", index=False)
    assert ScoreTable.read(tmp_path / "s.csv", SMALL).rows == len(scores)
