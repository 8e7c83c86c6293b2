from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader

import barstore
from barstore.train.models.adapter import Network
from barstore.train.settings.training_options import ModelSpec
from markets import ROOT, days, write

BARS = days(A=[1, 2, 4, 5], B=[None, None, 10, 15])


@pytest.fixture(params=["built now", "the fixture of format 2"])
def store(request, build):
    if request.param == "built now":
        return build(BARS, lookback=3, min_lookback=2)
    return barstore.open(ROOT / "tests/fixtures/store-2")


def test_short_windows_are_padded_on_the_left_and_padding_is_no_statistic(store, device):
    values = np.array([1, 2, 1, 2, 4, 2, 4, 5, 10, 15])
    assert_allclose([store.stats.mean[0], store.stats.std[0]], [values.mean(), values.std()])
    assert store.index["bars"].tolist() == [2, 3, 3, 2]
    dataset = barstore.WindowDataset(store, labelled=False)
    for [(x, _, mask)] in (barstore.loader(dataset, device=device), DataLoader(dataset, 4)):
        assert mask.int().tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 1], [0, 1, 1]]
        assert not x[~mask].any()
        assert_allclose(x[mask][:, 0].cpu(), (values - values.mean()) / values.std(), rtol=1e-6)


def test_the_mask_follows_a_shorter_lookback(build):
    store = build(BARS, lookback=4, min_lookback=1)
    dataset = barstore.WindowDataset(store, lookback=2, as_dict=True)
    assert [item["mask"].tolist() for item in dataset] == [[0, 1], [1, 1], [1, 1], [0, 1]]


def test_a_min_lookback_that_pads_nothing_changes_nothing(build):
    plain, same = build(BARS, lookback=3), build(BARS, lookback=3, min_lookback=3)
    assert same.fingerprint == plain.fingerprint
    assert build(BARS, lookback=3, min_lookback=2).fingerprint != plain.fingerprint


def test_a_dry_run_counts_the_padding(tmp_path):
    source, settings = write(BARS, tmp_path / "bars.parquet"), {"lookback": 9, "min_lookback": 2}
    facts = barstore.build(source, tmp_path / "store", dry_run=True, **settings)
    assert (facts["windows"], facts["padded"], facts["rows"]) == (4, 4, 6 + 2 * 7)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["transformer", "gru"])
def test_the_model_does_not_see_padding(name, training):
    settings = ModelSpec(model=name).to_manifest()["settings"]
    model = Network(name, settings, SimpleNamespace(lookback=4, features="ab")).module.train(
        training
    )
    x, mask = torch.randn(3, 4, 2), torch.arange(4) >= torch.tensor([[0], [1], [3]])
    with torch.inference_mode(not training):
        torch.testing.assert_close(model(x, mask), model(x * mask[..., None], mask))
        torch.testing.assert_close(model(x, mask)[0], model(x)[0])
        assert not torch.allclose(model(x)[1:], model(x, mask)[1:])
        if name == "gru":
            torch.testing.assert_close(model(x, mask)[1], model(x[1:2, 1:])[0])
        else:
            quick, model.shortcut = model(x, mask), False
            torch.testing.assert_close(model(x, mask), quick)


def test_a_padded_store_trains_and_scores_with_its_mask(build, tmp_path):
    class Counting(torch.nn.Linear):
        def forward(self, x, mask):
            padding.append(int((~mask).sum()))
            return super().forward(x[:, -1])

    padding, store = [], build(BARS, lookback=3, min_lookback=2)
    run = barstore.train_model(store, tmp_path / "run", model=Counting(1, 1), epochs=1)
    assert len(barstore.predict(run, store, model=Counting(1, 1))) == 4
    assert padding == [0, 1, 0, 2]  # each is tried on a full window first
    blind = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(1))
    with pytest.warns(barstore.BarstoreWarning, match="sees padding as zeros"):
        barstore.train_model(store, tmp_path / "blind", model=blind, epochs=1)
