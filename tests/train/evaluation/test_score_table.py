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
    parts = [
        pd.Series(b.values, [b.times.astype("M8[us]")[b.positions], names[b.ids]]) for b in blocks
    ]
    return pd.concat(parts).unstack()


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


@pytest.mark.parametrize(
    "layout", ["parts", "date=", "instrument=", "file a day", "file an instrument", "glob"]
)
def test_a_folder_of_files_is_one_table(scores, tmp_path, layout):
    scores, folder = scores[scores["instrument"] < "000004"][:40], tmp_path / "2001-01-01"
    folder.mkdir()
    (folder / "settings.json").write_text('{"model": "gru"}')
    if layout.endswith("="):
        scores.to_parquet(folder, partition_cols=[layout[:-1]])
    elif layout == "file a day":
        for date, rows in scores.groupby("date"):
            rows.drop(columns="date").to_csv(folder / f"pred_{date:%Y%m%d}.csv", index=False)
    elif layout == "file an instrument":
        for name, rows in scores.groupby("instrument"):
            rows.drop(columns="instrument").to_csv(folder / f"{name}.csv.gz", index=False)
    else:
        scores[:0].to_parquet(folder / "part-0.parquet")
        scores[:20].to_parquet(folder / "part-1.parquet")
        scores[20:].to_csv(folder / "part-2.csv", sep=";", decimal=",", index=False)
    table = ScoreTable.read(folder / "part-*" if layout == "glob" else folder, SMALL)
    block = table.between(table.first_time, table.last_time + 1, by_day=False)
    dates, names = block.stamps.astype("M8[us]"), np.array(table.instruments)[block.ids]
    assert sorted(zip(pd.to_datetime(dates), names, block.values, strict=True)) == [
        *scores.itertuples(index=False, name=None)
    ]
    assert ("settings.json left out" in table.notes[0]) == (layout != "glob")


def test_errors_in_a_folder_name_their_files(scores, tmp_path):
    with pytest.raises(BarstoreError, match="holds no table"):
        read_back(tmp_path)
    scores[:3].to_csv(tmp_path / "a.csv", index=False)
    scores[2:4].assign(score=9).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(BarstoreError, match=r"line 4 of \S*a.csv and line 2 of \S*b.csv"):
        read_back(tmp_path)
    scores[4:6].assign(score="high").to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(BarstoreError, match=r"b\.csv, line 2: column 'score' holds 'high'"):
        read_back(tmp_path)


@pytest.mark.parametrize(("horizon", "expected"), [(None, 1), (5, 5), (20, 1)])
def test_a_horizon_chooses_its_own_column(scores, horizon, expected):
    table = ScoreTable.read(scores[:1].assign(score=1, score_5=5), SMALL, horizon=horizon)
    assert [block.values.tolist() for block in table.blocks(by_day=True)] == [[expected]]
    assert bool(table.notes) == (horizon == 5)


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
