import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import barstore
from barstore import BarstoreError
from markets import days


@pytest.fixture
def dataset(build):
    closes = np.random.default_rng(0).lognormal(size=(2, 2000))
    store = build(days(A=closes[0], B=closes[1]), lookback=3, valid_from="2030-01-01")
    return barstore.WindowDataset(store, split="train")


def labels(batches):
    return torch.cat([y.cpu() for _, y in batches])


def test_a_dataset_holds_its_splits_labelled_windows(dataset):
    store = dataset.store
    for split in ("train", "valid"):
        own = barstore.WindowDataset(store.path, split)
        expected = store.index[store.index["split"] == split].dropna()
        assert own.indices.tolist() == expected.index.tolist()
        x, y = own[len(own) - 1]
        assert (x.shape, y.shape, x.dtype, y.dtype) == ((3, 1), (), torch.float32, torch.float32)
        assert torch.equal(x, torch.from_numpy(store.windows(expected.index[-1:])[0]))
        assert y == np.float32(expected["label"].iloc[-1])
        with pytest.raises(IndexError):
            own[len(own)]


def test_writing_to_an_item_leaves_the_store_alone(dataset):
    before = dataset[0][0].clone()
    dataset[0][0].zero_()
    assert torch.equal(dataset[0][0], before)


def test_a_dataset_pickles_small_after_it_was_read(dataset):
    x, _ = dataset[5]
    assert len(dataset.store.index) > 3000
    assert len(pickled := pickle.dumps(dataset)) < 1000
    assert torch.equal(pickle.loads(pickled)[5][0], x)


def test_the_loader_equals_a_stock_dataloader_with_a_worker(dataset):
    ours = barstore.loader(dataset, batch_size=500, device="cpu")
    stock = DataLoader(dataset, 500, num_workers=1, multiprocessing_context="spawn")
    assert len(ours) == len(stock)
    for (x, y), (stock_x, stock_y) in zip(ours, stock, strict=True):
        assert torch.equal(x, stock_x)
        assert torch.equal(y, stock_y)


def test_shuffling_is_a_function_of_seed_and_epoch(dataset):
    one, same, other = (barstore.loader(dataset, shuffle=True, seed=seed) for seed in (0, 0, 1))
    first = labels(one)
    assert torch.equal(first, labels(same))
    assert not torch.equal(first, labels(other))
    assert not torch.equal(first, labels(one))
    assert sorted(first.tolist()) == sorted(labels(barstore.loader(dataset)).tolist())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_arrive_on_the_gpu(dataset):
    batches = list(barstore.loader(dataset, device="cuda"))
    assert all(x.is_cuda and y.is_cuda for x, y in batches)
    assert torch.equal(labels(batches), labels(barstore.loader(dataset, device="cpu")))


def test_mistakes_are_explained(dataset):
    with pytest.raises(BarstoreError, match="no labelled window in its test split"):
        barstore.WindowDataset(dataset.store, "test")
    with pytest.raises(BarstoreError, match="one of train, valid, test"):
        barstore.WindowDataset(dataset.store, "validation")
    with pytest.raises(BarstoreError, match="'cuda:99' cannot be used"):
        barstore.loader(dataset, device="cuda:99")
