"""Scores record the last day that their model saw, and `evaluate` warns by that day."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import barstore
from barstore import BarstoreWarning
from barstore.cli.model_commands.predict import score_to_file
from barstore.train.artifacts.saved_run import RUN, SavedRun
from barstore.train.artifacts.score_file import SCHEMA, write_scores
from barstore.train.training import checkpoint
from markets import days

pytestmark = pytest.mark.filterwarnings("error::barstore.BarstoreWarning")

BARS = days(**dict(zip("ABCDE", 20 + np.random.default_rng(0).random((5, 30)), strict=True)))
"""Weekdays from 2024-03-04 to 2024-04-12."""
SPLITS = {"valid_from": "2024-03-21", "test_from": "2024-04-04"}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Return a function that builds a store of `BARS`, and trains a run on it."""

    def make(epochs=2, patience=None, **settings):
        folder = tmp_path_factory.mktemp("seen")
        store = barstore.build(BARS, folder / "s", lookback=2, **settings)
        options = {"epochs": epochs, "patience": patience}
        return store, barstore.train_model(store, folder / "run", model="linear", **options)

    return make


@pytest.fixture(scope="module")
def trained(make):
    return make(**SPLITS)


def last_days(run, which="best"):
    summary = SavedRun.read(run, which).training_summary
    return summary["last_train_day"], summary["last_seen_day"]


def as_older_release(run, out):
    manifest = RUN.read_manifest(shutil.copytree(run, out))
    del manifest["training"]["last_train_day"], manifest["training"]["last_valid_day"]
    del manifest["store"]["market_time"]
    RUN.write_manifest(out / "manifest.json", manifest)
    return out


def test_validation_counts_only_if_it_chose_the_weights(make, trained, tmp_path, monkeypatch):
    train, valid = "2024-03-20", "2024-04-03"
    assert last_days(trained[1]) == (train, valid)
    barstore.export(trained[1], tmp_path / "last.json", weights="last")
    assert last_days(trained[1], "last") == last_days(tmp_path / "last.json") == (train, train)
    assert last_days(make(epochs=1, **SPLITS)[1]) == (train, train)
    monkeypatch.setattr(checkpoint, "_quality", lambda _: 0)  # no epoch is better than the first
    assert last_days(make(epochs=9, patience=1, **SPLITS)[1], "last") == (train, valid)


def test_exits_and_borrowed_statistics_count(make, trained):
    early = make(end="2024-03-12")[0]
    with pytest.warns(BarstoreWarning, match="--horizon is 3 here and 1 there"):
        run = make(end="2024-03-28", horizon=3, stats_from=early.path)[1]
    assert last_days(run)[0] == "2024-03-28"
    assert last_days(make(end="2024-03-12", stats_from=trained[0].path)[1])[0] == "2024-03-20"


def test_seen_days_are_warned_of_whatever_their_split_is_called(trained, tmp_path):
    run = trained[1]
    other = barstore.build(BARS, tmp_path / "s", lookback=2, test_from="2024-03-13")
    barstore.export(run, export := tmp_path / "run.json")
    for name, source in (("s.csv", export), ("s.parquet", as_older_release(run, tmp_path / "old"))):
        score_to_file(source, BARS, tmp_path / name, None, {})
    frame = barstore.predict(run, BARS)
    frame.to_parquet(tmp_path / "saved.parquet")
    halves = [frame.query("instrument < 'C'"), frame.query("instrument >= 'C'")]
    files = [tmp_path / name for name in ("s.csv", "s.parquet", "saved.parquet")]
    bare = pd.DataFrame(frame.to_dict("list"))
    for scores, given in (*((each, None) for each in (*files, pd.concat(halves))), (bare, export)):
        with pytest.warns(BarstoreWarning, match="2024-03-20, which covers 5 of the 22 dates"):
            result = barstore.evaluate(scores, other, run=given)
        assert (result["split"], result["last_seen_day"]) == ("test", "2024-04-03")


def test_validation_days_get_a_note_and_later_days_nothing(trained, tmp_path):
    store, run = trained
    scores = barstore.predict(run, store)
    [note] = barstore.evaluate(scores, store)["notes"]
    assert "chosen on validation days up to 2024-04-03" in note
    assert not barstore.evaluate(scores, store, split="test")["notes"]
    whole = barstore.build(BARS, tmp_path / "s", lookback=2)
    result = barstore.evaluate(scores.query("date >= '2024-04-03'"), whole)
    assert (result["split"], result["notes"]) == ("train", [])


def test_stitched_scores_of_several_runs_are_not_accused(make):
    store, _ = make()
    late = barstore.predict(make(end="2024-03-28")[1], BARS, start="2024-03-29")
    early = barstore.predict(make(end="2024-03-14")[1], BARS, start="2024-03-15", end="2024-03-28")
    assert barstore.evaluate(pd.concat([late, early]), store)["last_seen_day"] is None


def test_an_older_run_without_boundaries_is_recognised_by_its_store(make, tmp_path):
    store, run = make()
    old = as_older_release(run, tmp_path / "old")
    assert last_days(old) == (None, None)
    with pytest.warns(BarstoreWarning, match="reach to 2024-04-12"):
        barstore.evaluate(barstore.predict(old, store), store)
    assert barstore.train_model(store, old, resume=True, epochs=3)["last_train_day"] == "2024-04-12"


def test_older_scores_of_a_store_share_its_statistics(trained, tmp_path):
    store, run = trained
    batches = pa.table(barstore.predict(run, store), SCHEMA).to_batches()
    record = {"input": {"kind": "store", "checksum": store.fingerprint}}
    write_scores(batches, file := tmp_path / "s.csv", record, daily=True)
    assert barstore.evaluate(file, store)["last_train_day"] == "2024-03-20"
    with pytest.warns(BarstoreWarning, match="reach to 2024-03-20"):
        barstore.evaluate(file, store, split="train")
