"""`save_run` and `load_model`: weights from any loop, scored as that loop's Dataset made them."""

from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import barstore
from barstore import BarstoreError, WindowDataset
from markets import keyed

BARS = keyed()
pytestmark = pytest.mark.filterwarnings("ignore:.*(got no score|longer bars)")


class Every(nn.Module):
    """A model whose output depends on every value of every input, and on the padding."""

    def __init__(self, width, outputs=1):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.Tanh(), nn.Dropout())
        self.head = nn.Linear(width, outputs)

    def forward(self, x, mask=None):
        inputs = [x[name] for name in sorted(x)] if isinstance(x, dict) else [x]
        inputs += [mask.float()] if torch.is_tensor(mask) else []
        return self.head(self.layers(torch.cat([each.flatten(1) for each in inputs], 1)))


def fitted(dataset):
    torch.manual_seed(0)
    model = Every(4, len(dataset.horizons))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for x, y, *mask in barstore.loader(dataset, 256, device="cpu"):
        optimiser.zero_grad()
        (model(x, *mask) - y.view(len(y), -1).nan_to_num()).square().mean().backward()
        optimiser.step()
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"features": ["b", "close"], "lookback": 4, "window_norm": "zscore", "target": "scale"},
        {"features": ["close"], "relative": True, "horizon": [2, 1], "target": "rank"},
        {"lookback": 2, "context": True, "with_age": 0},
    ],
)
def test_a_saved_run_scores_as_the_model_scored_its_fold(build, tmp_path, options):
    settings = {"lookback": 6, "min_lookback": 2, "horizon": [1, 2], "log1p": "none"}
    store = build(BARS, at="10:00,15:00", **settings)
    if "context" in options:
        options = options | {"context": {"days": build(BARS, lookback=3)}}
    fold = next(barstore.walk_forward(store, 2, **options))
    model = fitted(fold.train)
    run = barstore.save_run(model, fold, tmp_path / "run", model_args={"width": 4})
    assert model.training
    barstore.export(run, tmp_path / "run.json")
    for dataset in fold:
        x, _, *mask = dataset[:]
        expected = model.eval()(x, *mask).detach()
        assert_allclose(barstore.load_model(run, Every)(x, *mask).detach(), expected)
        keys = store.index.loc[dataset.indices, ["time", "instrument"]]
        for saved, source in ((run, store), (tmp_path / "run.json", BARS)):
            scores = barstore.predict(saved, source, model=Every)
            found = keys.rename(columns={"time": "date"}).merge(scores, "left")
            assert_allclose(found.iloc[:, -expected.shape[1] :], expected, atol=1e-5)
    assert scores.attrs["barstore"]["last_seen_day"] == run["last_valid_day"]
    assert run["last_train_day"] < run["last_valid_day"]


def test_train_model_takes_chosen_features_and_a_shorter_lookback(keyed_store, train):
    options = {"features": ["a"], "lookback": 2}
    valid = WindowDataset(keyed_store, "valid", **options)
    pair = WindowDataset(keyed_store, target="rank", **options), valid
    run = train(store=pair, model="mlp", seeds=2)
    scores = barstore.predict(run, keyed_store)
    outputs = barstore.load_model(run)(valid[:][0]).detach()
    assert_allclose(scores["score"][valid.indices], outputs, atol=1e-6)
    assert barstore.evaluate(scores, keyed_store)["rank_ic"] == pytest.approx(run["rank_ic"])


def test_a_scorer_repeats_a_saved_run(build, tmp_path):
    store = build(BARS, lookback=6, horizon=[1, 2], log1p="none")
    dataset = WindowDataset(store, features=["b"], lookback=4, window_norm="zscore", horizon=[1, 2])
    run = barstore.save_run(fitted(dataset), dataset, tmp_path / "run", model_args={"width": 4})
    is_last = BARS["date"] == BARS["date"].max()
    found = barstore.Scorer(run, BARS[~is_last], model=Every).update(BARS[is_last])
    expected = barstore.predict(run, store, model=Every).merge(found[["date", "instrument"]])
    assert len(found) > 0
    assert_allclose(found[["score_1", "score_2"]], expected[["score_1", "score_2"]], atol=1e-5)


def test_a_wrapped_model_replaces_a_run_only_with_overwrite(keyed_store, train):
    run, dataset = train(model="linear", seeds=2), WindowDataset(keyed_store, labelled=False)
    model = nn.Sequential(nn.Flatten(), nn.Linear(18, 1))
    with pytest.raises(BarstoreError, match="already exists"):
        barstore.save_run(model, dataset, run)
    barstore.save_run(nn.DataParallel(model), dataset, run, overwrite=True)
    assert {file.name for file in Path(run).iterdir()} == {"manifest.json", "weights.safetensors"}
    other = barstore.load_model(run, nn.Sequential(nn.Flatten(), nn.Linear(18, 1)))
    assert torch.equal(other[1].weight, model[1].weight)
    with pytest.raises(BarstoreError, match="imported only if you name it"):
        barstore.load_model(run)


def test_what_predict_could_not_repeat_is_refused(keyed_store, tmp_path):
    dataset, model = WindowDataset(keyed_store), nn.Sequential(nn.Flatten(), nn.Linear(18, 1))
    changed = type("Changed", (WindowDataset,), {"__getitem__": len})(keyed_store)
    for arguments, message in [
        ((model, changed), "Changed has its own __getitem__"),
        ((model, dataset + dataset), "not a ConcatDataset"),
        ((model, keyed_store), "not a Store"),
        ((Every, dataset), "the trained torch.nn.Module"),
        ((nn.Linear(3, 1), dataset), "return one score per window"),
    ]:
        with pytest.raises(BarstoreError, match=message):
            barstore.save_run(*arguments, tmp_path / "run")
    assert not list(tmp_path.iterdir())
