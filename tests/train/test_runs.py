import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.train.metrics import information_coefficients
from barstore.train.predict import score_pieces
from barstore.train.run import Run
from barstore.train.scores import write_scores
from barstore.train.settings import PredictSpec, TrainSpec
from barstore.train.targets import Target
from barstore.train.trainer import train_model
from markets import ROOT, days

CODES = ["000001", "1", "1E5", "NA"]
BARS = days(**{code: 1000 * n + np.arange(1, 21) for n, code in enumerate(CODES)})
SPEC = TrainSpec(epochs=1, batch_size=16, device="cpu")


@pytest.fixture
def store(build):
    return build(BARS, lookback=3, valid_from="2024-03-25")


@pytest.fixture
def run(store, tmp_path):
    train_model(store, tmp_path / "run", SPEC)
    return tmp_path / "run"


class LastValue(torch.nn.Linear):
    def forward(self, windows):
        return windows[:, -1, 0]


@pytest.mark.parametrize("batch_size", [1, 7, 512])
def test_each_score_decodes_to_its_own_key(run, store, monkeypatch, batch_size):
    undo = Target(low=0, high=0, mean=store.stats.mean[0], std=store.stats.std[0])
    echo = replace(Run.load(run), model=LastValue(1, 1), target=undo)
    monkeypatch.setattr(Run, "load", lambda folder: echo)
    scores = barstore.predict(run, store, batch_size=batch_size)
    assert scores.columns.tolist() == ["date", "instrument", "score"]
    assert scores[["date", "instrument"]].equals(store.index[["date", "instrument"]])
    keyed = scores.merge(BARS.assign(date=BARS["date"].dt.normalize()))
    assert len(keyed) == 4 * 18
    assert_allclose(keyed["score"], keyed["close"], atol=0.01)


def test_one_seed_gives_the_same_weights(run, store, tmp_path):
    train_model(store, tmp_path / "same", SPEC)
    train_model(store, tmp_path / "other", replace(SPEC, seed=1))
    ours, same, other = (
        (tmp_path / name / "weights.safetensors").read_bytes() for name in ("run", "same", "other")
    )
    assert ours == same != other


def test_training_sees_nothing_after_the_split(run, build, tmp_path):
    changed = BARS.assign(close=BARS["close"].where(BARS["date"] < "2024-03-25", 5))
    train_model(build(changed, lookback=3, valid_from="2024-03-25"), tmp_path / "other", SPEC)
    name = "weights.safetensors"
    assert (run / name).read_bytes() == (tmp_path / "other" / name).read_bytes()


def test_start_and_end_choose_whole_days(run, store):
    everything = barstore.predict(run, store.path)
    some = barstore.predict(run, store, start="2024-03-12", end="2024-03-13")
    assert_allclose(some["score"], everything["score"][16:24], atol=1e-6)
    assert set(some["date"].dt.day) == {12, 13}
    with pytest.raises(BarstoreError, match="its days run from 2024-03-06 to 2024-03-29"):
        barstore.predict(run, store, start="2025-01-01")


def test_with_several_decisions_a_day_the_date_is_the_decision_time(run, store, build):
    each_bar = build(BARS, lookback=3, every=1, stats_from=store.path)
    assert barstore.predict(run, each_bar)["date"].equals(each_bar.index["time"])


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_files_hold_the_same_scores_and_replace_only_scores(run, store, tmp_path, name):
    out = tmp_path / name
    for _ in range(2):
        write_scores(score_pieces(run, store, PredictSpec()), out, daily=True)
    if out.suffix == ".csv":
        assert out.read_text().splitlines()[1].startswith('2024-03-06,"000001",')
        types = {"instrument": str, "score": "float32"}
        written = pd.read_csv(out, dtype=types, keep_default_na=False, parse_dates=["date"])
    else:
        written = pd.read_parquet(out)
    pd.testing.assert_frame_equal(written, barstore.predict(run, store), check_exact=True)
    out.write_text("my,own\n1,2\n")
    with pytest.raises(BarstoreError, match="is not a file of scores"):
        write_scores(score_pieces(run, store, PredictSpec()), out, daily=True)


def test_a_formula_stays_text_in_a_csv(run, store, build, tmp_path):
    formula = build(days(**{"=1+1": [1, 2, 3, 4]}), lookback=3, stats_from=store.path)
    with pytest.warns(BarstoreWarning, match="apostrophe"):
        write_scores(score_pieces(run, formula, PredictSpec()), tmp_path / "s.csv", daily=True)
    assert pd.read_csv(tmp_path / "s.csv")["instrument"][0] == "'=1+1"


def test_a_store_that_differs_from_the_run_is_refused_with_both_sides(run, build):
    with pytest.raises(BarstoreError, match="lookback: it has 4, and the run was trained on 3"):
        barstore.predict(run, build(BARS, lookback=4))
    with pytest.raises(BarstoreError, match=r"statistics .* --stats-from"):
        barstore.predict(run, build(BARS, lookback=3))


def test_damaged_weights_are_refused(run, store):
    weights = run / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(BarstoreError, match="does not match its checksum"):
        barstore.predict(run, store)


def test_a_run_of_format_1_gives_its_scores(tmp_path):
    moved = shutil.copytree(ROOT / "tests/fixtures/run-1", tmp_path / "moved")
    scores = barstore.predict(moved, ROOT / "tests/fixtures/store-1")
    assert_allclose(
        scores["score"], [0.073138, 0.925136, 0.110439, 0.063079, 0.116452, 0.452563], atol=1e-5
    )


def test_ic_is_the_mean_over_the_dates_that_have_one():
    dates = np.repeat([1, 2, 3], 3)
    scores, labels = [1, 2, 3, 1, 1, 2, 5, 5, 5], [1, 2, 9, 2, 1, 0, 1, 2, 3]
    found = information_coefficients(dates, np.array(scores), np.array(labels))
    second = -(3**0.5) / 2
    assert found == pytest.approx({"ic": (8 / 76**0.5 + second) / 2, "rank_ic": (1 + second) / 2})
