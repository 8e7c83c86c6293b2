"""What a model trains on: contexts, scaled windows, the user's Datasets, and memory."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import barstore
from barstore import BarstoreError, WindowDataset
from barstore.train.dataset import selection
from barstore.train.runtime.distributed import SINGLE_RANK
from barstore.train.settings.training_options import TrainSettings
from barstore.train.training.data import TrainingData
from barstore.train.training.splits import Splits
from barstore.train.training.train_run import train_run
from markets import keyed

CONTEXT = {"lookback": 9, "features": "close,a", "valid_from": "2024-05-13"}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return barstore.build(keyed(), tmp_path_factory.mktemp("context") / "store", **CONTEXT)


def manifest(run):
    return json.loads(Path(run, "manifest.json").read_text())


def training_data(store, **values):
    settings = TrainSettings.of(values)
    return TrainingData(
        Splits.of_store(store, settings), settings, torch.device("cpu"), SINGLE_RANK
    )


@pytest.mark.parametrize("model", ["transformer", "gru", "mlp", "linear", "ridge", "lightgbm"])
def test_every_model_learns_what_only_a_context_holds(
    keyed_store, build, tmp_path, model, monkeypatch
):
    bars = keyed()
    noise = build(bars.assign(a=np.random.default_rng(1).normal(size=len(bars))), **CONTEXT)
    pair = [WindowDataset(keyed_store, name, context={"c": noise}) for name in ("train", "valid")]
    labels = np.zeros(len(keyed_store))
    for dataset in pair:
        labels[dataset.indices] = dataset[:][0]["c"][:, -1, 1]
    monkeypatch.setattr(keyed_store, "labels", lambda _: labels)
    settings = {} if model in ("ridge", "lightgbm") else {"learning_rate": 0.02, "batch_size": 64}
    settings |= {"width": 8, "layers": 1} if model in ("transformer", "gru") else {}
    run = barstore.train_model(tuple(pair), tmp_path / "run", model=model, **settings)
    assert run["ic"] > 0.7


class TwoInputs(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        assert shapes == {"main": (6, 3), "daily": (9, 2)}
        self.head = torch.nn.Linear(2, 1)

    def forward(self, x):
        return self.head(x["daily"][:, -1])


def test_the_run_records_its_inputs_and_counts_samples_without_a_context(
    train, keyed_store, context
):
    inputs = {"window_norm": "zscore,a=none", "with_age": 0}
    run = train(model=TwoInputs, context=[f"daily={context.path}"], **inputs)
    assert manifest(run)["inputs"].items() >= inputs.items()
    assert manifest(run)["inputs"]["contexts"]["daily"]["fingerprint"] == context.fingerprint
    labelled = keyed_store.index.query("split != 'purged'").dropna(subset="label")
    kept = labelled.merge(context.index, on=["instrument", "time"])
    assert run["train_windows"] + run["valid_windows"] == len(kept)
    assert run["without_context"] == len(labelled) - len(kept) > 0


def test_validation_scales_windows_as_predict_does(train, keyed_store):
    run = train(model="linear", window_norm="zscore")
    scores = barstore.predict(run, keyed_store)
    assert barstore.evaluate(scores, keyed_store)["ic"] == pytest.approx(run["ic"], abs=1e-5)
    assert run["ic"] != train(model="linear")["ic"]


@pytest.mark.parametrize("valid_from", [None, "2024-05-14"])
def test_a_context_whose_statistics_saw_held_out_days_is_refused(
    train, keyed_store, build, valid_from
):
    late = {"daily": build(keyed(), **CONTEXT | {"valid_from": valid_from})}
    with pytest.raises(BarstoreError, match="build the context with --valid-from 2024-05-13"):
        train(context=late)
    with pytest.raises(BarstoreError, match="build the context with --valid-from 2024-05-13"):
        train(store=WindowDataset(keyed_store, context=late))


def test_the_last_day_seen_includes_a_contexts_statistics(train, build, context):
    store = build(keyed(), lookback=3, end="2024-04-30")
    assert train(store=store, model="linear")["last_train_day"] == "2024-04-30"
    assert (
        train(store=store, model="linear", context={"c": context})["last_train_day"] == "2024-05-12"
    )


def test_a_context_may_move_before_resuming_but_not_change(train, build, context, tmp_path):
    settings = {"model": "mlp", "width": 4}
    run = train(context={"a": context, "b": context}, epochs=1, **settings)
    other = build(keyed(), **CONTEXT | {"log1p": "a"})
    with pytest.raises(BarstoreError, match="was training on other windows"):
        train(out=run, resume=True, context={"a": context, "b": other}, **settings)
    moved = shutil.copytree(context.path, tmp_path / "moved")
    resumed = train(out=run, resume=True, context={"b": moved, "a": moved}, **settings)
    assert resumed["history"] == train(context={"a": context, "b": context}, **settings)["history"]


@pytest.mark.parametrize("context", ["store", ["a=x", "a=y"], ["=x"], {"a": 1}, 5])
def test_a_badly_written_context_is_explained(train, context):
    with pytest.raises(BarstoreError, match="--with must be NAME=STORE"):
        train(context=context)


def test_the_stores_own_datasets_give_the_stores_run(train, keyed_store):
    training, valid = (
        WindowDataset(keyed_store, name, as_dict=True) for name in ("train", "valid")
    )
    backwards = torch.utils.data.Subset(training, range(len(training))[::-1])
    settings = {"model": "linear", "target": "rank"}
    assert train(store=(backwards, valid), **settings)["history"] == train(**settings)["history"]


def test_a_fold_fits_its_target_on_its_own_windows_and_is_left_unchanged(train, keyed_store):
    fold = next(barstore.walk_forward(keyed_store, 2))
    labels = fold.train[:][1].double().numpy()
    run = train(store=fold, model="linear", clip_labels="none")
    target = manifest(run)["target"]
    assert_allclose([target["mean"], target["std"]], [labels.mean(), labels.std()], rtol=1e-6)
    assert_array_equal(fold.train[:][1], labels)
    first_valid_day = keyed_store.index["date"][fold.valid.indices[0]]
    assert pd.Timestamp(run["last_train_day"]) < first_valid_day


def test_datasets_that_a_run_cannot_repeat_are_refused(train, keyed_store):
    def dataset(split="train", **options):
        return WindowDataset(keyed_store, split, **options)

    for given, settings, message in [
        (type("Own", (WindowDataset,), {"__getitem__": len})(keyed_store), {}, "own __getitem__"),
        (dataset(target="rank"), {"target": "sign"}, "a Dataset decides target"),
        (dataset("all", labelled=False), {}, "windows without a label"),
        (dataset(), {"window_norm": "zscore"}, "a Dataset decides window_norm"),
        ((dataset(), dataset("valid", window_norm="zscore")), {}, "Datasets differ"),
        ((dataset(),) * 3, {}, r"\(train, valid\) pair"),
    ]:
        with pytest.raises(BarstoreError, match=message):
            train(store=given, **settings)


def test_train_run_resumes_only_a_checkpoint_of_the_same_data_and_settings(keyed_store, tmp_path):
    def epochs_trained(dataset, **values):
        settings, epochs = TrainSettings.of({"model": "linear", "epochs": 2} | values), []
        train_run(dataset, None, tmp_path / "run", settings, on_epoch=epochs.append)
        return len(epochs)

    every, fewer = WindowDataset(keyed_store), WindowDataset(keyed_store, end="2024-04-30")
    assert [epochs_trained(each) for each in (every, every, fewer)] == [2, 0, 2]
    assert epochs_trained(fewer, seed=1) == 2


@pytest.mark.parametrize("size", [3, 50])
def test_targets_do_not_depend_on_the_size_of_the_parts(keyed_store, monkeypatch, size):
    whole = training_data(keyed_store, target="rank").train.label_columns
    monkeypatch.setattr(selection, "_PART_WINDOWS", size)
    assert_array_equal(training_data(keyed_store, target="rank").train.label_columns, whole)


@pytest.mark.parametrize("target", ["scale", "zscore"])
def test_fitting_targets_takes_under_20_bytes_a_window(build, monkeypatch, target):
    times = pd.date_range("2024-01-01", periods=2000, freq="min", unit="us")
    bars = pd.MultiIndex.from_product([times, map(str, range(100))], names=["date", "instrument"])
    closes = np.random.default_rng(0).lognormal(size=len(bars))
    store = build(bars.to_frame(index=False).assign(close=closes), lookback=1, every=1)
    monkeypatch.setattr(selection, "_PART_WINDOWS", 10_000)
    tracemalloc.start()
    try:
        windows = len(training_data(store, target=target).train)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert windows > 190_000
    assert peak < 20 * windows
