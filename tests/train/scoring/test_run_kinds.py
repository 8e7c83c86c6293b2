"""Scoring and exporting runs with window scaling, contexts, seeds and every built-in model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import barstore
from barstore.cli.model_commands.predict import score_to_file
from barstore.errors import BarstoreWarning, DamageError, InputError, SettingsError
from barstore.train.artifacts.saved_run import SavedRun
from markets import ROOT, days, keyed

BARS = keyed()
QUICK = {"batch_size": 64, "device": "cpu"}
MODELS = {
    "transformer": {"width": 8, "feed_forward": 8, "epochs": 1},
    "gru": {"width": 8, "epochs": 1},
    "mlp": {"width": 8, "epochs": 1},
    "ridge": {},
    "lightgbm": {"trees": 5, "epochs": 1},
}
SLOW_MODELS = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("transformer", "gru")]
pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|got no score|longer bars)")


def assert_same_scores(found, expected):
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), rtol=0, atol=1e-5)


@pytest.fixture
def daily(build):
    """Return a context for `keyed_store` that lacks one instrument, and each one's first days."""
    names = sorted(set(BARS["instrument"]))[1:]
    settings = {"lookback": 4, "min_lookback": 3, "valid_from": "2024-05-13"}
    return build(BARS, window_of="decisions", instruments=names, **settings)


