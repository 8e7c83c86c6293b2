"""Batches that a DataLoader's workers lend to the loop, and batches of a ConcatDataset."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate

from barstore import BarstoreError, WindowDataset
from barstore.train.dataset import shared_memory
from markets import minutes


@pytest.fixture(autouse=True)
def every_batch_is_large(monkeypatch):
    monkeypatch.setattr(shared_memory, "_PIPE_BYTES", 64)
    monkeypatch.setattr("barstore.train.dataset.gather._STREAM_BYTES", 0)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"as_dict": True}, {"features": ["b", "close"]}])
@pytest.mark.parametrize("keep_every", [1, 7])
def test_a_batch_that_the_loop_keeps_is_never_overwritten(keyed_store, options, keep_every):
    dataset = WindowDataset(keyed_store, **options)
    batches = enumerate(DataLoader(dataset, 5, num_workers=2))
    kept = [batch for number, batch in batches if number % keep_every == 0]
    assert_same(kept, list(DataLoader(dataset, 5))[::keep_every])
    assert {type(batch) for batch in kept} == {dict if dataset.as_dict else list}


def test_a_worker_uses_its_buffers_again(keyed_store):
    def with_buffer_count(samples):
        batch = default_collate(samples)
        batch[0] *= 2
        batch.append(len(shared_memory.worker_buffers()._buffers))
        return batch

    dataset = WindowDataset(keyed_store)
    batches = DataLoader(dataset, 5, num_workers=1, collate_fn=with_buffer_count)
    for (x, _, buffers), (expected, _) in zip(batches, DataLoader(dataset, 5), strict=True):
        assert_same(x, 2 * expected)
        assert buffers <= 6


def test_a_forked_process_keeps_the_batch_that_its_parent_drops(keyed_store):
    batches = iter(DataLoader(WindowDataset(keyed_store), 5, num_workers=1))
    x, _ = next(batches)
    expected, (wait, go) = x.numpy().copy(), os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(not np.array_equal(x.numpy(), expected))
    del x
    assert sum(1 for _ in batches) > 20
    os.write(go, b"1")
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("options", [{}, {"as_dict": True}, {"relative": True, "lookback": 3}])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_concatenation_is_gathered_as_its_items_would_be_stacked(build, options, workers):
    settings = {"lookback": 4, "min_lookback": 2, "every": 1}
    stores = [build(minutes(A=range(n, 40)), **settings) for n in (1, 9)]
    first, second = (WindowDataset(store, labelled=False, **options) for store in stores)
    both = first + ConcatDataset([Subset(second, [5, -1, 3]), second])
    items = np.random.default_rng(0).integers(-len(both), len(both), (6, 9)).tolist()
    items.append([0, 1])  # nothing of the other parts
    assert both.__getitems__ is not None
    expected = [default_collate([both[item] for item in batch]) for batch in items]
    assert_same(list(DataLoader(both, batch_sampler=items, num_workers=workers)), expected)
    with pytest.raises(BarstoreError, match="no window"):
        both.__getitems__([len(both)])


def test_other_concatenations_are_left_to_torch(keyed_store):
    class Doubled(WindowDataset):
        def __getitem__(self, item):
            return tuple(2 * values for values in super().__getitem__(item))

    class Reversed(ConcatDataset):
        def __getitem__(self, item):
            return super().__getitem__(-1 - item)

    dataset = WindowDataset(keyed_store)
    plain = TensorDataset(*dataset[:3])
    for both in (
        plain + plain,
        dataset + plain,
        Doubled(keyed_store) + dataset,
        Reversed([dataset]),
    ):
        assert both.__getitems__ is None
        assert_same(next(iter(DataLoader(both, 2))), default_collate([both[0], both[1]]))
    assert (dataset + WindowDataset(keyed_store, lookback=2)).__getitems__ is None
