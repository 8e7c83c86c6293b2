#!/usr/bin/env python3
"""Measure the loader as a training loop sees it: speed, waiting, start-up, memory and cold reads.

    bench_loader.py STORE [--rounds 5]

Each figure comes from a process of its own. Needs Linux, for dropping the store's cached pages.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader

import barstore
from barstore import BlockSampler, OrderedSampler, ShuffledSampler, WindowDataset, loader

BATCH = 512
STEP_SECONDS = 0.01
STEPS = 500
EPOCHS = 10


def gigabytes_a_second(path: Path, make: Callable[[Path], Iterable]) -> float:
    """Return the speed of the second of two short epochs, counting the windows of every input."""
    batches = make(path)
    for _ in range(2):
        next(epoch := iter(batches))
        began, moved = time.perf_counter(), 0
        for x, *_ in islice(epoch, STEPS):
            moved += sum(part.nbytes for part in (x.values() if isinstance(x, dict) else [x]))
    return moved / (time.perf_counter() - began) / 1e9


def shuffled(path: Path, with_context: bool = False, **options: str) -> Iterable:
    context = {"itself": path} if with_context else None
    return loader(WindowDataset(path, context=context, **options), BATCH, shuffle=True)


def stock(path: Path, concatenated: bool = False) -> Iterable:
    dataset = WindowDataset(path)
    return DataLoader(dataset + WindowDataset(path) if concatenated else dataset, BATCH, True)


def wait_percent(path: Path, epoch: int) -> float:
    """Return the percentage of this epoch's first STEPS steps that was spent waiting for data."""
    for file in path.iterdir():
        np.memmap(file, np.uint8, "r")[::4096].sum()  # into the page cache, and unmapped again
    watched = barstore.watch(loader(WindowDataset(path), BATCH, shuffle=True), quiet=True)
    for _ in range(epoch):
        for _ in islice(watched, STEPS):
            time.sleep(STEP_SECONDS)
    return 100 * sum(watched.wait_ms) / (sum(watched.wait_ms) + sum(watched.step_ms))


def first_batch_seconds(path: Path, sampler: Callable) -> float:
    began = time.perf_counter()
    dataset = WindowDataset(barstore.open(path))
    next(iter(loader(dataset, sampler=sampler(dataset, BATCH))))
    return time.perf_counter() - began


def growth_megabytes(path: Path) -> float:
    """Return how much memory grows from the second epoch to the last, ignoring mapped files."""
    batches, held = loader(WindowDataset(path), BATCH, shuffle=True), []
    for _ in range(EPOCHS):
        for _ in islice(batches, 10 * STEPS):
            pass
        memory = psutil.Process().memory_info()
        held.append((memory.rss - memory.shared) / 1e6)
    return held[-1] - held[1]


def cold_seconds(path: Path, sampler: Callable | None) -> float:
    """Time an epoch from a cold page cache. Without a sampler, time reading the file in order."""
    with (path / "windows.f32").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dataset = WindowDataset(path)
    began = time.perf_counter()
    if sampler is None:
        dataset.store.rows.reshape(-1)[::1024].sum()
    else:
        for _ in loader(dataset, sampler=sampler(dataset, BATCH)):
            pass
    return time.perf_counter() - began


MEASURES = {
    "loader, GB/s": (gigabytes_a_second, shuffled),
    "loader, zscore, GB/s": (gigabytes_a_second, partial(shuffled, window_norm="zscore")),
    "loader, relative, GB/s": (gigabytes_a_second, partial(shuffled, window_norm="relative")),
    "loader, one context, GB/s": (gigabytes_a_second, partial(shuffled, with_context=True)),
    "DataLoader, GB/s": (gigabytes_a_second, stock),
    "DataLoader, ConcatDataset, GB/s": (gigabytes_a_second, partial(stock, concatenated=True)),
    "waiting, 10 ms step, epoch 1, %": (wait_percent, 1),
    "waiting, 10 ms step, epoch 2, %": (wait_percent, 2),
    "first batch, shuffled, s": (first_batch_seconds, ShuffledSampler),
    "first batch, blocks, s": (first_batch_seconds, BlockSampler),
    f"growth over {EPOCHS} epochs, MB": (growth_megabytes,),
    "cold, the file front to back, s": (cold_seconds, None),
    "cold epoch, in order, s": (cold_seconds, OrderedSampler),
    "cold epoch, shuffled, s": (cold_seconds, ShuffledSampler),
    "cold epoch, blocks, s": (cold_seconds, BlockSampler),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    results: dict[str, list[float]] = {name: [] for name in MEASURES}
    for _ in range(args.rounds):
        for name, (measure, *rest) in MEASURES.items():
            with multiprocessing.get_context("fork").Pool(1) as process:
                results[name].append(process.apply(measure, (args.store, *rest)))
    for name, values in results.items():
        print(f"{name:34}{statistics.median(values):8.2f}   {min(values):.2f} to {max(values):.2f}")