class Products(torch.nn.Linear):
    """Returns a sum that changes with every value of every input, and then destroys the input."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, mask=None):
        total = sum(each.flatten(1).sin().cumsum(1).mean(1) for each in x.values())
        x["main"].zero_()
        return total + 0 * self.bias


@pytest.mark.parametrize("window_norm", [None, "zscore", "relative"])
def test_the_model_gets_the_samples_of_its_dataset(
    keyed_store, daily, tmp_path, window_norm, shrink, device
):
    inputs = {"context": {"days": daily}, "window_norm": window_norm, "with_age": 1}
    settings = {"model": Products, "target": "raw", "max_steps": 1, "seeds": 2}
    run = barstore.train_model(keyed_store, tmp_path / "run", **inputs, **settings, **QUICK)
    dataset = barstore.WindowDataset(keyed_store, "all", labelled=False, **inputs)
    expected = keyed_store.index.loc[dataset.indices, ["time", "instrument"]]
    expected = expected.rename(columns={"time": "date"})
    expected["score"] = Products()(dataset[:][0]).detach().numpy()
    shrink(chunk_rows=16)
    lacking = f"{len(keyed_store) - len(dataset)} windows got no score"
    for source in (keyed_store, BARS):
        with pytest.warns(BarstoreWarning, match=lacking):
            scores = barstore.predict(run, source, model=Products, device=device, batch_size=50)
        assert_same_scores(scores, expected)
    later = barstore.predict(run, BARS, model=Products, start="2024-05-06")
    assert_same_scores(later, expected[expected["date"] >= "2024-05-06"])


@pytest.mark.parametrize("model", ["mlp", "ridge", "lightgbm", *SLOW_MODELS])
def test_seeds_of_each_model_are_averaged_and_exported(keyed_store, daily, tmp_path, model):
    if model == "lightgbm":
        pytest.importorskip("lightgbm")
    settings = {"context": {"days": daily}, "window_norm": "zscore", "seed": 3, "seeds": 2}
    run, file = tmp_path / "run", tmp_path / "run.json"
    barstore.train_model(keyed_store, run, model=model, **settings, **MODELS[model], **QUICK)
    scores = barstore.predict(run, keyed_store)
    seeds = [barstore.predict(run / f"seed-{seed}", keyed_store)["score"] for seed in (3, 4)]
    assert scores["score"].nunique() > 1
    assert_allclose(scores["score"], np.mean(seeds, 0), atol=1e-7)
    assert barstore.export(run, file)["checksum"] == scores.attrs["barstore"]["run"]
    assert barstore.predict(file, keyed_store).equals(scores)
    assert_same_scores(barstore.predict(file, BARS), scores)


def test_derived_features_of_raw_bars_keep_their_cross_section(build, tmp_path):
    derive = {"rank": "cs_rank(close / lag(close, days=3))"}
    store = build(BARS, derive=derive, lookback=2, window_of="decisions")
    run = barstore.train_model(store, tmp_path / "run", model="ridge")
    scores = barstore.predict(run, store)
    assert_same_scores(barstore.predict(run, BARS), scores)
    one = barstore.predict(run, BARS, instruments="000002", start="2024-05-06")
    assert_same_scores(one, scores.query("instrument == '000002' and date >= '2024-05-06'"))
    with pytest.raises(InputError, match=r"no window to score: .*reach of 3 days"):
        barstore.predict(run, BARS[BARS["date"] >= "2024-05-23"])
    other = {"rank": "cs_rank(close)"}
    other = build(BARS, derive=other, lookback=2, window_of="decisions")
    with pytest.raises(InputError, match="differs from the run in its derive"):
        barstore.predict(run, other)


def test_a_context_that_has_moved_or_does_not_fit_is_asked_for(keyed_store, daily, tmp_path):
    run = barstore.train_model(keyed_store, tmp_path / "run", model="ridge", context={"d": daily})
    expected = barstore.predict(run, keyed_store)
    moved = daily.path.rename(tmp_path / "moved")
    with pytest.raises(SettingsError, match="add --with d=STORE"):
        barstore.predict(run, keyed_store)
    facts = score_to_file(run, keyed_store, tmp_path / "s.csv", None, {"context": [f"d={moved}"]})
    assert facts["without_context"] == len(keyed_store) - len(expected)
    assert_same_scores(
        barstore.predict(run, BARS, context={"d": moved.parent / "build0/bars"}), expected
    )
    for source, context, message in (
        (keyed_store, {"e": moved}, "--with names e, but the run has only d"),
        (keyed_store, {"d": keyed_store}, "differs from the run in its"),
        (BARS, {"d": moved}, "is a store, and the source is raw bars"),
    ):
        with pytest.raises((SettingsError, InputError), match=message):
            barstore.predict(run, source, context=context)


def test_a_context_that_was_not_appended_to_is_reported(build, tmp_path):
    store, context = build(BARS, lookback=2), build(BARS, lookback=2, end="2024-05-23")
    with pytest.warns(BarstoreWarning, match="ends on 2024-05-23, so the days up to 2024-05-24"):
        barstore.train_walk_forward(
            store, tmp_path / "runs", first="2024-05-01", model="ridge", context={"old": context}
        )


def test_a_missing_or_replaced_member_is_damage(train, keyed_store, tmp_path):
    run = tmp_path / "seeds"
    train(out=run, seeds=2, max_steps=1)
    with pytest.raises(InputError, match="holds several models"):
        SavedRun.read(run)
    shutil.rmtree(run / "seed-1")
    with pytest.raises(DamageError, match="member seed-1 is missing"):
        barstore.predict(run, keyed_store)
    shutil.copytree(run / "seed-0", run / "seed-1")
    with pytest.raises(DamageError, match="seed-1 holds another model"):
        barstore.predict(run, keyed_store)


@pytest.mark.parametrize(
    ("settings", "version"), [({}, 2), ({"window_norm": "zscore"}, 3), ({"model": "mlp"}, 3)]
)
def test_a_run_has_the_oldest_format_that_can_hold_it(train, tmp_path, settings, version):
    barstore.export(run := train(max_steps=1, **settings), file := tmp_path / "run.json")
    assert SavedRun.read(run).manifest["format_version"] == version
    assert json.loads(file.read_text())["format_version"] == version


@pytest.mark.parametrize("name", ["run-3", "run-3.json"])
def test_a_run_of_format_3_gives_its_scores(monkeypatch, name):
    monkeypatch.chdir(ROOT / "tests/fixtures")
    for source in ("store-1", days(**{"000001": [1, 2, 4, 5], "B": [10, 20, 10, 15]})):
        scores = barstore.predict(name, source, start="2024-03-07")
        assert_allclose(scores["score"], [0.249882, 0.249803], atol=2e-6)
