"""Time one loading method on request. The feed section starts one such process per method.

    python -m benchmarks.sections.feeder NAME SOURCE FOLDER

Each timing runs in a forked process, because the kernel does not evict mapped pages.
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
_MIN_BATCHES = 6

Reader = Callable[[feed_methods.LoadSettings], Iterable]


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(folder: Path) -> None:
    """Drop the folder's files from the page cache."""
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder: Path) -> None:
    """Read the folder's files into the page cache."""
    for path in files(folder):
        if path.stat().st_size:
            np.memmap(path, np.uint8, "r")[::4096].sum()


def one_pass(batches: Iterable, seconds: float, *, skip: int = 0) -> tuple[int, float]:
    """Read an epoch, or for `seconds`. Return the windows and seconds after `skip` batches."""
    started, windows = time.perf_counter(), 0
    for number, batch in enumerate(batches, 1):
        now = time.perf_counter()
        if number <= skip:
            started = now
        else:
            windows += len(batch[0])
        if now - started > seconds and number >= skip + _MIN_BATCHES:
            break
    return windows, now - started


def cold(read: Reader, settings: feed_methods.LoadSettings, seconds: float) -> float:
    """Return windows per second from an empty page cache, including the time to open."""
    evict(settings.path)
    started = time.perf_counter()
    batches = read(settings)
    opening = time.perf_counter() - started
    windows, spent = one_pass(batches, 1.5 * seconds)
    return windows / (opening + spent)


def warm(read: Reader, settings: feed_methods.LoadSettings, seconds: float) -> float:
    """Return windows per second from a full page cache."""
    load(settings.path)
    batches = read(settings)
    one_pass(batches, seconds / 2)
    windows, spent, due = 0, 0.0, time.perf_counter() + seconds
    while (left := due - time.perf_counter()) > 0:
        more, took = one_pass(batches, left, skip=1)
        windows, spent = windows + more, spent + took
    return windows / spent


def sample(read: Reader, settings: feed_methods.LoadSettings, file: str) -> None:
    """Write the first batches to `file`, to be compared with barstore's."""
    with Path(file).open("wb") as out:
        for batch in islice(read(settings), 4):
            out.write(np.asarray(batch[0]).tobytes())


def forked(job: Callable[[], Any]) -> Any:
    """Return the result of `job`, run in a forked process."""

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


def prepare(name: str, source: Path, scratch: Path) -> tuple[Reader, Path]:
    """Write the method's own files if it needs any, and return its reader and their folder."""
    if name in IN_PLACE:
        for lazy in ("WindowDataset", "loader"):  # or a cold turn would time their import
            getattr(feed_methods.barstore, lazy)
        return IN_PLACE[name], source
    scratch.mkdir()
    if name in IN_MEMORY:
        from benchmarks.peers.frameworks import FRAMEWORKS

        return partial(IN_MEMORY[name], FRAMEWORKS[name](source, LOOKBACK)), scratch
    module, write, read = CONVERTED[name]
    importlib.import_module(module)
    forked(partial(write, source, scratch))
    return read, scratch


def serve(name: str, source: Path, scratch: Path) -> None:
    """Answer each line of JSON on standard input with the result of one timing."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers print
    torch.set_num_threads(1)  # a fork hangs in OpenMP if its parent has started a pool
    read, path = prepare(name, source, scratch)
    # Read the files from disk once, because the size of cached pages depends on how they got there.
    evict(path)
    load(path)
    for line in sys.stdin:
        request = json.loads(line)
        settings = feed_methods.LoadSettings(path, request["batch_size"], request["workers"])
        job = {"sample": sample, "warm": warm, "cold": cold}[request["job"]]
        answer = forked(partial(job, read, settings, request["argument"]))
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
