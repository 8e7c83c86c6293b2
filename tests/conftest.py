"""Fixtures that all tests share."""

import gc
import itertools
import os
from dataclasses import replace

import pytest

import barstore
from barstore.pipeline.builder import plan
from barstore.pipeline.execution import memory_budget
from barstore.pipeline.sources.scan import scanner
from barstore.pipeline.windows import find_windows
from markets import keyed, write

gc.set_threshold(100_000)  # each collection is slow once torch and pandas are imported


@pytest.fixture(scope="session", autouse=True)
def _quick_builds():
    """Skip fsync and reuse DuckDB connections, which together take a third of a tiny build.

    Builds in a subprocess still sync their files and open their own connections.
    """
    idle_connections, connect = [], scanner.connect

    def reuse(memory_bytes):
        try:
            connection = idle_connections.pop()
        except IndexError:
            return connect(memory_bytes)
        connection.execute(f"SET memory_limit = '{memory_bytes}B'")
        return connection

    def keep_connections(self):
        while not self._idle.empty():
            idle_connections.append(self._idle.get())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)  # the page cache survives a killed process
        patch.setattr(scanner, "connect", reuse)
        patch.setattr(scanner.Scanner, "close", keep_connections)
        yield


@pytest.fixture
def build(tmp_path):
    """Return a function that builds a store in a new folder.

    It takes a path, a frame, a table, or a list of frames or tables. Each frame or table is first
    written to a Parquet file, unless `as_is` is true.
    """
    numbers = itertools.count()

    def build(bars, as_is=False, **settings):
        folder = tmp_path / f"build{next(numbers)}"
        if not hasattr(bars, "exists") and not as_is:
            for number, part in enumerate(bars if isinstance(bars, list) else [bars]):
                write(part, folder / "bars" / f"part-{number}.parquet")
            bars = folder / "bars"
        return barstore.build(bars, folder / "store", **settings)

    return build


@pytest.fixture(scope="session")
def keyed_store(tmp_path_factory):
    """Return a store of `markets.keyed()` with two decisions a day. Tests must not change it."""
    folder = tmp_path_factory.mktemp("keyed")
    source = write(keyed(), folder / "bars.parquet")
    settings = {"lookback": 6, "at": "10:00,15:00", "valid_from": "2024-05-13"}
    return barstore.build(source, folder / "store", log1p="none", **settings)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Run the test on the CPU, and on a GPU if there is one."""
    import torch  # here, so that tests of the pipeline start without it

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def dataset(keyed_store):
    """Return the training windows of `keyed_store`, with each item as a dict."""
    return barstore.WindowDataset(keyed_store, as_dict=True)


@pytest.fixture
def train(keyed_store, tmp_path):
    """Return a function that trains a small model into a new folder.

    By default it trains on `keyed_store`, for 2 epochs of 13 batches.
    """
    numbers = itertools.count()

    def train(store=keyed_store, out=None, **settings):
        small = {} if "model" in settings else {"width": 8, "feed_forward": 8}
        small |= {"epochs": 2, "batch_size": 32, "device": "cpu"}
        return barstore.train_model(
            store, out or tmp_path / f"run{next(numbers)}", **small | settings
        )

    return train


@pytest.fixture
def shrink(monkeypatch):
    """Return a function that overrides sizes in the memory budget, such as `chunk_rows=16`.

    A small market is then built as a huge one is: from many spill runs, and with each instrument
    divided among several chunks.
    """
    monkeypatch.setattr(find_windows, "STAT_BARS", 8)

    def shrink(**sizes):
        def small_budget(*arguments, **keywords):
            return replace(memory_budget.plan_budget(*arguments, **keywords), **sizes)

        monkeypatch.setattr(plan, "plan_budget", small_budget)

    return shrink


@pytest.fixture
def saved(tmp_path):
    """Return a function that writes text or bytes to a temporary file and returns its path."""

    def saved(content, name="AAPL.csv", encoding="utf-8"):
        path = tmp_path / "saved" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return saved
