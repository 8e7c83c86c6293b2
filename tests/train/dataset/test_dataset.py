import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate, random_split

import barstore
from barstore import BarstoreError, BarstoreWarning, WindowDataset
from barstore.train.dataset import selection, shared_memory
from markets import assert_is_from, flat, minutes, numbers


def test_a_dataset_holds_its_splits_labelled_windows(keyed_store):
    store = keyed_store
    for split in ("train", "valid"):
        dataset = WindowDataset(store.path, split)
        expected = store.index[store.index["split"] == split].dropna()
        assert dataset.indices.tolist() == expected.index.tolist()
        x, y = dataset[len(dataset) - 1]
        assert (x.shape, y.shape, x.dtype, y.dtype) == ((6, 3), (), torch.float32, torch.float32)
        assert_array_equal(x, store.windows(expected.index[-1:])[0])
        assert y == np.float32(expected["label"].iloc[-1])
        assert torch.equal(dataset[-1][0], x)


@pytest.mark.parametrize(
    ("options", "query"),
    [
        ({"split": "all", "labelled": False}, "time == time"),
        ({"split": "purged"}, "split == 'purged'"),
        ({"split": "valid", "labelled": False}, "split == 'valid'"),
        (
            {"split": "all", "start": "2024-04-02", "end": "2024-05-14"},
            "'2024-04-02' <= date <= '2024-05-14' and label == label",
        ),
        (
            {"instruments": ["000005", "000001"], "labelled": False},
            "split == 'train' and instrument in ['000001', '000005']",
        ),
    ],
)
def test_filters_choose_the_same_windows_as_a_query(keyed_store, options, query, monkeypatch):
    monkeypatch.setattr(selection, "_WINDOWS_AT_ONCE", 50)
    dataset = WindowDataset(keyed_store, as_dict=True, **options)
    assert dataset.indices.tolist() == keyed_store.index.query(query).index.tolist()
    assert_is_from(keyed_store, dataset[:])


def test_a_label_that_ends_exactly_at_the_limit_is_left_out(build):
    store = build(minutes(A=[1, 2, 3, 4]), lookback=1, every=1)
    second_exit = int(store.entries.exit_time.view(np.int64)[1])
    for limit, expected in ((second_exit, [0]), (second_exit + 1, [0, 1])):
        chosen = selection.WindowFilter(labelled_at=store.horizons[:1], exit_before=limit).select(
            store
        )
        assert chosen.numbers().tolist() == expected


@pytest.mark.parametrize("cache", ["none", "ram"])
def test_fewer_features_and_bars_are_cut_from_the_whole_window(keyed_store, cache):
    dataset = WindowDataset(keyed_store, features=["b", "close"], lookback=4)
    expected = keyed_store.windows(dataset.indices)[:, 2:, [2, 0]]
    assert dataset.features == ["b", "close"]
    assert_array_equal(dataset[7][0], expected[7])
    for batches in (DataLoader(dataset, 50), barstore.loader(dataset, 50, cache=cache)):
        assert_array_equal(torch.cat([x.cpu() for x, _ in batches]), expected)


def test_writing_to_an_item_or_a_batch_leaves_the_store_alone(dataset):
    for item in (0, [0], slice(0, 3)):
        before = dataset[item]["x"].clone()
        dataset[item]["x"].zero_()
        assert torch.equal(dataset[item]["x"], before)


def test_a_dataset_pickles_small_after_it_was_read(build):
    store = build(minutes(**{f"name{n}": [1, 2, 3, 4] for n in range(3000)}), lookback=2, every=1)
    dataset = WindowDataset(store, instruments=store.instruments[::2])
    x, _ = next(iter(DataLoader(dataset, 100)))
    assert len(dataset.indices) == len(store.index) // 3
    assert len(pickled := pickle.dumps(dataset)) < 2000
    assert torch.equal(pickle.loads(pickled)[:100][0], x)


def test_a_split_takes_no_memory_for_each_window(build):
    dataset = WindowDataset(build(minutes(A=np.arange(1, 100_001)), lookback=2, every=1))
    assert len(pickle.dumps(dataset.selection)) < 1000
    assert dataset.indices.tolist() == list(range(99_998))


@pytest.mark.parametrize("as_dict", [False, True])
def test_the_default_collate_takes_the_batch_whole_and_gives_what_stacking_would(
    keyed_store, as_dict
):
    dataset, items = WindowDataset(keyed_store, as_dict=as_dict), [5, 0, 5, -1]
    samples = dataset.__getitems__(items)
    batch, stacked = default_collate(samples), default_collate([dataset[n] for n in items])
    assert samples.untouched
    assert type(batch) is type(stacked)
    torch.testing.assert_close(batch, stacked, rtol=0, atol=0)


def sorting(samples):
    samples.sort(key=lambda sample: -sample["index"])
    return default_collate(samples)


def changing_the_first(samples):
    samples[0]["index"] = torch.tensor(-1)
    return default_collate(samples)


