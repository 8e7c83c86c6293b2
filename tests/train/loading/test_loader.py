"""Every test that takes `device` runs on CUDA too, where there is a GPU."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import weakref
from functools import partial
from itertools import count, islice

import pytest
import torch
from torch.utils.data import DataLoader

import barstore
from barstore import BarstoreError
from barstore.store import page_cache
from barstore.train.dataset import gather
from barstore.train.dataset.batch import Batch
from barstore.train.dataset.buffers import Buffers
from barstore.train.loading.to_device import CudaTransfer, Transfer
from markets import assert_is_from, days, flat, numbers, write


@pytest.mark.parametrize("threads", [0, 1, 3])
@pytest.mark.parametrize("cache", ["auto", "none", "ram", "device"])
def test_batches_are_the_same_however_they_are_made(dataset, device, threads, cache):
    loader = barstore.loader(dataset, 9, shuffle=True, device=device, threads=threads, cache=cache)
    stock = DataLoader(dataset, batch_sampler=barstore.ShuffledSampler(dataset, 9))
    for batch, expected in zip(loader, stock, strict=True):
        assert {values.device.type for values in batch.values()} == {device}
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("augment", [None, barstore.Augment(jitter=1, mixup=1)])
@pytest.mark.parametrize("min_lookback", [None, 1])
def test_users_get_plain_tuples_or_dicts_of_what_named_batches_hold(build, min_lookback, augment):
    store = build(days(A=range(1, 9)), lookback=3, min_lookback=min_lookback)
    tuples, dicts, named = (
        barstore.loader(barstore.WindowDataset(store, as_dict=as_dict), augment=augment)
        for as_dict in (False, True, False)
    )
    [as_tuple], [as_dict], [batch] = tuples, dicts, named.named_batches()
    keys = ["x", "labels", "mask"] if min_lookback else ["x", "labels"]
    assert (type(as_tuple), type(as_dict), type(batch)) == (tuple, dict, Batch)
    assert list(as_dict) == [*keys, "index", "day", "instrument"]
    assert (batch.mask is None) == (min_lookback is None)
    expected = [batch.x, batch.target, batch.mask][: len(keys)]
    torch.testing.assert_close(as_tuple, expected, rtol=0, atol=0)
    torch.testing.assert_close([as_dict[key] for key in keys], expected, rtol=0, atol=0)
    assert named.state_dict() == tuples.state_dict()


def test_the_default_is_512_windows_in_order_as_pairs(keyed_store):
    dataset = barstore.WindowDataset(keyed_store, "all")
    [(x, y), (rest, _)] = barstore.loader(dataset)
    assert (x.shape, y.shape, len(rest)) == ((512, 6, 3), (512,), len(dataset) - 512)
    assert torch.equal(x.cpu(), dataset[:512][0])


@pytest.mark.parametrize("pin_memory", [True, False])
def test_a_kept_batch_is_never_overwritten(dataset, device, pin_memory):
    loader = barstore.loader(dataset, 4, device=device, cache="none", pin_memory=pin_memory)
    for batch in list(loader) + list(loader):
        assert_is_from(dataset.store, batch)


@pytest.mark.parametrize(
    "keep", [lambda x: x[1:, 0], torch.detach, torch.Tensor.numpy, lambda x: x.numpy()[0].T]
)
def test_a_view_or_an_array_of_a_batch_is_never_overwritten(dataset, keep):
    for loader in (barstore.loader(dataset, 4, device="cpu"), DataLoader(dataset, 4)):
        kept = [(keep(batch["x"]), keep(batch["x"].clone())) for batch in loader]
        assert all((view == copy).all() for view, copy in kept)


def test_buffers_are_reused_and_only_a_few_are_kept(dataset, monkeypatch):
    made, allocate = [], Buffers._allocate
    monkeypatch.setattr(Buffers, "_allocate", lambda *args: made.append(1) or allocate(*args))
    loader = barstore.loader(dataset, 1, device="cpu", threads=2, prefetch=3)
    assert sum(1 for _ in range(3) for _ in loader) > 1000
    assert len(made) <= 8
    list(loader)
    assert len(dataset.buffers._free) <= 8


@pytest.mark.parametrize("threads", [0, 2])
def test_an_error_in_a_thread_reaches_the_caller_in_its_turn(dataset, device, threads, monkeypatch):
    original, before = gather.WindowGatherer.gather, threading.enumerate()

    def failing(self, located, buffers):
        if dataset.indices[50] in located["index"]:
            raise OSError("the disk is gone")
        return original(self, located, buffers)

    monkeypatch.setattr(gather.WindowGatherer, "gather", failing)
    loader = barstore.loader(dataset, 10, device=device, threads=threads)
    with pytest.raises(OSError, match="the disk is gone"):
        list(loader)
    assert loader.state_dict()["position"] == 5
    assert threading.enumerate() == before


@pytest.mark.parametrize("kind", [barstore.ShuffledSampler, barstore.BlockSampler])
def test_leaving_a_loop_early_leaks_no_thread(dataset, device, kind):
    before = threading.enumerate()
    loader = barstore.loader(dataset, sampler=kind(dataset, 4), device=device)
    for _ in loader:
        assert len(threading.enumerate()) > len(before)
        break
    assert threading.enumerate() == before
    with pytest.raises(KeyboardInterrupt):
        for _ in barstore.watch(loader, quiet=True):
            raise KeyboardInterrupt
    assert threading.enumerate() == before
    assert sorted(flat(numbers(loader))) == dataset.indices.tolist()


def test_a_loop_that_is_collected_on_a_reading_thread_ends(dataset, monkeypatch):
    held, fetch, before = [], page_cache.PageCacheHints.fetch, threading.enumerate()
    dropped, calls = threading.Event(), count()

    def collecting(*args):
        if next(calls) > 60 and dropped.wait(60):
            held.clear()
        fetch(*args)

    monkeypatch.setattr(page_cache.PageCacheHints, "fetch", collecting)
    sampler = barstore.BlockSampler(dataset, 1, block=100, buffer=200)
    next(batches := iter(barstore.loader(dataset, sampler=sampler, prefetch=400)))
    held.append(batches)
    del batches
    dropped.set()
    for thread in set(threading.enumerate()) - set(before):
        thread.join(60)
    assert (held, threading.enumerate()) == ([], before)


def test_a_program_exits_cleanly_in_the_middle_of_an_epoch(keyed_store):
    program = (
        "import barstore, sys, torch\n"
        "threads = torch.get_num_threads()\n"
        "dataset = barstore.WindowDataset(sys.argv[1])\n"
        "sampler = barstore.BlockSampler(dataset, 1, block=100, buffer=400)\n"
        "next(batches := iter(barstore.loader(dataset, sampler=sampler, prefetch=400)))\n"
        "assert torch.get_num_threads() == threads\n"
    )
    command = [sys.executable, "-c", program, keyed_store.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_loader_pickles_without_its_rows_and_keeps_its_place(dataset):
    list(loader := barstore.loader(dataset, 50, shuffle=True, cache="ram"))
    pickled = pickle.dumps(loader)
    assert len(pickled) < 2000
    assert numbers(pickle.loads(pickled)) == numbers(loader)


def test_loading_leaves_the_global_generator_alone(dataset):
    before = torch.get_rng_state()
    list(barstore.loader(dataset, 50, shuffle=True, augment=barstore.Augment(jitter=1, mixup=1)))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_cache_is_freed_with_its_loader(keyed_store, device):
    dataset = barstore.WindowDataset(keyed_store, features="a,close,b")  # no other test's cache
    list(loader := barstore.loader(dataset, 50, device=device, cache="device"))
    cache = weakref.ref(loader.gatherer._rows)
    assert any(cache() is rows for rows in gather._caches.values())
    del loader
    assert cache() is None


def test_loaders_of_one_store_share_one_cache(keyed_store, device):
    train, valid = (
        barstore.loader(barstore.WindowDataset(keyed_store, split), device=device, cache="device")
        for split in ("train", "valid")
    )
    assert train.gatherer._rows is valid.gatherer._rows
    assert train.gatherer._rows.data_ptr() != keyed_store.rows.ctypes.data
    assert valid.gatherer.device.type == device


def test_loaders_of_different_features_have_their_own_caches(keyed_store, device, monkeypatch):
    monkeypatch.setattr(gather, "_COPY_BYTES", 100)  # so that a cache is filled in many parts
    datasets = [barstore.WindowDataset(keyed_store, features=name) for name in ("a", "b")]
    loaders = [barstore.loader(each, 999, device=device, cache="device") for each in datasets]
    for dataset, [(x, _)] in zip(datasets, loaders, strict=True):
        assert torch.equal(x.cpu(), dataset[:][0])


@pytest.mark.parametrize(("free_per_byte", "is_cached"), [(3.9, False), (4, True)])
def test_auto_caches_rows_that_take_a_quarter_of_a_gpus_free_memory(
    keyed_store, monkeypatch, free_per_byte, is_cached
):
    monkeypatch.setattr(gather, "_free_bytes", lambda _: free_per_byte * keyed_store.rows.nbytes)
    monkeypatch.setattr(torch, "empty", lambda shape, **_: torch.zeros(shape))
    rows = gather.cached_rows(keyed_store, None, "auto", torch.device("cuda", 99))
    assert (rows is not None) == is_cached


def test_a_cache_that_does_not_fit_is_refused_unless_it_is_auto(dataset, device, monkeypatch):
    monkeypatch.setattr(gather, "_free_bytes", lambda device: 1000)
    assert barstore.loader(dataset, device=device).gatherer.device.type == "cpu"
    with pytest.raises(BarstoreError, match=r"has 1\.0 kB free; use cache='none'"):
        barstore.loader(dataset, device=device, cache="device")


def test_a_buffer_is_not_reused_until_its_copy_has_finished(monkeypatch):
    """With stand-ins for CUDA's stream and event, so that this much runs everywhere."""
    buffers, log = Buffers(), []

    class Fake:
        def __init__(self, *_, **__):
            self.wait_stream = self.record = lambda stream: None

        def synchronize(self):
            log.append(len(buffers._free[3,]))

    for name in ("Stream", "Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Fake)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    sent = CudaTransfer(torch.device("meta")).send(
        lambda: Batch(buffers.empty(2, 3), torch.zeros(2))
    )
    assert (sent.x.is_meta, log, len(buffers._free[3,])) == (True, [0], 1)


