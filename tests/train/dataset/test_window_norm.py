import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import barstore
from barstore import BarstoreError, WindowDataset
from barstore.store.format.manifest import Stats
from barstore.train.dataset import rescalers
from markets import minutes


@pytest.fixture(params=["kernel", "torch"], autouse=True)
def implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(rescalers, "_standardise", None)


@pytest.fixture
def store(build):
    rng = np.random.default_rng(0)
    bars = minutes(A=1000 + rng.normal(size=90) / 100, B=rng.lognormal(size=70))
    bars["steps"] = np.arange(160) // 50 * 0.1  # constant in some windows
    bars["spike"] = np.where(np.arange(160) == 60, 1e30, rng.normal(size=160))
    return build(bars, lookback=43, min_lookback=1, every=1, normalise="zscore,spike=none")


def standardised(x, mask):
    """Return the z-scores of each window's real bars, one feature at a time."""
    result = np.zeros(x.shape)
    for window, feature in np.ndindex(len(x), x.shape[2]):
        values = x[window, mask[window], feature].astype(float)
        if values.min() < values.max():
            result[window, mask[window], feature] = (values - values.mean()) / values.std()
    return result.clip(-5, 5)


@pytest.mark.parametrize("lookback", [None, 1, 8])
def test_each_feature_is_standardised_over_the_windows_real_bars(store, device, lookback):
    options = {"labelled": False, "lookback": lookback}
    plain, _, mask = (values.numpy() for values in WindowDataset(store, **options)[:])
    dataset = pickle.loads(pickle.dumps(WindowDataset(store, window_norm="zscore", **options)))
    [(x, _, _)] = barstore.loader(dataset, 999, device=device, cache="device")
    expected = standardised(plain, mask)
    assert_allclose(x.cpu(), expected, atol=1e-6)
    assert_array_equal(x.cpu() == 0, expected == 0)
    assert (expected.max() == 5) == (lookback is None)
    assert torch.equal(dataset[100][0], dataset[:][0][100])


def test_methods_are_chosen_by_feature(store):
    def windows(**options):
        return WindowDataset(store, features=["spike", "close", "steps"], **options)[:][0]

    plain, zscores, relative = windows(), windows(window_norm="zscore"), windows(relative=True)
    assert torch.equal(windows(window_norm="relative"), relative)
    mixed = torch.stack([plain[..., 0], relative[..., 1], zscores[..., 2]], 2)
    for setting in ("zscore,spike=none,close=relative", ["steps=zscore", "relative"]):
        assert torch.equal(windows(window_norm=setting), mixed)


def test_other_statistics_change_only_the_features_that_are_not_scaled(store):
    before, after = (WindowDataset(store, window_norm="close=zscore") for _ in range(2))
    after.normalise_by(Stats(store.stats.mean + 3, store.stats.std))
    assert torch.equal(after[:][0][..., 0], before[:][0][..., 0])
    assert_allclose(after[-1][0][:, 1], before[-1][0][:, 1] - 3 / store.stats.std[1], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_norm": "zcore"}, "no method 'zcore'; choose from relative, zscore, none"),
        ({"window_norm": "pe=none"}, "names no feature 'pe'; choose from close, steps, spike"),
        ({"window_norm": "zscore", "relative": True}, "not both"),
        ({"window_norm": 3}, "--window-norm must be"),
    ],
)
def test_mistakes_are_explained(store, options, message):
    with pytest.raises(BarstoreError, match=message):
        WindowDataset(store, **options)
