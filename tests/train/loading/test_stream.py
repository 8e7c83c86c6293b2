from itertools import product

import pytest
from torch.utils.data import DataLoader

from barstore import BarstoreError, BarstoreWarning, BlockSampler, WindowStream
from markets import assert_is_from, flat, numbers

SMALL = {"block": 500, "buffer": 2000}


@pytest.mark.parametrize(
    ("ranks", "workers"),
    [
        *[(1, 0), (3, 0), (2, 2)],
        *(pytest.param(*pair, marks=pytest.mark.exhaustive) for pair in product([1, 2, 3], [1, 3])),
    ],
)
@pytest.mark.parametrize("stream_batches", [False, True])
def test_each_window_comes_once_across_workers_and_ranks(dataset, ranks, workers, stream_batches):
    stream_size, loader_size = (16, None) if stream_batches else (None, 16)
    batches = []
    for rank in range(ranks):
        stream = WindowStream(dataset, stream_size, rank=rank, world_size=ranks, **SMALL)
        loaded = list(DataLoader(stream, loader_size, num_workers=workers))
        assert len(stream) == len(loaded if stream_batches else flat(numbers(loaded)))
        batches += loaded
    assert sorted(flat(numbers(batches))) == dataset.indices.tolist() != flat(numbers(batches))
    for batch in batches:
        assert_is_from(dataset.store, batch)


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_epoch_and_position_reach_persistent_workers(dataset, method, workers):
    stream, sampler = WindowStream(dataset, 16, **SMALL), BlockSampler(dataset, 16, **SMALL)
    batches = DataLoader(
        stream, None, num_workers=workers, persistent_workers=True, multiprocessing_context=method
    )
    for start in ((0, 0), (1, 0), (1, 7)):
        stream.set_epoch(*start)
        sampler.set_epoch(*start)
        assert numbers(batches) == numbers(DataLoader(dataset, batch_sampler=sampler))


def test_a_pass_without_set_epoch_is_warned_of(dataset):
    first = numbers(stream := WindowStream(dataset, 64))
    with pytest.warns(BarstoreWarning, match="repeats epoch 0; call set_epoch"):
        assert numbers(stream) == first


def test_what_counts_batches_needs_a_batch_size(dataset):
    with pytest.raises(BarstoreError, match="give the stream a batch_size"):
        WindowStream(dataset).set_epoch(0, 1)
    with pytest.raises(BarstoreError, match="drop_last needs a batch_size"):
        WindowStream(dataset, drop_last=True)
