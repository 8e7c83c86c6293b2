"""One way of feeding, in a process of its own that the feed section gives turns to.

    python -m benchmarks.sections.feeder NAME SOURCE OWN_FOLDER

Each turn runs in a fork: the kernel evicts no page that a process still maps.
"""

import importlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers import feed_methods, formats
from benchmarks.plan import LOOKBACK

IN_PLACE = {
    "barstore.loader": feed_methods.ours,
    "DataLoader over WindowDataset": feed_methods.stock,
    "per-sample Dataset": feed_methods.per_sample,
    "memcpy": feed_methods.memcpy,
}
CONVERTED = {
    "tensordict": ("tensordict", formats.write_tensordict, formats.read_tensordict),
    "HDF5": ("h5py", formats.write_hdf5, formats.read_hdf5),
    "LMDB": ("lmdb", formats.write_lmdb, formats.read_lmdb),
    "Hugging Face datasets": ("datasets", formats.write_datasets, formats.read_datasets),
    "litdata": ("litdata", formats.write_litdata, formats.read_litdata),
}
IN_MEMORY = {"qlib": feed_methods.qlib, "pytorch-forecasting": feed_methods.forecasting}
THREADS = torch.get_num_threads()
_LEAST_BATCHES = 6

Reader = Callable[[feed_methods.Order], Iterable]


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder: Path) -> None:
    for path in files(folder):
        if path.stat().st_size:
            np.memmap(path, np.uint8, "r")[::4096].sum()


def one_pass(batches: Iterable, seconds: float, *, skip: int = 0) -> tuple[int, float]:
    """Windows and seconds of an epoch after `skip` batches, or of as much as there is time for."""
    started, windows = time.perf_counter(), 0
    for number, batch in enumerate(batches, 1):
        now = time.perf_counter()
        if number <= skip:
            started = now
        else:
            windows += len(batch[0])
        if now - started > seconds and number >= skip + _LEAST_BATCHES:
            break
    return windows, now - started


def cold(read: Reader, order: feed_methods.Order, seconds: float) -> float:
    evict(order.path)
    started = time.perf_counter()
    batches = read(order)
    opening = time.perf_counter() - started
    windows, spent = one_pass(batches, 1.5 * seconds)
    return windows / (opening + spent)


def warm(read: Reader, order: feed_methods.Order, seconds: float) -> float:
    load(order.path)
    batches = read(order)
    one_pass(batches, seconds / 2)
    windows, spent, due = 0, 0.0, time.perf_counter() + seconds
    while (left := due - time.perf_counter()) > 0:
        more, took = one_pass(batches, left, skip=1)
        windows, spent = windows + more, spent + took
    return windows / spent


def sample(read: Reader, order: feed_methods.Order, file: str) -> None:
    with Path(file).open("wb") as out:
        for batch in islice(read(order), 4):
            out.write(np.asarray(batch[0]).tobytes())


def forked(job: Callable[[], Any]) -> Any:
    def run() -> None:
        torch.set_num_threads(THREADS)
        sender.send(job())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    if not receiver.poll():
        sys.exit(f"a turn ended with exit {child.exitcode}")
    return receiver.recv()


def prepare(name: str, source: Path, own: Path) -> tuple[Reader, Path]:
    if name in IN_PLACE:
        for lazy in ("WindowDataset", "loader"):  # or a cold turn would time their import
            getattr(feed_methods.barstore, lazy)
        return IN_PLACE[name], source
    own.mkdir()
    if name in IN_MEMORY:
        from benchmarks.peers.frameworks import FRAMEWORKS

        return partial(IN_MEMORY[name], FRAMEWORKS[name](source, LOOKBACK)), own
    module, write, read = CONVERTED[name]
    importlib.import_module(module)
    forked(partial(write, source, own))
    return read, own


def serve(name: str, source: Path, own: Path) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers print
    torch.set_num_threads(1)  # a fork hangs in OpenMP if its parent has started a pool
    read, path = prepare(name, source, own)
    # As if read from disk once: how a file was written decides the size of its cached pages.
    evict(path)
    load(path)
    for line in sys.stdin:
        request = json.loads(line)
        order = feed_methods.Order(path, request["batch_size"], request["workers"])
        job = {"sample": sample, "warm": warm, "cold": cold}[request["job"]]
        answer = forked(partial(job, read, order, request["argument"]))
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
