import pytest
from torch.utils.data import DataLoader

from barstore import BarstoreError, BarstoreWarning, BlockSampler, WindowStream
from markets import assert_is_from, flat, numbers

SMALL = {"block": 500, "buffer": 2000}


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize(("ours", "theirs"), [(None, 16), (16, None)])
def test_each_window_comes_once_across_workers_and_ranks(dataset, ranks, workers, ours, theirs):
    batches = []
    for rank in range(ranks):
        stream = WindowStream(dataset, ours, rank=rank, world_size=ranks, **SMALL)
        own = list(DataLoader(stream, theirs, num_workers=workers))
        assert len(stream) == (len(own) if ours else len(flat(numbers(own))))
        batches += own
    assert sorted(flat(numbers(batches))) == dataset.indices.tolist() != flat(numbers(batches))
    for batch in batches:
        assert_is_from(dataset.store, batch)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_epoch_and_position_reach_persistent_workers(dataset, method):
    stream, sampler = WindowStream(dataset, 16, **SMALL), BlockSampler(dataset, 16, **SMALL)
    batches = DataLoader(
        stream, None, num_workers=2, persistent_workers=True, multiprocessing_context=method
    )
    for place in ((0, 0), (1, 0), (1, 7)):
        stream.set_epoch(*place)
        sampler.set_epoch(*place)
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
