import json
import mmap
import threading
from functools import partial
from itertools import islice, product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader, Subset

import barstore
from barstore import (
    BarstoreError,
    BlockSampler,
    DaySampler,
    OrderedSampler,
    ShuffledSampler,
    WeightedSampler,
)
from barstore.store import page_cache
from barstore.train.dataset import window_dataset as dataset_module
from barstore.train.sampling import permutations, weights
from markets import days, flat, numbers

SIZED = {
    "ordered": OrderedSampler,
    "shuffled": ShuffledSampler,
    "blocks": partial(BlockSampler, block=500, buffer=2000),
}
UNWEIGHTED = {name: partial(kind, batch_size=16) for name, kind in SIZED.items()} | {
    "days": DaySampler,
    "times": partial(DaySampler, by_time=True),
}
SAMPLERS = UNWEIGHTED | {
    "weighted": lambda dataset, **settings: WeightedSampler(
        dataset, 16, weights=np.arange(len(dataset)), **settings
    )
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(dataset_module, "_ITEMS_AT_ONCE", 100)


@pytest.mark.parametrize("kind", UNWEIGHTED)
@pytest.mark.parametrize(
    ("ranks", "workers"),
    [
        *[(1, None), (2, None), (3, None), (1, 0), (2, 0), (3, 0), (1, 2)],
        *(pytest.param(*pair, marks=pytest.mark.exhaustive) for pair in product([1, 2, 3], [1, 3])),
    ],
)
def test_each_window_comes_once_an_epoch(dataset, kind, ranks, workers):
    """`workers` is None for barstore's loader, and otherwise is given to torch's."""
    seen = []
    for rank in range(ranks):
        sampler = UNWEIGHTED[kind](dataset, rank=rank, world_size=ranks)
        if workers is None:
            batches = barstore.loader(dataset, sampler=sampler)
        else:
            batches = DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
        windows = numbers(batches)
        assert len(windows) == len(batches)
        seen += flat(windows)
    assert sorted(seen) == dataset.indices.tolist()


@pytest.mark.parametrize("kind", SIZED)
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_ranks_take_equally_many_steps_without_repeating_a_window(dataset, kind, ranks):
    for count in range(1, 40):
        subset = Subset(dataset, range(count))
        by_rank = [list(SIZED[kind](subset, 3, rank=n, world_size=ranks)) for n in range(ranks)]
        assert sorted(flat(flat(by_rank))) == list(range(count))
        assert {len(batch) for batch in flat(by_rank)} <= {1, 2, 3}
        assert len(set(map(len, by_rank))) == (1 if count >= ranks else 2)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_drop_last_leaves_every_rank_the_same_steps(dataset, kind):
    by_rank = [
        list(SAMPLERS[kind](dataset, rank=n, world_size=5, drop_last=True)) for n in range(5)
    ]
    assert len(set(map(len, by_rank))) == 1
    assert len(by_rank[0]) == len(SAMPLERS[kind](dataset, world_size=5)) - 1
    assert kind in ("days", "times") or {len(batch) for batch in flat(by_rank)} == {16}


@pytest.mark.parametrize("kind", ["shuffled", "weighted"])
def test_two_ranks_see_what_one_would_at_twice_the_batch(dataset, kind):
    halves = [flat(SAMPLERS[kind](dataset, rank=rank, world_size=2)) for rank in (0, 1)]
    order = flat(SAMPLERS[kind](dataset))
    assert halves == [order[::2], order[1::2]]


@pytest.mark.parametrize("kind", sorted(SAMPLERS.keys() - {"ordered"}))
def test_the_order_is_a_function_of_seed_and_epoch(dataset, kind):
    one, same, other = (SAMPLERS[kind](dataset, seed=seed) for seed in (0, 0, 1))
    first, second = list(one), list(one)
    same.set_epoch(1)
    assert list(same) == second != first != list(other)


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("done", [0, 1, 7, "all", "all and the loop's end"])
def test_a_resumed_run_equals_an_uninterrupted_one(dataset, kind, done):
    def new_loader():
        return barstore.loader(
            dataset, sampler=SAMPLERS[kind](dataset, rank=1, world_size=2, seed=3)
        )

    straight, interrupted, resumed = new_loader(), new_loader(), new_loader()
    expected = [numbers(straight) for _ in range(3)]
    seen = [numbers(interrupted)]
    count = {"all": len(straight), "all and the loop's end": None}.get(done, done)
    seen.append(numbers(islice(interrupted, count)))
    state = json.loads(json.dumps(interrupted.state_dict()))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    for epoch in range(state["epoch"], 3):
        resumed.set_epoch(epoch)
        seen.append(numbers(resumed))
    assert flat(seen) == flat(expected)


def test_a_stock_loader_resumes_from_the_batches_that_its_loop_counted(dataset):
    expected = numbers(DataLoader(dataset, batch_sampler=ShuffledSampler(dataset, 16)))
    sampler = ShuffledSampler(dataset, 16)
    batches = DataLoader(dataset, batch_sampler=sampler, num_workers=2, persistent_workers=True)
    seen = numbers(islice(batches, 5))
    sampler.set_epoch(0, position=5)
    assert seen + numbers(batches) == expected


def test_a_state_of_other_settings_is_refused_with_both_sides(dataset):
    state = ShuffledSampler(dataset, 16).state_dict()
    for other, message in (
        (ShuffledSampler(dataset, 32), "batch_size 16, and this has 32"),
        (ShuffledSampler(dataset, 16, seed=1), "seed 0, and this has 1"),
        (ShuffledSampler(dataset, 16, world_size=2), "world_size 1, and this has 2"),
        (OrderedSampler(dataset, 16), "'ShuffledSampler', and this has 'OrderedSampler'"),
        (ShuffledSampler(Subset(dataset, range(len(dataset))[::-1]), 16), "with windows"),
    ):
        with pytest.raises(BarstoreError, match=message):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("kind", "changed"),
    [
        ("weighted", {"draws": 99}),
        ("weighted", {"weights": [2, 1]}),
        ("blocks", {"block": 400}),
        ("blocks", {"buffer": 4000}),
        ("days", {"shuffle": False}),
        ("days", {"by_time": True}),
    ],
)
def test_a_state_holds_each_samplers_own_arguments(dataset, kind, changed):
    make = partial(WeightedSampler, weights=[1, 2]) if kind == "weighted" else SAMPLERS[kind]
    pair = Subset(dataset, [0, 1])
    with pytest.raises(BarstoreError, match=f"saved with {next(iter(changed))}"):
        make(pair, **changed).load_state_dict(make(pair).state_dict())


