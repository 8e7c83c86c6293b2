"""Ridge regression and LightGBM, compared with the same fits on whole arrays."""

import json
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError, BarstoreWarning
from barstore.train.models import flat
from barstore.train.training.data import TrainingData

PLAIN = {"target": "raw", "clip_labels": "none", "device": "cpu"}
TREES = PLAIN | {"model": "lightgbm", "trees": 6, "model_args": {"min_child_samples": 10}}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(flat, "_VALUES_AT_ONCE", 18 * 50)


@pytest.fixture
def fit(keyed_store, tmp_path):
    return lambda out="run", **given: barstore.train_model(keyed_store, tmp_path / out, **given)


def arrays(store, split):
    x, y = barstore.WindowDataset(store, split, labelled=split != "all")[:]
    return x.flatten(1).double().numpy(), y.double().numpy()


@pytest.mark.parametrize("penalty", [0, 0.3])
def test_ridge_equals_penalised_least_squares(fit, keyed_store, penalty):
    x, y = arrays(keyed_store, "train")
    design = np.c_[x, np.ones(len(x))]
    prior = np.sqrt(penalty * len(x)) * np.eye(18, 19)
    weights = np.linalg.lstsq(np.r_[design, prior], np.r_[y, np.zeros(18)])[0]
    run = fit(model="ridge", penalty=penalty, **PLAIN)
    expected = arrays(keyed_store, "all")[0] @ weights[:-1] + weights[-1]
    assert_allclose(barstore.predict(run, keyed_store)["score"], expected, atol=1e-5)
    assert run["history"][0]["loss"] == pytest.approx(np.mean((design @ weights - y) ** 2))


def test_ridge_refuses_what_it_cannot_solve(fit, monkeypatch, tmp_path):
    with pytest.raises(BarstoreError, match="constant or repeat others; raise --penalty"):
        fit(model="ridge", penalty=0, window_norm="zscore")  # a window's values then sum to 0
    monkeypatch.setattr(flat, "available_memory", lambda: 1000)
    with pytest.raises(BarstoreError, match=r"ridge needs .* for the 18 values"):
        fit(model="ridge")
    assert not list(tmp_path.iterdir())


def test_lightgbm_equals_its_own_training_and_is_saved_as_text(fit, keyed_store, tmp_path):
    run = fit(epochs=3, leaves=5, seed=2, **TREES)
    parameters = {"num_leaves": 5, "min_data_in_leaf": 10, "feature_fraction": 0.7, "seed": 2}
    parameters |= {"learning_rate": 0.05, "verbosity": -1}
    expected = lightgbm.train(parameters, lightgbm.Dataset(*arrays(keyed_store, "train")), 6)
    x = arrays(keyed_store, "all")[0]
    last = barstore.predict(run, keyed_store, weights="last")["score"]
    assert_allclose(last, expected.predict(x), rtol=1e-5)
    best = expected.predict(x, num_iteration=2 * run["best_epoch"])
    assert_allclose(lightgbm.Booster(model_file=Path(run, "model.txt")).predict(x), best, rtol=1e-5)
    barstore.export(run, tmp_path / "run.json")
    assert_allclose(barstore.predict(tmp_path / "run.json", keyed_store)["score"], best, rtol=1e-5)
    assert not Path(fit(model="ridge", overwrite=True), "model.txt").exists()


def test_lightgbm_stops_with_patience_and_resumes_to_the_same_model(fit, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    figures = {"valid_loss": 1, "ic": 0, "rank_ic": 0}
    monkeypatch.setattr(TrainingData, "validate", lambda *_: figures)
    whole = fit("whole", patience=2, **TREES)
    assert (whole["stopped_by"], len(whole["history"])) == ("patience", 3)
    with pytest.raises(KeyboardInterrupt):
        fit(patience=2, on_epoch=interrupt, **TREES)
    for on_epoch in (None, interrupt):  # the second time, nothing is left to fit
        resumed = fit(resume=True, on_epoch=on_epoch)
        manifests = [json.loads(Path(run, "manifest.json").read_text()) for run in (whole, resumed)]
        assert manifests[0] == manifests[1]
        assert len(Path(resumed, "metrics.jsonl").read_text().splitlines()) == 3


def test_options_that_do_nothing_are_named(fit):
    with pytest.warns(BarstoreWarning, match="does not use --epochs, --weight-decay"):
        fit(model="ridge", epochs=2, weight_decay=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "ridge", "loss": "huber"}, "ridge cannot minimise this --loss; use mse"),
        ({"model": "ridge", "trees": 5}, "--trees is no setting of ridge"),
        (TREES | {"model_args": {"n_estimators": 5}}, "give --trees, not n_estimators"),
        (TREES | {"model_args": {"num_laeves": 5}}, "no parameter 'num_laeves'"),
        (TREES | {"model_args": {"max_bin": -1}}, "LightGBM failed .*max_bin"),
    ],
)
def test_mistakes_are_explained_and_leave_nothing(fit, tmp_path, settings, message):
    with pytest.raises(BarstoreError, match=message):
        fit(**settings)
    assert not list(tmp_path.iterdir())


def test_a_missing_lightgbm_names_the_extra(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(BarstoreError, match="install barstore's lightgbm extra"):
        fit(model="lightgbm")
