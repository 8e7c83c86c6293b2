import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import barstore
from barstore import BarstoreError
from markets import days

BARS = days(A=[10, 11, 12, 15], B=[200, 100, 400]).assign(
    open=lambda bars: bars["close"] - 1, volume=range(7)
)


@pytest.mark.parametrize("cache", ["none", "ram"])
def test_prices_are_relative_to_the_decision_close(build, device, cache):
    store = build(BARS, lookback=3, min_lookback=2)
    settings = {"features": ["volume", "open"], "labelled": False}
    dataset = pickle.loads(pickle.dumps(barstore.WindowDataset(store, relative=True, **settings)))
    [(x, _, _)] = barstore.loader(dataset, 8, device=device, cache=cache)
    opens = [[11, 9, 10], [100, 199, 99], [9, 10, 11], [199, 99, 399], [10, 11, 14]]
    assert_allclose(
        x[..., 1].cpu(), opens / np.array([[11], [100], [12], [400], [15]]) - 1, atol=1e-5
    )
    assert torch.equal(x[..., 0].cpu(), barstore.WindowDataset(store, **settings)[:][0][..., 0])
    assert_allclose(torch.stack([dataset[n][0] for n in range(5)]), x.cpu(), atol=1e-6)
    assert_allclose(next(iter(torch.utils.data.DataLoader(dataset, 8)))[0], x.cpu(), atol=1e-6)


def test_prices_are_zero_where_the_close_is_not_positive(build):
    store = build(days(A=[10, -5, 20, 30]), lookback=2)
    x, _ = barstore.WindowDataset(store, relative=True, labelled=False)[:2]
    assert_allclose(x[..., 0], [[0, 0], [-5 / 20 - 1, 0]], atol=1e-5)


def test_only_the_named_features_change(build):
    store = build(BARS, lookback=2)
    x, _ = barstore.WindowDataset(store, relative=["close"])[0]
    plain, _ = barstore.WindowDataset(store)[0]
    assert_allclose(x[:, 0], [10 / 11 - 1, 0], atol=1e-5)
    assert torch.equal(x[:, 1:], plain[:, 1:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip": 3}, "--clip on close, open"),
        ({"log1p": "open,volume"}, "--clip on open;"),
        ({"features": "open"}, "needs close"),
    ],
)
def test_prices_that_cannot_be_recovered_are_refused(build, settings, message):
    with pytest.raises(BarstoreError, match=message):
        barstore.WindowDataset(build(BARS, lookback=2, **settings), relative=True)