def test_one_ranks_state_resumes_every_rank(dataset):
    first, second = (ShuffledSampler(dataset, 16, rank=rank, world_size=2) for rank in (0, 1))
    expected = list(second)
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert list(second) == expected[3:]


@pytest.mark.parametrize("count", [2, 3, 16, 17, 1000, 99_991])
def test_the_computed_shuffle_is_a_permutation_whose_parts_agree(count, monkeypatch):
    monkeypatch.setattr(permutations, "MAX_LISTED_ITEMS", 0)
    order = permutations.shuffled(count, 0, 0)
    items = order(range(count))
    assert sorted(items) == list(range(count))
    assert order(range(1, count, 3)).tolist() == items[1::3].tolist()


def test_the_computed_shuffle_is_well_mixed():
    count = 2 * permutations.MAX_LISTED_ITEMS + 1
    items, later = (permutations.shuffled(count, 0, epoch)(range(count)) for epoch in (0, 1))
    for other in (np.arange(count), np.roll(items, 1), np.roll(items, 1449), later):
        counts = np.bincount(items * 32 // count * 32 + other * 32 // count, minlength=1024)
        assert ((counts - count / 1024) ** 2).sum() / (count / 1024) < 1150  # chi-squared, 961 df


@pytest.mark.parametrize(("by_time", "column"), [(False, "date"), (True, "time")])
def test_a_day_batch_is_one_whole_day(dataset, by_time, column):
    mixed = Subset(dataset, np.random.default_rng(0).permutation(len(dataset)))
    groups = dataset.store.index.iloc[dataset.indices].groupby(column).groups.values()
    for windows in (dataset, mixed):
        sampler = DaySampler(windows, shuffle=False, by_time=by_time)
        batches = numbers(DataLoader(windows, batch_sampler=sampler))
        assert [sorted(batch) for batch in batches] == [list(group) for group in groups]


def test_windows_are_drawn_by_their_weight(dataset):
    given = torch.zeros(len(dataset))
    given[[0, 5, 9]] = torch.tensor([1.0, 3.0, 6.0])
    drawn = flat(WeightedSampler(dataset, 1000, weights=given, draws=100_000))
    assert set(drawn) == {0, 5, 9}
    assert_allclose(np.bincount(drawn)[[0, 5, 9]] / 100_000, [0.1, 0.3, 0.6], atol=0.005)


def test_weights_work_beyond_two_to_the_24_windows():
    count = 2**24 + 1000
    given = np.ones(count, np.float32)
    given[-1] = count - 1
    drawn = permutations.drawn(weights.cumulative_probabilities(given, count), 0, 0)(range(400_000))
    assert np.mean(drawn == count - 1) == pytest.approx(0.5, abs=0.005)
    assert 3 < np.count_nonzero((drawn >= 2**24) & (drawn < count - 1)) < 25  # 12 on average


def test_recency_halves_by_trading_days(dataset):
    dates = dataset.store.index["date"]
    day = dates.rank(method="dense").to_numpy()[dataset.indices]
    assert_allclose(barstore.recency_weights(dataset, 5), 0.5 ** ((day.max() - day) / 5))


def test_balance_gives_each_class_the_same_weight(keyed_store):
    dataset = barstore.WindowDataset(keyed_store, labelled=False)
    labels = keyed_store.index["label"].to_numpy()[dataset.indices]
    given = barstore.balanced_weights(dataset, [-0.5, 3])
    classes = [labels <= -0.5, (labels > -0.5) & (labels <= 3), labels > 3, np.isnan(labels)]
    assert_allclose([given[members].sum() for members in classes], [1, 1, 1, 0])


def test_balance_counts_a_flat_label_as_down(build):
    dataset = barstore.WindowDataset(build(days(A=[2, 1, 1, 2]), lookback=1))
    assert barstore.balanced_weights(dataset).tolist() == [0.5, 0.5, 1]


def test_blocks_are_read_a_buffer_at_a_time_and_hinted_first(dataset, monkeypatch):
    events = []
    for name in ("fetch", "release"):
        monkeypatch.setattr(
            page_cache.PageCacheHints,
            name,
            lambda _, first, stop, name=name: events.append((name, first // 500)),
        )
    blocks = dataset.store.table["start"].to_numpy()[dataset.indices] * 12 // 500
    order = []
    for [item] in BlockSampler(dataset, 1, block=500, buffer=2000):
        assert ("fetch", blocks[item]) in events
        assert ("release", blocks[item]) not in events
        order.append(blocks[item])
    fetched = [block for name, block in events if name == "fetch"]
    assert sorted(fetched) == sorted(set(blocks))
    assert len(events) - len(fetched) >= len(fetched) - 8
    open_blocks = [len(set(order[:n]) & set(order[n:])) for n in range(len(order))]
    assert max(open_blocks) == 4
    assert np.mean(np.diff(order) != 0) > 0.5


@pytest.mark.skipif(not hasattr(mmap, "MADV_WILLNEED"), reason="needs madvise")
def test_the_kernel_accepts_the_hints_and_the_data_stays(dataset, monkeypatch):
    libc, calls = page_cache._libc(), []

    class Spy:
        def madvise(self, address, length, advice):
            calls.append((advice, libc.madvise(address, length, advice)))

    monkeypatch.setattr(page_cache, "_libc", Spy)
    before = dataset[:]["x"].clone()
    list(SAMPLERS["blocks"](dataset))
    for advice in (mmap.MADV_WILLNEED, mmap.MADV_DONTNEED):
        assert {result for given, result in calls if given == advice} == {0}
    assert torch.equal(dataset[:]["x"], before)


def test_leaving_a_block_sampler_early_leaks_no_thread(dataset):
    before = threading.enumerate()
    for _ in SAMPLERS["blocks"](dataset):
        assert threading.enumerate() != before
        break
    assert threading.enumerate() == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: ShuffledSampler(d, 0), "batch_size must be a whole number of at least 1"),
        (lambda d: ShuffledSampler(d, rank=1), "rank 1 is not among the 1 of world_size"),
        (lambda d: ShuffledSampler(d, worldsize=2), "did you mean 'world_size'"),
        (lambda d: ShuffledSampler(d, 10**6, drop_last=True), "drop_last leaves no batch"),
        (lambda d: ShuffledSampler([1, 2]), "not a list"),
        (lambda d: ShuffledSampler(Subset(d, [])), "holds no window"),
        (lambda d: ShuffledSampler(d).set_epoch(0, 5), "position must be at most 1"),
        (lambda d: ShuffledSampler(d).load_state_dict({}), "use state_dict"),
        (lambda d: next(iter(DataLoader(d, sampler=ShuffledSampler(d)))), "as batch_sampler"),
        (lambda d: WeightedSampler(d, weights=[1, 2]), r"shape \(2,\)"),
        (lambda d: WeightedSampler(d, weights=["1"] * len(d)), "must be numbers"),
        (lambda d: WeightedSampler(d, weights=[0] * len(d)), "every weight is 0"),
        (lambda d: WeightedSampler(d, weights=[-1] * len(d)), "weight 0 is -1"),
        (lambda d: WeightedSampler(d, weights=[np.nan] * len(d)), "weight 0 is nan"),
        (lambda d: barstore.balanced_weights(d, [1, 0]), "edges must be rising"),
        (lambda d: barstore.recency_weights(d, 0), "half_life must be a number"),
        (lambda d: BlockSampler(d, buffer="1MB"), "to the buffer"),
    ],
)
def test_mistakes_are_explained(dataset, make, message):
    with pytest.raises(BarstoreError, match=message):
        make(dataset)
