"""Targets in a Dataset, and several horizons from the Dataset to the scores."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import ConcatDataset, DataLoader

import barstore
from barstore import BarstoreError, WindowDataset
from barstore.cli.model_commands.predict import score_to_file
from barstore.train.training.step import LOSSES, loss_function
from markets import keyed, trading

pytestmark = pytest.mark.filterwarnings("ignore:prices jump")
BARS = keyed().sample(frac=0.6, random_state=0)  # the gaps leave labels missing


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    bars = BARS[(BARS["date"].dt.day % 7 > 0) | (BARS["instrument"] != BARS["instrument"].min())]
    settings = {"lookback": 3, "horizon": [1, 3], "valid_from": "2024-05-06", "log1p": "none"}
    built = barstore.build(bars, tmp_path_factory.mktemp("horizons") / "store", **settings)
    missing = built.index[["label_1", "label_3"]].isna()
    assert (missing["label_1"] > missing["label_3"]).any()
    assert (missing["label_1"] < missing["label_3"]).any()
    return built


def test_a_dataset_has_a_column_for_each_horizon(store):
    dataset = WindowDataset(store, "all", horizon=[3, 1])
    expected = store.index[["label_3", "label_1"]].dropna(how="all").to_numpy(np.float32)
    assert_array_equal(dataset[:][1], expected)
    assert_array_equal(dataset[2][1], expected[2])
    for batches in (barstore.loader(dataset, 50), DataLoader(ConcatDataset([dataset]), 50)):
        assert_array_equal(torch.cat([y for _, y in batches]), expected)
    mixed = barstore.Augment(mixup=1.0)(dataset[:], 9, 0)[1]
    assert mixed.shape == expected.shape
    assert mixed.isnan().numpy()[np.isnan(expected)].all()


@pytest.mark.parametrize("target", ["rank", "scale", "zscore", "sign", "raw"])
def test_a_datasets_targets_are_those_that_the_loss_gets(store, train, target):
    seen = []

    def loss(outputs, targets):
        seen.append(targets.clone())
        return (outputs - targets).square().mean()

    settings = {"sampler": "ordered", "batch_size": 10_000, "epochs": 1, "horizon": 3}
    train(store=store, model="linear", loss=loss, target=target, **settings)
    for split, targets in zip(("train", "valid"), seen, strict=True):
        dataset = WindowDataset(store, split, target=target, horizon=3)
        assert_array_equal(dataset[:][1], targets)
        part = pickle.loads(pickle.dumps(dataset.subset([5, 1])))
        assert_array_equal(part[:][1], targets[[5, 1]])


def test_ranks_leave_out_missing_labels(store):
    dataset = WindowDataset(store, "all", horizon="1,3", target="rank", labelled=False)
    by_date = store.index.groupby("date")[["label_1", "label_3"]]
    expected = ((by_date.rank() - 0.5) / by_date.transform("count") - 0.5) * 12**0.5
    assert_allclose(dataset[:][1], expected, atol=1e-6)


def test_a_fold_fits_its_targets_on_its_training_days(store):
    plain, scaled = (next(barstore.walk_forward(store, 2, target=t)) for t in (None, "scale"))
    labels = plain.train[:][1].double().numpy()
    limits = np.percentile(labels, [1, 99])
    clipped = labels.clip(*limits)
    expected = (plain.valid[:][1].numpy().clip(*limits) - clipped.mean()) / clipped.std()
    assert_allclose(scaled.valid[:][1], expected, atol=1e-3)


@pytest.mark.parametrize("name", LOSSES)
def test_a_missing_target_adds_no_loss_and_no_gradient(name):
    outputs = torch.randn(6, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets = torch.tensor([1.0, -1, -1, 1, 1, -1])[:, None].repeat(1, 3)
    targets[:2, 1] = targets[:, 2] = torch.nan
    loss, plain = loss_function(name)(outputs, targets), LOSSES[name]
    expected = 6 * plain(outputs[:, 0], targets[:, 0]) + 4 * plain(outputs[2:, 1], targets[2:, 1])
    assert loss.item() == pytest.approx(expected.item() / 18)
    loss.backward()
    assert_array_equal(outputs.grad == 0, targets.isnan())


def test_ridge_of_two_horizons_equals_two_ridges_through_to_the_files(store, tmp_path):
    def walk(horizon):
        settings = {"first": "2024-04-22", "retrain": "month", "model": "ridge", "seeds": 2}
        settings |= {"penalty": 0}  # the statistics differ, because the windows do
        return barstore.train_walk_forward(store, tmp_path / horizon, horizon=horizon, **settings)

    both, singles = walk("3,1"), {horizon: walk(horizon) for horizon in "31"}
    scores = pd.read_parquet(both["out"])
    assert list(scores) == ["date", "instrument", "score", "score_3", "score_1"]
    assert scores["score"].equals(scores["score_3"])
    for horizon, single in singles.items():
        expected = pd.read_parquet(single["out"])["score"]
        assert_allclose(scores[f"score_{horizon}"], expected, rtol=1e-3, atol=1e-7)
    assert both["rank_ic"] == pytest.approx(singles["3"]["rank_ic"])
    assert barstore.evaluate(both["run"], store)["horizon"] == 3
    for _ in range(2):  # the second replaces the first
        score_to_file(both, store, tmp_path / "scores.csv", None, {})
    assert_allclose(pd.read_csv(tmp_path / "scores.csv").iloc[:, 2:], scores.iloc[:, 2:], 1e-6)


@pytest.mark.parametrize("model", ["transformer", "gru", "mlp", "linear"])
def test_each_output_is_validated_and_scored(store, train, tmp_path, model):
    context = {"days": store} if model == "gru" else None
    run = train(store=store, model=model, horizon="1,3", epochs=1, context=context)
    scores = barstore.predict(run, store)
    for horizon in (1, 3):
        table = scores[["date", "instrument"]].assign(score=scores[f"score_{horizon}"])
        found = barstore.evaluate(table, store, split="valid", horizon=horizon)["rank_ic"]
        assert run[f"rank_ic_{horizon}"] == pytest.approx(found)
    barstore.export(run, tmp_path / "run.json")
    keys = ["date", "instrument"]
    from_bars = barstore.predict(tmp_path / "run.json", BARS, instruments=store.instruments[1:])
    expected = scores.merge(from_bars[keys])
    pd.testing.assert_frame_equal(from_bars, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("target", ["rank", "scale"])
def test_a_horizon_without_a_training_label_is_refused(build, train, target):
    store = build(BARS, lookback=3, horizon=[1, 500])
    with pytest.raises(BarstoreError, match="at horizon 500"):
        train(store=store, model="linear", horizon=[1, 500], target=target)


def test_horizons_may_be_spans(build, train, tmp_path):
    bars = trading(["2024-03-04", "2024-03-05"], "09:01-15:00")
    bars["close"] = np.random.default_rng(0).lognormal(0, 0.001, len(bars)).cumprod()
    settings = {"lookback": 4, "every": "5m", "features": "close", "valid_from": "2024-03-05"}
    store = build(bars, horizon="30m,1h", **settings)
    run = train(store=store, model="linear", horizon="60m,30m")
    for _ in range(2):
        facts = score_to_file(run, store, tmp_path / "scores.parquet", None, {})
    assert facts["columns"][2:] == ["score", "score_1h", "score_30m"]
    explained = barstore.explain(run, store, horizon="30m")
    assert explained["rank_ic"] == pytest.approx(run["rank_ic_30m"])


def test_models_with_one_output_are_refused(store, train):
    with pytest.raises(BarstoreError, match="lightgbm has one output"):
        train(store=store, model="lightgbm", horizon=[1, 3])
    one_output = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(1))
    with pytest.raises(BarstoreError, match=r"per window and horizon, as \(2, 2\)"):
        train(store=store, model=one_output, horizon=[1, 3])


@pytest.mark.parametrize("name", ["mse", "huber", "bce"])
def test_a_named_loss_masks_missing_targets_without_reading_them(name):
    outputs, targets = torch.randn(2, 9, 2, generator=torch.Generator().manual_seed(0))
    targets = targets.sign().masked_fill(targets > 1, torch.nan)
    selected = loss_function(LOSSES[name])(outputs, targets)
    torch.testing.assert_close(loss_function(name)(outputs, targets), selected)
    assert loss_function(name)(outputs.to("meta"), targets.to("meta")).is_meta
