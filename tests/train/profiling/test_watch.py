"""Test `barstore.watch` with a fake clock, which only the tests advance."""

import importlib
import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import barstore
from barstore.train.profiling import gpu_meter

module = importlib.import_module("barstore.train.profiling.watch")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ms=0, faults=0)
    clock.perf_counter = clock.monotonic = lambda: clock.ms / 1000
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(gpu_meter, "time", clock)
    monkeypatch.setattr(module, "pages_read_from_disk", lambda: clock.faults)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return clock


def watch_loop(clock, waits, step, **options):
    def batches():
        for number, wait in enumerate(waits):
            clock.ms += wait
            yield number

    watched = barstore.watch(batches(), **options)
    for expected, number in enumerate(watched):
        assert number == expected
        clock.ms += step
    return watched


def test_waits_and_steps_are_told_apart(clock, capsys):
    watched = watch_loop(clock, [500, 1, 3], step=98)
    assert list(watched.wait_ms) == pytest.approx([500, 1, 3])
    report = watched.report()
    assert report.pop("advice") == []
    assert report == pytest.approx(
        {
            "batches": 3,
            "first_batch_ms": 500,
            "wait_ms": 2,
            "longest_wait_ms": 3,
            "step_ms": 98,
            "wait_share": 0.02,
            "gpu_use": None,
            "gpu_memory_bytes": None,
        }
    )
    assert "wait for data 2.00 ms (2.0% of the time), mean step 98.00 ms" in capsys.readouterr().err


@pytest.mark.parametrize(("wait", "step", "advised"), [(9, 999, 0), (11, 999, 1), (2, 2, 1)])
def test_a_long_wait_gets_advice(clock, wait, step, advised, capsys):
    watch_loop(clock, [wait] * 4, step)
    assert capsys.readouterr().err.count("barstore.loader(dataset)") == advised


@pytest.mark.parametrize(
    ("make", "faults", "advice"),
    [
        (lambda d: DataLoader(d, 64), 0, "barstore.loader(dataset)"),
        (lambda d: barstore.loader(d, 64, threads=0), 0, "threads="),
        (lambda d: barstore.loader(d, 64), 5, "barstore.BlockSampler"),
        (lambda d: barstore.loader(d, sampler=barstore.BlockSampler(d, 64)), 5, "the disk is"),
    ],
)
def test_advice_fits_the_loader(dataset, clock, make, faults, advice):
    def later():
        clock.ms, clock.faults = clock.ms + 20, clock.faults + faults
        return clock.ms / 1000

    clock.perf_counter = later
    list(watched := barstore.watch(make(dataset), quiet=True))
    assert advice in watched.report()["advice"][0]


@pytest.mark.parametrize(("busy", "advised"), [(60, True), (95, False)])
def test_an_idle_gpu_gets_advice(clock, busy, advised, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "utilization", lambda _: busy)
    monkeypatch.setattr(torch.cuda, "device_memory_used", lambda _: 2 * 10**9)
    watch_loop(clock, [0] * 9, step=100)
    printed = capsys.readouterr().err
    assert f"GPU {busy}% busy, 2.0 GB in use" in printed
    assert ("the GPU idles" in printed) == advised


def test_a_gpu_that_cannot_be_read_does_not_end_the_loop(clock, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_memory_used", lambda _: __import__("no_such_nvml"))
    assert "gpu extra" in watch_loop(clock, [0] * 9, step=100).report()["advice"][0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_is_read(dataset):
    pytest.importorskip("pynvml")
    for _ in (watched := barstore.watch(barstore.loader(dataset, 64, device="cuda"))):
        time.sleep(0.1)
    assert 0 <= watched.report()["gpu_use"] <= 1
    assert watched.report()["gpu_memory_bytes"] > 0


def test_it_reports_every_so_often_and_when_left_early(clock, capsys):
    watch_loop(clock, [0] * 5, step=1, every=2)
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["2", "4", "5"]
    for _ in barstore.watch(range(9)):
        break
    assert "1 batch," in capsys.readouterr().err


def test_it_has_the_length_and_the_attributes_of_its_loader(dataset):
    watched = barstore.watch(loader := barstore.loader(dataset, 64), quiet=True)
    with pytest.raises(barstore.BarstoreError, match="no batch has been watched"):
        watched.report()
    assert len(list(watched)) == len(watched) == len(loader)
    assert watched.state_dict()["epoch"] == 1
