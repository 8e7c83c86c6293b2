import gc
import itertools
import os
from dataclasses import replace

import pytest
import torch

import barstore
from barstore.pipeline.builder import plan
from barstore.pipeline.execution import memory_budget
from barstore.pipeline.sources.scan import scanner as scan
from barstore.pipeline.windows import find_windows
from markets import keyed, write

gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def _quick_builds():
    """Syncing and starting DuckDB are a third of a tiny build. Subprocesses still do both."""
    kept, connect = [], scan.connect

    def reuse(memory_bytes):
        try:
            connection = kept.pop()
        except IndexError:
            return connect(memory_bytes)
        connection.execute(f"SET memory_limit = '{memory_bytes}B'")
        return connection

    def keep(scanner):
        while not scanner._idle.empty():
            kept.append(scanner._idle.get())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)  # a kill loses nothing that is in the cache
        patch.setattr(scan, "connect", reuse)
        patch.setattr(scan.Scanner, "close", keep)
        yield


@pytest.fixture
def build(tmp_path):
    """Builds a new store from a frame, a table, a list of them (a file each) or a path."""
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
    """Read only. 7 instruments x 60 days at two times a day, some listed late or suspended."""
    folder = tmp_path_factory.mktemp("keyed")
    source = write(keyed(), folder / "bars.parquet")
    settings = {"lookback": 6, "at": "10:00,15:00", "valid_from": "2024-05-13"}
    return barstore.build(source, folder / "store", log1p="none", **settings)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def dataset(keyed_store):
    return barstore.WindowDataset(keyed_store, as_dict=True)


@pytest.fixture
def train(keyed_store, tmp_path):
    """Trains a small model into a new folder: on the keyed store, 2 epochs of 13 batches."""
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
    """Makes a small market take the paths of a huge one: many runs, and instruments cut by time."""
    monkeypatch.setattr(find_windows, "STAT_BARS", 8)

    def shrink(**sizes):
        monkeypatch.setattr(
            plan,
            "plan_budget",
            lambda *a, **k: replace(memory_budget.plan_budget(*a, **k), **sizes),
        )

    return shrink


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes to a file below a new folder, and returns its path."""

    def saved(content, name="AAPL.csv", encoding="utf-8"):
        path = tmp_path / "saved" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return saved