@pytest.fixture
def private_store(build):
    """A store that a test may damage."""
    return build(days(A=range(1, 200)), lookback=2)


def test_a_rebuilt_store_finishes_the_epoch_as_it_was_and_refuses_the_next(private_store, tmp_path):
    dataset = barstore.WindowDataset(private_store, as_dict=True)
    batches = iter(loader := barstore.loader(dataset, 1))
    next(batches)
    source = write(days(A=range(200, 1, -1)), tmp_path / "new.parquet")
    barstore.build(source, private_store.path, lookback=2, overwrite=True)
    for batch in batches:
        assert_is_from(private_store, batch)
    spawned = DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")
    for again in (loader, spawned, barstore.WindowStream(dataset)):
        with pytest.raises(BarstoreError, match="was replaced while in use"):
            next(iter(again))


@pytest.mark.parametrize("closes", [range(200, 1, -1), range(1, 100)])
def test_a_store_that_is_copied_over_is_never_read_as_a_mix(private_store, build, closes):
    dataset, other = barstore.WindowDataset(private_store), build(days(A=closes), lookback=2)
    for batches in (barstore.loader(dataset, 1), DataLoader(dataset)):
        list(islice(batches, 3))
    next(started := iter(barstore.loader(dataset, 1, threads=0)))
    shutil.copyfile(other.path / "windows.f32", private_store.path / "windows.f32")
    for read in (partial(list, started), partial(list, DataLoader(dataset)), lambda: dataset[0]):
        with pytest.raises(BarstoreError, match="while in use"):
            read()