@pytest.mark.parametrize(
    ("collate_fn", "expected"),
    [
        (sorting, [2, 1, 0]),
        (changing_the_first, [-1, 1, 2]),
        (lambda samples: default_collate(samples[1:]), [1, 2]),
        (lambda samples: default_collate([samples[0]]), [0]),
        (lambda samples: default_collate(samples + samples), [0, 1, 2] * 2),
        (lambda samples: default_collate(copy.copy(samples)), [0, 1, 2]),
        (lambda samples: default_collate([one for one in samples if one["index"]]), [1, 2]),
    ],
)
def test_a_users_collate_gets_a_list_of_samples(keyed_store, collate_fn, expected):
    dataset = WindowDataset(keyed_store, labelled=False, as_dict=True)
    assert next(iter(DataLoader(dataset, 3, collate_fn=collate_fn)))["index"].tolist() == expected


def test_samples_can_be_unzipped_and_sent_from_a_worker(keyed_store):
    dataset = WindowDataset(keyed_store)
    samples = next(iter(DataLoader(dataset, 4, collate_fn=lambda samples: samples, num_workers=1)))
    xs, ys = zip(*samples, strict=True)
    assert type(samples) is list
    torch.testing.assert_close((torch.stack(xs), torch.stack(ys)), dataset[:4], rtol=0, atol=0)


def test_a_subclass_keeps_its_own_getitem(keyed_store):
    class Doubled(WindowDataset):
        def __getitem__(self, item):
            x, y = super().__getitem__(item)
            return 2 * x, y

    x, _ = next(iter(DataLoader(Doubled(keyed_store), 4)))
    assert torch.equal(x, 2 * WindowDataset(keyed_store)[:4][0])
    x, _ = next(iter(barstore.WindowStream(Subset(Doubled(keyed_store), [3]), 4)))
    assert torch.equal(x, 2 * WindowDataset(keyed_store)[[3]][0])
    with pytest.warns(BarstoreWarning, match="Doubled.__getitem__"):
        barstore.loader(Doubled(keyed_store))


def test_subsets_work_with_either_loader(dataset):
    part, _ = random_split(dataset, [0.3, 0.7], torch.Generator().manual_seed(0))
    nested = Subset(part, range(10, 40))
    for subset, items in ((part, part.indices), (nested, part.indices[10:40])):
        for batches in (DataLoader(subset, 16), barstore.loader(subset, 16)):
            assert flat(numbers(batches)) == dataset.indices[items].tolist()
    both = DataLoader(ConcatDataset([dataset, dataset]), 64)
    assert flat(numbers(both)) == dataset.indices.tolist() * 2


@pytest.mark.parametrize(
    ("method", "workers"),
    [("fork", 2), ("spawn", 1), pytest.param("forkserver", 2, marks=pytest.mark.exhaustive)],
)
def test_workers_give_the_same_batches(dataset, method, workers):
    dataset[:10]  # its maps and buffers now exist
    batches = list(DataLoader(dataset, 32, num_workers=workers, multiprocessing_context=method))
    assert flat(numbers(batches)) == dataset.indices.tolist()
    for batch in batches:
        assert_is_from(dataset.store, batch)


def test_workers_warn_before_they_fill_shared_memory(dataset, monkeypatch):
    monkeypatch.setattr(shared_memory, "_shared_memory_bytes", lambda: 1000)
    monkeypatch.setattr(shared_memory, "_PIPE_BYTES", 0)
    strict = DataLoader(
        dataset, 32, num_workers=1, worker_init_fn=lambda _: warnings.simplefilter("error")
    )
    with pytest.raises(BarstoreWarning, match=r"which has 1\.0 kB; use barstore\.loader"):
        next(iter(strict))


@pytest.mark.parametrize("item", [10**6, -(10**6), 0.5, "a", None, [0, 10**6], [[0]], 2**70])
def test_a_bad_index_is_refused(dataset, item):
    with pytest.raises(BarstoreError) as refusal:
        dataset[item]
    assert isinstance(refusal.value, IndexError)


def test_the_last_index_is_the_length_less_one(dataset):
    assert len(list(dataset)) == len(dataset)
    with pytest.raises(IndexError, match=f"no window {len(dataset)}; they run from 0 to"):
        next(iter(DataLoader(Subset(dataset, [len(dataset)]))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no labelled window in its test split.*--test-from"),
        ({"split": "validation"}, "one of train, valid, test"),
        ({"features": ["close", "c"]}, "no feature 'c'; choose from close, a, b"),
        ({"features": []}, "features must be one or more names"),
        ({"instruments": ["1"]}, "no instrument '1'; choose from 000000"),
        ({"instruments": [1]}, "as text"),
        ({"lookback": 7}, "lookback must be at most 6, not 7"),
        ({"start": "2030-01-01"}, "from 2030-01-01 to its end; its days run from 2024-03-0"),
        ({"start": "2024-04-02", "end": "2024-04-01"}, "from 2024-04-02 to 2024-04-01"),
        ({"start": "soon"}, "start must be a whole day"),
        ({"split": "valid", "start": "2024-05-24"}, "pass labelled=False"),
        ({"instruments": ["000006"], "end": "2024-03-15"}, "for these instruments"),
    ],
)
def test_mistakes_are_explained(keyed_store, options, message):
    with pytest.raises(BarstoreError, match=message):
        WindowDataset(keyed_store, **options)