def test_a_store_that_is_copied_over_is_noticed_before_the_epoch_ends(private_store, build):
    other = build(days(A=range(200, 1, -1)), lookback=2)
    next(batches := iter(barstore.loader(barstore.WindowDataset(private_store), 1, threads=0)))
    shutil.copyfile(other.path / "windows.f32", private_store.path / "windows.f32")
    time.sleep(0.11)
    with pytest.raises(BarstoreError, match="while in use"):
        next(batches)


def test_a_store_that_is_touched_or_deleted_can_still_be_loaded(private_store):
    dataset = barstore.WindowDataset(private_store, as_dict=True)
    loader = barstore.loader(dataset, sampler=barstore.BlockSampler(dataset))
    for path in private_store.path.iterdir():
        os.utime(path, (1, 1))
    assert_is_from(private_store, next(iter(loader)))
    shutil.rmtree(private_store.path)
    assert_is_from(private_store, next(iter(loader)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "'cuda:99' cannot be used"),
        ({"device": 99}, "'cuda:99' cannot be used"),
        ({"shuffle": "False"}, "shuffle must be True or False"),
        ({"drop_last": True}, "drop_last belongs to a sampler"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"cache": "gpu"}, "cache must be one of auto, device, ram, none"),
        ({"threads": -1}, "threads must be"),
        ({"num_workers": 2}, "unknown setting 'num_workers'; use threads"),
        ({"sampler": [[0]]}, "not a list"),
        ({"sampler": [[0]], "shuffle": True}, "a sampler decides"),
        ({"augment": print}, r"Augment\(custom="),
    ],
)
def test_mistakes_are_explained(dataset, options, message):
    with pytest.raises(BarstoreError, match=message):
        barstore.loader(dataset, **options)


def test_every_tensor_of_a_batch_is_moved_and_then_protected_on_the_models_stream(monkeypatch):
    recorded = []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "the model's stream")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream))
    x, target, mask, day = torch.zeros(4)
    transfer = Transfer(torch.device("meta"))
    sent = transfer.send(lambda: Batch(x, target, mask, {"day": day}))
    assert [values.is_meta for values in sent.for_user().values()] == [True] * 4
    CudaTransfer.receive(transfer, sent)
    assert recorded == ["the model's stream"] * 4


def test_a_sampler_of_another_dataset_is_refused(dataset):
    sampler = barstore.OrderedSampler(barstore.WindowDataset(dataset.store, "valid"))
    with pytest.raises(BarstoreError, match="is for other windows"):
        barstore.loader(dataset, sampler=sampler)
